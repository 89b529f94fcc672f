"""Cases with reductions among their outputs."""

from dataclasses import replace

from support.case import (
    BF16,
    COLUMN_MAJOR,
    FP16,
    FP32,
    SPREAD,
    Case,
    Output,
    Tensor,
    offsets_of,
)
from support.memory import Layout
from support.table.common import (
    LOGSUMEXPS,
    ODD,
    OTHER_REDUCERS,
    RAGGED,
    SCHEDULES,
    SMALL,
    SMALL_TILE,
    SWIGLU_BACKWARD,
    forced,
    operands,
    reducing,
    three_by_three_tiles,
)


def reduction_shapes():
    rows = [
        ("one element", (1, 1, 1)),
        ("one tile, with no padding", (64, 64, 16)),
        ("most of the only tile is padding", (3, 8, 16)),
        ("ragged both ways, with several tiles a CTA", RAGGED),
        ("odd both ways, on the direct path", ODD),
        ("K is 0, so no product runs", (200, 136, 0)),
        ("thousands of partials for each column", (70000, 8, 8)),
        ("thousands of partials for each row", (2, 140000, 8)),
    ]
    for why, mnk in rows:
        name, options = "reduce-{}x{}x{}".format(*mnk), {"config": SMALL_TILE, "max_sms": 2 if max(mnk) < 999 else None}
        yield Case(name, why, **reducing(mnk), **options)
        yield Case(f"{name}-others", why, **reducing(mnk, OTHER_REDUCERS), **options, long_on_gpu=mnk[1] % 8 != 0)
    planned = Case(
        "reduce-planned", "the planner's config, and several of the CPU's blocks", **reducing((530, 616, 72))
    )
    yield planned.variant("allocated", outputs=(Output(allocated=True), *[Output(FP32, allocated=True)] * 3))
    yield planned.variant("text", why="the same from text", call="text")
    yield Case("reduce-inexact", "terms that need rounding", **reducing(RAGGED), data="normal", config=SMALL_TILE)
    for name, mnk in {"transposed": RAGGED, "transposed-odd": ODD, "transposed-empty-sum": (200, 136, 0)}.items():
        why = "the matrix is column-major, so rows and columns trade places"
        yield Case(f"reduce-{name}", why, **reducing(mnk, layout=COLUMN_MAJOR), long_on_gpu=mnk != RAGGED)


def logsumexps():
    for name, mnk in {"tiles": RAGGED, "odd": ODD, "few-rows": (3, 4104, 64), "empty-sum": (200, 136, 0)}.items():
        why = "along rows, along columns and over everything"
        yield Case(f"logsumexp-{name}", why, **reducing(mnk, LOGSUMEXPS), long_on_gpu=name != "tiles")
    source = "p, q = halves(acc)\nreturn logsumexp(join_halves(q, p * 1e30)), logsumexp(p, 0, initial=start)"
    why = "lanes are joined, exp would overflow, and there is an initial value"
    yield Case("logsumexp-huge", why, (72, 144, 24), source, {"start": Tensor("n // 2")}, (Output(FP32),) * 2)


def passes():
    def case(name, why, source, inputs=(), outputs=(FP32,), **fields):
        outputs = tuple(map(Output, outputs))
        return Case(f"passes-{name}", why, (72, 144, 40), source, dict(inputs), outputs, data="normal", **fields)

    source = "z = acc + c\nr = rsqrt(sum(z * z, -1, keepdims=True) / 144 + 1e-6)\nreturn z * r, z, r"
    norm = case("norm", "a sum is used again, and returned", source, {"c": Tensor("m, n")}, (BF16, BF16, FP32))
    yield norm
    yield norm.variant("text", why="the same from text", call="text", long_on_gpu=True)
    yield norm.variant("in-place", outputs=(Output(), Output(into="c"), Output(FP32)), long_on_gpu=True)
    source = "e = exp(acc - amax(acc, -1, keepdims=True))\nreturn e / sum(e, -1, keepdims=True)"
    yield case("softmax", "one reduction follows another", source, **operands("2, m, k"), long_on_gpu=True)
    source = "return argmax(acc + bias), argmax(acc, 0, keepdims=True)"
    yield case("argmax", "along rows and columns", source, {"bias": Tensor("n")}, ("int32",) * 2)
    source = (
        "q = heads(acc, 16)\nx, y = halves(q * rsqrt(sum(q * q, -1, keepdims=True) / 16 + 1e-6) * gain)\n"
        "return join_heads(join_halves(x * cos - y * sin, y * cos + x * sin))"
    )
    inputs = {"gain": Tensor("16"), "cos": Tensor("m, 1, 8", FP32), "sin": Tensor("m, 1, 8", FP32)}
    rotated = case("heads", "a norm and a rotation by halves in each head", source, inputs, (BF16,))
    yield rotated
    groups = {"b": Tensor("e, k, n"), "offsets": offsets_of([30, 0, 35])}
    yield rotated.variant("ragged", why="unused rows are left alone", **groups, long_on_gpu=True)
    yield rotated.variant("column-major", outputs=(Output(BF16, COLUMN_MAJOR),), long_on_gpu=True)


def reduction_forms():
    def reduce(name, why, results, inputs=(), outputs=None, mnk=(72, 136, 24), **fields):
        source, outputs = f"v = acc + 3\nreturn {', '.join(results)}", outputs or (Output(FP32),) * len(results)
        return Case(f"reduce-{name}", why, mnk, source, dict(inputs), outputs, max_sms=2, **fields)

    yield reduce("alone", "no matrix is stored, and padding is not 0", ["sum(v)"])
    axes = ["sum(v, axis=0)", "sum(v, axis=(0, 1, 2))", "amax(v - 99, axis=(1, -1))", "sum(v, axis=(-1, -2))"]
    batch = reduce("batch", "batch axes, alone and with others", axes, **operands("2, 1, m, k", "3, k, n"))
    yield batch
    yield batch.variant("empty-sum", mnk=(72, 136, 0), long_on_gpu=True)
    yield reduce(
        "batch-folded",
        "a batch that looks like one tall matrix still has sums for each matrix",
        ["sum(v, axis=-1)", "sum(v, axis=-2)", "sum(v, axis=(0, 1))"],
        mnk=SMALL,
        a=Tensor("5, m, k"),
    )
    yield reduce(
        "batch-four",
        "the host loops over batch axes, and every launch has partials of its own",
        ["sum(v, axis=(0, 2, -2))", "sum(v)"],
        mnk=SMALL,
        **operands("2, 1, 2, 1, m, k", "2, 1, 3, k, n"),
    )
    initial = reduce(
        "initial",
        "a constant, a number and a broadcast tensor each count once",
        ["sum(v, axis=-1, initial=100)", "amax(v, axis=-2, initial=floor)", "sum(v, -1, keepdims=True, initial=start)"],
        {"floor": 4.5, "start": Tensor("m, 1")},
        **operands("2, m, k"),
    )
    yield initial
    yield initial.variant("empty-sum", mnk=(72, 136, 0), long_on_gpu=True)
    running = reduce(
        "running",
        "the initial value is the output itself",
        ["sum(v, axis=-2, initial=total)", "absmax(v, initial=peak)"],
        {"total": Tensor("n", FP32, SPREAD), "peak": Tensor("", FP32, values=50)},
        (Output(FP32, into="total"), Output(FP32, into="peak")),
        config=SMALL_TILE,
    )
    yield running
    yield running.variant("tall", why="it counts once however many steps finish the sum", mnk=(40000, 8, 8))
    yield reduce(
        "out-types",
        "a sum is rounded once, into any type and strides",
        ["sum(v, axis=-1)", "sum(v, axis=-2, keepdims=True)"],
        outputs=(Output(BF16, COLUMN_MAJOR), Output(FP16, SPREAD)),
        **operands("3, m, k"),
    )

    rare = [
        reduce("keepdims", "every reduced axis stays", ["sum(v, keepdims=True)", "amax(v, 0, keepdims=True)"]),
        reduce("flipped", "negative strides", ["sum(v, axis=0)"], outputs=(Output(FP32, Layout(flipped=(-1,))),)),
        reduce(
            "discrete",
            "bools and integers are reduced as reals",
            ["sum(acc >= 0, axis=-1)", "amax(row() - column(), axis=0)", "sum(acc > 0)"],
            outputs=(Output(FP32), Output(FP32), Output("int32")),
        ),
        reduce(
            "without-acc",
            "a broadcast value counts at every position",
            ["v", "sum(bias, axis=-2)", "sum(shift, axis=-1)", "sum(bias * shift)"],
            {"bias": Tensor("n"), "shift": Tensor("m, 1")},
        ),
        reduce("from-input", "an input adds the axis", ["sum(v + c, axis=0)"], {"c": Tensor("3, 1, n")}),
        reduce("twice", "one reduction is stored twice", ["sum(v, axis=0)"] * 2, outputs=(Output(FP32), Output())),
        reduce("8", "the limit of 8 outputs", [f"sum(v + {i}, axis={(-1, -2, None)[i % 3]})" for i in range(8)]),
        reduce("vector-a", "the only axis is N", ["v", "sum(v, axis=0)"], **operands("k")),
        reduce("vector-b", "the last axis is M", ["sum(v, axis=-1)", "amax(v, axis=0)"], **operands("3, m, k", "k")),
        reduce("vector-a-batch", "the axis before N is the batch", ["sum(v, axis=-2)"], **operands("k", "3, k, n")),
        reduce("vectors", "there is no axis", ["sum(v)"], **operands("k", "k")),
        reduce(
            "in-place",
            "the matrix that is reduced is also overwritten",
            ["v + c", "sum(c, axis=-1)", "sum(c, axis=-2)"],
            {"c": Tensor("m, n", FP32)},
            (Output(FP32, into="c"), Output(FP32), Output(FP32)),
        ),
    ]
    yield from (replace(case, long_on_gpu=True) for case in rare)


def reduction_widths():
    values = {"quarters": ("p, q, r, s = pairs(acc, 4)\nv = p - q + 2 * r - s + 3", {})}
    for split in ("halves", "pairs"):
        values[split] = (f"p, q = {split}(acc)\nv = p - 2 * q + 3", {})
        values[f"join-{split}"] = (
            f"p, q = {split}(z)\nv = join_{split}(acc + p + 3, q - acc)",
            {"z": Tensor("m, 2 * n")},
        )
    for name, (statements, given) in values.items():
        source = f"{statements}\nreturn sum(v, axis=-1), sum(v, axis=-2), sum(acc + 1, axis=-2), amax(v - 99, axis=-1)"
        why = "values narrower or wider than the product, beside one as wide"
        case = Case(f"reduce-{name}", why, (200, 272, 72), source, given, (Output(FP32),) * 4, max_sms=2)
        yield case
        yield case.variant("odd", mnk=(131, 148, 45), long_on_gpu=name != "halves")
        yield case.variant("empty-sum", mnk=(40, 148, 0), long_on_gpu=name != "join-pairs")
    yield Case(
        "reduce-backward",
        "a gated layer's backward step, with the gradient of a scale for each row",
        RAGGED,
        SWIGLU_BACKWARD.format(split="halves") + " * scale, sum(gate * s * up * acc, axis=-1)",
        {"z": Tensor("m, 2 * n"), "scale": Tensor("m, 1", FP32)},
        (Output(), Output(), Output(FP32)),
        **operands(majors="kn"),
        data="normal",
        max_sms=2,
    )


def reductions_by_schedule():
    why = "each way of reducing in each schedule, with clusters that lie half outside the matrix"
    for config in (*SCHEDULES, "hopper-coop-128x128-c2x2"):
        mnk = three_by_three_tiles(config, 72)
        yield forced("reduce", why, f"{config}-unrolled", **reducing(mnk))
        yield forced("reduce", why, f"{config}-rolled", **reducing(mnk, OTHER_REDUCERS), long_on_gpu="c2x2" in config)
        yield forced("reduce-one-tile", "part of the CTA has no work", f"{config}-unrolled", **reducing((8, 16, 72)))
        yield forced("reduce-others", why, f"{config}-unrolled", **reducing(mnk, OTHER_REDUCERS), long_on_gpu=True)
        yield forced("reduce-others", why, f"{config}-rolled", **reducing(mnk), long_on_gpu=True)


def folds():
    """Few partial results are folded by the block that ends last."""
    configs = (
        None,
        "hopper-coop-128x128-c2x1",
        "hopper-pingpong-64x64-c1x1-dynamic",
        "hopper-pingpong-64x64-c1x1-split3",
        "hopper-pingpong-64x64-c1x1-kcluster-split2",
        "portable-64x64-w2x2",
        "thin-16x32-w2",
    )
    for config in configs:
        for mnk in ((40, 136, 520), (250, 440, 520)):
            name = "fold-{}x{}-{}".format(*mnk[:2], config or "planned")
            yield Case(name, "along rows, along columns and in two stages", **reducing(mnk), config=config)
