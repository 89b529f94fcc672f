"""The order in which cases are checked and timed."""

from collections.abc import Callable, Sequence

from gemmsmith._cli.verify import children, trials
from gemmsmith._cli.verify.cases import Case
from gemmsmith._cli.verify.trials import Outcome


def run(cases: Sequence[Case], settings: children.Settings, show: Callable[[str], None]) -> dict[Case, Outcome]:
    """Each case's last outcome. Those that would time a form which has failed are left out."""
    outcomes: dict[Case, Outcome] = {}

    def is_due(case: Case) -> bool:
        failed = [each for each, outcome in outcomes.items() if outcome.failure]
        return case not in failed and not (case.is_timed and case.form and any(x.form == case.form for x in failed))

    def stage(name: str, trial: children.Trial, chosen: Sequence[Case], settings: children.Settings) -> None:
        due = [case for case in chosen if is_due(case)]
        numbers = iter(range(1, len(due) + 1))

        def finish(case: Case, outcome: Outcome) -> None:
            outcomes[case] = outcome
            result = f"FAILED, {' '.join(outcome.failure.split())}" if outcome.failure else "ok"
            show(f"{name} {next(numbers)}/{len(due)}  {case.name}  {result}")

        children.run(trial, due, settings, finish)

    # The watchdog turns a deadlock into a fault that ends the kernel, so code that no card has run meets it first.
    # But it changes the kernel, so only the stages without it can pass a case.
    untried = [case for case in cases if case.form and not case.is_timed]
    stage("watchdog", trials.check, untried, settings._replace(has_watchdog=True))
    stage("check", trials.check, sorted(cases, key=lambda case: not case.is_timed), settings)  # The longest go first.
    stage("time", trials.measure, [case for case in cases if case.is_timed], settings._replace(jobs=1))
    return {case: outcomes[case] for case in cases if case in outcomes}
