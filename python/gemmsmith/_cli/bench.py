"""Check a product of random matrices, then print its time, TFLOP/s and GB/s."""

import argparse
import json
import math
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from gemmsmith import _dispatch, _native
from gemmsmith._cli import options, ragged
from gemmsmith._cli.buffers import Array, download, placeholder, upload
from gemmsmith._dtypes import NUMPY_DTYPES
from gemmsmith._matmul import matmul
from gemmsmith._per_group import PerGroup

# Calls take turns among copies of their tensors, so that none finds them in the cache. An H100's L2 holds 50 MB.
_ROTATED_BYTES = 200 * 2**20
_MAX_COPIES = 512
_SAMPLED_ROWS = 8
_COLUMNS_AT_ONCE = 2048


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_problem(parser, least_size=1)
    ragged.add_arguments(parser, from_sizes=True)
    options.add_call(parser)
    options.add_device(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _in_layout(array: Array, layout: str) -> Array:
    """The same memory and shape, read as column-major matrices if so asked."""
    if layout == "row":
        return array
    return array.reshape(*array.shape[:-2], array.shape[-1], array.shape[-2]).swapaxes(-1, -2)


def _random(shape: tuple[int, ...], deviation: float, dtype: str, generator: np.random.Generator) -> Array:
    values = generator.random(shape, np.float32)
    values -= 0.5
    values *= math.sqrt(12) * deviation
    return values.astype(NUMPY_DTYPES[dtype])


def _expected(args: argparse.Namespace, rows: Array, b: Array, bias: Array | None) -> tuple[Array, Any]:
    """`rows` times `b` in float64 with the epilogue, and the error that is allowed before the result is rounded."""
    rows = rows.astype(np.float64)
    z, size = np.empty((2, len(rows), args.n))
    for start in range(0, args.n, _COLUMNS_AT_ONCE):
        columns = slice(start, start + _COLUMNS_AT_ONCE)
        panel = b[:, columns].astype(np.float64)
        z[:, columns], size[:, columns] = rows @ panel, np.abs(rows) @ np.abs(panel)
    if bias is not None:
        z += bias.astype(np.float64)
    slack = 2.0**-22 * (math.sqrt(args.k) * size + np.abs(z))
    if args.activation is None:
        return z, slack
    # An empty product with z as its bias applies the CPU's activation, and so no formula is repeated here.
    nothing = np.zeros((len(rows), 0), np.float32), np.zeros((0, args.n), np.float32)
    y = matmul(*nothing, bias=z, activation=args.activation, gate_layout=args.gate_layout or "halves")
    # No activation is steeper than `reach` allows, and the GPU's coarse tanh is good to 5e-4.
    reach = 1 + np.abs(z).max()
    return y.astype(np.float64), 2 * reach * slack.max() + 5e-4 * reach**2


def _samples(
    args: argparse.Namespace, indices: ragged.Indices, a: Array, b: Array, bias: Array | None, result: Array
) -> Iterator[tuple[Array, Array, Array, Array | None, Array]]:
    """Some rows of some of the dense products that make up the result: their numbers, a, b, bias and result."""

    def spread(start: int, stop: int) -> Array:
        return np.unique(np.linspace(start, stop - 1, _SAMPLED_ROWS).astype(np.int64))

    def source(positions: Array) -> Array:
        return positions if indices.gather is None else indices.gather[positions]

    rows = spread(0, args.m)
    if indices.bounds is None:
        for product in [()] if args.batch is None else {(0,), (args.batch - 1,)}:
            yield rows, a[product][source(rows)], b[product], bias, result[product][rows]
        return
    sizes = np.diff(indices.bounds)
    live = np.flatnonzero(sizes)
    for group in {*live[:1], *live[-1:], sizes.argmin(), sizes.argmax()}:
        start, stop = indices.bounds[group : group + 2]
        own_bias = None if bias is None else bias[group]
        if indices.offsets is None:
            yield rows, a[rows][:, source(np.arange(start, stop))], b[start:stop], own_bias, result[group][rows]
        elif start < stop:
            rows = spread(start, stop)
            yield rows, a[source(rows)], b[group], own_bias, result[rows]


def _check(
    args: argparse.Namespace, indices: ragged.Indices, a: Array, b: Array, bias: Array | None, result: Array
) -> float:
    """The largest error in the sampled rows, as a share of what rounding allows."""
    limits = ml_dtypes.finfo(result.dtype)
    worst = 0.0
    for rows, a_rows, matrix, vector, stored in _samples(args, indices, a, b, bias, result):
        expected, slack = _expected(args, a_rows, matrix, vector)
        allowed = slack + float(limits.eps) * np.abs(expected) + float(limits.smallest_subnormal)
        found = stored.astype(np.float64)
        share = np.nan_to_num(np.abs(found - expected) / allowed, nan=np.inf)
        row, column = np.unravel_index(share.argmax(), share.shape)
        if share[row, column] > 1:
            raise RuntimeError(
                f"the result is wrong, so it was not timed: row {rows[row]}, column {column} is "
                f"{found[row, column]:.6g}, but should be {expected[row, column]:.6g}."
            )
        worst = max(worst, float(share[row, column]))
    return worst


def _measure(args: argparse.Namespace) -> dict[str, Any]:
    epilogue, gpu = options.linear_epilogue(args), options.chosen_gpu(args.device, args.dtype)
    indices = ragged.Indices.for_sizes(args)
    a_shape, b_shape = indices.operand_shapes(args)
    described = placeholder(a_shape, args.dtype, gpu), placeholder(b_shape, args.dtype, gpu)
    numbers = (0.0,) * len(epilogue.inputs)
    [(out_shape, out_dtype)] = _native.infer_outputs(
        epilogue, *described, numbers, indices.described_options(args, gpu)
    )
    out_dtype = args.out_dtype or out_dtype

    generator = np.random.default_rng(0)
    a = _in_layout(_random(a_shape, 1, args.dtype, generator), args.layout_a)
    b = _in_layout(_random(b_shape, 1 / math.sqrt(args.k), args.dtype, generator), args.layout_b)
    bias_shape = (args.n,) if indices.groups is None else (indices.groups, args.n)
    bias = _random(bias_shape, 1, args.dtype, generator) if args.bias else None
    out = _in_layout(np.full(out_shape, np.nan, NUMPY_DTYPES[out_dtype]), args.layout_out)
    inputs = [] if bias is None else [bias]
    if args.gather:
        indices = indices._replace(gather=generator.integers(0, args.gather, indices.gathered_count(args), np.int32))
    call = indices.options(args, gpu)

    def one_copy() -> tuple[_native.Buffer, _native.Buffer, tuple[Any, ...], tuple[_native.Buffer]]:
        vectors = tuple(PerGroup(upload(x, gpu)) if indices.groups else upload(x, gpu) for x in inputs)
        return upload(a, gpu), upload(b, gpu), vectors, (upload(out, gpu),)

    first = one_copy()
    [written] = _dispatch.run(epilogue, *first, None, call)
    result = download(written) if out.flags.c_contiguous else download(written.transposed()).swapaxes(-1, -2)
    error = _check(args, indices, a, b, bias, result)

    size = sum(array.nbytes for array in (a, b, out, *inputs))
    copies = [first] + [one_copy() for _ in range(min(math.ceil(_ROTATED_BYTES / size), _MAX_COPIES) - 1)]
    seconds = _native.measure(epilogue, copies, call)
    m, k = (size if x is None else int(x[-1]) for size, x in zip((args.m, args.k), indices, strict=False))
    echoed = ("m", "n", "k", "batch", "dtype", "layout_a", "layout_b", "layout_out", "activation", "gather")
    return {
        "device": options.device_name(gpu),
        **{name: getattr(args, name) for name in echoed},
        "groups": indices.groups,
        "ragged": None if indices.groups is None else "k" if indices.offsets is None else "m",
        "bias": bias is not None,
        "out_dtype": out_dtype,
        "configs": [step.config for step in _dispatch.explain(epilogue, *first, None, call, None).steps],
        "error_over_bound": error,
        "rotated_bytes": size * len(copies),
        "seconds": seconds,
        "tflops": 2 * (args.batch or 1) * m * args.n * k / seconds / 1e12,
        "gbps": size / seconds / 1e9,
    }


def execute(args: argparse.Namespace) -> None:
    report = _measure(args)
    if args.json:
        print(json.dumps(report, indent=2))
        return
    batch = "" if args.batch is None else f"batch={args.batch} "
    groups = f", {report['ragged'].upper()} in {report['groups']} groups" if report["groups"] else ""
    gather = f", gathered from {args.gather}" if args.gather else ""
    print(f"problem  {batch}M={args.m} N={args.n} K={args.k}{groups}{gather}, {args.dtype} to {report['out_dtype']}")
    print(f"plan     {', '.join(report['configs'])} on {report['device']}")
    print(f"check    passed: the largest error is {report['error_over_bound']:.2f} of its bound")
    print(f"speed    {report['seconds'] * 1e6:.1f} us, {report['tflops']:.4g} TFLOP/s, {report['gbps']:.4g} GB/s")
