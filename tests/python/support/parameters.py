"""Turns cases into pytest parameters."""

import zlib

import pytest

from support.memory import INDEX_POISON, POISON

CPU_CONFIGS = ("cpu-eigen", "cpu-onednn")
EVERY_BACKEND = (*CPU_CONFIGS, pytest.param("gpu", marks=pytest.mark.gpu))

with_each_poison = pytest.mark.parametrize("poison", [POISON, INDEX_POISON], ids=hex)


def on_every_backend(cases, long_cases=()):
    """Parametrize a test by `case` and `backend`, with each back end that can take the case.

    Without --long, a case that is too rare for the GPU meets only one of the CPU's libraries.
    """

    def marks(case, backend, is_long):
        on_gpu = backend == "gpu"
        is_spared = case.long_on_gpu and backend != CPU_CONFIGS[zlib.crc32(case.name.encode()) % len(CPU_CONFIGS)]
        return [pytest.mark.gpu] * on_gpu + [pytest.mark.long] * (is_long or is_spared)

    parameters = [
        pytest.param(case, backend, id=f"{case.name}-{backend}", marks=marks(case, backend, is_long))
        for group, is_long in ((cases, False), (long_cases, True))
        for case in group
        for backend in (*CPU_CONFIGS * case.runs_on_cpu, *["gpu"] * case.runs_on_gpu)
    ]
    return pytest.mark.parametrize(("case", "backend"), parameters, indirect=["backend"])
