"""Check the kernels on this GPU against the CPU, time them, and turn on the new ones that pass and are faster."""

import argparse
import fnmatch
import sys
import time
from pathlib import Path

from gemmsmith._cli import options
from gemmsmith._cli.verify import cases, children, machines, report, stages, verdicts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cuda or cuda:N (default: the first GPU that is supported)")
    parser.add_argument(
        "--report",
        metavar="FILE",
        type=Path,
        default=Path("gemmsmith-verify.txt"),
        help="where the report goes (default: %(default)s)",
    )
    parser.add_argument(
        "--only",
        metavar="PATTERN",
        action="append",
        default=[],
        help="run the cases that match, such as 'portable.*', and leave every new form off; repeatable",
    )
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=options.size_from(1, 86400),
        default=60,
        help="a case that takes longer has hung (default: %(default)s)",
    )
    parser.add_argument(
        "--jobs",
        metavar="COUNT",
        type=options.size_from(1, 64),
        help=f"how many processes check at once (default: one for each CPU, up to {children.USUAL_JOBS})",
    )
    parser.add_argument("--quiet", action="store_true", help="show no progress")


def _matching(table: list[cases.Case], patterns: list[str]) -> list[cases.Case]:
    names = [case.name for case in table]
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            families = ", ".join(f"'{family}.*'" for family in dict.fromkeys(case.family for case in table))
            raise ValueError(f"--only is {pattern!r}, which matches no case for this GPU. Try one of {families}.")
    return [case for case in table if any(fnmatch.fnmatch(case.name, pattern) for pattern in patterns or ["*"])]


def execute(args: argparse.Namespace) -> None:
    start = time.monotonic()
    machine = machines.find(args.device)
    chosen = _matching(cases.table_for(machine.arch, machine.forms), args.only)
    report.check_destination(args.report)

    def show(line: str) -> None:
        if not args.quiet:
            print(line, file=sys.stderr, flush=True)

    verdicts.withdraw(machine)
    outcomes = stages.run(chosen, children.Settings(machine.gpu, args.timeout, args.jobs), show)
    decided = verdicts.decide(machine.forms, outcomes, is_whole=not args.only)
    decided, unstored = verdicts.store(machine, decided)

    text = report.text_of(machine, outcomes, decided, time.monotonic() - start)
    try:
        report.write(args.report, text)
    finally:
        print(text, end="")
    if failed := sum(bool(outcome.failure) for outcome in outcomes.values()):
        raise RuntimeError(f"{failed} of {len(outcomes)} cases failed. Attach {args.report} to a bug report.")
    if unstored:
        raise RuntimeError(f"every case passed, but no form was turned on: {unstored}")
    show(f"The report is in {args.report}.")
