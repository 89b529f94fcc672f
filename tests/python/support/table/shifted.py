"""Cases whose epilogue has row-major tensors that TMA cannot address."""

from support.case import BF16, FP16, FP32, ROW_MAJOR, SHIFTED, Case, Output, Tensor
from support.memory import Layout
from support.ranges import E4M3
from support.table.common import LINEAR, SCHEDULES, SMALL_TILE, forced, linear_inputs, operands, ragged_rows
from support.table.eight_bit import GROUPS
from support.table.features import epilogue_kinds

RESIDUAL = "return acc + c"


def residual(dtype=BF16, layout=ROW_MAJOR, shape="m, n"):
    return {"epilogue": RESIDUAL, "inputs": {"c": Tensor(shape, dtype, layout)}, "outputs": (Output(dtype, layout),)}


def case(name, why, mnk, config=SMALL_TILE, **fields):
    return Case(f"shifted-{name}", why, mnk, **{"config": config, "max_sms": 2, "runs_on_cpu": False, **fields})


def widths_and_types():
    for dtype in (BF16, FP32, E4M3):
        for n in (2, 7, 15, 17, 31, 33, 49, 63, 65, 127, 129, 197):
            yield case(f"{dtype}-{n}", "rows start and end at every byte of a sector", (37, n, 40), **residual(dtype))
    for offset in (1, 8, 15):
        layout = Layout(pitch=16, offset=offset)
        yield case(f"offset-{offset}", "all rows have one shift", (37, 128, 40), **residual(layout=layout))
    padded = residual(layout=Layout(pitch=16))
    yield case("padded", "rows start aligned, and end inside 16 bytes", (37, 131, 40), **padded)
    batch = residual(shape="3, m, n") | operands("3, m, k", "3, k, n")
    yield case("batch", "as in attention over 197 patches", (197, 197, 64), None, **batch, max_sms=None)
    for name, output in {"untouched": Output(), "zeroed": Output(allocated=True)}.items():
        given = residual() | {"outputs": (output,)} | ragged_rows(GROUPS, 77, unused=70)
        yield case(f"ragged-{name}", "a group ends inside a chunk", given.pop("mnk"), **given)


def tiles_and_epilogues():
    mixed = {"epilogue": LINEAR, "inputs": linear_inputs(SHIFTED), "outputs": (Output(FP16, SHIFTED), Output())}
    tiles = (*SCHEDULES, "hopper-coop-256x208-c1x2", f"{SCHEDULES[0]}-rolled", f"{SMALL_TILE}-e16x2x3")
    for config in tiles:
        yield forced("shifted", "beside a tensor that TMA moves", config, **mixed, runs_on_cpu=False)
    for name, fields in epilogue_kinds((72, 300, 40)).items():
        yield case(
            name, "each kind of epilogue", **{"outputs": (Output(),), **fields}, config="hopper-pingpong-64x128-c1x1"
        )
