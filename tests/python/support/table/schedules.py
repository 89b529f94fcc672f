"""Cases that force each kind of tile, cluster and schedule."""

import itertools
from dataclasses import replace

from support.case import (
    COLUMN_MAJOR,
    FP16,
    FP32,
    Case,
    Output,
    Tensor,
)
from support.table.common import (
    LINEAR,
    RAGGED_TILES,
    SCHEDULES,
    SWIGLU,
    forced,
    linear_inputs,
    operands,
    reducing,
    three_by_three_tiles,
)


def tiles_and_clusters():
    tiles = ["coop-128x256", "coop-256x128", "pingpong-64x256", "pingpong-128x128"]
    for tile, cluster in itertools.product(tiles, ("c1x1", "c2x1", "c1x2", "c2x2")):
        config = f"hopper-{tile}-{cluster}"
        yield forced("kk", "each schedule and height in each cluster, with several tiles a CTA", config)
        if cluster == "c2x2":
            yield forced("mn", "both operands are multicast in their other major", config, **operands(majors="mn"))
    for tile in (
        "coop-128x16-c2x1",
        "coop-128x208-c2x1",
        "coop-256x48-c1x2",
        "pingpong-64x16-c1x1",
        "pingpong-128x176-c1x2",
    ):
        yield forced("kk", "a width that is an odd multiple of 16", f"hopper-{tile}")
    for tile in ("coop-128x32-c2x1", "coop-128x224-c2x1", "pingpong-64x96-c2x1", "pingpong-128x160-c1x2"):
        yield forced("kn", "an N-major width that is an odd multiple of 32", f"hopper-{tile}", **operands(majors="kn"))


def features_by_schedule():
    """Each part of the kernel with each schedule, at both heights."""
    bias, two = {"bias": Tensor("n")}, (Output(),) * 2
    for config in SCHEDULES:
        m, n, _ = three_by_three_tiles(config)
        for majors in ("kn", "mk"):
            yield forced(majors, "the other majors, in fp16", config, **operands(majors=majors, dtype=FP16))
        yield forced("one-tile", "the rest of the cluster, or the second group, has no work", config, mnk=(8, 16, 72))
        for rest in (32, 33, 72, 161):
            why = "the last rows come in low boxes, and those wholly outside from the first rows"
            yield forced(f"edge-{rest}", why, config, mnk=(m - 8 + rest, n, 72))
        yield forced("short-k", "one stage a tile, so the loader runs tiles ahead", config, mnk=(m, n, 16))
        yield forced("long-k", "the ring wraps within a tile, and is left at an odd stage", config, mnk=(m, n, 840))
        yield forced(
            "batch",
            "a CTA's tiles span matrices",
            config,
            mnk=(m // 2 + 4, n // 2, 72),
            **operands("3, m, k", "3, k, n"),
        )
        linear = {"epilogue": LINEAR, "inputs": linear_inputs(), "outputs": two}
        yield forced("linear", "vectors, a prefetched matrix and two staged outputs", config, **linear)
        yield forced("linear-odd", "the same on the direct path", config, mnk=(m - 1, n - 3, 77), **linear)
        yield forced(
            "columns",
            "column-major staging in both sizes, beside a row-major output",
            config,
            epilogue="return acc + c, acc - c, acc",
            inputs={"c": Tensor("m, n", layout=COLUMN_MAJOR)},
            outputs=(Output(layout=COLUMN_MAJOR), Output(FP32, COLUMN_MAJOR), Output()),
        )
        yield forced(
            "in-place",
            "four-byte staging in both directions, on one tensor",
            config,
            epilogue="return acc + c",
            inputs={"c": Tensor("m, n", FP32)},
            outputs=(Output(FP32, into="c"),),
        )
        for split in ("halves", "pairs"):
            source = SWIGLU.format(split=split)
            yield forced(split, "a gated activation", config, epilogue=source, inputs=bias, outputs=two)
        source = "x, y = halves(z)\nreturn join_halves(acc * x, acc + y)"
        yield forced(
            "wide", "tensors twice as wide as the tile", config, epilogue=source, inputs={"z": Tensor("m, 2 * n")}
        )


def dynamic_schedules():
    """The schedule of ragged products, on dense ones."""
    clusters = ("c1x1", "c1x2", "c2x1", "c2x2")
    for (i, tile), (j, cluster) in itertools.product(enumerate(RAGGED_TILES), enumerate(clusters)):
        config = f"hopper-{tile}-{cluster}-dynamic"
        m, n, _ = three_by_three_tiles(config)
        batch = {"mnk": (m // 2 + 4, n // 2, 16), **operands("5, m, k", "5, k, n")}
        cases = [
            forced("unragged", "blocks take several tiles each from a counter", config),
            forced("unragged-one-tile", "the counter runs out at once", config, mnk=(8, 16, 72)),
            forced("unragged-batch", "short tiles, across matrices", config, **batch),
        ]
        for case in cases:
            is_rare = (i + 2) % 4 != j or (case is cases[-1] and i != 0)
            yield replace(case, long_on_gpu=is_rare, runs_on_cpu=False)
    planned = Case("dynamic-unragged", "the planner picks the tile", (1224, 712, 16), config="dynamic", max_sms=6)
    others = [
        planned,
        planned.variant("every-sm", why="more tiles than an H100 has SMs", mnk=(70000, 16, 16), max_sms=None),
        planned.variant("reduced", why="vectors and partial results follow the tiles", **reducing((530, 616, 72))),
        planned.variant(
            "four",
            why="the host loops over batch axes, and each launch counts from 0",
            mnk=(200, 136, 24),
            max_sms=2,
            **operands("2, 1, 2, 1, m, k", "2, 1, 3, k, n"),
        ),
    ]
    yield from (replace(case, runs_on_cpu=False) for case in others)
