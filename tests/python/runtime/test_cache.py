"""The disk cache of kernels, under races, kills and damage. `explain` fills it, so little of this needs a GPU.

A process with no NVRTC has only the cache to go by, which shows whether an entry is there and sound.
"""

import os
import re
import subprocess
import sys
import time

import pytest
from support.mock import mock_gpu
from support.processes import NO_NVRTC, environment_with, result_of, results_of_all, run_scenario, start_scenario

pytestmark = pytest.mark.usefixtures("nvrtc")

NO_TOOLKIT = {"PATH": "", "CUDA_HOME": None, "CUDA_PATH": None, "CONDA_PREFIX": None}


def compiles(cache, **variables):
    return run_scenario("compile_small_kernel", GEMMSMITH_CACHE_DIR=cache, **variables)


def is_cached(cache):
    return compiles(cache, **NO_NVRTC)


def files(cache, pattern="*"):
    return sorted(path for path in cache.rglob(pattern) if path.is_file())


def identities(cache):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in files(cache, "*.kernel")}


@pytest.fixture(scope="module")
def sound_entry(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    assert compiles(cache)
    (path,) = files(cache, "*.kernel")
    return path.relative_to(cache), path.read_bytes()


def store(cache, name, content):
    path = cache / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


@pytest.fixture
def entry(sound_entry, tmp_path):
    """The one entry of a warm cache in `tmp_path`."""
    return store(tmp_path, *sound_entry)


def test_a_warm_cache_needs_no_compiler(entry, tmp_path):
    assert is_cached(tmp_path)


def test_a_cold_cache_with_no_compiler_stores_nothing(tmp_path):
    assert not is_cached(tmp_path)
    assert files(tmp_path) == []


def test_no_toolkit_is_needed(tmp_path):
    assert compiles(tmp_path, **NO_TOOLKIT)


def test_kernels_with_and_without_timeouts_are_kept_apart(entry, tmp_path):
    other = "0" if os.environ["GEMMSMITH_CHECK"] == "1" else "1"
    assert not compiles(tmp_path, GEMMSMITH_CHECK=other, **NO_NVRTC)


def test_the_default_folder_is_under_xdg_cache_home(tmp_path):
    home = tmp_path / "a caché"
    assert compiles(None, XDG_CACHE_HOME=home)
    assert len(files(home / "gemmsmith", "*.kernel")) == 1


def flipped(content, index):
    return content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]


DAMAGES = {
    "emptied": lambda content: b"",
    "halved": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
    "first-bit": lambda content: flipped(content, 0),
    "middle-bit": lambda content: flipped(content, len(content) // 2),
    "last-bit": lambda content: flipped(content, len(content) - 1),
    "deleted": None,
}
RARE_DAMAGES = ("zeroed", "first-bit", "last-bit")


def spoil(entry, damage):
    if DAMAGES[damage]:
        entry.write_bytes(DAMAGES[damage](entry.read_bytes()))
    else:
        entry.unlink()


@pytest.mark.parametrize("damage", [pytest.param(x, marks=[pytest.mark.long] * (x in RARE_DAMAGES)) for x in DAMAGES])
def test_a_damaged_entry_is_never_used_and_is_rebuilt(entry, tmp_path, damage):
    spoil(entry, damage)
    assert not is_cached(tmp_path)
    assert compiles(tmp_path)
    assert is_cached(tmp_path)
    assert files(tmp_path) == [entry]


def test_a_folder_that_cannot_be_made_is_bypassed(tmp_path):
    (tmp_path / "file").touch()
    assert compiles(tmp_path / "file" / "cache")


@pytest.mark.skipif(os.geteuid() == 0, reason="root writes to read-only folders")
def test_a_read_only_folder_is_read_and_otherwise_bypassed(entry, tmp_path):
    entry.parent.chmod(0o555)
    assert is_cached(tmp_path)
    entry.write_bytes(b"")
    assert compiles(tmp_path)
    entry.parent.chmod(0o755)


def test_a_full_disk_is_bypassed_and_keeps_no_partial_file(tmp_path):
    assert run_scenario("compile_on_a_full_disk", GEMMSMITH_CACHE_DIR=tmp_path, CUDA_CACHE_DISABLE=1)
    assert files(tmp_path) == []


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.timeout(150)
def test_results_are_right_whatever_the_state_of_the_cache_and_the_toolchain(sound_entry, tmp_path):
    """These are one test so that they start together. The warm one shows that the damage is to the kernel in use."""
    damages = [damage for damage in DAMAGES if damage not in RARE_DAMAGES]
    entries = {name: store(tmp_path / name, *sound_entry) for name in (*damages, "read-only", "warm")}
    for damage in damages:
        spoil(entries[damage], damage)
    spoil(entries["read-only"], "halved")
    entries["read-only"].parent.chmod(0o555)
    (tmp_path / "not-a-folder").touch()

    def start(name, scenario="check_small_kernel", **variables):
        return start_scenario(scenario, GEMMSMITH_CACHE_DIR=tmp_path / name, **variables)

    processes = {name: start(name) for name in (*damages, "read-only", "not-a-folder")}
    processes["full"] = start("full", "check_on_a_full_disk", CUDA_CACHE_DISABLE=1)
    processes["no toolkit"] = start("cold", **NO_TOOLKIT)
    processes["no toolkit or NVRTC"] = start("warm", **NO_TOOLKIT, **NO_NVRTC)
    results = results_of_all(processes, 120)
    entries["read-only"].parent.chmod(0o755)
    assert results == dict.fromkeys(processes, True)


@pytest.mark.parametrize(
    "scenario",
    [
        "compile_small_kernel",
        pytest.param(
            "check_small_kernel",
            marks=[pytest.mark.gpu, pytest.mark.hopper, pytest.mark.long, pytest.mark.timeout(300)],
        ),
    ],
)
def test_processes_race_and_one_is_killed(tmp_path, scenario):
    variables = {"GEMMSMITH_CACHE_DIR": tmp_path, "CUDA_CACHE_DISABLE": 1}
    victim, *others = (start_scenario(scenario, **variables) for _ in range(16))
    assert victim.stdout.readline() == "starting\n"
    time.sleep(0.1)
    victim.kill()
    victim.communicate()
    assert [result_of(process) for process in others] == [True] * 15
    assert len(files(tmp_path, "*.kernel")) == 1
    assert len(files(tmp_path, "*.tmp")) <= 1  # The victim's, which the next test is about.
    assert is_cached(tmp_path)


def test_a_store_removes_old_temporary_files_but_not_those_being_written(entry, tmp_path):
    old, fresh = tmp_path / "kernels/old.tmp", tmp_path / "kernels/fresh.tmp"
    entry.rename(old)
    os.utime(old, (time.time() - 11 * 60,) * 2)
    fresh.touch()
    assert compiles(tmp_path)
    assert files(tmp_path, "*.tmp") == [fresh]


def test_threads_race(tmp_path):
    assert run_scenario("compile_from_threads", GEMMSMITH_CACHE_DIR=tmp_path) == [True] * 8
    assert [path.suffix for path in files(tmp_path)] == [".kernel"]


@pytest.mark.parametrize("stride", [31, pytest.param(1, marks=pytest.mark.long)])
def test_every_height_needs_at_most_16_kernels_and_a_second_process_compiles_none(tmp_path, stride):
    first = run_scenario("plan_every_height", stride, GEMMSMITH_CACHE_DIR=tmp_path)
    (menu,) = first["menus"]
    kernels, offered = ({re.sub(r"-(split|w)\d+", "", name) for name in names} for names in (first["configs"], menu))
    assert kernels <= offered
    assert first["all_exist"]
    stored = identities(tmp_path)
    assert len(stored) == first["kernels"] <= first["product_kernels"] + 1
    assert first["product_kernels"] <= 16
    assert run_scenario("plan_every_height", stride, GEMMSMITH_CACHE_DIR=tmp_path) == first
    assert identities(tmp_path) == stored


@pytest.mark.parametrize("depth", range(4))
def test_no_code_is_loaded_from_where_anyone_may_write(entry, tmp_path, depth):
    [entry, *entry.parents][depth].chmod(0o777)
    assert not is_cached(tmp_path)
    assert compiles(tmp_path)


def test_the_size_limit_removes_the_oldest_kernels_and_nothing_else(sound_entry, tmp_path):
    name, _ = sound_entry
    kept = [
        store(tmp_path, "tuning/record", bytes(2**21)),
        store(tmp_path, name.parents[1] / "notes.txt", bytes(2**21)),
    ]
    old = [store(tmp_path, name.parents[1] / f"{i:016x}" / name.name, bytes(400_000)) for i in range(4)]
    for age, path in enumerate([*old, *kept], 1):
        os.utime(path, (time.time() - 86400 * age,) * 2)
    assert compiles(tmp_path, GEMMSMITH_CACHE_MIB=1)
    assert [path.exists() for path in (*kept, old[0], old[2], old[3])] == [True, True, True, False, False]
    assert is_cached(tmp_path)


@pytest.mark.gpu
def test_compiling_in_the_background_changes_no_bit(tmp_path):
    caches = {threads: tmp_path / str(threads) for threads in (0, 4)}
    runs = [
        start_scenario("serve_while_compiling", GEMMSMITH_CACHE_DIR=cache, GEMMSMITH_COMPILE_THREADS=threads)
        for threads, cache in caches.items()
    ]
    assert result_of(runs[0]) == result_of(runs[1])
    assert len(list(caches[4].glob("kernels/*"))) > len(list(caches[0].glob("kernels/*")))


LATE_IMPORT = """
import threading, time

def call():
    import numpy as np, gemmsmith as gs
    from gemmsmith._cli.buffers import upload
    a, b, out = (upload(np.ones(shape, np.float16), 0) for shape in ((200, 1024), (1024, 1024), (200, 1024)))
    gs.matmul(a, b, out=out)

thread = threading.Thread(target=call)
thread.start()
thread.join()
time.sleep(0.1)
"""


def test_a_process_ends_cleanly_while_compiling_whichever_thread_imported(nvrtc, tmp_path):
    settings = environment_with(**mock_gpu(tmp_path), GEMMSMITH_CACHE_DIR=tmp_path, GEMMSMITH_COMPILE_THREADS=2)
    subprocess.run([sys.executable, "-c", LATE_IMPORT], env=settings, check=True, timeout=100)


PREFILL = """
import os, pathlib, time, numpy as np, gemmsmith as gs
from gemmsmith._cli.buffers import upload

def layer(tokens):
    shapes = (tokens, 64), (tokens, 2), (4, 64, 128), (4, 64, 64), (tokens, 64)
    x, weights, w_in, w_out, out = (upload(np.ones(shape, np.float16), 0) for shape in shapes)
    gs.moe(x, upload(np.zeros((tokens, 2), np.int32), 0), weights, w_in, w_out, out=out)

layer(100)
cache = pathlib.Path(os.environ["GEMMSMITH_CACHE_DIR"])
while sum(b"bool picks = true" in file.read_bytes() for file in cache.glob("kernels/*/*.kernel")) < 2:
    time.sleep(0.2)
"""


def test_an_expert_layers_prefill_prepares_its_decoding(nvrtc, tmp_path):
    settings = environment_with(**mock_gpu(tmp_path), GEMMSMITH_CACHE_DIR=tmp_path, GEMMSMITH_COMPILE_THREADS=2)
    subprocess.run([sys.executable, "-c", PREFILL], env=settings, check=True, timeout=100)
