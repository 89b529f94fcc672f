#!/usr/bin/env python3
"""Times gemmsmith beside its peers, in one run on one machine. docs/performance.md describes the method."""

import argparse
import os
import sys
import time
from pathlib import Path

from results import SuiteResult, save
from suites import SUITES, summary_of, table_of


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--output", type=Path, metavar="FILE", help="save the results as JSON")
    parser.add_argument("--only", default="", metavar="REGEX", help="time only matching rows, such as 'GELU|2048x768'")
    parser.add_argument("--without", default="", metavar="REGEX", help="leave out matching optional peers")
    parser.add_argument("--max-autotune", action="store_true", help="also time torch.compile's slow max-autotune mode")
    parser.add_argument("--older-nvrtc", type=Path, action="append", default=[], metavar="FILE", help="for nvrtc-12")
    parser.add_argument("--seed", type=int, default=0, help="for the draw of the shapes suite")
    parser.add_argument("--report", type=Path, nargs="*", metavar="FILE", help="publish saved results in the docs")
    arguments = parser.parse_args()
    if unknown := [suite for suite in arguments.suites if suite not in SUITES]:
        parser.error(f"there is no suite {unknown[0]!r}. The suites are {', '.join(SUITES)}.")
    if bool(arguments.suites) == (arguments.report is not None):
        parser.error("name some suites to run, or else pass --report")
    return arguments


def show(result: SuiteResult, seconds: float) -> None:
    print(f"\n{result.suite}: {result.setting['hardware']} (took {seconds:.0f} s)")
    table = table_of(result)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *numbers, config in table:
        print(name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), config, sep="  ")
    for name, reason in result.failures.items():
        print(f"{name}: FAILED: {reason}")
    print(summary_of(result), flush=True)


def main() -> int:
    arguments = parse_arguments()
    # Each branch imports its own modules: reporting needs no PyTorch, and timing no Matplotlib.
    if arguments.report is not None:
        from report import publish

        publish(arguments.report)
        return 0

    os.environ.pop("GEMMSMITH_CHECK", None)  # It selects slower kernels, which are for tests.
    os.environ["GEMMSMITH_COMPILE_THREADS"] = "0"  # They would take CPUs from whoever is being timed.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # A pool of compilers starts slower than it works.
    from run import run_suite
    from workloads import Options

    options = Options(arguments.max_autotune, tuple(arguments.older_nvrtc), arguments.seed, arguments.without)
    results = []
    for suite in arguments.suites:
        start = time.perf_counter()
        results.append(run_suite(suite, options, arguments.only))
        show(results[-1], time.perf_counter() - start)
        if arguments.output:
            save(results, arguments.output)
    return 1 if any(result.failures for result in results) else 0


if __name__ == "__main__":
    sys.exit(main())
