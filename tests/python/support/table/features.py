"""Each format of operands and each kind of epilogue, for the kernels that must serve all of them."""

from dataclasses import replace

from support.case import (
    BF16,
    FP16,
    FP32,
    PADDED,
    PADDED_COLUMNS,
    SHIFTED,
    SPREAD,
    Concat,
    Output,
    Tensor,
    offsets_of,
)
from support.microscaling import MXFP4, MXFP8, MXFP8_E5M2
from support.ranges import E4M3, E5M2, INT8
from support.table.common import (
    LINEAR,
    OTHER_REDUCERS,
    SEED,
    SWIGLU,
    SWIGLU_BACKWARD,
    linear_inputs,
    reducing,
)
from support.table.eight_bit import BYTE_ROWS, a_of, b_of, by_block, by_line, by_strip, per_column, per_row

TWO = (Output(layout=PADDED),) * 2


def formats(a="m, k", b="k, n"):
    """A case's operands, K-major and aligned, by the name of their format."""
    bf16, fp16, fp8, int8 = (a_of(dtype, a) for dtype in (BF16, FP16, E4M3, INT8))
    w8, w_int8 = b_of(E4M3, b), b_of(INT8, b)
    mxfp4, mxfp8, mxfp8_e5m2 = (w8.in_mx(name, -2) for name in (MXFP4, MXFP8, MXFP8_E5M2))
    pairs = {
        "bf16": (bf16, b_of(BF16, b)),
        "fp16": (fp16, b_of(FP16, b)),
        "fp8-line": by_line(fp8, w8).values(),
        "fp8-block": by_block(fp8, w8).values(),
        "fp8-strip": by_strip(fp8, w8).values(),
        "e5m2": (a_of(E5M2, a), w8),
        "int8": by_line(int8, w_int8).values(),
        "int8-block": by_block(int8, w_int8).values(),
        "bf16-fp8": (bf16, per_column(w8)),
        "bf16-fp8-block": (bf16, w8.in_blocks((128, 128))),
        "bf16-e5m2": (bf16, b_of(E5M2, b)),
        "bf16-int8": (bf16, per_column(w_int8)),
        "fp16-fp8": (fp16, per_column(w8)),
        "fp16-int8": (fp16, per_column(w_int8)),
        "bf16-mxfp4": (bf16, mxfp4),
        "fp16-mxfp4": (fp16, mxfp4),
        "bf16-mxfp8": (bf16, mxfp8),
        "fp16-mxfp8": (fp16, mxfp8),
        "bf16-mxfp8-e5m2": (bf16, mxfp8_e5m2),
        "fp16-mxfp8-e5m2": (fp16, mxfp8_e5m2),
        "fp8-mxfp4": (per_row(fp8), mxfp4),
        "mxfp8-mxfp4": (fp8.in_mx(MXFP8, -1), mxfp4),
    }
    return {name: dict(zip("ab", pair, strict=True)) for name, pair in pairs.items()}


def experts(format, lengths, n, k, *, unused=9, gather=None):
    """The fields of a case with ragged rows. `gather` is the type of its indices."""
    given = formats("m // 2 + 3, k" if gather else "m, k", "e, k, n")[format]
    indices = {"offsets": offsets_of(lengths), "gather": gather and Tensor("m", gather)}
    return {"mnk": (sum(lengths) + unused, n, k), **given, **indices}


def gated(split, bias=None):
    return {"epilogue": SWIGLU.format(split=split), "inputs": {"bias": bias or Tensor("n")}, "outputs": TWO}


def side_by_side(format, first="n // 2", batch=""):
    parts = (formats(b=f"{batch}k, {width}")[format]["b"] for width in (first, f"n - ({first})"))
    return Concat(*parts, -1)


def quantizing(rule, dtype=E4M3, value="acc"):
    return {"epilogue": f"return quantize({value}, {rule})", "outputs": (Output(dtype, BYTE_ROWS),)}


def epilogue_kinds(mnk):
    """The fields of a case, by the kind of its epilogue. N must be a multiple of 4."""
    linear = {"epilogue": LINEAR, "inputs": linear_inputs(PADDED), "outputs": TWO}
    transposed = {"inputs": linear_inputs(PADDED_COLUMNS), "outputs": (Output(layout=PADDED_COLUMNS),) * 2}
    in_place = {"inputs": {"c": Tensor("m, n", FP32)}, "outputs": (Output(FP32, into="c"),)}
    backward = {"inputs": {"z": Tensor("m, 2 * n")}, "outputs": TWO}
    running = {"inputs": {"total": Tensor("n", FP32, SPREAD)}, "outputs": (Output(FP32, into="total"),)}
    narrow_sums = "p, q = halves(acc)\nv = p - 2 * q + 3\nreturn sum(v, axis=-1), sum(v, axis=-2), amax(acc, axis=-1)"
    kinds = {
        "linear": linear,
        "transposed": linear | transposed,
        "direct": linear | {"inputs": linear_inputs(SHIFTED), "outputs": (Output(FP16, SHIFTED), Output(FP32, SPREAD))},
        "in-place": {"epilogue": "return acc + 2 * c + row() - column() % 5", **in_place},
        "halves": gated("halves"),
        "pairs": gated("pairs"),
        "quads": {"epilogue": "p, q, r, s = pairs(acc, 4)\nreturn p - q + r * s"},
        "backward-halves": {"epilogue": SWIGLU_BACKWARD.format(split="halves"), **backward},
        "backward-pairs": {"epilogue": SWIGLU_BACKWARD.format(split="pairs"), **backward},
        "reduce": reducing(mnk),
        "reduce-others": reducing(mnk, OTHER_REDUCERS),
        "reduce-halves": {"epilogue": narrow_sums, "outputs": (Output(FP32),) * 3},
        "reduce-running": {"epilogue": "return sum(acc + 3, axis=-2, initial=total)", **running},
        "rounding": {"epilogue": f"return cast(acc / 3, '{BF16}', rounding='stochastic', seed={SEED})"},
        "quantize-given": quantizing(f"'{E4M3}', scale=0.03"),
        "quantize-blocks": quantizing(f"'{E4M3}', block=(1, 128)"),
        "quantize-rows": quantizing(f"'{INT8}', block=(1, -1)", INT8),
        "quantize-mx": quantizing(f"'{MXFP8}'"),
    }
    kinds["quantize-given"]["outputs"] = (Output(E4M3, allocated=True),)
    return {name: {"mnk": mnk, **fields} for name, fields in kinds.items()}


def grouped_epilogue_kinds():
    """The same for the epilogues that know of groups."""
    inputs = {"scale": Tensor("e", FP32, SPREAD), "bias": Tensor("e, n")}
    inputs = {name: replace(tensor, per_group=True) for name, tensor in inputs.items()}
    sums = "v = acc + 3\nreturn sum(v, axis=-2, per_group=True), amax(v - 99, per_group=True), sum(v, axis=-1), sum(v)"
    return {
        "per-group": {"epilogue": "return acc * scale + bias + row()", "inputs": inputs, "outputs": (Output(FP32),)},
        "group-sums": {"epilogue": sums, "outputs": (Output(FP32),) * 4},
        "group-pairs": gated("pairs", inputs["bias"]),
        "group-halves": gated("halves", inputs["bias"]),
    }
