"""Seeded random combinations of features. `pytest -k seed-123- --long` repeats one."""

from support.generator import random_case
from support.parameters import on_every_backend

QUICK_SEEDS = range(40)
LONG_SEEDS = range(40, 600)


@on_every_backend(map(random_case, QUICK_SEEDS), map(random_case, LONG_SEEDS))
def test_random_case(case, check):
    check(case)
