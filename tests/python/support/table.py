"""The one table of cases. Every row says why it exists, and runs on every back end present.

Sizes such as 200 x 136 end in partial tiles yet keep rows and columns multiples of 16 bytes, so that the GPU stages
epilogue tensors with TMA. Odd sizes and shifted or spread layouts take its direct path.
"""

import itertools
from dataclasses import replace

import numpy as np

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
    Concat,
    Output,
    Tensor,
)
from support.memory import Layout

RAGGED = (200, 136, 72)
ODD = (131, 77, 45)
SMALL = (40, 48, 24)

ACTIVATIONS = ("relu", "relu_sq", "gelu", "gelu_tanh", "silu")
GATED_ACTIVATIONS = ("glu", "reglu", "geglu", "swiglu")
LINEAR = "z = alpha * acc + beta * c + bias + shift\nreturn z, gelu_tanh(z)"
SWIGLU = "z = acc + bias\nreturn z, swiglu(*{split}(z))"
SWIGLU_BACKWARD = """\
gate, up = {split}(z)
s = sigmoid(gate)
return join_{split}(acc * up * s * (1 + gate * (1 - s)), acc * gate * s), gate * s * up"""

# Each schedule at both heights. Rows that differ only in their sizes force the last, so that they share its kernels.
SCHEDULES = [
    f"hopper-{name}"
    for name in ("coop-128x256-c2x1", "coop-256x160-c1x2", "pingpong-128x192-c2x1", "pingpong-64x64-c1x1")
]
SMALL_TILE = SCHEDULES[-1]
SEED = 0x1234_5678_9ABC_DEF1

MAJORS = {
    "kk": (PADDED, PADDED_COLUMNS),
    "kn": (PADDED, PADDED),
    "mk": (PADDED_COLUMNS, PADDED_COLUMNS),
    "mn": (PADDED_COLUMNS, PADDED),
}


def operands(a="m, k", b="k, n", *, majors="kk", dtype=BF16):
    a_layout, b_layout = MAJORS[majors]
    return {"a": Tensor(a, dtype, a_layout), "b": Tensor(b, dtype, b_layout)}


def linear_inputs(layout=ROW_MAJOR, dtype=BF16):
    matrix = Tensor("m, n", dtype, layout)
    return {"alpha": 0.5, "beta": Tensor("", FP32), "c": matrix, "bias": Tensor("n"), "shift": Tensor("m, 1", FP32)}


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


def inputs():
    def add(name, why, tensor, mnk=RAGGED):
        return Case(f"input-{name}", why, mnk, "return acc + c", {"c": tensor}, (Output(FP32),), max_sms=2)

    kinds = {"scalar": Tensor(""), "bias": Tensor("n"), "shift": Tensor("m, 1"), "c": Tensor("m, n")}
    for dtype in (BF16, FP16, FP32, "float64", "int32", "int64", "bool"):
        yield Case(
            f"inputs-{dtype}",
            "each type of input as a scalar, both vectors and a matrix",
            RAGGED,
            "return acc * scalar + bias + shift + c",
            {name: replace(tensor, dtype=dtype, values=None if tensor.shape else 3) for name, tensor in kinds.items()},
            (Output(FP32),),
            data="normal",
            max_sms=2,
        )
    for dtype in (BF16, FP32):
        yield add(f"columns-{dtype}", "a staged column-major matrix", Tensor("m, n", dtype, PADDED_COLUMNS))
        yield add(f"shifted-{dtype}", "a matrix that TMA cannot address", Tensor("m, n", dtype, SHIFTED))
    yield add("odd-columns", "an odd column-major matrix", Tensor("m, n", layout=COLUMN_MAJOR), ODD)
    yield add("spread", "a matrix with no stride of one", Tensor("m, n", layout=SPREAD))
    yield add("spread-row", "a strided row vector", Tensor("n", layout=Layout(step=3, offset=1)), ODD)
    yield add("spread-column", "a column of a larger matrix", Tensor("m, 1", layout=PADDED), ODD)
    yield add("expanded-row", "a row vector expanded to a matrix", Tensor("m, n", layout=Layout(repeated=(-2,))))
    yield add("expanded-column", "a column vector expanded to a matrix", Tensor("m, n", layout=Layout(repeated=(-1,))))
    yield add("one-by-one", "a scalar with axes", Tensor("1, 1", FP32, values=7))
    yield add("flipped", "a matrix with negative strides", Tensor("m, n", layout=Layout(flipped=(-1, -2))))
    yield Case(
        "inputs-numbers",
        "host numbers keep their kind: an integer divides as an integer",
        ODD,
        "return acc * scale + row() // period",
        {"scale": -1.5, "period": 7},
        (Output(FP32),),
    )
    many = {f"x{i}": list(kinds.values())[i % 4] for i in range(16)}
    why = "the limit of 16 inputs, four of them matrices"
    yield Case("inputs-16", why, RAGGED, "return acc + " + " + ".join(many), many, (Output(FP32),), max_sms=2)


def outputs():
    linear = Case("linear", "the full linear epilogue", RAGGED, LINEAR, linear_inputs(), (Output(),) * 2, max_sms=2)
    yield replace(linear, data="normal")
    yield linear.variant("text", why="the same from text", call="text")
    yield linear.variant("odd", why="the same on the direct path", mnk=ODD)
    yield linear.variant("empty-sum", why="K is 0, and the epilogue still runs", mnk=(200, 136, 0))
    yield linear.variant("allocated", why="the library allocates both", outputs=(Output(allocated=True),) * 2)
    yield linear.variant(
        "mixed", why="outputs of both majors and sizes", outputs=(Output(FP32, COLUMN_MAJOR), Output(FP16))
    )
    yield linear.variant(
        "half-staged", why="one output is staged and one is not", outputs=(Output(layout=SHIFTED), Output(FP32))
    )
    for name, mnk in {"transposed": RAGGED, "transposed-odd": ODD}.items():
        yield linear.variant(
            name,
            why="every output is column-major, so rows and columns trade places",
            mnk=mnk,
            epilogue=LINEAR + " + (row() - 2 * column()) % 5",
            outputs=(Output(layout=COLUMN_MAJOR), Output(FP32, COLUMN_MAJOR)),
        )
    for name, layout in {"shifted": SHIFTED, "spread": SPREAD, "flipped": Layout(flipped=(-1, -2))}.items():
        yield Case(f"out-{name}", "an output that TMA cannot address", RAGGED, outputs=(Output(layout=layout),))
    discrete = Case(
        "out-discrete",
        "int32 and bool outputs",
        RAGGED,
        "return cast(acc * 16, 'int32') - row(), acc > 0",
        outputs=(Output("int32"), Output("bool")),
    )
    yield discrete
    yield discrete.variant("odd", mnk=ODD, outputs=(Output("int32", COLUMN_MAJOR), Output("bool", PADDED)))
    yield Case(
        "out-cast",
        "a cast sets the type of an output",
        RAGGED,
        "return cast(acc, 'float16'), cast(acc, 'float32'), cast(acc, 'int32'), acc",
        outputs=tuple(Output(dtype, allocated=True) for dtype in (FP16, FP32, "int32", BF16)),
    )
    yield Case("out-twice", "one value is stored twice", RAGGED, "return acc, acc", outputs=(Output(), Output(FP32)))
    yield Case(
        "out-without-acc",
        "an output that does not depend on the product",
        RAGGED,
        "return acc, c, bias * 2",
        {"c": Tensor("m, n"), "bias": Tensor("n")},
        (Output(),) * 3,
    )
    yield Case(
        "out-8",
        "the limit of 8 outputs",
        RAGGED,
        "return " + ", ".join(f"acc + {i}" for i in range(8)),
        outputs=(Output(), Output(FP32), Output(FP16, COLUMN_MAJOR), Output(layout=SHIFTED)) * 2,
        max_sms=2,
    )
    in_place = {"staged": ROW_MAJOR, "transposed": COLUMN_MAJOR, "direct": SHIFTED}
    for (name, layout), dtype in itertools.product(in_place.items(), (BF16, FP32)):
        yield Case(
            f"in-place-{name}-{dtype}",
            "an output is also an input, so no element may be computed twice",
            (392, 264, 72),
            "return acc + 2 * c",
            {"c": Tensor("m, n", dtype, layout)},
            (Output(dtype, into="c"),),
            max_sms=4,
        )
    yield Case(
        "in-place-swap",
        "two tensors trade values, so each must be read before either is written",
        RAGGED,
        "return acc + y, acc - x",
        {"x": Tensor("m, n", layout=SHIFTED), "y": Tensor("m, n")},
        (Output(into="x"), Output(into="y")),
    )


def functions():
    rows = {
        "arithmetic": ["acc - x", "-acc * x", "3 - acc / (abs(x) + 1)", "1 / (x * x + 0.5)"],
        "powers": ["acc**2", "x**3", "(abs(acc) + 0.5) ** x", "2**acc", "(abs(x) + 1) ** -0.5"],
        "exponentials": ["exp(acc + x)", "log(abs(acc) + 0.25)", "sqrt(abs(x))", "rsqrt(x * x + 0.125)"],
        "steps": ["tanh(acc + x)", "erf(acc + x)", "sigmoid(acc)", "sigmoid(8 * x)", "30 * tanh(acc / 30)"],
        "extremes": ["minimum(acc, x)", "maximum(acc, 0.25)", "clamp(acc, -0.5, abs(x))", "where(acc > x, acc, -1)"],
        "rounding": ["cast(acc + x, 'bfloat16') + 0.5", "cast(x, 'float16') - x", "cast(x * 9, 'int32') + 0.5"],
        "activations": [f"{name}(acc + x)" for name in ACTIVATIONS],
        "gates": [f"{name}(2 * acc, x)" for name in GATED_ACTIVATIONS],
        "clamped-gates": ["swiglu_oai(4 * acc, x, limit=3)", "swiglu_oai(x, acc, limit=1.5, alpha=2)"],
    }
    # The sums are exact, so the ranges are as narrow as the functions' own errors.
    given = {"x": Tensor("m, n", FP32, values=np.linspace(-6, 6, 72 * 88).reshape(72, 88))}
    for name, results in rows.items():
        source, count = f"return {', '.join(results)}", len(results)
        why = "each function keeps fp32 accuracy"
        case = Case(f"functions-{name}", why, (72, 88, 40), source, given, (Output(FP32),) * count)
        yield case
        if name in ("steps", "activations", "gates", "clamped-gates"):
            yield case.variant("fast", why="the hardware's tanh is allowed", precision="fast")
            yield case.variant("16", why="only activations may be coarse in 16 bits", outputs=(Output(FP16),) * count)
    yield Case(
        "functions-both-widths",
        "an activation that is stored in 16 bits and in 32 must be precise",
        RAGGED,
        "y = silu(acc)\nreturn y, y, gelu_tanh(acc), gelu_tanh(acc) + 1",
        outputs=(Output(), Output(FP32)) * 2,
    )
    integers = {"i": Tensor("m, 1", "int32"), "j": Tensor("n", "int64")}
    yield Case(
        "functions-integers",
        "integer operators round down as Python's do, give 0 for a zero divisor, and wrap around",
        ODD,
        "bits = (i & j) + (i | 3) * (~i ^ j)\n"
        "return i // j, i % j, bits, abs(-i) - maximum(i, j) * minimum(j, 2), i * 2000000001, acc",
        integers,
        (Output("int32"),) * 5 + (Output(),),
    )
    yield Case(
        "functions-comparisons",
        "every comparison and logical operator, on reals that are often equal and on integers",
        ODD,
        "x = acc * 16\nreturn (x < j) ^ (i >= 0), (x <= j) & (i != j), (x > j) | (i == j), ~(x >= j), x == j, x != j",
        integers,
        (Output("bool"),) * 6,
    )
    yield Case(
        "functions-promotion",
        "bools count as integers, and integers as reals",
        ODD,
        "return (acc > 0) + (i > 0) * 2, i / 4 + acc, where(i > j, i, acc), where(i > j, acc > 0, j > 0) * 1.5",
        integers,
        (Output(FP32),) * 4,
    )
    yield Case(
        "functions-indices",
        "row() and column() count from the matrix's corner, not the tile's",
        (392, 264, 24),
        "return where(column() <= row(), acc, -1e4), row() * 1000 + column()",
        outputs=(Output(), Output("int32")),
        max_sms=4,
    )


def widths():
    bias = {"bias": Tensor("n")}
    for split in ("halves", "pairs"):
        swiglu = Case(
            f"{split}-swiglu",
            "a gated activation beside its pre-activation",
            (200, 272, 72),
            SWIGLU.format(split=split),
            bias,
            (Output(),) * 2,
            max_sms=2,
        )
        yield replace(swiglu, data="normal")
        yield swiglu.variant("kn", why="gate and up come from an N-major weight", **operands(majors="kn"))
        yield swiglu.variant("odd", why="the half is odd, so up starts off every boundary", mnk=(131, 154, 45))
        yield swiglu.variant("odd-kn", why="the same in an N-major weight", mnk=(131, 154, 45), **operands(majors="kn"))
        yield swiglu.variant("unaligned-half", why="N is a multiple of 16 bytes but its half is not", mnk=RAGGED)
        yield swiglu.variant("narrowest", why="one gate and one up", mnk=(40, 2, 24))
        yield swiglu.variant("empty-sum", why="K is 0 under a split", mnk=(40, 48, 0))
        yield swiglu.variant("fp32", why="four-byte outputs of both widths", outputs=(Output(FP32),) * 2)
        yield swiglu.variant("columns", why="column-major outputs", outputs=(Output(layout=COLUMN_MAJOR),) * 2)
        yield swiglu.variant("batch", why="a split in a batch", mnk=SMALL, **operands("2, 1, m, k", "3, k, n"))
        yield Case(
            f"{split}-inputs",
            "inputs on both sides of the split, each at the width that it meets",
            (200, 272, 72),
            f"gate, up = {split}(acc * shift + wide + column() % 3)\nreturn gate * up * scale + narrow + shift",
            {"shift": Tensor("m, 1"), "wide": Tensor("m, n"), "scale": Tensor("n // 2"), "narrow": Tensor("m, n // 2")},
            (Output(FP32),),
            max_sms=2,
        )
        yield Case(
            f"{split}-rotary",
            "a split and its inverse give the full width back",
            (200, 272, 72),
            f"x, y = {split}(acc)\nreturn join_{split}(x * cos - y * sin, x * sin + y * cos)",
            {"cos": Tensor("m, n // 2", FP32), "sin": Tensor("m, n // 2", FP32)},
        )
        backward = Case(
            f"{split}-backward",
            "an input twice as wide as the product is split, and an output twice as wide is joined",
            RAGGED,
            SWIGLU_BACKWARD.format(split=split),
            {"z": Tensor("m, 2 * n")},
            (Output(),) * 2,
            **operands(majors="kn"),
            max_sms=2,
        )
        yield replace(backward, data="normal")
        yield backward.variant("odd", why="the same on the direct path", mnk=ODD)
        yield backward.variant("in-place", why="the gradient replaces z", outputs=(Output(into="z"), Output()))
        yield backward.variant(
            "columns",
            why="the wide tensors are column-major",
            inputs={"z": Tensor("m, 2 * n", FP32, COLUMN_MAJOR)},
            outputs=(Output(FP32, COLUMN_MAJOR), Output()),
        )
        yield Case(
            f"{split}-vector",
            "a split row vector",
            RAGGED,
            f"scale, shift = {split}(film)\nreturn acc * scale + shift",
            {"film": Tensor("2 * n")},
        )
    quarters = Case(
        "quarters",
        "four columns become one",
        (200, 288, 72),
        "z = acc + bias\na, b, c, d = pairs(z, 4)\nreturn z, a + 2 * b - c * d + narrow",
        {**bias, "narrow": Tensor("m, n // 4")},
        (Output(), Output(FP32)),
        max_sms=2,
    )
    yield quarters
    yield quarters.variant("odd", why="the quarter is odd", mnk=(131, 148, 45))
    yield quarters.variant("16", why="a two-byte output of a quarter's width", outputs=(Output(),) * 2)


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


def three_by_three_tiles(config, k=200):
    """Odd tile counts leave a cluster half outside the matrix, and ping-pong's two groups with unequal shares."""
    rows, columns = map(int, config.split("-")[2].split("x"))
    return 2 * rows + 8, 2 * columns + 16, k


def forced(name, why, config, **fields):
    fields.setdefault("mnk", three_by_three_tiles(config))
    return Case(
        f"{config.removeprefix('hopper-')}-{name}", why, config=config, max_sms=4 if "c2x2" in config else 2, **fields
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


def reducing(mnk, reducers=("sum", "amax", "absmax"), layout=ROW_MAJOR):
    """Reductions along rows, along columns and over everything, of a value that is NaN wherever a tile is padding."""
    # A maximum that starts from 0 would be seen.
    terms = {"sum": "v", "amax": "v - 99", "absmax": "v"}
    results = [
        f"{name}({terms[name]}{axis})" for name, axis in zip(reducers, (", axis=-1", ", axis=-2", ""), strict=True)
    ]
    return {
        "mnk": mnk,
        "epilogue": "z = acc + bias\nv = where((row() < height) & (column() < width), z, padding)\n"
        f"return z, {', '.join(results)}",
        "inputs": {"bias": Tensor("n"), "height": mnk[0], "width": mnk[1], "padding": np.nan},
        "outputs": (Output(layout=layout), *[Output(FP32)] * 3),
    }


OTHER_REDUCERS = ("amax", "sum", "sum")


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


def stochastic_rounding():
    """The values are exact in fp32 and in no 16-bit type, so that test_stochastic.py can check every bit."""

    def rounded(name, why, value="v", *, dtype=BF16, seed=SEED, layout=ROW_MAJOR, mnk=RAGGED, first="", **fields):
        given = {} if seed is None else {"seed": seed}
        cast = f"cast({value}, '{dtype}', rounding='stochastic', seed={'seed' if given else SEED})"
        source = f"v = acc + {21845 / 65536}\n{first}return {cast}"
        fields = {"outputs": (Output(dtype, layout),), "max_sms": 4} | fields
        return Case(f"stochastic-{name}", why, mnk, source, given, **fields)

    yield rounded("host", "the seed is an argument", config=SCHEDULES[0])
    yield rounded("constant", "the seed is a constant", seed=None, dtype=FP16, config=f"{SCHEDULES[2]}-rolled")
    yield rounded("device", "the seed is a tensor", seed=Tensor("", "int64", values=SEED), config=SCHEDULES[1])
    yield rounded("odd", "a negative int32 seed, on the direct path", seed=Tensor("1", "int32", values=-5), mnk=ODD)
    yield rounded("transposed", "rows and columns trade places", layout=COLUMN_MAJOR, dtype=FP16, **operands("3, m, k"))
    yield rounded("batch", "rows count on through the batch", mnk=SMALL, **operands("2, 1, m, k", "3, k, n"))
    yield rounded("empty-sum", "K is 0", mnk=(200, 136, 0), **operands("2, m, k"))
    yield rounded("joined", "columns are those of the joined value", "join_halves(v, 1 - v)")
    yield rounded("pairs", "columns are those of the narrow value", "p + 2 * q", first="p, q = pairs(v)\n")
    rare = [
        rounded("halves", "a narrow value", "p + 2 * q", first="p, q = halves(v)\n"),
        rounded("joined-pairs", "a wide value", "join_pairs(v, 1 - v)"),
        rounded("folded", "a batch that looks like one tall matrix", mnk=SMALL, a=Tensor("5, m, k")),
        rounded("heads", "the batch lies inside the rows", layout=Layout(batch_inside=True), **operands("3, m, k")),
        rounded("four", "the host loops over batch axes", mnk=SMALL, **operands("2, 1, 2, 1, m, k", "2, 1, 3, k, n")),
        rounded("blocks", "several of the CPU's blocks", mnk=(530, 610, 24)),
        rounded("allocated", "the cast sets the type", dtype=FP16, outputs=(Output(FP16, allocated=True),)),
        rounded("wide-out", "it really rounds", outputs=(Output(FP32),)),
    ]
    yield from (replace(case, long_on_gpu=True) for case in rare)


def side_by_side(first="n // 2", second="n // 2", layouts=(PADDED_COLUMNS,) * 2, batch=""):
    return Concat(Tensor(f"{batch}k, {first}", layout=layouts[0]), Tensor(f"{batch}k, {second}", layout=layouts[1]), -1)


def stacked(depth, layouts=(PADDED_COLUMNS,) * 2, batch=""):
    first, second = f"{batch}{depth}, n", f"{batch}k - {depth}, n"
    return Concat(Tensor(first, layout=layouts[0]), Tensor(second, layout=layouts[1]), -2)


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


GROUPS = (shapes, types_and_majors, operand_layouts, batches, inputs, outputs, functions, widths, matmul_calls)
GROUPS += (tiles_and_clusters, features_by_schedule)
GROUPS += (reduction_shapes, reduction_forms, reduction_widths, reductions_by_schedule, stochastic_rounding, concats)
CASES = [case for group in GROUPS for case in group()]
