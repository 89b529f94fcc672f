"""What the groups of cases are built from."""

import numpy as np

import gemmsmith as gs
from support.case import (
    BF16,
    FP32,
    PADDED,
    PADDED_COLUMNS,
    ROW_MAJOR,
    Case,
    Concat,
    Output,
    Tensor,
    offsets_of,
)

RAGGED = (200, 136, 72)
ODD = (131, 77, 45)
SMALL = (40, 48, 24)


def _activations(operand_count):
    """The library's own, but for those with an option that has no default: these need cases that give it."""
    return tuple(
        function.name
        for function in gs._native.functions()
        if function.is_activation
        and function.positional == operand_count
        and all(default is not None for _, default in function.parameters[operand_count:])
    )


ACTIVATIONS, GATED_ACTIVATIONS = _activations(1), _activations(2)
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
# Every tile that the planner favours for ragged products.
RAGGED_TILES = ("coop-128x256", "coop-256x128", "pingpong-128x192", "pingpong-192x128", "pingpong-64x128")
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


def ragged_rows(lengths, n=136, k=72, *, unused=0, majors="kk", dtype=BF16, gather=None):
    """A case's sizes, operands and indices, for groups of so many rows. `gather` is the type of its indices."""
    given = operands("m // 2 + 3, k" if gather else "m, k", "e, k, n", majors=majors, dtype=dtype)
    indices = {"offsets": offsets_of(lengths), "gather": gather and Tensor("m", gather)}
    return {"mnk": (sum(lengths) + unused, n, k), **given, **indices}


def ragged_k(lengths, m=72, n=136, *, unused=0, majors="mn", dtype=BF16, gather=None):
    """The same for ragged K, by default in the majors of a weight's gradient."""
    given = operands("m, k // 2 + 3" if gather else "m, k", majors=majors, dtype=dtype)
    indices = {"k_offsets": offsets_of(lengths), "gather": gather and Tensor("k", gather)}
    return {"mnk": (m, n, sum(lengths) + unused), **given, **indices}


def linear_inputs(layout=ROW_MAJOR, dtype=BF16):
    matrix = Tensor("m, n", dtype, layout)
    return {"alpha": 0.5, "beta": Tensor("", FP32), "c": matrix, "bias": Tensor("n"), "shift": Tensor("m, 1", FP32)}


def three_by_three_tiles(config, k=200):
    """Odd tile counts leave a cluster half outside the matrix, and ping-pong's two groups with unequal shares."""
    rows, columns = map(int, config.split("-")[2].split("x"))
    return 2 * rows + 8, 2 * columns + 16, k


def forced(name, why, config, **fields):
    fields.setdefault("mnk", three_by_three_tiles(config))
    return Case(
        f"{config.removeprefix('hopper-')}-{name}", why, config=config, max_sms=4 if "c2x2" in config else 2, **fields
    )


def reducing(mnk, reducers=("sum", "amax", "absmax"), layout=ROW_MAJOR):
    """Reductions along rows, along columns and over everything, of a value that is NaN wherever a tile is padding."""
    # A maximum that starts from 0 would be seen.
    terms = {"sum": "v", "amax": "v - 99", "absmax": "v", "logsumexp": "v - 99"}
    results = [
        f"{name}({terms[name]}{axis})"
        for name, axis in zip(reducers, (", axis=-1", ", axis=-2", ", axis=None"), strict=True)
    ]
    return {
        "mnk": mnk,
        "epilogue": "z = acc + bias\nv = where((row() < height) & (column() < width), z, padding)\n"
        f"return z, {', '.join(results)}",
        "inputs": {"bias": Tensor("n"), "height": mnk[0], "width": mnk[1], "padding": np.nan},
        "outputs": (Output(layout=layout), *[Output(FP32)] * 3),
    }


OTHER_REDUCERS = ("amax", "sum", "sum")
LOGSUMEXPS = ("logsumexp",) * 3


def side_by_side(first="n // 2", second="n // 2", layouts=(PADDED_COLUMNS,) * 2, batch=""):
    return Concat(Tensor(f"{batch}k, {first}", layout=layouts[0]), Tensor(f"{batch}k, {second}", layout=layouts[1]), -1)


def stacked(depth, layouts=(PADDED_COLUMNS,) * 2, batch=""):
    first, second = f"{batch}{depth}, n", f"{batch}k - {depth}, n"
    return Concat(Tensor(first, layout=layouts[0]), Tensor(second, layout=layouts[1]), -2)
