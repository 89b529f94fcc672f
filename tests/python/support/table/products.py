"""Cases about the operands: sizes, types, layouts, batches and weights in two parts."""

import itertools
from dataclasses import replace

from support.case import (
    BF16,
    COLUMN_MAJOR,
    FP16,
    FP32,
    PADDED,
    PADDED_COLUMNS,
    ROW_MAJOR,
    SHIFTED,
    SHIFTED_COLUMNS,
    SPREAD,
    Case,
    Output,
    Tensor,
)
from support.memory import Layout
from support.table.common import (
    ACTIVATIONS,
    GATED_ACTIVATIONS,
    MAJORS,
    ODD,
    OTHER_REDUCERS,
    RAGGED,
    SCHEDULES,
    SMALL,
    SMALL_TILE,
    SWIGLU,
    forced,
    operands,
    reducing,
    side_by_side,
    stacked,
)


def shapes():
    rows = [
        ("one element", (1, 1, 1)),
        ("exactly one tile", (128, 128, 64)),
        ("a single row, as in decoding", (1, 256, 512)),
        ("a single column", (300, 1, 64)),
        ("an outer product", (64, 64, 1)),
        ("one short of a tile in every dimension", (127, 255, 63)),
        ("one past a tile in every dimension", (129, 257, 65)),
        ("partial tiles whose stores are staged", RAGGED),
        ("K is less than one instruction's", (72, 40, 8)),
        ("the stage ring wraps around many times", (72, 136, 2120)),
        ("tall, with more tiles than an H100 has SMs", (34000, 16, 16)),
        ("wide, with more tiles than an H100 has SMs", (8, 34824, 16)),
        ("several of the CPU's blocks in every dimension", (530, 610, 1100)),
    ]
    for why, mnk in rows:
        yield Case("shape-{}x{}x{}".format(*mnk), why, mnk, outputs=(Output(FP32),))
    yield Case("tile-order", "the swizzled order of tiles has a short last group", (1224, 712, 16), max_sms=6)
    yield Case("one-sm", "a single SM leaves no room for a cluster", (392, 520, 72), max_sms=1)
    yield Case("three-sms", "an odd number of SMs cannot all join clusters", (392, 520, 72), max_sms=3)


def types_and_majors():
    for dtype, majors in itertools.product((BF16, FP16, FP32), MAJORS):
        why = "each operand type in each pair of majors, with inexact sums and the default output type"
        outputs = (Output(dtype, allocated=True),)
        given = operands(majors=majors, dtype=dtype)
        yield Case(f"{dtype}-{majors}", why, (203, 149, 331), outputs=outputs, data="normal", **given)
    for dtype, (name, layout) in itertools.product(
        (BF16, FP16, FP32), {"row": PADDED, "column": PADDED_COLUMNS}.items()
    ):
        case = Case(f"out-{dtype}-{name}", "each output type in each major", RAGGED, outputs=(Output(dtype, layout),))
        yield replace(case, data="normal")
        yield case.variant("odd", why="a padded output whose last 16 bytes are partly padding", mnk=ODD)


def operand_layouts():
    rows = [
        ("dense", "rows of an odd length, with no padding", ROW_MAJOR, COLUMN_MAJOR),
        ("dense-columns", "columns of an odd length, with no padding", COLUMN_MAJOR, ROW_MAJOR),
        ("shifted", "both start off a 16-byte boundary", replace(PADDED, offset=3), replace(PADDED, offset=4)),
        ("spread", "neither has a stride of one", SPREAD, Layout(step=3, column_major=True)),
        ("same-rows", "strides of zero along M and N", Layout(repeated=(-2,), pitch=8), Layout(repeated=(-1,))),
        ("same-k", "strides of zero along K", Layout(repeated=(-1,)), Layout(repeated=(-2,), pitch=8)),
        ("constant", "every stride is zero", Layout(repeated=(-1, -2)), PADDED),
        ("flipped", "negative strides", Layout(flipped=(-2,)), Layout(flipped=(-1, -2))),
    ]
    for name, why, a, b in rows:
        yield Case(f"operands-{name}", why, ODD, a=Tensor("m, k", layout=a), b=Tensor("k, n", layout=b))
    yield Case(
        "operands-copied-batch",
        "the alignment copy covers a batch, and a broadcast operand",
        ODD,
        a=Tensor("2, 1, m, k", FP16, SHIFTED),
        b=Tensor("3, k, n", FP16, SHIFTED_COLUMNS),
    )


def batches():
    gaps = Layout(pitch=8, batch_gap=8)
    rows = [
        ("both", "one batch axis", "3, m, k", "3, k, n"),
        ("shared-b", "one weight for the whole batch", "3, m, k", "k, n"),
        ("shared-a", "one a for the whole batch", "m, k", "3, k, n"),
        ("ones", "batch axes of size one", "1, 1, m, k", "1, k, n"),
        ("merged", "axes that merge into one", "2, 3, m, k", "2, 3, k, n"),
        ("outer", "two axes that cannot merge", "2, 1, m, k", "3, k, n"),
        ("three", "three axes that cannot merge", "2, 1, 2, m, k", "3, 1, k, n"),
        ("four", "more axes than a tensor map has, so the host loops", "2, 1, 2, 1, m, k", "2, 1, 3, k, n"),
        ("rank-8", "the largest rank", "2, 1, 2, 1, 2, 1, m, k", "2, 1, 2, 1, 2, k, n"),
        ("vector-a", "a is a vector", "k", "k, n"),
        ("vector-b", "b is a vector", "m, k", "k"),
        ("vectors", "a dot product has no axes", "k", "k"),
        ("vector-a-batch", "a vector meets a batch", "k", "3, k, n"),
        ("vector-b-batch", "a batch meets a vector", "3, m, k", "k"),
    ]
    for name, why, a, b in rows:
        yield Case(f"batch-{name}", why, SMALL, **operands(a, b))
    yield Case(
        "batch-folded",
        "a contiguous batch with one weight looks like one tall matrix, but row() restarts and inputs repeat",
        SMALL,
        "return acc + row() + shift + c",
        {"shift": Tensor("m, 1"), "c": Tensor("m, n")},
        a=Tensor("5, m, k"),
    )
    yield Case(
        "batch-gaps",
        "padding between matrices keeps the axes apart, in every tensor, over several tiles a CTA",
        RAGGED,
        "return acc + c",
        {"c": Tensor("2, 3, m, n", layout=gaps)},
        (Output(layout=gaps),),
        a=Tensor("2, 3, m, k", layout=gaps),
        b=Tensor("2, 3, k, n", layout=gaps),
        max_sms=4,
    )
    heads = Layout(batch_inside=True)
    yield Case(
        "batch-heads",
        "a batch stride smaller than the row stride, as in attention",
        SMALL,
        outputs=(Output(layout=heads),),
        a=Tensor("4, m, k", layout=heads),
        b=Tensor("4, k, n", layout=replace(heads, column_major=True)),
    )
    yield Case(
        "batch-odd-stride",
        "only the batch stride is off a 16-byte boundary",
        SMALL,
        "return acc + c",
        {"c": Tensor("3, m, n", layout=Layout(batch_gap=1))},
        (Output(layout=Layout(batch_gap=3)),),
        a=Tensor("3, m, k", layout=Layout(batch_gap=1)),
    )
    yield Case(
        "batch-expanded",
        "a batch axis with a stride of zero",
        SMALL,
        "return acc + c",
        {"c": Tensor("3, m, n", layout=Layout(repeated=(-3,)))},
        a=Tensor("3, m, k", layout=Layout(repeated=(-3,))),
    )
    per_batch = {"scale": Tensor("2, 1, 1, 1", FP32), "bias": Tensor("3, 1, n"), "shift": Tensor("2, 3, m, 1")}
    for name, mnk in {"staged": RAGGED, "direct": ODD}.items():
        yield Case(
            f"batch-inputs-{name}",
            "each kind of input varies along its own batch axes, and must be reloaded between tiles",
            mnk,
            "return acc * scale + bias + shift + c",
            {**per_batch, "c": Tensor("2, 1, m, n")},
            **operands("2, 3, m, k", "3, k, n"),
            max_sms=2,
        )
    yield Case("batch-from-input", "an input adds batch axes", SMALL, "return acc + c", {"c": Tensor("2, 3, 1, n")})
    yield Case(
        "batch-large",
        "more matrices than a grid's second axis holds",
        (1, 8, 8),
        **operands("66000, m, k", "66000, k, n"),
    )
    yield Case(
        "vector-a-bias", "a bias on a vector result", SMALL, "return acc + c", {"c": Tensor("n")}, **operands("k")
    )
    yield Case(
        "vector-b-bias", "here the bias runs along M", SMALL, "return acc + c", {"c": Tensor("m")}, **operands(b="k")
    )


def matmul_calls():
    def call(name, why, result, keywords, *, accumulate=False):
        given = {"bias": Tensor("n")} | ({"c": Tensor("m, n", FP32)} if accumulate else {})
        output = Output(FP32, into="c") if accumulate else Output(allocated=True)
        source = f"z = acc + bias\nreturn {result}"
        return Case(f"matmul-{name}", why, (72, 144, 40), source, given, (output,), data="normal", call=keywords)

    yield call("bias", "matmul's bias", "z", {})
    yield call("accumulate", "matmul adds into out", "c + z", {"accumulate": True}, accumulate=True)
    both = {"accumulate": True, "activation": "relu"}
    yield call("accumulate-relu", "the activation comes before the sum", "c + relu(z)", both, accumulate=True)
    for name in ACTIVATIONS:
        yield call(name, "matmul's activation by name", f"{name}(z)", {"activation": name})
    for name, layout in zip(GATED_ACTIVATIONS, itertools.cycle(("halves", "pairs"))):
        keywords = {"activation": name, "gate_layout": layout}
        yield call(f"{name}-{layout}", "matmul's gated activation", f"{name}(*{layout}(z))", keywords)


def concats():
    n_major, mixed, shifted = (PADDED, PADDED), (PADDED_COLUMNS, PADDED), (PADDED_COLUMNS, SHIFTED_COLUMNS)
    halves, pairs = SWIGLU.format(split="halves"), SWIGLU.format(split="pairs")
    gated = Case("concat-n", "gate and up are two weights", (200, 272, 72), halves, {"bias": Tensor("n")})
    gated = replace(gated, outputs=(Output(),) * 2, b=side_by_side(), max_sms=2)
    yield gated
    yield gated.variant("mixed", why="the parts differ in major", b=side_by_side(layouts=mixed))
    yield gated.variant("shifted", why="only the second part needs a copy", b=side_by_side(layouts=shifted))
    yield gated.variant("unequal", why="the split is not where the parts meet", b=side_by_side("77", "n - 77"))
    yield gated.variant("pairs", why="a pair lies across the parts", mnk=(200, 274, 72), epilogue=pairs)
    plain = Case("concat-n-plain", "nothing splits the product", (200, 272, 72), b=side_by_side(), max_sms=2)
    yield plain
    yield plain.variant("columns", why="a column-major output", outputs=(Output(layout=COLUMN_MAJOR),))
    rare = [
        gated.variant("odd", why="the parts are odd", mnk=(131, 154, 45)),
        gated.variant("kn", why="N-major parts", b=side_by_side(layouts=n_major)),
        gated.variant("batch", why="parts with a batch", mnk=SMALL, b=side_by_side(batch="3, ")),
        gated.variant("empty-sum", why="K is 0", mnk=(40, 48, 0)),
        plain.variant("batch-unequal", why="a batch is joined", mnk=SMALL, b=side_by_side("8", "n - 8", mixed, "3, ")),
        plain.variant("first-empty", why="a part has no columns", b=side_by_side("0", "n")),
        plain.variant("second-empty", why="a part has no columns", b=side_by_side("n", "0")),
        plain.variant("vector", why="a is a vector", a=Tensor("k")),
        plain.variant("indices", why="column() runs on into the second part", epilogue="return acc + column() % 7"),
        plain.variant("reduced", why="reductions span both parts", **reducing((200, 272, 72), OTHER_REDUCERS)),
        plain.variant(
            "rounded", why="a random cast", epilogue="return cast(acc / 3, 'bfloat16', rounding='stochastic', seed=1)"
        ),
        gated.variant(
            "matmul",
            why="through matmul",
            epilogue="return swiglu(*halves(acc + bias))",
            outputs=(Output(allocated=True),),
            call={"activation": "swiglu"},
        ),
    ]

    deep = Case("concat-k", "", (200, 136, 200), outputs=(Output(FP32),), config=SMALL_TILE, max_sms=2)
    for depth in (0, 8, 64, 72, 100, 128, 199, 200):
        why = "the parts meet at the ends of K, on a stage's edge, inside a stage, and off a 16-byte boundary of a"
        yield deep.variant(f"at-{depth}", why=why, b=stacked(depth))
    yield deep.variant("mixed", why="the parts differ in major", b=stacked(72, mixed))
    yield deep.variant("shifted", why="only the second part needs a copy", b=stacked(72, shifted))
    why = "a gated layer's input gradient, with multicast"
    yield forced("concat-k", why, SCHEDULES[0], b=stacked(136, n_major))
    yield forced("concat-k", why, SCHEDULES[2], b=stacked(77, n_major), a=Tensor("m, k", layout=PADDED_COLUMNS))
    yield forced("concat-n", "each part is multicast", SCHEDULES[0], b=side_by_side(layouts=n_major))
    yield replace(gated, name="concat-k-gated", why="both parts have gates and ups", b=stacked(40))
    rare += [
        deep.variant("batch", why="parts with a batch", b=stacked(72, batch="3, "), a=Tensor("2, 1, m, k")),
        deep.variant("columns", why="a column-major output", b=stacked(72), outputs=(Output(layout=COLUMN_MAJOR),)),
        deep.variant("empty-sum", why="both parts are empty", mnk=(40, 48, 0), b=stacked(0)),
        deep.variant(
            "blocks", why="the parts meet inside one of the CPU's blocks", mnk=(40, 48, 2500), b=stacked(1301)
        ),
    ]
    yield from (replace(case, long_on_gpu=True) for case in rare)
