"""Cases in which several blocks share a tile's k."""

import itertools
from dataclasses import replace

from support.case import Case, Output, Tensor
from support.table.common import MAJORS, SMALL_TILE, operands, ragged_k, ragged_rows, stacked, three_by_three_tiles
from support.table.eight_bit import GROUPS, IN_FP32, TILE, integers, plain
from support.table.features import epilogue_kinds, experts, formats, gated, grouped_epilogue_kinds, side_by_side

# 17 steps of 64, or 9 of 128, and the last is short.
SIZES = (72, 136, 1056)


def case(name, why, mnk=SIZES, *, rare=False, tile=SMALL_TILE, splits=3, suffix="", **fields):
    defaults = {"outputs": IN_FP32, "long_on_gpu": rare, "runs_on_cpu": False, "max_sms": 4}
    return Case(f"split-{name}", why, mnk, **{"config": f"{tile}-split{splits}{suffix}", **defaults, **fields})


def counts_and_tiles():
    for splits in (1, 2, 3, 7, 16, 17, 18, 256):
        yield case(f"{splits}", "shares that are uneven, and more of them than steps", splits=splits)
    for mnk in ((1, 1, 200), (1, 264, 4104), (131, 77, 333), (8, 40, 8), (8, 40, 65), (8, 40, 0)):
        yield case("x".join(map(str, mnk)), "odd sizes, and a K with nothing to share", mnk, rare=mnk[2] == 0)
    yield case("normal", "partial sums that round", data="normal", splits=5, max_sms=None)
    tiles = ("coop-128x256-c2x1", "coop-256x128-c1x2", "pingpong-128x192-c2x1", "coop-128x128-c2x2")
    for index, tile in enumerate((*tiles, "coop-256x160-c1x1", "pingpong-64x128-c1x2", "pingpong-192x128-c1x1")):
        fields = {"tile": f"hopper-{tile}", "mnk": three_by_three_tiles(f"hopper-{tile}", 456)}
        why = "clusters lie half outside the matrix"
        yield case(tile, why, **fields, rare=index > 1)
        yield case(f"{tile}-dynamic", why, **fields, splits=2, suffix="-dynamic", rare=index != 0)
    yield case("alone", "the planner picks the tile", config="split4", max_sms=None)
    yield case("planned", "few tiles and a long K", (100, 136, 8200), config=None, max_sms=None)


def layouts_and_formats():
    for majors in list(MAJORS)[1:]:
        yield case(majors, "each pair of majors", **operands(majors=majors), rare=majors != "mn")
    batches = {"both": ("3, m, k", "3, k, n"), "crossed": ("2, 1, m, k", "3, k, n"), "a": ("5, m, k", "k, n")}
    batches["four"] = ("2, 1, 2, 1, m, k", "2, 1, 3, k, n")
    for name, shapes in batches.items():
        yield case(
            f"batch-{name}", "each matrix has its partials", (40, 72, 328), **operands(*shapes), rare=name != "both"
        )
    for depth in (8, 328, 384, 1048):
        yield case(f"concat-k-{depth}", "a share crosses from one part to the other", b=stacked(depth))
    for name, given in formats().items():
        is_rare = name not in ("fp8-line", "fp8-block", "int8", "bf16-mxfp4")
        base = case(name, "a share starts at its own scales", **given, tile=TILE, rare=is_rare)
        yield base
        yield base.variant("normal", mnk=(24, 136, 544), data="normal", config=f"{TILE}-split4")
    exact = {name: replace(x, values=127) for name, x in integers(plain).items()} | {"outputs": (Output("int32"),)}
    yield case("integers", "partial sums that fp32 cannot hold", (8, 72, 40001), **exact, tile=TILE)
    yield case("fast", "each share is one run", **formats()["fp8-line"], precision="fast", tile=TILE, rare=True)


def groups_and_gathers():
    rows = case(
        "ragged-rows", "unused rows have no partials", **ragged_rows(GROUPS, k=328, unused=70), suffix="-static"
    )
    yield rows
    yield rows.variant("allocated", why="and become zeros", outputs=(Output(allocated=True),))
    yield rows.variant("dynamic", config=f"{TILE}-split2-dynamic", nan_groups=(3,))
    for way in ("loadgather", "copygather"):
        gathered = ragged_rows(GROUPS, k=328, unused=9, gather="int32")
        yield case(f"ragged-rows-{way}", "a share gathers its own k", **gathered, suffix=f"-static-{way}")
        alone = {**operands("90, k"), "gather": Tensor("m", "int64")}
        yield case(way, "indices with no groups", **alone, suffix=f"-{way}", rare=True)
        gathered = ragged_k(GROUPS, unused=9, gather="int32")
        yield case(f"ragged-k-{way}", "a share has its own indices", **gathered, suffix=f"-static-{way}", rare=True)
    for name in ("fp8-block", "bf16-mxfp4", "int8"):
        given = experts(name, GROUPS, 136, 544)
        yield case(f"ragged-{name}", "each expert's scales", **given, tile=TILE, rare=name != "fp8-block")
    why = "groups with no step, with fewer steps than shares, and with many"
    lengths = (*GROUPS, 0, 1030, 1)
    for splits in (2, 5):
        yield case(f"ragged-k-{splits}", why, **ragged_k(lengths, unused=9), splits=splits, nan_groups=(3,))
    yield case("ragged-k-static", why, **ragged_k(lengths), tile=TILE, suffix="-static", rare=True)
    yield case("ragged-k-major", why, **ragged_k(lengths, majors="kk"), rare=True)
    yield case("ragged-k-fp8", why, **ragged_k(lengths) | formats()["fp8-line"], tile=TILE, rare=True)


def epilogues():
    usual = ("linear", "in-place", "halves", "reduce", "rounding", "quantize-blocks")
    for name, fields in epilogue_kinds((72, 296, 328)).items():
        base = case(name, "the epilogue runs once", **{"outputs": (Output(),), **fields}, rare=name not in usual)
        yield base
        yield base.variant("ragged", **ragged_rows((1, 0, 67, 3), 296, 328, unused=1), long_on_gpu=True)
    for (name, fields), axis in itertools.product(grouped_epilogue_kinds().items(), ("rows", "k")):
        given = ragged_rows(GROUPS, 144, 328, unused=9) if axis == "rows" else ragged_k(GROUPS, 72, 144, unused=9)
        is_rare = (name, axis) not in (("per-group", "k"), ("group-sums", "rows"))
        yield case(f"{name}-{axis}", "inputs and sums of each group", **given, **fields, rare=is_rare)
    for format in ("bf16", "fp8-block", "bf16-mxfp4"):
        fields = {"a": formats()[format]["a"], "b": side_by_side(format), **gated("halves"), "tile": TILE}
        yield case(f"concat-n-{format}", "two weights", (72, 400, 544), **fields, rare=True)


def last_waves():
    for tiles, sms, splits in ((3, 4, 2), (7, 4, 2), (11, 7, 2), (3, 7, 3), (9, 7, 3)):
        why = "spare blocks take the short ends of the last tiles"
        yield case(f"wave-{tiles}-of-{sms}-{splits}", why, (64 * tiles - 9, 56, 4104), splits=splits, max_sms=sms)
    linear = epilogue_kinds((1272, 248, 4104))["linear"]
    for tile in ("coop-128x256-c2x1", "pingpong-128x192-c2x1"):
        yield case(f"wave-{tile}", "inputs wait for the join", **linear, tile=f"hopper-{tile}", splits=2, max_sms=6)
    for splits in (8, 9, 64, 65, 200):
        for tile in (SMALL_TILE, "portable-64x64-w2x2"):
            why = "parts are joined in groups of 8"
            yield case(f"rounds-{splits}-{tile}", why, (72, 40, 64 * splits), tile=tile, splits=splits, max_sms=None)


def clusters():
    def joined(name, why, tile=SMALL_TILE, **fields):
        return case(f"cluster-{name}", why, **{"tile": f"{tile}-kcluster", "max_sms": None, **fields})

    for splits in range(1, 9):
        yield joined(f"{splits}", "warps are shared out among the parts", mnk=(72, 136, 2700), splits=splits)
        wide = {"tile": "hopper-coop-128x256-c1x1", "mnk": (200, 264, 2700), "splits": splits}
        yield joined(f"wide-{splits}", "the sums fill the stages", **wide)
    for tile in ("coop-128x128-c2x1", "coop-256x128-c1x2", "coop-128x128-c2x2", "pingpong-128x192-c1x1"):
        fields = {"tile": f"hopper-{tile}", "mnk": three_by_three_tiles(f"hopper-{tile}", 456), "splits": 2}
        yield joined(tile, "each part shares its loads within itself", **fields)
    yield joined("one-row", "most warps have nothing to send", mnk=(1, 264, 4104), splits=4)
    yield joined("many", "more clusters than the GPU holds", mnk=(1000, 1000, 520), splits=4)
    yield joined("batch", "each matrix has its clusters", mnk=(40, 72, 328), **operands("2, 1, m, k", "3, k, n"))
    yield joined("swapped", "few tokens as columns", "hopper-coop-128x16-c1x1-swapped", mnk=(9, 264, 1056))
    yield joined("gather", "the loader's threads copy too", **operands("90, k"), gather=Tensor("m", "int64"))
    for name in ("fp8-block", "int8", "bf16-mxfp4"):
        yield joined(name, "a part starts at its own scales", TILE, **formats()[name])
    for name, fields in epilogue_kinds((72, 296, 328)).items():
        is_rare = name not in ("linear", "in-place", "halves", "reduce", "direct")
        yield joined(name, "the epilogue runs once", **{"outputs": (Output(),), **fields}, rare=is_rare)


def few_rows_unsplit():
    """The planner would give these to the thin kernel, or split them."""
    for m, k in ((1, 512), (7, 4104), (16, 72), (17, 2120)):
        why = "a tile that is nearly all padding"
        yield case(f"none-{m}x{k}", why, (m, 264, k), config=SMALL_TILE)
        given = formats()["fp8-block"]
        yield case(f"none-fp8-{m}x{k}", why, (m, 264, k), **given, config=TILE, outputs=(Output(),))
