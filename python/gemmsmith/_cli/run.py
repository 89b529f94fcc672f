"""Multiply arrays from .npy or .safetensors files, and write the results to files."""

import argparse
import re
import sys

import numpy as np

from gemmsmith import _native
from gemmsmith._cli import destinations, files, lists, operands, options, parts, quantized, ragged, writing
from gemmsmith._cli.buffers import download, upload, upload_operand
from gemmsmith._cli.calls import Call
from gemmsmith._dtypes import FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", help="(..., M, K): FILE.npy, FILE.safetensors or FILE.safetensors:KEY")
    parser.add_argument("b", help="(..., K, N), likewise")
    parser.add_argument(
        "-o", "--out", metavar="FILE", action="append", required=True, help="where a result goes; once for each"
    )
    parser.add_argument("--transpose-a", action="store_true", help="the file holds a as (..., K, M)")
    parser.add_argument("--transpose-b", action="store_true", help="the file holds b as (..., N, K), as weights are")
    parser.add_argument("--dtype", type=options.operand_type, help="convert a and b to this type, such as bfloat16")
    parser.add_argument("--bias", metavar="VALUE", help="a file or a number, added to the product")
    ragged.add_arguments(parser, from_sizes=False)
    quantized.add_arguments(parser, from_sizes=False)
    options.add_call(parser)
    options.add_epilogue(parser, "a file or a number for one of the epilogue's inputs")
    options.add_device(parser)


def _tensor_files(args: argparse.Namespace, inputs: dict[str, str]) -> dict[str, str]:
    """The files of the operands, their scales and the epilogue's `inputs`, by their arguments."""
    values = {
        f"--{name}-{x}": getattr(args, f"{name.replace('-', '_')}_{x}")
        for name in ("scale", "zero-point", "global-scale")
        for x in "ab"
    }
    named = {argument: text for argument, text in (values | inputs).items() if text and options.as_number(text) is None}
    return {"a": args.a, "b": args.b, **named}


def _other_files(args: argparse.Namespace) -> dict[str, str]:
    vectors = {"--offsets": args.offsets, "--k-offsets": args.k_offsets, "--gather": args.gather}
    named = {flag: text for flag, text in vectors.items() if text and not lists.is_written_out(text)}
    return named if args.epilogue_file is None else named | {"--epilogue-file": str(args.epilogue_file)}


def _epilogue_inputs(args: argparse.Namespace, epilogue: _native.Epilogue, texts: list[str]) -> parts.Inputs:
    if args.bias is not None:
        return parts.Inputs()
    places = [files.parse_location(text) for text in texts if options.as_number(text) is None]
    return parts.Inputs(places, can_multiply=re.search("[*/]", epilogue.text) is not None)


def execute(args: argparse.Namespace) -> None:
    epilogue, input_texts = options.chosen_epilogue(args)
    epilogue = quantized.with_quantized_result(epilogue, args)
    given = dict(zip(options.input_arguments(epilogue, args), input_texts, strict=True))
    sources = _tensor_files(args, given) | _other_files(args)
    places = destinations.chosen(args.out, quantized.part_counts(epilogue), sources)
    locations = [location for result in places for location in result]
    applied = _epilogue_inputs(args, epilogue, input_texts)
    a, b = operands.read_operand(args, "a", applied), operands.read_operand(args, "b", applied)
    a_type, b_type = operands.type_of(a), operands.type_of(b)
    if a_type != b_type and {a_type, b_type}.isdisjoint(FORMATS):
        raise TypeError(f"{args.a} holds {a_type} and {args.b} holds {b_type}. Choose one type with --dtype.")
    gpu = options.chosen_gpu(args.device)
    indices = ragged.Indices.for_operand(args, a.shape)
    read = (operands.read_value(argument, text, applied) for argument, text in given.items())
    values = [upload(x, gpu) if isinstance(x, np.ndarray) else x for x in read]
    per_group = indices.per_group_inputs(epilogue.inputs, args.per_group)
    if args.bias is not None and indices.offsets is not None and len(getattr(values[0], "shape", ())) == 2:
        per_group = [True]  # As in gs.matmul.
    inputs = tuple(map(ragged.marked, epilogue.inputs, values, per_group))

    call = Call(args, epilogue, upload_operand(a, gpu), upload_operand(b, gpu), inputs, indices.uploaded(gpu))
    arrays = [download(result) for result in call.run()]
    writing.write(locations, arrays, quantized.labels_of(epilogue, arrays))
    for result, other in destinations.left_beside(places, sources):
        print(
            f"gemmsmith run: note: {other} was left as it is, and is no part of the new {result}. "
            "Delete it if it belonged to an earlier one.",
            file=sys.stderr,
        )
    for place, array in zip(locations, arrays, strict=True):
        stored = writing.for_npy(np.empty(0, array.dtype)).dtype if place.key is None else array.dtype
        changed = "" if stored == array.dtype else f", stored as {stored}"
        print(f"{place}  {array.shape} {array.dtype}{changed}, computed on {options.device_name(gpu)}")
