"""Cases for what is special to the portable kernel. test_portable.py takes all the other cases through it too."""

import itertools

from support.architectures import SMALL_TILES, TILES
from support.case import BF16, FP16, PADDED, PADDED_COLUMNS, Case, Output
from support.table import four_bit
from support.table.common import MAJORS, OTHER_REDUCERS, operands, ragged_k, ragged_rows, reducing, stacked
from support.table.eight_bit import IN_FP32, a_of
from support.table.features import formats, gated
from support.table.ragged import EDGES

# It serves every kind of sum, so rows that differ only in their sizes share its kernels.
TILE = "64x64-w2x2"


def sides_of(tile):
    return tuple(map(int, tile.split("-")[0].split("x")))


def past_two_tiles(tile, k=200):
    rows, columns = sides_of(tile)
    return 2 * rows + 8, 2 * columns + 16, k


def case(name, why, tile=TILE, *, rare=False, suffix="", **fields):
    defaults = {"mnk": past_two_tiles(tile), "outputs": IN_FP32, "max_sms": 2, "runs_on_cpu": False}
    return Case(f"portable-{name}", why, config=f"portable-{tile}{suffix}", long_on_gpu=rare, **defaults | fields)


def tiles_and_majors():
    for (i, tile), (j, majors) in itertools.product(enumerate(TILES), enumerate(MAJORS)):
        given = operands(majors=majors, dtype=FP16 if majors in ("kn", "mk") else BF16)
        is_rare = majors in ("kn", "mk") and i % 4 != j
        base = case(f"{tile}-{majors}", "each tile in each pair of majors", tile, **given, rare=is_rare)
        yield base
        rows, columns = sides_of(tile)
        yield base.variant("odd", why="every size ends inside 16 bytes", mnk=(rows + 3, columns + 5, 77))
    for order in ("rows2", "columns2", "rows8"):
        yield case(order, "the last band of tiles is thin", suffix=f"-{order}", mnk=(328, 456, 16), max_sms=3)
    planned = Case("portable-planned", "the planner picks the tile", (530, 616, 328), config="portable", data="normal")
    yield planned.variant("large", runs_on_cpu=False)
    yield planned.variant("low", mnk=(5, 616, 328), runs_on_cpu=False)
    yield planned.variant("split", config="portable-split3", runs_on_cpu=False)
    yield case("every-sm", "more tiles than the GPU holds at once", mnk=(70000, 16, 16), max_sms=None)
    yield case("transposed", "a column-major output", outputs=(Output(layout=PADDED_COLUMNS),))
    yield case("batch", "a block's tiles span matrices", mnk=(72, 80, 72), **operands("2, 1, m, k", "3, k, n"))


def tails_and_edges():
    """What follows a line's last element is NaN, and a copy of 16 bytes would bring it along."""
    for majors, k in itertools.product(("kk", "mn"), (1, 7, 9, 15, 17, 31, 33, 63, 65, 127)):
        yield case(f"tail-{majors}-{k}", "K ends inside a copy or a step", mnk=(72, 80, k), **operands(majors=majors))
    for name, k in itertools.product(("fp8-line", "int8"), (1, 15, 17, 31, 33, 63, 127, 129)):
        yield case(f"tail-{name}-{k}", "and so it does in bytes", mnk=(72, 80, k), **formats()[name])
    for m, n in ((2, 2), (7, 9), (9, 7), (15, 17), (63, 65), (65, 63), (127, 129)):
        why = "M and N end inside a copy, along the contiguous axis"
        yield case(f"edge-{m}x{n}", why, mnk=(m, n, 72), **operands(majors="mn"))
    for depth in (8, 64, 72):
        yield case(f"concat-k-{depth}", "the parts meet inside a step, or on its edge", b=stacked(depth))


def stages():
    for count, k in itertools.product((2, 3, 4), (8, 64, 72, 128, 136, 192, 256, 264, 840)):
        why = "K is shorter than the pipeline, just fills it, or wraps around it"
        yield case(f"s{count}-k{k}", why, suffix=f"-s{count}", mnk=past_two_tiles(TILE, k))
    for count, k in itertools.product((2, 4), (16, 144, 656)):
        fields = {"mnk": (72, 144, k), **formats()["fp8-block"]}
        yield case(f"s{count}-k{k}-block", "scales keep pace with their steps", suffix=f"-s{count}", **fields)


def formats_by_tile():
    usual = {"fp8-line": (0,), "fp8-block": (1, 4), "fp8-strip": (3,), "int8": (6,), "bf16-mxfp4": (0, 3)}
    for (name, indices), (i, tile) in itertools.product(usual.items(), enumerate(TILES)):
        if name == "int8" or tile in SMALL_TILES:
            fields = {"mnk": past_two_tiles(tile, 416), **formats()[name], "rare": i not in indices}
            yield case(f"{tile}-{name}", "each kind of sum in each tile that holds it", tile, **fields)
    for name, given in formats().items():
        fields = {"mnk": (72, 136, 288), "data": "normal", "rare": name not in ("e5m2", "bf16-int8", "bf16-mxfp8")}
        yield case(f"{name}-normal", "every bit of each format counts", **given, **fields)
    tile = "128x256-w2x4"
    yield case("fp8-fast", "unpromoted sums fit any tile", tile, **formats()["fp8-line"], precision="fast")


def weights_in_groups():
    """N is a multiple of 32, so that a transposed weight has whole packets."""
    activations = {BF16: a_of(BF16), FP16: a_of(FP16), "fp8-block": a_of().in_blocks((1, 128))}
    usual = {BF16: four_bit.USUAL, FP16: ("int4-zeros",), "fp8-block": ()}
    for (way, axis), (own, a) in itertools.product({"along": -2, "across": -1}.items(), activations.items()):
        for name, b in four_bit.weights(axis=axis).items():
            if own == "fp8-block" and axis == -1 and not b.format:  # Between 8-bit operands, no scale is for one k.
                continue
            fields = {"mnk": (72, 160, 416), "a": a, "b": b.packed(), "rare": name not in usual[own]}
            base = case(f"{name}-{way}-beside-{own}", "each packet has its scales and its zero point", **fields)
            yield base
            is_rare = (name, own) != ("nvfp4", BF16)
            yield base.variant("plain", why="every bit counts", b=b, data="normal", long_on_gpu=is_rare)
    for (way, axis), name in itertools.product({"along": -2, "across": -1}.items(), ("int4-32", "nvfp4-lines", "nf4")):
        b, rare = four_bit.weights(axis=axis)[name].packed(), (way, name) != ("along", "int4-32")
        base = case(f"{name}-{way}", "a thread has any number of packets", mnk=(264, 320, 224), a=a_of(BF16), b=b)
        for tile in ("16x64-w1x4", "32x128-w1x4", "128x128-w2x4", "256x128-w4x2"):
            yield base.variant(tile, config=f"portable-{tile}", long_on_gpu=rare or tile != "256x128-w4x2")
        why = "a part of K starts inside a group, or in the second term of A"
        yield base.variant("split", why=why, a=a_of(FP16), config=f"portable-{TILE}-split3", long_on_gpu=rare)
        given = four_bit.experts(four_bit.weights("e, k, n", axis)[name].packed(), 320, 160, gather="int32")
        why = "each expert and panel has its scales"
        yield case(f"{name}-{way}-layer", why, "64x128-w2x2", **given, **gated("halves"), rare=rare)


def epilogues_by_tile():
    for i, tile in enumerate(TILES):
        why, mnk = "warps share a tile's rows and its columns", past_two_tiles(tile, 72)
        base = case(f"{tile}-reduce", why, tile, **reducing(mnk), rare=i not in (0, 1, 2, 4))
        yield base
        yield base.variant("one-warp", why="the other warps hold only padding", **reducing((3, 8, 72)))
        yield case(f"{tile}-reduce-others", why, tile, **reducing(mnk, OTHER_REDUCERS), rare=i != 0)
        for j, split in enumerate(("halves", "pairs")):
            why = "a gate and its up meet in one thread"
            yield case(f"{tile}-{split}", why, tile, **gated(split), rare=i not in (j, 6 + j))


def groups_by_tile():
    for (i, tile), (j, gather) in itertools.product(enumerate(TILES), enumerate((None, "int32"))):
        rows, columns = sides_of(tile)
        problems = {
            "rows": ragged_rows(EDGES, columns + 16, 77, unused=70, gather=gather),
            "k": ragged_k(EDGES[1:-2], rows + 8, columns + 16, unused=70, gather=gather),
        }
        for shift, (axis, given) in enumerate(problems.items()):
            fields = {"suffix": "-loadgather" * j, "nan_groups": (3, 8), "rare": i % 4 != 2 * shift + j}
            outputs = (Output(layout=PADDED, allocated=i >= 4),)
            name = f"{tile}-ragged-{axis}{'-gather' * j}"
            yield case(name, "groups of every length", tile, **given, outputs=outputs, **fields)
