"""Cases about the MX formats."""

import itertools
from dataclasses import replace

import numpy as np

from support.case import (
    BF16,
    COLUMN_MAJOR,
    FP16,
    FP32,
    PADDED,
    ROW_MAJOR,
    SHIFTED,
    SHIFTED_COLUMNS,
    SPREAD,
    Case,
    Concat,
    Output,
    Tensor,
)
from support.memory import Layout
from support.microscaling import MXFP4, MXFP8, MXFP8_E5M2, STORED_TYPES
from support.ranges import E4M3, E5M2, INT8
from support.table.eight_bit import BYTE_COLUMNS, BYTE_ROWS, GROUPS, IN_FP32, a_of, b_of, per_row
from support.table.features import (
    epilogue_kinds,
    experts,
    formats,
    gated,
    grouped_epilogue_kinds,
    quantizing,
    side_by_side,
)

TILE = "narrow-128x128-c1x1"
WIDE_TILE = "hopper-coop-128x128-c1x1"
# The last block along K or N is short.
SIZES = (136, 272, 304)


def case(name, why, mnk=SIZES, *, rare=False, **fields):
    return Case(
        f"mx-{name}", why, mnk, **{"config": None, "max_sms": 2, "outputs": IN_FP32, "long_on_gpu": rare, **fields}
    )


def along_n(format, shape="k, n"):
    """A weight as a backward pass meets it."""
    return b_of(shape=shape, layout=BYTE_ROWS).in_mx(format, -1)


def tiles():
    for format in ("bf16-mxfp4", "fp16-mxfp8"):
        fields = {"config": "hopper-pingpong-128x192-c2x1", "runs_on_cpu": False, "rare": format != "bf16-mxfp4"}
        yield case(f"copied-{format}", "this tile takes an expanded copy", **formats()[format], **fields)


def pairings():
    for name, given in formats().items():
        if "mx" in name:
            is_rare = "e5m2" in name or name == "fp16-mxfp8"
            exact = case(name, "each format beside each activation", **given, rare=is_rare)
            yield exact
            yield exact.variant("normal", why="the activation keeps its precision", data="normal")
            outputs = (Output(FP16 if name.startswith("fp16") else BF16, allocated=True),)
            fields = {"outputs": outputs, "call": {}, "config": None, "long_on_gpu": name != "bf16-mxfp4"}
            yield exact.variant("default", why="the default output type, and the planner's config", **fields)
    mxfp4, a = b_of().in_mx(MXFP4, -2), a_of()
    pairs = {
        "fp8-plain": (a, mxfp4),
        "fp8-tensor": (a_of(E5M2).scaled(""), mxfp4),
        "fp8-block": (a.in_blocks((1, 128)), mxfp4),
        "int8": (per_row(a_of(INT8)), mxfp4),
        "fp32": (a_of(FP32), mxfp4),
        "mxfp4-mxfp4": (a.in_mx(MXFP4, -1), mxfp4),
        "mxfp8-mxfp8": (a.in_mx(MXFP8_E5M2, -1), b_of().in_mx(MXFP8, -2)),
        "left-bf16": (a.in_mx(MXFP4, -1), b_of(BF16)),
        "left-fp16": (a.in_mx(MXFP8, -1), b_of(FP16)),
        "left-fp8": (a.in_mx(MXFP8, -1), b_of().in_blocks((128, 128))),
        "left-along-m": (a_of(layout=BYTE_COLUMNS).in_mx(MXFP4, -2), b_of(BF16)),
        **{f"along-n-{format}": (a_of(BF16), along_n(format)) for format in STORED_TYPES},
        "along-n-fp16": (a_of(FP16), along_n(MXFP4)),
    }
    for name, (a, b) in pairs.items():
        fields = {"rare": name not in ("left-bf16", "along-n-mxfp4")}
        yield case(f"pair-{name}", "either operand, with blocks along either axis", a=a, b=b, **fields)


def sizes_and_layouts():
    for format in (MXFP4, MXFP8):
        base = case(f"size-{format}", "the caller pads nothing", **formats()[f"bf16-{format}"])
        shapes = [(1, 272, 2880), (5, 129, 258), (257, 1, 34), (40, 136, 2), (40, 136, 32), (40, 136, 96)]
        for mnk in shapes + [(40, 136, 33)] * (format == MXFP8):
            yield base.variant("x".join(map(str, mnk)), mnk=mnk, long_on_gpu=mnk[1] % 2 == 1 and format != MXFP4)
        yield base.variant("empty-k", mnk=(40, 136, 0), config=None, long_on_gpu=True)
        yield base.variant("empty-m", mnk=(0, 136, 64), config=None)
        yield base.variant("along-n", mnk=(40, 34, 131), b=along_n(format), long_on_gpu=True)
        yield base.variant("transposed", outputs=(Output(layout=COLUMN_MAJOR),), long_on_gpu=True)
        layouts = {
            "unpadded": (COLUMN_MAJOR, COLUMN_MAJOR),
            "shifted-scales": (BYTE_COLUMNS, SHIFTED_COLUMNS),
            "packed-scales": (BYTE_COLUMNS, BYTE_COLUMNS),
            "shifted": (SHIFTED_COLUMNS, COLUMN_MAJOR),
            "scales-across": (BYTE_COLUMNS, ROW_MAJOR),
            "across": (BYTE_ROWS, SHIFTED),
            "spread": (SPREAD, Layout(step=3, column_major=True)),
            "flipped": (Layout(flipped=(-2,), column_major=True), Layout(flipped=(-1, -2))),
            "repeated": (BYTE_COLUMNS, Layout(repeated=(-2,))),
        }
        for index, (name, (values, scales)) in enumerate(layouts.items()):
            fields = {"b": b_of(layout=values).in_mx(format, -2, scales), "long_on_gpu": format != MXFP4 or index > 3}
            yield base.variant(name, why="any strides and alignment", mnk=(72, 141, 270), **fields)
        for name, shapes in {"batch": ("3, m, k", "3, k, n"), "crossed": ("2, 1, m, k", "3, k, n")}.items():
            given = formats(*shapes)[f"bf16-{format}"]
            yield base.variant(name, mnk=(40, 72, 96), **given, long_on_gpu=(format, name) != (MXFP4, "batch"))


def groups_and_gates():
    for format in ("bf16-mxfp4", "fp16-mxfp8", "fp8-mxfp4", "mxfp8-mxfp4", "bf16-int8"):
        why = "idle experts and unused rows have NaN scales"
        base = case(f"ragged-{format}", why, **experts(format, GROUPS, 136, 160), rare=format != "bf16-mxfp4")
        yield base.variant("static", config=f"{TILE}-static")
        yield base.variant("planned", config=None, runs_on_cpu=False)
        for way in ("loadgather", "copygather"):
            gathered = experts(format, GROUPS, 136, 160, gather="int32")
            yield base.variant(way, **gathered, config=f"{TILE}-static-{way}", runs_on_cpu=way == "loadgather")
    backward = experts("bf16", GROUPS, 144, 136) | {"b": along_n(MXFP4, "e, k, n")}
    yield case("ragged-along-n", "an input's gradient through experts", **backward)
    for split in ("halves", "pairs"):
        layer = experts("bf16-mxfp4", (*GROUPS, 530), 400, 160, gather="int32")
        yield case(
            f"layer-{split}", "an expert layer's first product", **layer | grouped_epilogue_kinds()[f"group-{split}"]
        )
    for format, split in itertools.product((MXFP4, MXFP8), ("halves", "pairs")):
        why = "the second half starts inside a block, and at an odd element"
        fields = {"b": along_n(format), **gated(split), "rare": (format, split) != (MXFP4, "halves")}
        yield case(f"along-n-{format}-{split}", why, (72, 202, 72), **fields)
        yield case(f"along-n-{format}-{split}-aligned", "whole blocks", (72, 320, 72), **fields | {"rare": True})
    for format in ("bf16-mxfp4", "bf16-mxfp8"):
        fields = {"a": a_of(BF16), "b": side_by_side(format), **gated("halves"), "rare": format != "bf16-mxfp4"}
        yield case(f"concat-{format}", "each part has its scales", (72, 400, 304), **fields)
        yield case(f"concat-{format}-unequal", "parts meet in a tile", b=side_by_side(format, "72"), rare=True)
    parts = Concat(along_n(MXFP4, "k, 96"), along_n(MXFP4, "k, n - 96"), -1)
    yield case("concat-along-n", "each part's blocks start anew", b=parts, rare=True)
    for name, fields in epilogue_kinds((72, 296, 96)).items():
        fields = {"outputs": (Output(),), **formats()["bf16-mxfp4"], **fields}
        yield case(f"epilogue-{name}", "each kind of epilogue", **fields, rare=True)


def outputs():
    base = case("out", "blocks of 32, the last short", (200, 272, 72), **quantizing(f"'{MXFP8}'"), config=WIDE_TILE)
    yield base
    yield base.variant("normal", data="normal")
    yield base.variant("odd", mnk=(131, 141, 72))
    yield base.variant("zeros", why="a block of zeros has the byte 0", a=Tensor("m, k", layout=PADDED, values=0))
    yield base.variant("allocated", outputs=(Output(E4M3, allocated=True),), config=None, long_on_gpu=True)
    yield base.variant("row-major", outputs=(Output(E4M3, BYTE_ROWS, scales_layout=ROW_MAJOR),))
    yield base.variant("direct", outputs=(Output(E4M3, SHIFTED, scales_layout=SPREAD),), long_on_gpu=True)
    yield base.variant("transposed", outputs=(Output(E4M3, BYTE_COLUMNS),), long_on_gpu=True)
    yield base.variant("narrow", config="hopper-coop-128x48-c1x1", runs_on_cpu=False, long_on_gpu=True)
    yield base.variant("e5m2", **quantizing(f"'{MXFP8_E5M2}'", E5M2), long_on_gpu=True)
    bias = np.zeros(272)
    bias[[40, 130]] = np.inf, np.nan
    fields = {**quantizing(f"'{MXFP8}'", value="acc + bias"), "inputs": {"bias": Tensor("n", values=bias)}}
    yield base.variant("nan", why="an infinity or a NaN spoils only its block", **fields)
    for split in ("halves", "pairs"):
        fields = {**quantizing(f"'{MXFP8}'", value=f"swiglu(*{split}(acc))"), "config": f"{TILE}-static"}
        layer = base.variant(split, why="an expert layer's first product", **fields, long_on_gpu=split == "halves")
        layer = replace(layer, **experts("bf16-mxfp4", GROUPS, 400, 96, unused=140))
        yield layer
        yield layer.variant("allocated", outputs=(Output(E4M3, allocated=True),), long_on_gpu=True)
