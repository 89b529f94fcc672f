"""The report, which is meant to be made public."""

import contextlib
import getpass
import os
import platform
import re
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path

from gemmsmith import _native
from gemmsmith._cli.verify.cases import BASELINE, Case
from gemmsmith._cli.verify.machines import Machine
from gemmsmith._cli.verify.problems import Product
from gemmsmith._cli.verify.trials import Outcome
from gemmsmith._cli.verify.verdicts import Verdict

_TITLE = "gemmsmith verify report\n"
_LONGEST_MESSAGE = 300


def _public(message: str) -> str:
    """On one line, and with no path, user or host. Any library may have written it."""
    # A folder's name may hold spaces, so those that are known go first.
    folders = [os.path.expanduser("~"), os.path.abspath(""), sys.prefix, str(_native.cache_folder() or ""), *sys.path]
    for folder in sorted((x for x in folders if os.sep in x[1:]), key=len, reverse=True):
        message = message.replace(folder, os.sep)
    message = re.sub(r"""'[^'/]*/[^']*'|"[^"/]*/[^"]*"|(?<!\S)\S*/\S*""", "<path>", " ".join(message.split()))
    names = [platform.node(), platform.node().partition(".")[0]]
    with contextlib.suppress(KeyError, OSError):
        names.append(getpass.getuser())
    for name in filter(None, names):
        message = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "<name>", message)
    return message if len(message) <= _LONGEST_MESSAGE else f"{message[:_LONGEST_MESSAGE]}..."


def _in_brackets(plan: str | None) -> str:
    return f" ({plan})" if plan else ""


def _families(outcomes: dict[Case, Outcome]) -> Iterator[tuple[str, str]]:
    for family in dict.fromkeys(case.family for case in outcomes):
        passed = [not outcome.failure for case, outcome in outcomes.items() if case.family == family]
        yield family, f"{sum(passed)} of {len(passed)} passed"


def _times(outcomes: dict[Case, Outcome]) -> Iterator[tuple[str, str]]:
    for case, (_, plan, seconds, baseline) in outcomes.items():
        if seconds is not None:
            x = case.problem
            rate = f", {2 * x.m * x.n * x.k / seconds / 1e12:.4g} TFLOP/s" if isinstance(x, Product) else ""
            beside = "" if baseline is None else f"; {BASELINE} {baseline * 1e6:.1f} us"
            yield case.name, f"{seconds * 1e6:.1f} us{rate}{_in_brackets(plan)}{beside}"


def text_of(machine: Machine, outcomes: dict[Case, Outcome], verdicts: list[Verdict], seconds: float) -> str:
    failures = [
        (case.name, _public(outcome.failure) + _in_brackets(outcome.plan or case.config))
        for case, outcome in outcomes.items()
        if outcome.failure
    ]
    result = f"FAILED {len(failures)} of {len(outcomes)}" if failures else f"passed all {len(outcomes)}"
    sections = {
        _TITLE: [*machine.facts.items(), ("result", f"{result} cases, in {seconds:.0f} s")],
        "Cases\n": list(_families(outcomes)),
        "Failures\n": failures,
        "Times\n": list(_times(outcomes)),
        "Forms\n": [(x.form, f"{'on' if x.is_on else 'off'}: {x.reason}") for x in verdicts],
    }
    return "\n".join(
        title + "".join(f"  {name:{max(len(x) for x, _ in rows)}}  {text}\n" for name, text in rows)
        for title, rows in sections.items()
        if rows
    )


def check_destination(path: Path) -> None:
    folder = Path(os.path.realpath(path)).parent
    if path.exists():
        if not path.is_file():
            raise ValueError(f"--report is '{path}', which exists and is not a regular file.")
        with path.open("rb") as file:
            if file.read(len(_TITLE)) not in (b"", _TITLE.encode()):
                raise ValueError(f"'{path}' exists and is not a report, so it is kept. Name a new file with --report.")
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ValueError(f"'{path}' is in no folder that can be written. Name another file with --report.")


def write(path: Path, text: str) -> None:
    """All of it, or nothing."""
    check_destination(path)  # Minutes have passed since the first time.
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".gemmsmith-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)
