"""Multiply arrays from .npy or .safetensors files, and write the results to files."""

import argparse

import numpy as np

from gemmsmith import _dispatch
from gemmsmith._cli import files, options, ragged
from gemmsmith._cli.buffers import Array, download, upload
from gemmsmith._dtypes import NAMES, NUMPY_DTYPES
from gemmsmith._native import Buffer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", help="(..., M, K): FILE.npy, FILE.safetensors or FILE.safetensors:KEY")
    parser.add_argument("b", help="(..., K, N), likewise")
    parser.add_argument(
        "-o", "--out", metavar="FILE", action="append", required=True, help="where a result goes; once for each"
    )
    parser.add_argument("--transpose-a", action="store_true", help="the file holds a as (..., K, M)")
    parser.add_argument("--transpose-b", action="store_true", help="the file holds b as (..., N, K), as weights are")
    parser.add_argument("--dtype", type=options.float_type, help="convert a and b to bfloat16, float16 or float32")
    parser.add_argument("--bias", metavar="VALUE", help="a file or a number, added to the product")
    ragged.add_arguments(parser, from_sizes=False)
    options.add_call(parser)
    options.add_epilogue(parser, "a file or a number for one of the epilogue's inputs")
    options.add_device(parser)


def _read_operand(text: str, transpose: bool, dtype: str | None) -> Array:
    array = files.read(text)
    if transpose:
        if array.ndim < 2:
            raise ValueError(f"{text} has the shape {array.shape}, but transposing needs two axes.")
        array = array.swapaxes(-1, -2)
    if dtype is None:
        if NAMES.get(array.dtype) not in options.FLOAT_TYPES:
            raise TypeError(f"{text} holds {array.dtype}. Choose a type to convert it to, such as --dtype float32.")
        return array
    if array.dtype == NUMPY_DTYPES[dtype]:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(NUMPY_DTYPES[dtype])
        if np.any(np.isinf(converted) & np.isfinite(array)):
            raise ValueError(f"{text} holds values too large for {dtype}. Choose a wider --dtype.")
    return converted


def _read_input(text: str, gpu: int | None) -> Buffer | float:
    number = options.as_number(text)
    if number is not None:
        return number
    array = files.read(text)
    if array.dtype.kind in "iu":
        narrow = array.astype(np.int32)
        if not np.array_equal(narrow, array):
            raise ValueError(f"{text} holds integers that do not fit in 32 bits. Save it as floats.")
        array = narrow
    return upload(array if array.dtype in NAMES else array.astype(np.float64), gpu)


def execute(args: argparse.Namespace) -> None:
    epilogue, input_texts = options.chosen_epilogue(args)
    locations = files.destinations(args.out, epilogue.output_count)
    a = _read_operand(args.a, args.transpose_a, args.dtype)
    b = _read_operand(args.b, args.transpose_b, args.dtype)
    if a.dtype != b.dtype:
        raise TypeError(f"{args.a} holds {a.dtype} and {args.b} holds {b.dtype}. Choose one type with --dtype.")
    gpu = options.chosen_gpu(args.device, NAMES[a.dtype])
    indices = ragged.Indices.for_operand(args, a.shape)
    values = [_read_input(text, gpu) for text in input_texts]
    per_group = indices.per_group_inputs(epilogue.inputs, args.per_group)
    if args.bias is not None and indices.offsets is not None and len(getattr(values[0], "shape", ())) == 2:
        per_group = [True]  # As in gs.matmul.
    inputs = tuple(map(ragged.marked, epilogue.inputs, values, per_group))

    call = indices.options(args, gpu)
    results = _dispatch.run(epilogue, upload(a, gpu), upload(b, gpu), inputs, None, args.out_dtype, call)
    files.write(locations, [download(result) for result in results])
    for (path, key), result in zip(locations, results, strict=True):
        place = f"{path}" if key is None else f"{path}:{key}"
        widened = ", stored as float32" if key is None and result.dtype == "bfloat16" else ""
        print(f"{place}  {result.shape} {result.dtype}{widened}, computed on {options.device_name(gpu)}")
