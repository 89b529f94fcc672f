"""Cases about int4, nvfp4 and nf4, fragment order, and 8-bit weights in groups."""

import itertools
from dataclasses import replace

from support.case import (
    BF16,
    COLUMN_MAJOR,
    FP16,
    FP32,
    ROW_MAJOR,
    SHIFTED,
    SHIFTED_COLUMNS,
    SPREAD,
    Case,
    Concat,
    Output,
    Tensor,
    offsets_of,
)
from support.four_bit import INT4, NF4, NVFP4
from support.memory import Layout
from support.microscaling import MXFP4, MXFP8
from support.quantized import WHOLE_AXIS
from support.ranges import E4M3, E5M2, INT8
from support.table.eight_bit import BYTE_COLUMNS, BYTE_ROWS, GROUPS, IN_FP32, a_of, b_of, per_row
from support.table.features import epilogue_kinds, gated, grouped_epilogue_kinds

# The last tile is short along every axis, and so is the last group of 64 or 128.
SIZES = (136, 288, 416)
FEW_ROWS = (5, 288, 416)
USUAL = ("int4-zeros", "nvfp4", "nf4")


def case(name, why, mnk=SIZES, *, rare=False, **fields):
    defaults = {"a": a_of(BF16), "outputs": IN_FP32, "long_on_gpu": rare}
    return Case(f"4bit-{name}", why, mnk, **defaults | fields)


def weights(shape="k, n", axis=-2, layout=None):
    """Each kind of weight in groups. With `axis` -1 they are transposed, as a backward pass meets them."""
    plain = b_of(shape=shape, layout=layout or (BYTE_COLUMNS if axis == -2 else BYTE_ROWS))
    *batch, rows, columns = shape.split(", ")
    lines = ", ".join([*batch, *(("1", columns) if axis == -2 else (rows, "1"))])
    nvfp4, int8 = plain.in_groups(NVFP4, axis), replace(plain, dtype=INT8)

    def block(length):
        return (length, 1) if axis == -2 else (1, length)

    return {
        "int4": plain.in_groups(INT4, axis, 128, BF16),
        "int4-zeros": plain.in_groups(INT4, axis, 128, FP16).with_zero_points(INT8),
        "int4-32": plain.in_groups(INT4, axis, 32).with_zero_points(),
        "int4-96": plain.in_groups(INT4, axis, 96, "float64").with_zero_points("int64"),
        "int4-lines": plain.in_groups(INT4, axis, WHOLE_AXIS).with_zero_points(),
        "nvfp4": nvfp4.times(", ".join([*batch, "1", "1"]) if batch else ""),
        "nvfp4-lines": nvfp4.times(lines),
        "nvfp4-alone": nvfp4,
        "nf4": plain.in_groups(NF4, axis, 64),
        "nf4-lines": plain.in_groups(NF4, axis, WHOLE_AXIS, BF16),
        "mxfp4": plain.in_mx(MXFP4, axis),
        "int8-32": int8.in_blocks(block(32), FP16).with_zero_points(INT8),
        "int8-128": int8.in_blocks(block(128), BF16).with_zero_points(),
        "fp8-64": plain.in_blocks(block(64), BF16),
    }


def formats_and_orders():
    for (name, b), dtype in itertools.product(weights().items(), (BF16, FP16)):
        rare = name not in USUAL or dtype == FP16
        base = case(f"{name}-{dtype}", "each format beside each activation", a=a_of(dtype), b=b, rare=rare)
        yield base
        yield base.variant("packed", why="fragment order", b=b.packed(), data="normal", long_on_gpu=name not in USUAL)
        yield base.variant("few", mnk=FEW_ROWS, data="normal", long_on_gpu=True)
        yield base.variant("few-packed", mnk=FEW_ROWS, b=b.packed())
    activations = {
        "fp8": a_of(),
        "fp8-line": per_row(a_of(E5M2)),
        "fp8-block": a_of().in_blocks((1, 128)),
        "mxfp8": a_of().in_mx(MXFP8, -1),
        "int8": per_row(a_of(INT8)),
        "fp32": a_of(FP32),
    }
    for (own, a), name in itertools.product(activations.items(), (*USUAL, "int4-lines", "int8-32", "fp8-64")):
        if (own, name) != ("int8", "int8-32"):
            rare = (own, name) != ("fp8-block", "int4-zeros")
            yield case(f"{name}-beside-{own}", "other activations", a=a, b=weights()[name].packed(), rare=rare)


def transposed():
    for (name, b), dtype in itertools.product(weights(axis=-1).items(), (BF16, FP16)):
        base = case(f"across-{name}-{dtype}", "an input's gradient", (136, 416, 200), a=a_of(dtype), b=b, rare=True)
        yield base
        yield base.variant("packed", b=b.packed(), data="normal", long_on_gpu=name not in USUAL or dtype == FP16)
    for name, split in itertools.product(("int4-32", "nvfp4-lines"), ("halves", "pairs")):
        why, b = "the second half starts inside a group, a run or a byte", weights(axis=-1)[name]
        yield case(f"across-{name}-{split}", why, (72, 202, 72), b=b, **gated(split), rare=True)
        yield case(f"across-{name}-{split}-packed", why, (72, 224, 72), b=b.packed(), **gated(split), rare=True)
    for name, axis in itertools.product(("int4", "nvfp4-lines", "nf4"), (-1, -2)):
        a = weights("m, k", axis)[name]
        for dtype in (BF16, FP16, E4M3):
            yield case(f"left-{name}{axis}-{dtype}", "the weight is the left operand", a=a, b=b_of(dtype), rare=True)
    both = {"a": weights("m, k", -1)["nvfp4-lines"], "b": weights()["nvfp4-lines"].packed()}
    yield case("both", "each operand has a global scale", **both, rare=True)
    for axis in (-1, -2):
        given = {"a": weights("90, k", axis)["nvfp4-lines"], "b": b_of(BF16), "gather": Tensor("m", "int64")}
        yield case(f"left-gather{axis}", "the global scale follows the source row", **given, rare=True)


def sizes_and_layouts():
    for name in ("int4-32", "nvfp4-lines", "nf4"):
        b = weights()[name]
        base = case(f"size-{name}", "the caller pads nothing", b=b, rare=name != "int4-32")
        for mnk in ((1, 272, 2880), (5, 129, 258), (257, 1, 34), (40, 136, 2), (40, 136, 16), (40, 136, 32)):
            yield base.variant(
                "x".join(map(str, mnk)), mnk=mnk, b=b.packed(), data="normal" if mnk[0] == 1 else "exact"
            )
        yield base.variant("empty-k", mnk=(40, 136, 0), long_on_gpu=True)
        yield base.variant("empty-m", mnk=(0, 136, 64), b=b.packed())
        yield base.variant("one-k", mnk=(40, 136, 1), b=weights(axis=-1)[name], long_on_gpu=True)
        yield base.variant("transposed", outputs=(Output(layout=COLUMN_MAJOR),), b=b.packed(), long_on_gpu=True)
        yield base.variant("invariant", batch_invariant=True, b=b.packed(), long_on_gpu=True)
        layouts = {
            "unpadded": (COLUMN_MAJOR, ROW_MAJOR),
            "shifted": (SHIFTED_COLUMNS, SHIFTED),
            "across": (BYTE_ROWS, SHIFTED_COLUMNS),
            "spread": (SPREAD, Layout(step=3, column_major=True)),
            "flipped": (Layout(flipped=(-2,), column_major=True), Layout(flipped=(-1, -2))),
            "repeated": (BYTE_COLUMNS, Layout(repeated=(-2,))),
        }
        for own, (values, scales) in layouts.items():
            odd = replace(b, layout=values, scales=replace(b.scales, layout=scales))
            why = "any strides and alignment"
            yield base.variant(own, why=why, mnk=(72, 141, 270), b=odd, long_on_gpu=True)
            yield base.variant(f"{own}-packed", why=why, mnk=(72, 141, 288), b=odd.packed(), long_on_gpu=True)
        for own, (a, shape) in {"batch": ("3, m, k", "3, k, n"), "crossed": ("2, 1, m, k", "3, k, n")}.items():
            yield base.variant(own, mnk=(40, 72, 96), a=a_of(BF16, a), b=weights(shape)[name].packed())
    shifted = b_of(INT8).scaled("1, n").shifted_by("k, 1")
    yield case("zeros-alone-vary", "zero points vary along k, and scales do not", b=shifted, rare=True)
    one = b_of(INT8).in_blocks((32, 1)).shifted_by("1, 1", layout=Layout(repeated=(-1, -2)))
    one = replace(one, zero_point=replace(one.zero_point, shape=one.scales.shape, values=-3))
    yield case("scales-alone-vary", "one zero point for all groups", b=one, rare=True)


def experts(b, n, k, *, gather=None):
    a, mnk = a_of(BF16, "m // 2 + 3, k" if gather else "m, k"), (sum(GROUPS) + 9, n, k)
    return {"mnk": mnk, "a": a, "b": b, "offsets": offsets_of(GROUPS), "gather": gather and Tensor("m", gather)}


def groups_and_gates():
    for name in (*USUAL, "nvfp4-lines", "int8-32"):
        b, rare = weights("e, k, n")[name], name not in USUAL
        yield case(f"ragged-{name}", "idle experts have NaN scales", **experts(b, 136, 160), rare=True)
        across = weights("e, k, n", -1)[name].packed()
        yield case(f"ragged-across-{name}", "an input's gradient", **experts(across, 160, 136), rare=rare)
        for split in ("halves", "pairs"):
            fields = experts(b.packed(), 400, 160, gather="int32") | grouped_epilogue_kinds()[f"group-{split}"]
            why = "an expert layer's first product"
            yield case(f"layer-{name}-{split}", why, **fields, rare=rare or split == "pairs")
    for name, fields in epilogue_kinds((72, 296, 160)).items():
        # A sum of all outputs would be rounded too often to show anything.
        for own in ("int4-zeros", "nvfp4-lines") * (name != "reduce-others"):
            given = {"outputs": (Output(),), "b": weights()[own].packed(), **fields}
            yield case(f"epilogue-{own}-{name}", "each kind of epilogue", **given, rare=True)


def concats():
    def joined(first, second, width="n // 2", axis=-2):
        return Concat(weights(f"k, {width}", axis)[first], weights(f"k, n - {width}", axis)[second], -1)

    def packed(b, first=True, second=True):
        return Concat(replace(b.first, is_packed=first), replace(b.second, is_packed=second), -1)

    why, mnk = "each part has its scales", (72, 400, 416)
    for name in (*USUAL, "nvfp4-lines", "int4-lines", "int8-32", "mxfp4"):
        halves, unequal = joined(name, name), joined(name, name, "72")
        yield case(f"concat-{name}", why, mnk, b=packed(halves), **gated("halves"), rare=name not in USUAL)
        yield case(f"concat-{name}-pairs", why, mnk, b=halves, **gated("pairs"), rare=True)
        yield case(f"concat-{name}-unequal", "parts meet in a tile", mnk, b=packed(unequal), rare=True)
    for first, second in (("int4-zeros", "int4-32"), ("int4-lines", "int4-96"), ("nvfp4", "nvfp4-lines")):
        why = "the parts differ in their groups and types"
        yield case(f"concat-{first}-{second}", why, mnk, b=joined(first, second), **gated("halves"), rare=True)
    why = "the parts differ in their order"
    for orders, axis in itertools.product(((True, False), (False, True), (True, True)), (-2, -1)):
        name = f"concat-orders{axis}-{orders[0]:d}{orders[1]:d}"
        halves, unequal = joined("int4-32", "int4-32", axis=axis), joined("nvfp4-lines", "nvfp4", "96", axis)
        yield case(name, why, (72, 320, 96), b=packed(halves, *orders), **gated("halves"), rare=True)
        yield case(f"{name}-unequal", why, (72, 320, 96), b=packed(unequal, *orders), rare=True)
