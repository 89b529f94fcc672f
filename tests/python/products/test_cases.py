"""The table of cases, on every back end present."""

from support.parameters import on_every_backend
from support.table import CASES


@on_every_backend(CASES)
def test_case(case, check):
    check(case)


def test_names_are_unique():
    assert len({case.name for case in CASES}) == len(CASES)
