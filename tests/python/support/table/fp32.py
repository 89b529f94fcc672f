"""Cases about float32 operands, in both precisions. Their data are normal, so that every bit of an operand counts."""

import itertools
from dataclasses import replace

from support.architectures import SMALL_TILES, TILES
from support.case import COLUMN_MAJOR, FP32, PADDED_COLUMNS, ROW_MAJOR, SHIFTED, SHIFTED_COLUMNS, SPREAD, Case, Output
from support.microscaling import MXFP4
from support.ranges import E4M3, INT8
from support.table.common import MAJORS, operands, ragged_k, ragged_rows, stacked, three_by_three_tiles
from support.table.eight_bit import IN_FP32, a_of, b_of, per_column, per_row
from support.table.features import epilogue_kinds
from support.table.portable import past_two_tiles
from support.table.ragged import FEW

PRECISIONS = ("default", "fast")
SIZES = (136, 144, 200)


def case(precision, name, why, *, rare=False, **fields):
    defaults = {"mnk": SIZES, **operands(dtype=FP32), "outputs": IN_FP32, "data": "normal", "max_sms": 2}
    # The CPU has one way to multiply float32.
    defaults |= {"precision": precision, "long_on_gpu": rare, "runs_on_cpu": precision == "default"}
    return Case(f"fp32-{precision}-{name}", why, **defaults | fields)


def layouts_and_sizes():
    for precision in PRECISIONS:
        for majors in MAJORS:
            base = case(precision, majors, "each pair of majors", **operands(majors=majors, dtype=FP32))
            yield base
            yield base.variant("integers", why="small integers are exact", data="exact")
            yield base.variant("odd", why="every size ends inside 16 bytes", mnk=(131, 141, 77))
        for k in (1, 3, 5, 8, 9, 31, 33, 1100):
            data = "exact" if k > 1000 else "normal"
            yield case(precision, f"k{k}", "K ends inside an instruction or a step", mnk=(136, 144, k), data=data)
        yield case(precision, "one-row", "as in decoding", mnk=(1, 264, 200), max_sms=None)
        layouts = {"dense": (ROW_MAJOR, COLUMN_MAJOR), "shifted": (SHIFTED_COLUMNS, SHIFTED), "spread": (SPREAD,) * 2}
        for name, (left, right) in layouts.items():
            given = {"a": a_of(FP32, layout=left), "b": b_of(FP32, layout=right), "mnk": (131, 141, 77)}
            yield case(precision, name, "both operands are copied", **given, rare=name == "spread")
        yield case(precision, "transposed", "a column-major output", outputs=(Output(FP32, PADDED_COLUMNS),))
        yield case(precision, "allocated", "the default type", outputs=(Output(FP32, allocated=True),), call={})
        batch = operands("2, 1, m, k", "3, k, n", dtype=FP32)
        yield case(precision, "batch", "batch axes that broadcast", mnk=(72, 80, 72), **batch)
        parts = stacked(77)
        parts = replace(parts, first=replace(parts.first, dtype=FP32), second=replace(parts.second, dtype=FP32))
        yield case(precision, "concat-k", "the parts meet inside an instruction", b=parts)
        yield case(precision, "split", "partial sums", config="split3", max_sms=None, runs_on_cpu=False)


def tiles():
    for precision, (i, tile) in itertools.product(PRECISIONS, enumerate(TILES)):
        for j, majors in enumerate(("kk", "mn") if precision == "fast" or tile in SMALL_TILES else ()):
            fields = {"mnk": past_two_tiles(tile, 104), **operands(majors=majors, dtype=FP32), "runs_on_cpu": False}
            fields |= {"config": f"portable-{tile}", "rare": i % 3 != j}
            yield case(precision, f"portable-{tile}-{majors}", "each tile that holds its sums", **fields)
    for i, tile in enumerate(
        ("coop-128x256-c2x1", "pingpong-64x64-c1x1", "coop-256x128-c1x2", "pingpong-128x192-c2x1")
    ):
        config = f"hopper-{tile}"
        yield case("fast", tile, "wgmma in tf32", mnk=three_by_three_tiles(config), config=config, rare=i > 1)


def in_registers():
    """At these sizes the planner would often choose `thin`."""
    for warps, m in ((1, 1), (2, 5), (4, 8), (8, 9), (8, 37)):
        options = {"config": f"thin-16x32-w{warps}", "runs_on_cpu": False, **operands(majors="kk", dtype=FP32)}
        yield case("default", f"thin-w{warps}-m{m}", "plain multiply-adds", mnk=(m, 75, 1100), **options)

    def held(name, why, tile="coop-128x128-c2x1", precision="default", **fields):
        return case(precision, f"held-{name}", why, **{"config": f"hopper-{tile}", "runs_on_cpu": False, **fields})

    tiles = ("coop-128x128-c2x1", "coop-128x96-c1x2", "coop-128x16-c1x1", "pingpong-64x64-c1x1", "coop-256x64-c2x1")
    for (i, tile), (j, majors) in itertools.product(enumerate(tiles), enumerate(MAJORS)):
        fields = {"mnk": (264, 200, 77), **operands(majors=majors, dtype=FP32), "rare": i > 0 and i % 4 != j}
        yield held(f"{tile}-{majors}", "terms in each pair of majors", tile, **fields)
    for tile in ("coop-128x256-c2x1", "coop-256x128-c1x2", "pingpong-64x64-c1x1"):
        yield held(
            tile, "tf32 with no copy of 'a'", tile, "fast", mnk=(264, 200, 77), **operands(majors="mk", dtype=FP32)
        )
    for mnk in ((1, 264, 200), (9, 520, 33), (520, 9, 31), (300, 300, 1)):
        yield held("x".join(map(str, mnk)), "the larger operand is the kernel's 'a'", mnk=mnk)
    spread = {"a": a_of(FP32, layout=SPREAD), "b": b_of(FP32, layout=SPREAD)}
    yield held("spread", "terms are made from any strides", **spread)
    yield held("batch", "batch axes that broadcast", mnk=(72, 80, 72), **operands("2, 1, m, k", "3, k, n", dtype=FP32))
    parts = stacked(77)
    parts = replace(parts, first=replace(parts.first, dtype=FP32), second=replace(parts.second, dtype=FP32))
    yield held("concat-k", "each segment has its terms", b=parts)
    for suffix in ("split3", "kcluster-split3"):
        yield held(suffix, "partial sums", f"coop-128x128-c1x1-{suffix}", max_sms=None)
    for (axis, make), gather in itertools.product({"rows": ragged_rows, "k": ragged_k}.items(), (None, "int32")):
        given = make((*FEW, 16, 17, 32, 33, 48), unused=9, dtype=FP32, gather=gather)
        yield held(
            f"ragged-{axis}-{gather}", "groups end anywhere in a step", **given, nan_groups=() if gather else (3,)
        )
    for name, fields in epilogue_kinds((72, 296, 40)).items():
        fields = {"outputs": (Output(),), "data": "exact", **fields}
        is_rare = name not in ("linear", "halves", "pairs", "reduce", "quantize-blocks")
        yield held(f"epilogue-{name}", "each kind of epilogue", **fields, rare=is_rare)


def groups_and_gathers():
    for precision, (axis, make) in itertools.product(PRECISIONS, {"rows": ragged_rows, "k": ragged_k}.items()):
        for majors in MAJORS:
            given = make(FEW, unused=9, majors=majors, dtype=FP32)
            fields = {**given, "nan_groups": (3,), "rare": majors in ("kn", "mk")}
            yield case(precision, f"ragged-{axis}-{majors}", "groups start at any element", **fields)
        for way in ("loadgather", "copygather"):
            fields = {**make(FEW, unused=9, dtype=FP32, gather="int32"), "config": way, "runs_on_cpu": False}
            yield case(precision, f"ragged-{axis}-{way}", "indices repeat, or are out of range", **fields)
        fields = {**make(FEW, unused=9, dtype=FP32), "config": "split2", "runs_on_cpu": False}
        yield case(precision, f"ragged-{axis}-split", "each group has its partials", **fields, rare=True)


def beside_narrow_operands():
    x, w = a_of(FP32), b_of(FP32)
    pairs = {
        "int8-column": (x, per_column(b_of(INT8))),
        "fp8-block": (x, b_of(E4M3).in_blocks((128, 128))),
        "mxfp4": (x, b_of().in_mx(MXFP4, -2)),
        "left-fp8": (per_row(a_of(E4M3)), w),
        "zero-points": (x, per_column(b_of(INT8)).shifted_by("1, n")),
    }
    for precision, (index, (name, (a, b))) in itertools.product(PRECISIONS, enumerate(pairs.items())):
        # Where the model cannot tell which numbers are rounded to tf32, only exact data give a narrow range.
        data = "exact" if precision == "fast" and name != "mxfp4" else "normal"
        fields = {"mnk": (72, 144, 160), "a": a, "b": b, "data": data, "rare": index > (2 if data == "normal" else 0)}
        yield case(precision, name, "the narrow operand is widened", **fields)


def epilogues():
    usual = {"default": ("linear", "halves", "pairs", "reduce"), "fast": ("halves", "pairs", "in-place")}
    for precision, (name, fields) in itertools.product(PRECISIONS, epilogue_kinds((72, 296, 40)).items()):
        fields = {"outputs": (Output(),), "data": "exact", **fields, "rare": name not in usual[precision]}
        yield case(precision, f"epilogue-{name}", "each kind of epilogue", **fields)
