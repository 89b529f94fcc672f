"""The table of cases on the portable kernel, as each architecture other than Hopper would run it.

A few cases run by default. With `-m gpu --architectures=all -n 15`, pytest runs them all.
"""

import itertools
import zlib
from dataclasses import replace

import pytest
from support import architectures, backends
from support.architectures import ARCHITECTURES, TILES, UNKNOWN
from support.case import Case, Data
from support.table import CASES

QUICK = (
    "bfloat16-mn",
    "coop-128x256-c2x1-halves",
    "ragged-rows-planned",
    "8bit-block-normal",
    "mx-bf16-mxfp4",
    "thin-fp8-line-normal",
    "fp32-default-kn",
    "sparse-b-bf16-normal",
)
# One case in so many also goes through PTX.
UNKNOWN_SAMPLE = 40


def pytest_generate_tests(metafunc):
    if "case" not in metafunc.fixturenames:
        return
    asked, parameters = metafunc.config.option.architectures, []
    for case in CASES:
        if case.name in QUICK or (asked and case.runs_on_gpu):
            is_sampled = case.name == QUICK[0] or zlib.crc32(case.name.encode()) % UNKNOWN_SAMPLE == 0
            names = (*ARCHITECTURES, *[UNKNOWN] * is_sampled) if asked in (None, "all") else asked.split(",")
            parameters.append(pytest.param(case, names, id=case.name, marks=[pytest.mark.long] * case.long_on_gpu))
    metafunc.parametrize(("case", "names"), parameters)


@pytest.mark.gpu
@pytest.mark.hopper
def test_case_on_other_architectures(case, names, check_as):
    check_as(case, names)


def test_the_quick_cases_exist():
    assert set(QUICK) <= {case.name for case in CASES if not case.long_on_gpu}


def test_hopper_tiles_are_spread_over_the_portable_ones_and_keep_their_strategy():
    forced = [case for case in CASES if (case.config or "").startswith("hopper-")]
    for name in ARCHITECTURES:
        firsts = [architectures.configs_to_try(case, name)[0] for case in forced]
        assert all(any(config.startswith(f"portable-{tile}") for config in firsts) for tile in TILES)
    case = Case("any", "", (8, 8, 8), config="hopper-coop-128x256-c1x2-swapped-s4-rolled-rows8-split3-dynamic")
    expected = {f"portable-{tile}-split3-dynamic" for tile in TILES}
    assert set(architectures.configs_to_try(case, "sm_86")) == expected
    for config in (None, "thin-16x32-w4", "split4", "portable"):
        assert architectures.configs_to_try(replace(case, config=config), "sm_86") == [config]


def test_a_trial_starts_each_run_from_the_same_memory():
    (case,) = [case for case in CASES if case.name == "matmul-accumulate"]
    trial = backends.Trial(backends.Cpu("cpu-eigen"), case, Data(case).expected())
    first, second = (trial.run({})[0].copy() for _ in range(2))
    assert (first == second).all()


def test_a_failure_names_each_architecture_and_ends_the_emulation(monkeypatch, capsys):
    switches, runs = [], itertools.count()
    monkeypatch.setattr(architectures.gs._native, "_emulate", switches.append)
    monkeypatch.delenv("GEMMSMITH_EMULATE", raising=False)

    def fail_all_but_the_second(_trial, _architecture):
        assert next(runs) == 1

    monkeypatch.setattr(backends.Trial, "run_as", fail_all_but_the_second)
    case = Case("any", "", (8, 8, 8))
    with pytest.raises(AssertionError):
        backends.run_and_check_as(backends.Cpu("cpu-eigen"), case, ARCHITECTURES[:3])
    assert "fails as sm_80, sm_89, and passes as sm_86" in capsys.readouterr().out
    assert switches == ["sm_80", "", "sm_86", "", "sm_89", ""]
