"""Check a product of random matrices, then print its time, TFLOP/s and GB/s."""

import argparse
import json
import math
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from gemmsmith import _native
from gemmsmith._cli import options, quantized, ragged
from gemmsmith._cli.buffers import Array, download, placeholder, upload, upload_operand
from gemmsmith._cli.calls import Call
from gemmsmith._cli.random_data import in_layout, random_array, random_operand
from gemmsmith._dtypes import GROUPED_FORMATS, STORED_DTYPES
from gemmsmith._operands.per_group import PerGroup
from gemmsmith._operands.protocol import tensors_of
from gemmsmith._operands.quantized import Quantized, assembled
from gemmsmith._ops.matmul import matmul

# Calls take turns among copies of their tensors, so that none finds them in the cache. A B200's L2 holds 126 MB.
_ROTATED_BYTES = 200 * 2**20
_MAX_COPIES = 512
_SAMPLED_ROWS = 8
_COLUMNS_AT_ONCE = 2048


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_problem(parser, least_size=1)
    ragged.add_arguments(parser, from_sizes=True)
    quantized.add_arguments(parser, from_sizes=True)
    options.add_call(parser)
    options.add_device(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _summing_error(args: argparse.Namespace, kinds: list[quantized.Described], gpu: int | None) -> float:
    """What a sum may lose, as a share of the sum of its terms' sizes."""
    error = 2.0**-22 * math.sqrt(args.k)
    if any(kind.dtype in ("int4", "nf4") for kind in kinds):  # A value and its product with a scale may be rounded.
        error += 2.0**-7
    if gpu is None:
        return error
    # Scales that cover fewer than 128 k are applied first, and the operand is rounded to 16 bits.
    # That is exact for an MX format and for nvfp4.
    depths = [
        x.block[axis] for x, axis in zip(kinds, (1, 0), strict=True) if x.block and x.dtype not in GROUPED_FORMATS
    ]
    if any(depth > 0 and depth % 128 for depth in depths):
        return error + 2.0**-8
    if all(kind.dtype.startswith("float8") for kind in kinds):  # The tensor cores keep about 14 bits of a sum.
        return error + (2.0**-8 if args.precision == "fast" else 2.0**-10)
    return error


def _expected(
    args: argparse.Namespace, rows: Array, b: Array, bias: Array | None, summing_error: float
) -> tuple[Array, Any]:
    """`rows` times `b` in float64 with the epilogue, and the error that is allowed before the result is rounded."""
    rows = rows.astype(np.float64)
    z, size = np.empty((2, len(rows), args.n))
    for start in range(0, args.n, _COLUMNS_AT_ONCE):
        columns = slice(start, start + _COLUMNS_AT_ONCE)
        panel = b[:, columns].astype(np.float64)
        z[:, columns], size[:, columns] = rows @ panel, np.abs(rows) @ np.abs(panel)
    if bias is not None:
        z += bias.astype(np.float64)
    slack = summing_error * size + 2.0**-22 * np.abs(z)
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


def _rounding(result: Array | Quantized, real: Array) -> tuple[float, float, tuple[float, float]]:
    """The relative and the absolute error of storing a result, and the range that it saturates to."""
    if isinstance(result, Quantized) and result.format in (
        "int4",
        "nf4",
    ):  # Neither has a step of a third of its range.
        return 0.0, float(np.fmax.reduce(np.abs(real), None, initial=2.0**-100)) / 6, (-np.inf, np.inf)
    dtype = quantized.number_type(result.format) if isinstance(result, Quantized) else result.dtype
    if dtype.kind == "i":
        relative, absolute, least, most = 0.0, 1.0, float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)
    else:
        limits = ml_dtypes.finfo(dtype)
        relative, absolute, least, most = map(float, (limits.eps, limits.smallest_subnormal, limits.min, limits.max))
    if isinstance(result, Quantized):
        return (
            relative,
            absolute * float(np.fmax.reduce(np.abs(real), None, initial=2.0**-100)) / most,
            (-np.inf, np.inf),
        )
    return relative, absolute, (least, most)


def _check(
    args: argparse.Namespace,
    indices: ragged.Indices,
    operands: list[Any],
    bias: Array | None,
    result: Array | Quantized,
    summing_error: float,
) -> float:
    """The largest error in the sampled rows, as a share of what rounding allows."""
    a, b, real = map(quantized.real_values, (*operands, result))
    relative, absolute, limits = _rounding(result, real)
    worst = 0.0
    for rows, a_rows, matrix, vector, stored in _samples(args, indices, a, b, bias, real):
        expected, slack = _expected(args, a_rows, matrix, vector, summing_error)
        expected = expected.clip(*limits)
        allowed = slack + relative * np.abs(expected) + absolute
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


def _unwritten(shape: tuple[int, ...], dtype: str, layout: str) -> Array:
    poison = 255 if dtype == "uint8" else -128 if dtype.startswith("int") else np.nan
    return in_layout(np.full(shape, poison, STORED_DTYPES[dtype]), layout)


def _measure(args: argparse.Namespace) -> dict[str, Any]:
    epilogue = quantized.with_quantized_result(options.linear_epilogue(args), args)
    kinds = [quantized.Described.of(args, x) for x in "ab"]
    gpu = options.chosen_gpu(args.device)
    indices = ragged.Indices.for_sizes(args)
    shapes, layouts = indices.operand_shapes(args), (args.layout_a, args.layout_b)
    described = (
        kind.operand(shape, "row", lambda shape, dtype, _: placeholder(shape, dtype, gpu))
        for kind, shape in zip(kinds, shapes, strict=True)
    )
    numbers = (0.0,) * len(epilogue.inputs)
    planned = Call(
        args, epilogue, next(described), next(described), numbers, indices.described(args, gpu)
    ).planned_outputs()
    out_dtype, out_block = epilogue.packings[0][:2] if epilogue.packings else (planned[0][1], None)

    generator = np.random.default_rng(0)
    a, b = (random_operand(*each, generator) for each in zip(kinds, shapes, layouts, (1, args.k**-0.5), strict=True))
    bias_shape = (args.n,) if indices.groups is None else (indices.groups, args.n)
    bias = random_array(bias_shape, 1, quantized.wide_type(*kinds), generator) if args.bias else None
    outputs = [_unwritten(*output) for output in planned]
    inputs = [] if bias is None else [bias]
    indices = indices.with_random_gather(args, generator)
    on_device = indices.uploaded(gpu)

    def one_copy() -> Call:
        vectors = tuple(PerGroup(upload(x, gpu)) if indices.groups else upload(x, gpu) for x in inputs)
        out = tuple(upload(x, gpu) for x in outputs)
        weight = upload_operand(b, gpu, packs=args.pack_b)
        return Call(args, epilogue, upload_operand(a, gpu), weight, vectors, on_device, out)

    first = one_copy()
    values, *scales = map(download, first.run())
    result = assembled(values, scales[0], out_block, None, out_dtype) if scales else values
    error = _check(args, indices, [a, b], bias, result, _summing_error(args, kinds, gpu))

    size = sum(array.nbytes for array in (*tensors_of(a, b), *outputs, *inputs))
    copies = [first] + [one_copy() for _ in range(min(math.ceil(_ROTATED_BYTES / size), _MAX_COPIES) - 1)]
    seconds = _native.measure([copy.work() for copy in copies])
    m, k = (size if x is None else int(x[-1]) for size, x in zip((args.m, args.k), indices, strict=False))
    echoed = ("m", "n", "k", "batch", "dtype", "layout_a", "layout_b", "layout_out", "activation", "gather")
    return {
        "device": options.device_name(gpu),
        **{name: getattr(args, name) for name in echoed},
        **{f"dtype_{x}": kind.dtype for x, kind in zip("ab", kinds, strict=True)},
        **{name: getattr(args, name) for name in ("block_a", "block_b", "block_out", "zero_point_a", "zero_point_b")},
        "pack_b": args.pack_b,
        "groups": indices.groups,
        "ragged": None if indices.groups is None else "k" if indices.offsets is None else "m",
        "bias": bias is not None,
        "batch_invariant": args.batch_invariant,
        "out_dtype": out_dtype,
        "configs": [step.config for step in first.work().explain("").steps],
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
    operands = " times ".join(dict.fromkeys(str(quantized.Described.of(args, x)) for x in "ab"))
    result = quantized.Described(report["out_dtype"], args.block_out, has_zero_point=False)
    print(f"problem  {batch}M={args.m} N={args.n} K={args.k}{groups}{gather}, {operands} to {result}")
    print(f"plan     {', '.join(report['configs'])} on {report['device']}")
    print(f"check    passed: the largest error is {report['error_over_bound']:.2f} of its bound")
    print(f"speed    {report['seconds'] * 1e6:.1f} us, {report['tflops']:.4g} TFLOP/s, {report['gbps']:.4g} GB/s")
