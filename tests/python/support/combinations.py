"""Runs mixed random cases. Each must be right, or be refused for a reason that the manual lists.

python -m support.combinations cpu|gpu|threads SEEDS [--variations N] [--first SEED] [--jobs N]

`threads` is for sanitizers: the threads of one process run on the CPU, and plan for GPUs too.
"""

import argparse
import collections
import contextlib
import functools
import multiprocessing
import os
import re
import traceback
from multiprocessing.pool import ThreadPool
from pathlib import Path

from support import backends
from support.case import Data
from support.generator import FIRST_MIXED_SEED, random_case
from support.parameters import CPU_CONFIGS
from support.processes import NO_NVRTC
from support.workers import prepare

MANUAL = Path(__file__).resolve().parents[3] / "docs/numerics.md"


@functools.cache
def documented_refusals():
    """The words of each error, which end its row of the table."""
    section = MANUAL.read_text().partition("## Refused combinations")[2].partition("\n## ")[0]
    return re.findall(r'\| "(.+)" \|$', section, re.MULTILINE)


def outcome_of(backend, case):
    """The documented words of its refusal or None, and the hashes of its kernels if it ran on a GPU."""
    is_cpu = isinstance(backend, backends.Cpu)
    trial = backends.Trial(backend, case, Data(case).expected(on_tensor_cores=not is_cpu))
    try:
        trial.run(backend.options(case)) if is_cpu else trial.run_as(backends.architecture())
    except (TypeError, ValueError) as error:
        words = next((words for words in documented_refusals() if words in str(error)), None)
        if words is None:
            raise
        trial.assert_nothing_changed()
        return words, set()
    trial.assert_inputs_unchanged()
    return None, trial.kernels


def _plan(case, seed):
    with contextlib.suppress(TypeError, ValueError):
        prepare(case, ("sm_90", "sm_90", "sm_80")[seed % 3])


def _run_seed(device, variations, seed):
    with_onednn = device == "cpu" and backends.has_onednn()
    backend = backends.named("gpu" if device == "gpu" else CPU_CONFIGS[seed // 5 % 2 * with_onednn])
    outcomes, kernels = [], set()
    for variation in range(variations):
        case = random_case(seed, variation)
        try:
            words, own = outcome_of(backend, case)
            if device == "threads":
                _plan(case, seed)
            outcomes.append(f"refused: {words}" if words else "right")
            kernels |= own
        except Exception:
            outcomes.append("FAILED")
            print(f"FAILED {case.describe()}\n{traceback.format_exc(limit=-3)}", flush=True)
    return outcomes, kernels


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=("cpu", "gpu", "threads"))
    parser.add_argument("seeds", type=int)
    parser.add_argument("--variations", type=int, default=1)
    parser.add_argument("--first", type=int, default=FIRST_MIXED_SEED)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    os.environ.update(GEMMSMITH_CHECK="1", OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")
    counts, kernels = collections.Counter(), set()
    run = functools.partial(_run_seed, options.device, options.variations)
    if options.device == "threads":
        os.environ.update(NO_NVRTC)
    pools = ThreadPool if options.device == "threads" else multiprocessing.get_context("spawn").Pool
    seeds = range(options.first, options.first + options.seeds)
    with pools(options.jobs) as pool:
        for done, (outcomes, own) in enumerate(pool.imap_unordered(run, seeds), 1):
            counts.update(outcomes)
            kernels |= own
            if done % max(options.seeds // 20, 1) == 0 or done == options.seeds:
                print(f"{counts.total()} problems, {len(kernels)} kernels, {counts['FAILED']} failures", flush=True)
    print(*(f"{count:6} {outcome}" for outcome, count in counts.most_common()), sep="\n")
    raise SystemExit(bool(counts["FAILED"]))


if __name__ == "__main__":
    main()
