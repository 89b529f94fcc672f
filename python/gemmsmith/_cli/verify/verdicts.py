"""Which unproven forms become defaults."""

from collections.abc import Sequence
from typing import NamedTuple

from gemmsmith import _native
from gemmsmith._cli.verify.cases import BASELINE, Case
from gemmsmith._cli.verify.machines import Form, Machine
from gemmsmith._cli.verify.trials import Outcome

_LEAST_GAIN = 1.02
"""Anything less may be noise."""


class Verdict(NamedTuple):
    form: str
    is_on: bool
    reason: str


def withdraw(machine: Machine) -> None:
    """Turns every form off, so that a run which does not reach its end leaves them so."""
    if not machine.forms:
        return
    try:
        _native.record_verified(machine.gpu, [])
    except RuntimeError as error:
        if any(form.is_on for form in machine.forms):  # Otherwise the run can still give a report.
            raise RuntimeError(f"the earlier verdict cannot be withdrawn, so nothing was run: {error}") from None


def _verdict(form: str, outcomes: dict[Case, Outcome], is_whole: bool) -> Verdict:
    own = {case: outcome for case, outcome in outcomes.items() if case.form == form}
    if any(outcome.failure for outcome in own.values()):
        return Verdict(form, False, "it failed")
    if not is_whole:
        return Verdict(form, False, "--only was given")
    # The forms share most of their code, so a race that one of them shows may be in all.
    if any(outcome.failure for outcome in outcomes.values()):
        return Verdict(form, False, "it passed, but other cases failed")
    gains = [(x.baseline_seconds or 0) / x.seconds if x.seconds else 0 for case, x in own.items() if case.is_timed]
    if not gains:
        return Verdict(form, False, "it was not timed")
    speed = f"{min(gains):.3g} to {max(gains):.3g} times as fast as {BASELINE}"
    is_faster = min(gains) >= _LEAST_GAIN
    return Verdict(form, is_faster, f"it passed, {'and is' if is_faster else 'but is only'} {speed}")


def decide(forms: Sequence[Form], outcomes: dict[Case, Outcome], *, is_whole: bool) -> list[Verdict]:
    return [_verdict(form.name, outcomes, is_whole) for form in forms]


def store(machine: Machine, verdicts: list[Verdict]) -> tuple[list[Verdict], str]:
    """The verdicts that now hold, and the error if those are not the ones that were given."""
    try:
        if winners := [verdict.form for verdict in verdicts if verdict.is_on]:
            _native.record_verified(machine.gpu, winners)
    except RuntimeError as error:
        unstored = [Verdict(x.form, False, f"{x.reason}, but the cache cannot be written") for x in verdicts]
        return [new if old.is_on else old for old, new in zip(verdicts, unstored, strict=True)], str(error)
    return verdicts, ""
