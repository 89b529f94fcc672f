"""Cases in which both operands are MXFP8, MXFP4 or NVFP4, whose scales Blackwell's tensor cores apply themselves."""

from support.case import COLUMN_MAJOR, ROW_MAJOR, SHIFTED, SHIFTED_COLUMNS, Case, Concat, Output, Tensor, offsets_of
from support.four_bit import NVFP4
from support.microscaling import MXFP4, MXFP8, MXFP8_E5M2
from support.table.eight_bit import BYTE_COLUMNS, BYTE_ROWS, GROUPS, IN_FP32, a_of, b_of
from support.table.features import epilogue_kinds, gated, quantizing

FORMATS = (MXFP8, MXFP4, NVFP4)
# Each axis ends within a tile, K after several stages, and a row's scales within a word.
SIZES = (300, 272, 608)


def in_format(tensor, format, axis, scales=None):
    if format == NVFP4:
        return tensor.in_groups(NVFP4, axis, layout=scales)
    return tensor.in_mx(format, axis, scales)


def operands(format, a="m, k", b="k, n", scales=(None, None)):
    return {"a": in_format(a_of(shape=a), format, -1, scales[0]), "b": in_format(b_of(shape=b), format, -2, scales[1])}


def case(format, name, why, mnk=SIZES, **fields):
    defaults = {**operands(format), "outputs": IN_FP32, "long_on_gpu": True}
    return Case(f"scaled-{format}-{name}", why, mnk, **defaults | fields)


def sizes_and_layouts():
    for format in FORMATS:
        yield case(format, "plain", "as in a checkpoint", long_on_gpu=False)
        yield case(format, "whole", "scales need no copy", (130, 136, 512))
        for mnk in ((1, 136, 64), (40, 1, 32), (257, 129, 2080)):
            yield case(format, "x".join(map(str, mnk)), "one line, one scale, or many stages", mnk)
        layouts = {"padded": (BYTE_ROWS, BYTE_COLUMNS), "across": (COLUMN_MAJOR, ROW_MAJOR)}
        for name, scales in (layouts | {"shifted": (SHIFTED, SHIFTED_COLUMNS)}).items():
            yield case(format, name, "any layout of scales", (72, 136, 288), **operands(format, scales=scales))
        yield case(format, "transposed", "operands change places", outputs=(Output(layout=COLUMN_MAJOR),))
        batch = operands(format, "2, 1, m, k", "3, k, n")
        yield case(format, "batch", "scales broadcast with their values", (40, 72, 128), **batch)
    yield case(MXFP8, "e5m2", "each operand has its own type", a=in_format(a_of(), MXFP8_E5M2, -1))
    given = operands(NVFP4)
    yield case(NVFP4, "global", "it stays in the epilogue", a=given["a"].times("m, 1"), b=given["b"].times(""))


def groups_and_epilogues():
    for format in FORMATS:
        ragged = {"mnk": (sum(GROUPS) + 9, 136, 160), "offsets": offsets_of(GROUPS)}
        yield case(format, "ragged", "idle experts have NaN scales", **ragged, **operands(format, b="e, k, n"))
        gathered = ragged | operands(format, "m // 2 + 3, k", "e, k, n") | {"gather": Tensor("m", "int32")}
        for way in ("loadgather", "copygather"):
            yield case(format, way, "scales follow the indices", **gathered, config=way)
        for split in ("halves", "pairs"):
            yield case(format, split, "a gate", (72, 400, 160), **gated(split))
        parts = Concat(*(operands(format, b="k, n // 2")["b"] for _ in range(2)), -1)
        yield case(format, "concat", "each part has its scales", (72, 400, 160), b=parts, **gated("halves"))
    for name, fields in epilogue_kinds((72, 296, 160)).items():
        yield case(MXFP8, f"epilogue-{name}", "each kind of epilogue", **{"outputs": (Output(),), **fields})
    yield case(MXFP8, "quantized", "the next product's operand", (136, 256, 160), **quantizing(f"'{MXFP8}'"))
