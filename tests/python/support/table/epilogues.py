"""Cases about inputs, outputs, functions and widths."""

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
    SPREAD,
    Case,
    Output,
    Tensor,
)
from support.memory import Layout
from support.table.common import (
    ACTIVATIONS,
    GATED_ACTIVATIONS,
    LINEAR,
    ODD,
    RAGGED,
    SCHEDULES,
    SEED,
    SMALL,
    SWIGLU,
    SWIGLU_BACKWARD,
    linear_inputs,
    operands,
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
        "written-sigmoids": ["x / (exp(-x) + 1)", "1 / (1 + exp(14.7 * x))", "acc / (exp(x) + 2)"],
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
