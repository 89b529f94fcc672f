"""Dense products under both tile schedules, alone and beside a stream that holds some SMs, as a collective does."""

from functools import partial

import timing
import torch
from results import DYNAMIC, OURS, Row
from verify import verify
from workloads import Options, Workloads, configs, label, normal, row

import gemmsmith as gs

SIZES = [8192, 4096]
BUSY_SMS = 16


def busy(_: Options) -> Workloads:
    for size in SIZES:
        yield f"{label((size,) * 3)}, alone", partial(_busy_row, size, False)
        yield f"{label((size,) * 3)}, {BUSY_SMS} SMs busy", partial(_busy_row, size, True)


def _busy_row(size: int, is_busy: bool, name: str) -> Row:
    contenders: dict[str, timing.Contender] = {
        OURS: lambda a, b, out: gs.matmul(a, b, out=out),
        DYNAMIC: lambda a, b, out: gs.matmul(a, b, out=out, config="dynamic"),
        "cuBLAS": lambda a, b, out: torch.mm(a, b, out=out),
    }
    sets = timing.rotation(lambda: (normal(size, size), normal(size, size).T, normal(size, size)))
    a, b, out = sets[0]
    verify(contenders, sets[0], a.float() @ b.float(), out)
    # One long kernel, whose blocks each fill an SM until it ends.
    side = max(SIZES)
    neighbour = partial(gs.matmul, normal(3 * side, side), normal(side, side).T, max_sms=BUSY_SMS) if is_busy else None
    times = timing.time_on_gpu(contenders, sets, rounds=5, beside=neighbour)
    return row(name, configs(gs.explain(a, b, out=out)), times, 2 * size**3, (DYNAMIC, "cuBLAS"))
