"""The call that a command's sizes, types and epilogue describe."""

import argparse
from typing import Any

import numpy as np

from gemmsmith import _native
from gemmsmith._cli import options, quantized, ragged
from gemmsmith._cli.buffers import packed_placeholder, placeholder, upload, upload_operand
from gemmsmith._cli.calls import Call
from gemmsmith._cli.random_data import in_layout, random_array, random_operand
from gemmsmith._dtypes import STORED_DTYPES
from gemmsmith._operands.per_group import PerGroup

INPUT_HELP = "a number, or a shape and type such as [n] (the default), [m,1] or [m,n]:float32"


def add_arguments(parser: argparse.ArgumentParser, *, least_size: int) -> None:
    options.add_problem(parser, least_size=least_size)
    ragged.add_arguments(parser, from_sizes=True)
    quantized.add_arguments(parser, from_sizes=True)
    options.add_call(parser)
    options.add_epilogue(parser, INPUT_HELP)


def input_of(
    text: str, args: argparse.Namespace, groups: int | None, default_type: str, gpu: int | None
) -> _native.Buffer | float:
    number = options.checked_number("--input", text)
    if number is not None:
        return number
    axes, _, dtype = text.partition(":")
    named = {"m": args.m, "n": args.n, "k": args.k, "batch": 1 if args.batch is None else args.batch}
    named["e"] = groups or 1
    words = axes.strip("[]").replace(",", " ").lower().split()
    if len(words) > 8 or not all(word in named or word.isdecimal() for word in words):
        raise ValueError(f"--input has the value {text!r}, but takes a number, or a shape such as [m,n]:float32.")
    shape = [named[word] if word in named else int(word) for word in words]
    return placeholder(shape, _native.dtype_name(dtype or default_type), gpu)


def call_of(args: argparse.Namespace, gpu: int | None) -> Call:
    """Its tensors have no memory."""
    epilogue, input_texts = options.chosen_epilogue(args, lambda name: "[e,n]" if name in args.per_group else "[n]")
    epilogue = quantized.with_quantized_result(epilogue, args)
    kinds = [quantized.Described.of(args, x) for x in "ab"]

    def described(shape: tuple[int, ...], dtype: str, layout: str) -> _native.Buffer:
        return placeholder(shape, dtype, gpu, layout)

    indices = ragged.Indices.for_sizes(args)
    a, b = (
        kind.operand(shape, layout, described)
        for kind, shape, layout in zip(kinds, indices.operand_shapes(args), (args.layout_a, args.layout_b), strict=True)
    )
    b = packed_placeholder(b, gpu) if args.pack_b else b
    per_group = indices.per_group_inputs(epilogue.inputs, args.per_group)
    if args.bias and indices.groups:
        input_texts, per_group = ["[e,n]"], [True]
    inputs = tuple(
        ragged.marked(name, input_of(text, args, indices.groups, quantized.wide_type(*kinds), gpu), is_marked)
        for name, text, is_marked in zip(epilogue.inputs, input_texts, per_group, strict=True)
    )
    call = Call(args, epilogue, a, b, inputs, indices.described(args, gpu))
    return call._replace(out=tuple(described(*output) for output in call.planned_outputs()))


def random_call_of(args: argparse.Namespace, gpu: int | None) -> Call:
    """The same on random values."""
    call, generator = call_of(args, gpu), np.random.default_rng(0)

    def filled(value: Any) -> Any:
        if isinstance(value, PerGroup):
            return PerGroup(filled(value.tensor))
        is_tensor = isinstance(value, _native.Buffer)
        return upload(random_array(tuple(value.shape), 1, value.dtype, generator), gpu) if is_tensor else value

    indices = ragged.Indices.for_sizes(args)
    kinds = [quantized.Described.of(args, x) for x in "ab"]
    operands = zip(kinds, indices.operand_shapes(args), (args.layout_a, args.layout_b), (1, args.k**-0.5), strict=True)
    a, b = (random_operand(*each, generator) for each in operands)
    a, b = upload_operand(a, gpu), upload_operand(b, gpu, packs=args.pack_b)
    out = tuple(
        upload(in_layout(np.zeros(shape, STORED_DTYPES[dtype]), layout), gpu)
        for shape, dtype, layout in call.planned_outputs()
    )
    vectors = indices.with_random_gather(args, generator).uploaded(gpu)
    return Call(args, call.epilogue, a, b, tuple(map(filled, call.inputs)), vectors, out)
