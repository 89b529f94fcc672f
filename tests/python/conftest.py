"""Options, markers and fixtures of the Python tests.

pytest                      everything that this machine can run
pytest -m gpu               only what needs a GPU
pytest --long               adds the slow tests, and many more random cases
pytest --compile-only       puts every GPU case through the compiler in place of running it, which needs no GPU
pytest --architectures=all  has a Hopper take the whole table of cases through the other architectures by emulation

On any other GPU, or under GEMMSMITH_EMULATE, portable tiles stand for Hopper's and the tests marked hopper are skipped.
"""

import functools
import os
import shutil
import tempfile
import warnings

import pytest

pytest.register_assert_rewrite("support.backends")

from support import backends  # noqa: E402
from support.architectures import HOPPER  # noqa: E402
from support.case import Data  # noqa: E402
from support.faults import GpuFaults  # noqa: E402
from support.parameters import EVERY_BACKEND  # noqa: E402
from support.workers import Workers, prepare  # noqa: E402

import gemmsmith as gs  # noqa: E402

CPU_TIMEOUT_SECONDS = 600
GPU_TIMEOUT_SECONDS = 60
WORKERS = pytest.StashKey[Workers]()


def pytest_addoption(parser):
    group = parser.getgroup("gemmsmith")
    group.addoption("--long", action="store_true", help="also run the tests marked long")
    group.addoption("--compile-only", action="store_true", help="only compile the GPU cases")
    group.addoption("--architectures", metavar="all|sm_80,...", help="emulate these over the whole table of cases")
    group.addoption("--restarts", type=int, default=2, help="how often to go on in a new process after a GPU fault")
    group.addoption("--after", metavar="NODEID", help="leave out the tests up to and including this one")


def pytest_configure(config):
    os.environ.setdefault("GEMMSMITH_CHECK", "1")
    os.environ.setdefault("GEMMSMITH_COMPILE_THREADS", "0")  # Few of the tests' products come with a second M.
    if "GEMMSMITH_CACHE_DIR" not in os.environ:
        os.environ["GEMMSMITH_CACHE_DIR"] = cache = tempfile.mkdtemp(prefix="gemmsmith-tests-")
        config.add_cleanup(functools.partial(shutil.rmtree, cache, ignore_errors=True))
    config.pluginmanager.register(GpuFaults())


def pytest_generate_tests(metafunc):
    """A test that takes `backend`, itself or through `check`, runs on each one unless it names its own."""
    named = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    if "backend" in metafunc.fixturenames and not any("backend" in names for names in named):
        if metafunc.definition.get_closest_marker("gpu"):
            metafunc.parametrize("backend", ["gpu"], indirect=True)
        else:
            metafunc.parametrize("backend", EVERY_BACKEND, indirect=True)


def _is_gpu(item):
    return item.get_closest_marker("gpu") is not None


def _checks_on_gpu(item, fixtures=("check", "check_as")):
    return _is_gpu(item) and not set(fixtures).isdisjoint(getattr(item, "fixturenames", ()))


def _uses_workers(item):
    """They compile for Hopper alone: only a process that has the GPU can compile an emulation's kernels."""
    return _checks_on_gpu(item, ["check"]) and backends.architecture() == HOPPER


def _case_of(item):
    return getattr(getattr(item, "callspec", None), "params", {}).get("case")


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if item.get_closest_marker("long") and not config.option.long:
            return False
        return _checks_on_gpu(item) or not config.option.compile_only

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    # The tests that wait for the workers go last, so that all the others run while the workers compile.
    items[:] = sorted(filter(is_wanted, items), key=lambda item: _uses_workers(item) * (1 if _case_of(item) else 2))
    if config.option.after:
        del items[: [item.nodeid for item in items].index(config.option.after) + 1]

    for item in items:
        runs_on_gpu = _is_gpu(item) and not config.option.compile_only
        if runs_on_gpu and backends.missing_gpu():
            item.add_marker(pytest.mark.skip(reason=backends.missing_gpu()))
        elif item.get_closest_marker("hopper") and backends.architecture() != HOPPER:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU that emulates no other"))
        elif not item.get_closest_marker("timeout"):
            # A signal cannot interrupt the driver, the compiler or the engine.
            seconds = GPU_TIMEOUT_SECONDS if runs_on_gpu else CPU_TIMEOUT_SECONDS
            item.add_marker(pytest.mark.timeout(seconds, method="thread"))


def pytest_collection_finish(session):
    config = session.config
    items = [item for item in session.items if _uses_workers(item) and not item.get_closest_marker("skip")]
    if items and not config.option.collectonly:
        config.stash[WORKERS] = Workers()
        # Under xdist a process does not know yet which tests it will get.
        if not hasattr(config, "workerinput"):
            config.stash[WORKERS].start(filter(None, map(_case_of, items)))


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish(session):
    if WORKERS in session.config.stash:
        session.config.stash[WORKERS].close()


@pytest.fixture
def backend(request):
    if request.config.option.compile_only:
        return None
    if request.param == "cpu-onednn" and not backends.has_onednn():
        pytest.skip("needs oneDNN")
    return backends.named(request.param)


@pytest.fixture
def device():
    """Of a test that names none."""
    return "cpu"


@pytest.fixture
def make(device):
    from support.compat import maker  # It needs PyTorch.

    return maker(device)


@functools.lru_cache(maxsize=1)
def _expected_on_cpu(case):
    return Data(case).expected(on_tensor_cores=False)


@pytest.fixture
def check(request, backend):
    """A function that runs cases on `backend` and compares them with the reference. It returns the results."""

    def check_on_cpu(*cases):
        results = []
        for case in cases:
            print(case.describe())
            results.append(backends.run_and_check(backend, case, _expected_on_cpu(case)))
        return results

    def check_on_hopper(*cases):
        workers = request.config.stash[WORKERS]
        workers.start(cases)
        results = []
        for case in cases:
            print(case.describe())
            prepared = workers.take(case)
            print("steps:", *prepared.configs)
            if backend:
                results.append(backends.run_and_check(backend, prepared.case, prepared.expected))
            else:
                _check_compilation(prepared)
        return results

    def check_on_other_gpu(*cases):
        results = []
        for case in cases:
            print(case.describe())
            if backend:
                results.append(backends.run_and_check(backend, case, Data(case).expected()))
            else:
                _check_compilation(prepare(case, backends.architecture()))
        return results

    if isinstance(backend, backends.Cpu):
        return check_on_cpu
    return check_on_hopper if backends.architecture() == HOPPER else check_on_other_gpu


@pytest.fixture
def check_as(backend):
    """A function that checks a case as each of some architectures would run it."""

    def check(case, names):
        print(case.describe())
        if backend:
            backends.run_and_check_as(backend, case, names)
        else:
            expected = Data(case).expected()
            for name in names:
                print("compiling for", name)
                _check_compilation(prepare(case, name, expected))

    return check


@pytest.fixture
def outputs_of(check):
    """Like `check`, for a test that goes on to look at the outputs of one case."""
    return lambda case: (check(case) or pytest.skip("only compiled"))[0]


def _check_compilation(prepared):
    assert prepared.was_compiled, "NVRTC is missing"
    if prepared.case.config is None:
        assert not prepared.complaints
    elif prepared.complaints:
        warnings.warn(f"{prepared.case.name}, whose config is forced: {prepared.complaints[0]}", stacklevel=1)


@pytest.fixture(scope="session")
def nvrtc():
    if not any(subject == "NVRTC" and found for subject, found, *_ in gs._native.diagnose()):
        pytest.skip("needs NVRTC: pip install 'gemmsmith[cuda]'")
