"""Cases for Hopper's kernel of narrow weights."""

import itertools
from dataclasses import replace

from support.case import BF16, FP16, FP32, Case, Concat, Output, Tensor
from support.memory import Layout
from support.microscaling import MXFP4, MXFP8
from support.ranges import INT8
from support.table.eight_bit import BYTE_ROWS, IN_FP32, a_of, b_of
from support.table.features import epilogue_kinds, experts, formats, gated, grouped_epilogue_kinds, side_by_side

FEW, MANY, JOINED = "narrow-16x128-c1x1", "narrow-256x128-c1x2", "narrow-32x64-c1x1-kcluster-g2-split3"
PROMOTING = "narrow-128x128-c1x2"
GROUPS = (1, 0, 0, 17, 8, 3, 0, 300, 16, 0, 70)


def case(name, why, mnk=(37, 288, 1184), *, rare=False, **fields):
    """By default the last tile, block and k step are short."""
    defaults = {"config": FEW, "outputs": IN_FP32, "long_on_gpu": rare, "runs_on_cpu": False}
    return Case(f"narrow-{name}", why, mnk, **defaults | fields)


def weight_only(*shapes):
    return {name: given for name, given in formats(*shapes).items() if name.startswith(("bf16-", "fp16-"))}


def formats_and_majors():
    for name, given in weight_only().items():
        base = case(name, "each format", **given)
        yield base.variant("exact", max_sms=2)
        yield base.variant("normal", why="every bit counts", mnk=(300, 288, 416), config=PROMOTING, data="normal")
    tallest = {"mnk": (300, 288, 416), "config": "narrow-160x128-c1x2", "data": "normal"}
    yield case("tallest-promoting", "no weight is rounded", **tallest, **formats()["bf16-fp8-block"])
    by_rows, in_blocks = b_of(layout=BYTE_ROWS), a_of().in_blocks((1, 128))
    pairs = {
        "across-mxfp4": (a_of(BF16), by_rows.in_mx(MXFP4, -1)),
        "across-mxfp8": (a_of(BF16), by_rows.in_mx(MXFP8, -1)),
        "across-fp16": (a_of(FP16), by_rows.in_mx(MXFP4, -1)),
        "across-blocks": (a_of(BF16), by_rows.in_blocks((128, 128))),
        "across-groups": (a_of(BF16), b_of(INT8, layout=BYTE_ROWS).in_blocks((32, 1), BF16)),
        "across-each-k": (a_of(FP16), by_rows.scaled("k, 1")),
        "each-k": (a_of(BF16), b_of().scaled("k, 1")),
        "groups-32": (a_of(FP16), b_of(INT8).in_blocks((32, 1), FP16)),
        "groups-48": (a_of(BF16), b_of(INT8).in_blocks((48, 1), "float64")),
        "groups-64": (a_of(BF16), b_of(INT8).in_blocks((64, 1), BF16)),
        "row-scales": (in_blocks, b_of().in_mx(MXFP4, -2)),
        "strided-scales": (a_of(BF16), b_of().in_mx(MXFP4, -2, Layout(step=3, offset=1))),
        "joined-along-k": (a_of(BF16), Concat(b_of(shape="304, n"), b_of(shape="k - 304, n"), -2)),
    }
    for name, (a, b) in pairs.items():
        base = case(name, "each way in which weights and scales lie", a=a, b=b, max_sms=2)
        yield base
        yield base.variant("tall", mnk=(200, 288, 416), config=PROMOTING, data="normal", long_on_gpu=True)


def tiles_and_splits():
    given = formats()["bf16-mxfp4"]
    tiles = ("8x64-c1x1", "48x192-c1x1", "64x256-c1x1", "96x128-c1x2-k64-s3", "192x128-c1x1-static", "256x128-c1x2")
    for index, tile in enumerate(tiles):
        why = "each block takes several tiles, and the ring wraps"
        base = case(tile, why, (600, 800, 1184), **given, config=f"narrow-{tile}", rare=index in (1, 4))
        yield replace(base, max_sms=4)
    for m in (1, 31, 33, 64, 65, 129, 161, 193, 225, 257, 400):
        yield case(f"height-{m}", "a tile multiplies only the rows that it has", (m, 136, 160), **given, config=MANY)
    for mnk in ((3, 1, 32), (5, 33, 2), (16, 31, 2880), (2, 70000, 32)):
        yield case("x".join(map(str, mnk)), "rows, columns and k end inside a tile", mnk, **given)
    splits = (
        JOINED,
        "narrow-128x64-c1x1-kcluster-split8",
        f"{FEW}-split3",
        f"{FEW}-split10",
        f"{MANY}-split2",
        "narrow-16x64-c1x1-kcluster-g2-split2",
        "narrow-64x64-c1x1-kcluster-g4-k64",
        "narrow-32x64-c1x1-kcluster-g2-t2-split2",
    )
    for config, format in itertools.product(splits, ("bf16-mxfp4", "bf16-fp8-block")):
        if not (config.startswith(MANY) and "block" in format):
            fields = {"config": config, "rare": "block" in format and config != JOINED, **formats()[format]}
            yield case(f"{config[7:]}-{format}", "the parts of K meet in the kernel", (70, 288, 2592), **fields)
    yield case(
        "last-wave", "only the last tiles are split", (16, 640, 2592), **given, config=f"{FEW}-split2", max_sms=3
    )
    for name, shapes in {"both": ("3, m, k", "3, k, n"), "crossed": ("2, 1, m, k", "3, k, n")}.items():
        for config in (FEW, JOINED):
            yield case(f"batch-{name}-{config[7:]}", "batch axes", **formats(*shapes)["bf16-mxfp4"], config=config)
    for config in (
        FEW,
        MANY,
        "narrow-32x128-c1x1-kcluster",
        "narrow-16x64-c1x1-kcluster-g2",
        "narrow-128x128-c1x1-kcluster-t2",
    ):
        fields = {**given, "config": config, "batch_invariant": True}
        yield case(f"invariant-{config[7:]}", "K has fixed parts", (300, 288, 3104), **fields)


def groups_and_gathers():
    for name in ("bf16-mxfp4", "fp16-mxfp4", "bf16-fp8-block", "bf16-int8"):
        why = "empty groups and unused rows are NaN"
        base = case(f"ragged-{name}", why, **experts(name, GROUPS, 136, 608), rare=name != "bf16-mxfp4")
        gathered = experts(name, GROUPS, 136, 608, gather="int32")
        yield replace(base, nan_groups=(4,))
        yield base.variant("tall", config=PROMOTING, max_sms=2)
        yield base.variant("gather", **gathered, max_sms=3)
        yield base.variant("gather-tall", **gathered, config="narrow-128x128-c1x1-static")
        yield base.variant("gather-copied", **gathered, config=PROMOTING)
        yield base.variant("split", config=f"{FEW}-split2")
        yield base.variant("joined", **gathered, config=JOINED)
        yield base.variant("nothing", why="every group is empty", **experts(name, (0, 0, 0), 136, 608))
        yield base.variant("planned", config=None)
    zeroed = {**experts("bf16-mxfp4", GROUPS, 136, 608, unused=70), "outputs": (Output(allocated=True),), "call": {}}
    for config in (FEW, JOINED):
        yield case(f"ragged-allocated-{config[7:]}", "unused rows become zeros", **zeroed, config=config)
    scaled = {
        "a": a_of(shape="90, k").in_blocks((1, 128)),
        "b": b_of().in_mx(MXFP4, -2),
        "gather": Tensor("m", "int64"),
    }
    yield case("gather-row-scales", "scales follow the source row", **scaled)
    yield case(
        "gather-joined",
        "indices with no groups",
        **formats("90, k")["bf16-int8"],
        gather=Tensor("m", "int64"),
        config=JOINED,
    )


def epilogues():
    usual = {FEW: None, MANY: ("linear", "halves", "reduce"), JOINED: ("in-place", "pairs", "reduce")}
    for (name, fields), config in itertools.product(epilogue_kinds((83, 296, 608)).items(), usual):
        fields = {"outputs": (Output(),), **formats()["bf16-mxfp4"], **fields, "config": config}
        yield case(f"{name}-{config[7:]}", "each kind of epilogue", **fields, rare=name not in (usual[config] or name))
    for (name, fields), config in itertools.product(grouped_epilogue_kinds().items(), (FEW, MANY, JOINED)):
        given = experts("bf16-mxfp4", GROUPS, 272, 288, gather="int32" if name == "group-pairs" else None)
        yield case(f"{name}-{config[7:]}", "inputs and sums of each group", **given, **fields, config=config)
    for format in ("bf16-mxfp4", "bf16-fp8-block"):
        fields = {"mnk": (9, 400, 288), **gated("halves")}
        yield case(f"halves-{format}", "the second half starts inside a block", **formats()[format], **fields)
        yield case(f"concat-{format}", "each part has its scales", b=side_by_side(format), **fields)
    quarters = {
        "epilogue": "x, y = halves(acc)\np, q = halves(x)\nr, s = halves(y)\nreturn p - q + r * s",
        "outputs": (Output(FP32),),
    }
    yield case("quarters", "a warp for each panel", (9, 400, 288), **formats()["bf16-mxfp4"], **quarters)
    across = {"b": b_of(layout=BYTE_ROWS).in_mx(MXFP4, -1), **gated("halves")}
    yield case("across-halves", "two warps for each panel", (9, 320, 288), **across)
