"""Tuning's options, its records on a mock driver, and its results on a GPU. The search has tests in tests/cpp."""

import json
import os
import re
import subprocess
import sys
import time

import numpy as np
import pytest
from support.case import BF16, FP32
from support.mock import TESTS, mock_gpu
from support.processes import run_scenario
from support.scenarios import SIZE

import gemmsmith as gs
from gemmsmith import _cli, _tuning

WINNER = "thin-16x32-w2"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_TUNING_DIR", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("preset", "fast", ValueError),
        ("max_kernels", 0, ValueError),
        ("max_kernels", 1.5, TypeError),
        ("seconds", 0, ValueError),
        ("seconds", float("nan"), ValueError),
        ("seconds", "5", TypeError),
        ("allow", None, TypeError),
        ("deny", [re.compile("x")], TypeError),
    ],
)
def test_bad_options_are_refused(name, value, error):
    with pytest.raises(error, match=f"tuning: '{name}' is"), gs.tuning(**{name: value}):
        pass
    assert not _tuning.is_on()


def test_it_nests_ends_on_an_error_and_leaves_the_cpu_alone(folder):
    x = np.ones((4, 4), np.float32)
    with gs.tuning() as results:
        with pytest.raises(KeyError), gs.tuning("exhaustive"):
            raise KeyError
        assert _tuning.is_on()
        assert (gs.matmul(x, x) == 4).all()
    assert (_tuning.is_on(), results, list(folder.iterdir())) == (False, [], [])


@pytest.mark.parametrize(
    ("flag", "reason"), [("--device=cpu", "only a GPU"), ("--config=portable", "never"), ("--batch-invariant", "never")]
)
def test_the_command_refuses_what_is_not_tuned(flag, reason, capsys):
    assert _cli.main(["tune", "-m8", "-n8", "-k8", flag]) == 1
    assert reason in capsys.readouterr().err


@pytest.fixture(scope="module")
def seen(tmp_path_factory, nvrtc):
    folder = tmp_path_factory.mktemp("driver")
    environment = {
        **os.environ,
        **mock_gpu(folder, TESTS / "mock_stopwatch.c", capability=86),
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GEMMSMITH_TUNING_DIR": str(folder / "records"),
        "MOCK_FACTOR": "0.95",  # The default is timed first, and so loses.
    }
    line = [sys.executable, "-m", "support.tuning_on_mock"]
    done = subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]) | {"progress": done.stderr}


def test_a_capture_is_not_tuned_but_the_next_call_is(seen):
    assert seen["captured"] == [seen["untuned"], 0]
    assert seen["after capture"] == [WINNER] != seen["untuned"]
    (result,) = seen["results"]
    assert (result["config"], [result["default_config"]], [*result["times"]]) == (WINNER, seen["untuned"], [WINNER])


def test_a_record_serves_its_bucket_with_tuning_off_unless_a_config_is_forced(seen):
    assert seen["text"].startswith("gemmsmith tuning record 1\ngpu: Mock, sm_86, 40 SMs\nproblem: M<=8 N=64 K=512,")
    assert [configs == [WINNER] for configs in seen["off"]] == [True, True, False, False]
    assert seen["again"] == seen["exempt"] == []


def test_a_newer_damaged_or_stale_record_is_kept_and_passed_over(seen):
    assert seen["passed over"] == [seen["untuned"]] * 3
    assert seen["beside"] == [1, 2, True]


def test_retuning_happens_once_and_can_restore_the_default(seen):
    assert seen["retuned"] == [1, seen["untuned"], 0]


def test_a_result_says_why_it_has_no_record(seen):
    (empty,), ((unwritten,), configs) = seen["nothing allowed"], seen["unwritable"]
    assert (empty["record"], "'allow' and 'deny'" in empty["note"]) == ("", True)
    assert (unwritten["record"], "cannot be written" in unwritten["note"], configs) == ("", True, [WINNER])


def test_a_winner_may_need_more_workspace_than_the_default(seen):
    assert [result["config"] for result in seen["split"]] == ["portable-16x64-w1x4-split4"]


def test_the_command_reports_its_progress_and_its_record(seen):
    status, printed = seen["command"]
    assert (status, f"chosen   {WINNER}" in printed, "record   /" in printed) == (0, True, True)
    assert re.search(r"tuning M<=8.*\n.*compiled 1 of 1.*\n.*timed 1 .*\n.*against", seen["progress"])


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def integers(torch, *shape):
    return torch.randint(-2, 3, shape, device="cuda").bfloat16()


@gs.fuse
def accumulate(acc, c, total, peak, column_peaks):
    """Each extra run would raise c, and with it the maxima."""
    z = acc + c
    return z, gs.sum(acc, initial=total), gs.absmax(z, initial=peak), gs.amax(z, axis=-2, initial=column_peaks)


def test_tuning_has_no_side_effects(backend):
    a = backend.from_numpy(np.ones((256, 64)), BF16)
    state = tuple(backend.from_numpy(start, FP32) for start in (np.ones((256, 256)), 0, 100, np.arange(256)))
    with gs.tuning(max_kernels=3) as results:
        for calls, value in (1, 65), (2, 129):
            accumulate(a, a.T, *state, out=state, **backend.options())
            c, total, peak, column_peaks = map(backend.to_numpy, state)
            assert (c == value).all()
            assert (total.item(), peak.item()) == (calls * 64 * 256 * 256, max(value, 100))
            assert np.array_equal(column_peaks, np.maximum(np.arange(256), value))
    outcomes = [(bool(result.times), result.rejected, result.note) for result in results]
    assert outcomes == [(True, [], "")] * (backend.name == "gpu")


@pytest.mark.gpu
def test_problems_are_tuned_in_time_and_their_records_serve_another_process_rightly(torch):
    a, w = integers(torch, 2048, 1024), integers(torch, 1536, 1024)
    expected = (a.double() @ w.double().T).bfloat16()
    invariant = gs.explain(a, w.T, batch_invariant=True).steps[0].config
    for rows in 1024, 2048:
        gs.matmul(a[:rows], w.T)
        start = time.monotonic()
        with gs.tuning() as results:
            assert torch.equal(gs.matmul(a[:rows], w.T), expected[:rows])
        assert time.monotonic() - start < 5.5
        (result,) = results
        assert (bool(result.times), result.rejected, result.note) == (True, [], "")
        assert gs.explain(a[:rows], w.T).steps[0].config == result.config
    assert gs.explain(a, w.T, batch_invariant=True).steps[0].config == invariant
    assert run_scenario("multiply_beside_records") == result.config


@pytest.mark.gpu
def test_a_first_call_in_a_graph_capture_is_not_tuned(torch, folder):
    a, w = integers(torch, 2048, 1024), integers(torch, 1536, 1024)
    graph = torch.cuda.CUDAGraph()
    with gs.tuning() as results, torch.cuda.graph(graph):
        y = gs.matmul(a, w.T)
    graph.replay()
    assert torch.equal(y, (a.double() @ w.double().T).bfloat16())
    assert (results, list(folder.iterdir())) == ([], [])


@pytest.mark.gpu
def test_a_process_may_begin_with_a_capture_while_tuning(tmp_path_factory):
    cold = tmp_path_factory.mktemp("cache")
    assert run_scenario("first_call_in_capture_while_tuning", GEMMSMITH_CACHE_DIR=cold) == {
        "replayed": [[4 * (SIZE - 2)], [4 * SIZE]],
        "recorded": [],
        "eager": [SIZE],
        "tuned": [0, 1],
    }


@pytest.mark.gpu
def test_ragged_rows_and_a_split_k_agree_with_the_default(torch):
    a, w = integers(torch, 64, 8192), integers(torch, 2, 128, 8192)
    offsets = torch.tensor([0, 24, 64], device="cuda", dtype=torch.int32)
    with gs.tuning(max_kernels=2, allow="*-split*") as results:
        y = gs.matmul(a, w.mT, offsets=offsets)
    assert torch.equal(y, torch.cat([a[:24].double() @ w[0].double().T, a[24:].double() @ w[1].double().T]).bfloat16())
    assert [(result.rejected, result.note) for result in results] == [([], "")]
