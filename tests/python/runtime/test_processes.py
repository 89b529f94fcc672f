"""Forks, threads, first calls and repeatability: whatever needs a process that has not called the library yet."""

import pytest
from support.parameters import CPU_CONFIGS
from support.processes import NO_NVRTC, results_of_all, run_scenario, start_scenario
from support.scenarios import SIZE

GPU_TIMEOUT_SECONDS = 40
UNCHECKED_CASES = ["operands-dense", "coop-128x256-c2x1-linear", "pingpong-128x192-c2x1-halves"]
THREAD_RESULTS = [[SIZE + 2 * index] for index in range(8)]

on_the_cpu = pytest.mark.parametrize("backend", CPU_CONFIGS, indirect=True)


@on_the_cpu
def test_fork_before_any_call(backend):
    assert run_scenario("call_after_fork", backend.name, GEMMSMITH_NUM_THREADS=4) == [SIZE]


@on_the_cpu
def test_fork_once_the_threads_have_started(backend):
    assert run_scenario("call_before_and_after_fork", backend.name, GEMMSMITH_NUM_THREADS=4) == [[SIZE]] * 3


@on_the_cpu
def test_first_calls_from_eight_threads(backend):
    assert run_scenario("first_calls_from_threads", backend.name, GEMMSMITH_NUM_THREADS=4) == THREAD_RESULTS


@pytest.mark.long
def test_first_call_in_a_backward_pass():
    pytest.importorskip("torch")
    assert run_scenario("first_call_in_backward", "cpu-eigen") == [SIZE]


@on_the_cpu
def test_repeated_calls_give_one_hash(backend):
    first, second = (run_scenario("hash_repeated_calls", backend.name) for _ in range(2))
    assert len(first) == 1
    assert first == second


@pytest.mark.gpu
@pytest.mark.hopper
def test_fresh_processes_on_the_gpu(tmp_path):
    """These are one test so that they start together: each spends seconds on importing PyTorch and starting CUDA."""
    warm = {"GEMMSMITH_CACHE_DIR": tmp_path / "warm"}
    cold = {"GEMMSMITH_CACHE_DIR": tmp_path / "cold"}
    processes = {
        "fork": start_scenario("call_after_fork", "gpu"),
        "threads": start_scenario("first_calls_from_threads", "gpu"),
        "backward": start_scenario("first_call_in_backward", "gpu"),
        "capture": start_scenario("first_call_in_capture", GEMMSMITH_CHECK=None),
        "no timeouts": start_scenario("check_cases", *UNCHECKED_CASES, GEMMSMITH_CHECK=None),
        "hash": start_scenario("hash_repeated_calls", "gpu", GEMMSMITH_CHECK=None),
        "hash again": start_scenario("hash_repeated_calls", "gpu", GEMMSMITH_CHECK=None),
        "cold, no NVRTC": start_scenario("run_small_kernel", **cold, **NO_NVRTC),
    }
    run_scenario("compile_small_kernel", **warm)
    processes["warm, no NVRTC"] = start_scenario("run_small_kernel", **warm, **NO_NVRTC)
    results = results_of_all(processes, GPU_TIMEOUT_SECONDS)
    print(*(f"{name}: {result}" for name, result in results.items()), sep="\n")

    assert "pip install" in results.pop("cold, no NVRTC")
    hashes = results.pop("hash")
    assert len(hashes) == 1
    assert results == {
        "fork": [SIZE],
        "threads": THREAD_RESULTS,
        "backward": [SIZE],
        "capture": [[4 * (SIZE - 2)], [4 * SIZE]],
        "no timeouts": UNCHECKED_CASES,
        "hash again": hashes,
        "warm, no NVRTC": [SIZE],
    }
