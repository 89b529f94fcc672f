"""Seeded random combinations of features. `pytest -k seed-123- --long` repeats one."""

from dataclasses import replace

import pytest
from support.combinations import outcome_of
from support.generator import (
    FIRST_4BIT_SEED,
    FIRST_8BIT_SEED,
    FIRST_MIXED_SEED,
    FIRST_RAGGED_SEED,
    FIRST_SERVING_SEED,
    FIRST_TRAINING_SEED,
    random_case,
)
from support.parameters import CPU_CONFIGS, on_every_backend

QUICK_SEEDS = range(40)
LONG_SEEDS = range(40, 600)
TRAINING_SEEDS = range(FIRST_TRAINING_SEED, FIRST_TRAINING_SEED + 400)
RAGGED_SEEDS = range(FIRST_RAGGED_SEED, FIRST_RAGGED_SEED + 600)
EIGHT_BIT_SEEDS = range(FIRST_8BIT_SEED, FIRST_8BIT_SEED + 600)
SERVING_SEEDS = range(FIRST_SERVING_SEED, FIRST_SERVING_SEED + 400)
FOUR_BIT_SEEDS = range(FIRST_4BIT_SEED, FIRST_4BIT_SEED + 400)


@on_every_backend(map(random_case, QUICK_SEEDS), map(random_case, LONG_SEEDS))
def test_random_case(case, check):
    check(case)


@on_every_backend(
    [replace(random_case(seed), long_on_gpu=seed not in TRAINING_SEEDS[:4]) for seed in TRAINING_SEEDS[:60]],
    map(random_case, TRAINING_SEEDS[60:]),
)
def test_random_training_case(case, check):
    check(case)


@on_every_backend(
    [replace(random_case(seed), long_on_gpu=seed not in RAGGED_SEEDS[:1]) for seed in RAGGED_SEEDS[:50]],
    map(random_case, RAGGED_SEEDS[50:]),
)
def test_random_ragged_case(case, check):
    check(case)


@on_every_backend(
    [replace(random_case(seed), long_on_gpu=seed not in EIGHT_BIT_SEEDS[:2]) for seed in EIGHT_BIT_SEEDS[:16]],
    map(random_case, EIGHT_BIT_SEEDS[16:]),
)
def test_random_8bit_case(case, check):
    check(case)


@on_every_backend(
    [replace(random_case(seed), long_on_gpu=seed not in SERVING_SEEDS[:4]) for seed in SERVING_SEEDS[:16]],
    map(random_case, SERVING_SEEDS[16:]),
)
def test_random_serving_case(case, check):
    check(case)


@on_every_backend(
    [replace(random_case(seed), long_on_gpu=seed not in FOUR_BIT_SEEDS[:4]) for seed in FOUR_BIT_SEEDS[:24]],
    map(random_case, FOUR_BIT_SEEDS[24:]),
)
def test_random_4bit_case(case, check):
    check(case)


@pytest.mark.parametrize("first", range(FIRST_MIXED_SEED, FIRST_MIXED_SEED + 40, 5))
def test_mixed_cases_are_right_or_refused_as_the_manual_says(first, backend):
    """support/combinations.py runs any number of these."""
    refusals = [outcome_of(backend, random_case(seed, seed % 3))[0] for seed in range(first, first + 5)]
    assert None in refusals


@pytest.mark.parametrize("backend", CPU_CONFIGS, indirect=True)
@pytest.mark.parametrize("seed", [9249, 13554, 13909])
def test_squares_of_almost_nothing_in_mx_blocks(seed, backend):
    assert outcome_of(backend, random_case(seed))[0] is None
