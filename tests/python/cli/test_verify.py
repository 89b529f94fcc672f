"""`gemmsmith verify`. Where no GPU is needed, the CPU stands for it, and a config's name says how that misbehaves."""

import getpass
import itertools
import os
import platform
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.cli import fails, outcome
from support.mock import mock_gpu
from support.processes import NO_NVRTC, environment_with

from gemmsmith import _native
from gemmsmith._cli.verify import cases, children, machines, outputs, report, trials, verdicts
from gemmsmith._cli.verify.cases import Case
from gemmsmith._cli.verify.machines import Form, Machine
from gemmsmith._cli.verify.trials import Outcome
from gemmsmith._operands.protocol import untracked

REPORT = Path("gemmsmith-verify.txt")
BLACKWELL = [Form(name, "blackwell", False) for name in ("16-bit", "tf32", "fp8", "int8", "block-scaled")]
FORMS = {"sm_100": BLACKWELL, "sm_120": [Form("block-scaled", "portable-blockscaled", False)]}
TINY = cases._small(cases._BF16, m=9, n=16, k=24)
SABOTAGE = """
import ctypes, os, time
from gemmsmith._cli.verify import trials

class Sabotaged(trials.Launch):
    runs = 0

    def __init__(self, case, config, *rest):
        super().__init__(case, config, *rest)
        self.config = config

    def work(self):
        Sabotaged.latest = self.config
        return super().work()

    def run(self):
        has_watchdog = os.environ["GEMMSMITH_CHECK"] == "1"
        if self.config == "hang":
            time.sleep(600)
        if self.config == "crash":
            ctypes.string_at(0)
        if self.config == "fault" or self.config == ("watched" if has_watchdog else "unwatched"):
            raise RuntimeError(f"an illegal address, in {os.getcwd()}/kernel.cu")
        return 0 if self.config == "idle" else super().run()

    def read(self):
        results = [x.copy() for x in super().read()]
        Sabotaged.runs += self.config == "race"
        if self.config == "wrong" or (self.config == "race" and Sabotaged.runs == 3):
            results[0][4, 7] += 1
        return results

trials.Launch = Sabotaged
measure = trials._native.measure
trials._native.measure = lambda works: measure(works) and {"fast": 1e-3, "slow": 4e-3}.get(Sabotaged.latest, 2e-3)
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def install(monkeypatch):
    """A function that sets the table of cases, and returns the list of the verdicts that get recorded."""

    def install(*table, is_on=False, prelude=SABOTAGE):
        forms = [Form(name, "", is_on) for name in dict.fromkeys(case.form for case in table if case.form)]
        recorded = []
        monkeypatch.setattr(machines, "find", lambda _: Machine(None, "sm_100", forms, {"GPU": "a CPU"}))
        monkeypatch.setattr(cases, "table_for", lambda *_: list(table))
        monkeypatch.setattr(children, "_PROGRAM", children._PROGRAM.replace("from ", f"{prelude}\nfrom ", 1))
        monkeypatch.setattr(_native, "record_verified", lambda _, names: recorded.append(names))
        return recorded

    return install


def plain(config):
    return Case("plain", config, config, TINY)


def form(name, checked="fine", timed="fast"):
    return Case(name, "small", checked, TINY, form=name), Case(name, "large", timed, TINY, is_timed=True, form=name)


def rows_of(text):
    return dict(line.split(maxsplit=1) for line in text.splitlines() if line.startswith("  "))


def refuse(*_):
    raise RuntimeError("the cache cannot be written")


def test_each_failure_is_pinned_on_its_case_and_the_rest_still_run(install, tmp_path):
    expected = {
        "hang": "hang: no result in 2 s",
        "crash": "crash: Segmentation fault",
        "fault": "error: an illegal address, in <path>",
        "wrong": "differs from the CPU's in 1 of 144, in [4:5, 7:8]",
        "idle": "144 of 144, in [0:9, 0:16]: they were never written",
        "race": "differs from its first run's",
    }
    recorded = install(*map(plain, [*expected, "fine"]), *form("good"))
    status, out, err = outcome("verify --timeout 2 --jobs 2")
    assert (status, out) == (1, REPORT.read_text())
    assert err.endswith(f"6 of 9 cases failed. Attach {REPORT} to a bug report.\n") and "plain.fine  ok" in err
    rows = rows_of(out)
    assert [config for config, words in expected.items() if words not in rows[f"plain.{config}"]] == []
    assert (rows["plain"], rows["good"]) == ("1 of 7 passed", "off: it passed, but other cases failed")
    assert recorded == [[]] and str(tmp_path) not in out


def test_only_the_forms_that_are_faster_are_turned_on(install):
    recorded = install(plain("fine"), *form("quick"), *form("sluggish", timed="slow"))
    REPORT.write_text("gemmsmith verify report\nan earlier one\n")
    status, out, err = outcome("verify --quiet --jobs 1")
    assert (status, err, recorded) == (0, "", [[], ["quick"]])
    rows = rows_of(REPORT.read_text())
    assert rows["quick"].startswith("on: ") and "only 0.5 to 0.5 times" in rows["sluggish"]
    assert rows["quick.large"].startswith("1000.0 us") and rows["quick.large"].endswith("portable 2000.0 us")
    assert "passed all 5 cases" in out and os.listdir() == [str(REPORT)]


def test_a_form_has_to_pass_with_the_watchdog_and_without(install, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_CHECK", "1")
    recorded = install(*form("a", "watched"), *form("b", "unwatched"), plain("watched"))
    status, out, err = outcome("verify --jobs 1")
    rows = rows_of(out)
    assert (status, recorded) == (1, [[]])
    assert (rows["a"], rows["b"], rows["plain"]) == ("off: it failed", "off: it failed", "1 of 1 passed")
    assert "a.large" not in err and "time 1" not in err


def test_only_turns_nothing_on(install):
    recorded = install(*form("quick"), plain("crash"))
    assert "'quick.*', 'plain.*'" in fails("verify --only quick") and recorded == []
    status, out, _ = outcome("verify --only '*.large' --report mine.txt")
    assert (status, recorded, out) == (0, [[]], Path("mine.txt").read_text())
    assert rows_of(out)["quick"] == "off: --only was given"


def test_an_interrupted_run_has_withdrawn_the_verdict_and_leaves_no_child(install, monkeypatch):
    recorded, started, start = install(*form("quick"), is_on=True), [], subprocess.Popen

    def watched_start(*arguments, **options):
        assert recorded == [[]]
        started.append(start(*arguments, **options))
        return started[-1]

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(subprocess, "Popen", watched_start)
    monkeypatch.setattr(children.connection, "wait", interrupt)
    assert outcome("verify")[0] == 130
    assert (recorded, os.listdir(), [child.returncode for child in started]) == ([[]], [], [-9])


def test_a_gpu_that_takes_one_process_at_a_time(install):
    install(*map(plain, "abc"), prelude="import fcntl as f; f.flock(lock := open('lock', 'w'), f.LOCK_EX | f.LOCK_NB)")
    assert outcome("verify --jobs 2")[0] == 0


def test_a_gpu_that_cannot_be_opened(install):
    install(*map(plain, "abc"), prelude="sys.exit('it is busy')")
    status, out, _ = outcome("verify")
    assert (status, out.count("no process could open the GPU: crash: exit status 1: it is busy")) == (1, 3)


def test_a_cache_that_cannot_be_written(install, monkeypatch):
    install(*form("quick"), is_on=True)
    monkeypatch.setattr(_native, "record_verified", refuse)
    assert "cannot be withdrawn" in fails("verify")
    machine = Machine(0, "sm_100", BLACKWELL, {})
    verdicts.withdraw(machine)
    (verdict,), error = verdicts.store(machine, [verdicts.Verdict("fp8", True, "it passed")])
    assert not verdict.is_on and "cannot be written" in error


@pytest.mark.parametrize(
    ("times", "is_on"),
    [([1, 1.9], True), ([1, 1.99], False), ([0.1, 3], False), ([1, None], False), ([], False)],
)
def test_a_form_has_to_be_faster_on_every_shape(times, is_on):
    small, large = form("fp8")
    timed = {large._replace(label=str(i)): Outcome(seconds=x, baseline_seconds=2) for i, x in enumerate(times)}
    decided = verdicts.decide(BLACKWELL, {small: Outcome(), **timed}, is_whole=True)
    assert [verdict.form for verdict in decided if verdict.is_on] == ["fp8"] * is_on


def test_a_hopeless_kernel_is_not_replayed(monkeypatch):
    monkeypatch.setattr(_native, "measure", refuse)
    launch = trials.Launch(plain("fine"), None, trials.arguments_of(plain("fine"), None), None)
    assert trials._seconds([launch], hopeless=0) > 0


@pytest.mark.parametrize(
    ("path", "words"), [("notes.txt", "not a report"), (".", "not a regular file"), ("none/report.txt", "no folder")]
)
def test_a_bad_place_for_the_report_is_refused_before_anything_is_withdrawn(install, path, words):
    recorded = install(*form("quick"))
    Path("notes.txt").write_text("mine")
    assert words in fails(f"verify --report {path}") and recorded == []


def test_a_report_is_written_whole_or_not_at_all(monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    report.write(REPORT, "gemmsmith verify report\nfirst")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=str(REPORT)):
        report.write(REPORT, "gemmsmith verify report\nsecond")
    assert os.listdir() == [str(REPORT)] and REPORT.read_text().endswith("first")


def test_a_report_has_no_private_words(monkeypatch):
    monkeypatch.setenv("HOME", "/home/Ann Lee")
    monkeypatch.setattr(getpass, "getuser", lambda: "alee")
    monkeypatch.setattr(platform, "node", lambda: "gpu7.example.com")
    message = "alee@gpu7: /home/Ann Lee/x.so\nand '/srv/my lab/y', or work/z.cu on gpu7.example.com" + " more" * 999
    text = report.text_of(Machine(0, "sm_80", [], {}), {plain("x"): Outcome(message)}, [], 1)
    assert "<name>@<name>: <path> and <path>, or <path> on <name> more" in text and len(text) < 500


def test_without_a_gpu(monkeypatch):
    assert "checked against" in fails("verify --device cpu")
    assert "no cuda:99" in fails("verify --device cuda:99")
    monkeypatch.setattr(_native, "default_gpu", lambda: None)
    assert "no supported GPU" in fails("verify")


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
def test_the_comparison_finds_one_element(dtype):
    expected = np.linspace(0, 64, 65).astype(dtype)

    def passes(index, value, is_exact):
        found = expected.copy()
        found[index] = value
        try:
            outputs.compare([found], [expected], is_exact=is_exact, source="")
        except outputs.Wrong:
            return False
        return True

    neighbour = 32 * (1 + float(ml_dtypes.finfo(dtype).eps))
    assert passes(0, -0.0, True) and passes(32, neighbour, False)
    assert not any([passes(32, neighbour, True), passes(1, 1.1, False), passes(1, np.nan, False)])
    expected[-1:].view(np.uint8)[:] = outputs._FILL  # As in a row that is in no group.
    assert not passes(-1, 0, False) and not passes(1, 1.1, False)


def test_a_write_outside_an_output_is_found():
    launch = trials.Launch(plain("fine"), None, trials.arguments_of(plain("fine"), None), None)
    launch.buffers = (launch.buffers[0].window(1, (9, 16), (16, 1)),)
    with pytest.raises(outputs.Wrong, match="memory after an output"):
        launch.results()


def test_every_small_case_runs_on_the_cpu():
    table = cases.table_for("sm_90", BLACKWELL)
    assert len({case.name for case in table}) == len(table)
    assert {case.form for case in table if case.is_timed} == {None, *(x.name for x in BLACKWELL)}
    for case in (case for case in table if not case.is_timed):
        for result in trials.Launch(case, None, trials.arguments_of(case, None), None).results():
            written = result[~outputs._is_unwritten(result)].ravel()[:100000].astype(np.float32)
            assert written.any() and np.isfinite(written).all(), case.name


def print_refusals():
    """It runs in a process with no NVRTC, where plans compile nothing."""
    archs_of = {}
    for arch in ("sm_80", "sm_86", "sm_90", *FORMS):
        for case in cases.table_for(arch, FORMS.get(arch, [])):
            archs_of.setdefault(case, []).append(arch)
    for case, archs in archs_of.items():
        arguments = trials.arguments_of(case, None)
        out = trials.Launch(case, None, arguments, None).buffers
        for arch, config in itertools.product(archs, case.configs):
            try:
                _native.describe(case.problem.recipe(config), *untracked(arguments), out).explain(arch)
            except (TypeError, ValueError) as error:
                print(arch, case.name, error)


def test_every_config_fits_its_case():
    done = subprocess.run(
        [sys.executable, __file__], env=environment_with(**NO_NVRTC), capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_kernels_that_write_nothing_are_rejected(nvrtc, tmp_path):
    command = [sys.executable, "-m", "gemmsmith", "verify", "--only", "thin.bf16", "--only", "small.sort"]
    environment = environment_with(**mock_gpu(tmp_path, capability=86))
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    rows = rows_of(REPORT.read_text())
    assert done.returncode == 1 and rows["GPU"].startswith("Mock, sm_86")
    assert "never written (thin-16x32" in rows["thin.bf16"] and "never written" in rows["small.sort"]
    assert "/" not in REPORT.read_text()


@pytest.mark.gpu
@pytest.mark.timeout(180)
def test_on_a_gpu():
    status, out, err = outcome("verify --only portable.bf16 --only 'thin.[bd]*' --only small.moe")
    assert status == 0, out + err
    assert "passed all 4 cases" in out and "TFLOP/s" in rows_of(out)["thin.decode"]


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.timeout(180)
def test_on_a_hopper():
    status, out, err = outcome("verify --only hopper.coop --only narrow.int4")
    assert status == 0, out + err


if __name__ == "__main__":
    print_refusals()
