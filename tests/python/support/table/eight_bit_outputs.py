"""Cases about 8-bit tensors in an epilogue: inputs, outputs, and quantized outputs."""

import numpy as np

from support.case import BF16, FP32, PADDED, ROW_MAJOR, SHIFTED, SPREAD, Output, Tensor
from support.ranges import E4M3, E5M2, INT8
from support.table.common import operands, ragged_k, ragged_rows
from support.table.eight_bit import (
    BYTE_COLUMNS,
    BYTE_ROWS,
    GROUPS,
    SHORT_NAMES,
    WIDE_TILE,
    a_of,
    b_of,
    by_block,
    by_line,
    case,
    integers,
    ragged,
)

SIZES = (200, 272, 72)
IN_BLOCKS = f"quantize({{}}, '{E4M3}', block=(1, 128))"
BYTES = (Output(E4M3, BYTE_ROWS),)


def inputs_and_outputs():
    types = (E4M3, E5M2, INT8)
    for path, layout in {"staged": BYTE_ROWS, "transposed": BYTE_COLUMNS, "direct": SHIFTED}.items():
        fields = {"outputs": tuple(Output(dtype, layout) for dtype in types), "data": "normal"}
        source = "return 200 * acc, 30000 * acc, 70 * acc"
        stores = case(f"out-{path}", "stores round to nearest and saturate", SIZES, epilogue=source, **fields)
        yield stores
        ties = {"epilogue": "return acc, acc, 8 * acc", "data": "exact", "long_on_gpu": True}
        yield stores.variant("ties", why="many values are ties", **ties)
        yield stores.variant("odd", why="rows end inside a pair of bytes", mnk=(131, 77, 72), long_on_gpu=True)
        inputs = {name: Tensor("m, n", dtype, layout) for name, dtype in zip("xyz", types, strict=True)}
        fields = {"epilogue": "return acc + x, y + z // 2", "inputs": inputs, "outputs": (Output(FP32),) * 2}
        yield case(f"in-{path}", "int8 is an integer", SIZES, **fields, data="normal")
    vectors = {"x": Tensor("n", E4M3), "y": Tensor("m, 1", INT8), "z": Tensor("", E5M2)}
    yield case("in-vectors", "vectors of bytes", SIZES, epilogue="return acc * x + y - z", inputs=vectors)
    fields = {"inputs": {"c": Tensor("m, n", E4M3, BYTE_ROWS)}, "outputs": (Output(E4M3, into="c"),)}
    yield case("in-place", "one tensor in both directions", SIZES, epilogue="return acc + c", **fields, rare=True)
    residuals = {"c": a_of(shape="m, n").in_blocks((1, 128)), "d": a_of(INT8, "m, n").scaled("m, 1").shifted_by("m, 1")}
    yield case("in-quantized", "an input's real values", SIZES, epilogue="return acc + c - d", inputs=residuals)
    source = f"return cast(acc, '{E4M3}') + cast(acc, '{E5M2}') + cast(8 * acc, 'int8') // 2"
    yield case("casts", "a cast really rounds", SIZES, epilogue=source, rare=True)
    for split in ("halves", "pairs"):
        fields = {"inputs": {"z": Tensor("m, 2 * n", E5M2, BYTE_ROWS)}, "outputs": BYTES, "rare": split == "halves"}
        source = f"p, q = {split}(z)\nreturn join_{split}(acc * p, acc + q)"
        yield case(f"wide-{split}", "two lanes of bytes", SIZES, epilogue=source, **fields)
    for allocated in (False, True):
        fields = {**ragged_rows(GROUPS, 272, unused=9), "outputs": (Output(E4M3, BYTE_ROWS, allocated=allocated),)}
        why = "stores of bytes stop at a group's end"
        name = "out-ragged-allocated" if allocated else "out-ragged"
        yield case(name, why, epilogue=f"return cast(acc, '{E4M3}')", **fields, rare=allocated)


def given_scales():
    source = f"z = acc + bias\nreturn quantize(z, '{E4M3}', scale=s), absmax(z, initial=seen)"
    inputs = {"bias": Tensor("n"), "s": Tensor("", FP32, values=0.013), "seen": Tensor("", FP32, values=1)}
    fields = {"epilogue": source, "inputs": inputs, "outputs": (*BYTES, Output(FP32, into="seen"))}
    delayed = case("given-running", "a running maximum gives the next step's scale", **by_line(), **fields)
    yield delayed
    yield delayed.variant("kept", inputs=inputs | {"seen": Tensor("", FP32, values=1000)})
    rows = {"s": Tensor("m, 1", FP32, values=np.linspace(0.01, 0.1, SIZES[0])[:, None])}
    fields = {"inputs": rows, "outputs": (Output(INT8, allocated=True),)}
    yield case("given-int8", "a true quotient", SIZES, epilogue="return quantize(acc, 'int8', scale=s)", **fields)
    fields = {"epilogue": f"return quantize(acc, '{E5M2}', scale=0.3)", "outputs": (Output(E5M2, allocated=True),)}
    yield case("given-constant", "the scale is a constant", SIZES, **fields, rare=True)
    blocks = {"s": Tensor("2, 3", FP32, values=[[0.1, 0.02, 0.3], [0.04, 0.5, 0.006]])}
    source = f"return quantize(acc, '{E4M3}', scale=s, block=(128, 128))"
    yield case(
        "given-blocks", "a scale for each block", SIZES, epilogue=source, inputs=blocks, outputs=BYTES, rare=True
    )


def fused_quantization():
    """Each of these is one launch on a GPU, apart from a schedule's and those that fold a reduction."""
    base = case("fused", "blocks of 1 x 128, the last short", SIZES, epilogue=f"return {IN_BLOCKS.format('acc')}")
    base = base.variant("plain", outputs=BYTES)
    yield base
    for mnk in ((1, 128, 72), (257, 384, 72), (131, 16, 72), (131, 141, 72)):
        yield base.variant("x".join(map(str, mnk)), mnk=mnk, long_on_gpu=mnk[1] <= 128)
    yield base.variant("normal", data="normal")
    yield base.variant("zeros", why="a block of zeros has the least scale", a=Tensor("m, k", layout=PADDED, values=0))
    yield base.variant("row-major", why="the scales' other order", outputs=(Output(E4M3, scales_layout=ROW_MAJOR),))
    yield base.variant("direct", why="no tensor is aligned", outputs=(Output(E4M3, SHIFTED, scales_layout=SPREAD),))
    yield base.variant(
        "planned", **by_block(), config=None, outputs=(Output(E4M3, allocated=True),), mnk=(200, 272, 304)
    )
    yield base.variant("wide", why="two blocks in a tile", config=WIDE_TILE, mnk=(200, 656, 72))
    yield base.variant("pingpong", config="hopper-pingpong-128x128-c2x1", runs_on_cpu=False, long_on_gpu=True)
    yield base.variant("tall", **by_line(), config="hopper-coop-256x128-c1x2", mnk=(520, 272, 144), long_on_gpu=True)
    yield base.variant("batch", **operands("3, m, k", "3, k, n"), mnk=(72, 272, 72), long_on_gpu=True)

    bias = np.zeros(SIZES[1])
    bias[130] = np.nan
    source = f"return {IN_BLOCKS.format('acc + where(column() < width, bias, 1000)')}"
    fields = {"epilogue": source, "inputs": {"bias": Tensor("n", values=bias), "width": SIZES[1]}}
    yield base.variant("nan", why="a NaN spoils only its block, and a tile's padding none", **fields)
    for dtype, power_of_two in ((E4M3, True), (INT8, False), (E5M2, False), (INT8, True)):
        source = f"return quantize(acc, '{dtype}', block=(1, 128), power_of_two={power_of_two})"
        fields = {"epilogue": source, "outputs": (Output(dtype, BYTE_ROWS),), **(integers() if dtype == INT8 else {})}
        name = SHORT_NAMES[dtype] + "-power" * power_of_two
        yield base.variant(name, why="each rule", **fields, long_on_gpu=name in ("e5m2", "int8-power"))

    source = f"z = acc + bias\nreturn z, {IN_BLOCKS.format('gelu_tanh(z)')}, absmax(z)"
    fields = {"epilogue": source, "inputs": {"bias": Tensor("n")}, "outputs": (Output(), *BYTES, Output(FP32))}
    yield base.variant("beside", why="beside other outputs", **fields)
    source = f"return {IN_BLOCKS.format('acc')}, quantize(acc - 1, 'int8', block=(1, 128))"
    yield base.variant("two", epilogue=source, outputs=(*BYTES, Output(INT8)), long_on_gpu=True)
    for split in ("halves", "pairs"):
        source = f"return {IN_BLOCKS.format(f'swiglu(*{split}(acc))')}"
        gated = base.variant(split, why="a gated block needs 256 columns", epilogue=source, config=WIDE_TILE)
        yield gated.variant("block", **by_block(), mnk=(136, 544, 304))
        yield gated.variant("bf16", mnk=(136, 544, 72), long_on_gpu=True)
        experts = {**ragged(by_block, n=544, gather=True), "config": f"{WIDE_TILE}-loadgather"}
        yield gated.variant("experts", why="an expert layer's first product", **experts, long_on_gpu=split == "pairs")
    rows = base.variant("ragged", why="unused rows have no scales", **ragged(by_block, unused=140))
    yield rows
    yield rows.variant("allocated", outputs=(Output(E4M3, allocated=True),))


def unfused_quantization():
    """These go through fp32 in the workspace."""
    rules = {
        "tensor": (E4M3, ""),
        "row": (INT8, ", block=(1, -1)"),
        "squares": (E4M3, ", block=(128, 128), power_of_two=True"),
        "zero-row": (INT8, ", block=(1, -1), symmetric=False"),
        "column": (E5M2, ", block=(-1, 1)"),
        "strips": (E4M3, ", block=(128, 1)"),
        "32": (E4M3, ", block=(1, 32)"),
        "odd": (INT8, ", block=(7, 50)"),
        "matrix": (E4M3, ", block=(-1, -1)"),
        "zero-tensor": (INT8, ", symmetric=False"),
    }
    for index, (name, (dtype, rule)) in enumerate(rules.items()):
        fields = {"epilogue": f"return quantize(acc + 1, '{dtype}'{rule})", "outputs": (Output(dtype, BYTE_ROWS),)}
        base = case(f"unfused-{name}", "each layout of scales", SIZES, **fields, rare=index > 3)
        yield base
        allocated = (Output(dtype, allocated=True),)
        batch = {"mnk": (131, 77, 72), **operands("2, m, k", "2, k, n"), "outputs": allocated, "data": "normal"}
        yield base.variant("batch", **batch, long_on_gpu=True)
        rows = base.variant("ragged", why="unused rows are in no block", **ragged_rows(GROUPS, 144, unused=140))
        yield rows.variant("given", long_on_gpu=True)
        yield rows.variant("allocated", outputs=allocated, long_on_gpu=index != 2)
    base = case("unfused", "", SIZES, epilogue=f"return {IN_BLOCKS.format('acc')}", outputs=BYTES, rare=True)
    narrow = {"config": "hopper-coop-128x96-c1x1", "runs_on_cpu": False, "long_on_gpu": False}
    yield base.variant("narrow", why="a block does not fit the tile", **narrow)
    yield base.variant("transposed", why="column-major values", outputs=(Output(E4M3, BYTE_COLUMNS),))
    yield base.variant("empty-k", why="no product runs", mnk=(200, 272, 0), config=None)
    yield base.variant("ragged-k", why="each group is a matrix", **ragged_k(GROUPS, unused=9))
    source = f"return {IN_BLOCKS.format('join_pairs(acc, acc * c)')}"
    fields = {"epilogue": source, "inputs": {"c": Tensor("m, n", BF16)}, "a": a_of(), "b": b_of()}
    yield base.variant("joined", why="a value of two lanes", **fields)
