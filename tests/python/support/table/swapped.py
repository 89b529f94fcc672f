"""Cases in which M is cut into a tile's columns."""

from support.case import Case, Output
from support.table.common import MAJORS, operands
from support.table.eight_bit import IN_FP32
from support.table.features import epilogue_kinds, formats

TILE = "hopper-coop-128x96-c1x2-swapped"


def case(name, why, mnk=(200, 296, 328), *, rare=False, **fields):
    defaults = {"config": TILE, "long_on_gpu": rare, "runs_on_cpu": False, "max_sms": 4}
    return Case(f"swapped-{name}", why, mnk, **defaults | fields)


def sizes_and_layouts():
    for m in (1, 95, 96, 97, 192, 193, 500):
        yield case(f"m{m}", "only the rows that exist are loaded", (m, 296, 328))
        shared = "hopper-pingpong-64x48-c2x1-swapped"
        yield case(f"shared-m{m}", "and a block's share may be empty", (m, 136, 200), config=shared)
    for majors in list(MAJORS)[1:]:
        yield case(majors, "each pair of majors", **operands(majors=majors))
    yield case("batch", "each matrix has an edge", **operands("3, m, k", "3, k, n"))
    yield case("split", "parts of K", config=f"{TILE}-split3")
    for name in ("fp8-line", "fp8-block", "int8"):
        yield case(name, "the scales change places too", **formats()[name], outputs=IN_FP32, rare=name == "int8")
    yield case("planned", "a height that no other tile spreads well", (520, 4096, 512), config=None, max_sms=None)


def epilogues():
    kinds = epilogue_kinds((200, 296, 328))
    names = ("linear", "transposed", "direct", "in-place", "reduce", "reduce-others", "reduce-running", "rounding")
    for name in (*names, "quantize-given"):
        yield case(name, "rows past the edge hold anything", **{"outputs": (Output(),), **kinds[name]})


def elastic():
    # With one cluster of two, a tile is as narrow as half the rows allow.
    low, tall = ({"config": f"hopper-coop-{x}-c1x2-swapped-elastic", "max_sms": 2} for x in ("128x256", "256x208"))
    for m in (1, 137, 273, 290, 700, *range(144, 513, 16)):
        yield case(f"elastic-m{m}", "each width has wgmmas of its own", (m, 296, 328), **low)
    for m in (100, 130, 200, 265, 288, 310, 330, 384, 416):
        yield case(f"elastic-tall-m{m}", "and so it has in two slabs", (m, 520, 200), **tall)
    for tile in ("64x256-c1x2", "192x128-c1x2", "64x64-c1x1"):
        for m in (20, 77, 176, 230, 1000):
            options = {"config": f"hopper-pingpong-{tile}-swapped-elastic", "max_sms": 2}
            yield case(f"elastic-{tile}-m{m}", "a group skips the other's stages", (m, 616, 328), **options)
    kinds = epilogue_kinds((330, 296, 328))
    for name in ("linear", "transposed", "direct", "in-place", "rounding"):
        fields = {
            "mnk": (330, 296, 328),
            "outputs": (Output(),),
            **kinds[name],
            **low,
            "rare": name in ("direct", "rounding"),
        }
        yield case(f"elastic-{name}", "the unused columns belong to the next tile", **fields)
    kinds = epilogue_kinds((264, 296, 328))
    for name in ("linear", "in-place"):
        fields = {"mnk": (264, 296, 328), "outputs": (Output(),), **kinds[name], **low}
        yield case(f"elastic-slim-{name}", "so does half of the last chunk", **fields)
