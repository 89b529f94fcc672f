"""Each cell of the table in docs/support.md."""

import contextlib

import pytest
from support.documented import COLUMNS, CPU, FEATURES, cells
from support.processes import NO_NVRTC, run_scenario

CELLS = cells()
each_feature = pytest.mark.parametrize("feature", CELLS)


def refused_if(word):
    return pytest.raises((TypeError, ValueError), match="2:4") if word == "no" else contextlib.nullcontext()


def test_the_columns_of_gpus_say_what_the_planner_does():
    """With no compiler, so that planning is all that takes time."""
    documented = {feature: {column: words[column] for column in COLUMNS} for feature, words in CELLS.items()}
    assert run_scenario("plan_documented_features", **NO_NVRTC) == documented


def test_no_column_goes_unchecked():
    assert all(list(words) == [CPU, *COLUMNS] for words in CELLS.values())


@each_feature
@pytest.mark.parametrize("backend", ["cpu-eigen"], indirect=True)
def test_the_column_of_the_cpu(feature, check):
    assert CELLS[feature][CPU] in ("yes", "no")
    with refused_if(CELLS[feature][CPU]):
        check(FEATURES[feature])


@each_feature
@pytest.mark.gpu
@pytest.mark.hopper
def test_the_columns_of_gpus_by_running(feature, check_as):
    for column, names in COLUMNS.items():
        with refused_if(CELLS[feature][column]):
            check_as(FEATURES[feature], names[:1])
