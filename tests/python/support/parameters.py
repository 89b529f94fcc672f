"""Turns cases into pytest parameters."""

import pytest

CPU_CONFIGS = ("cpu-eigen", "cpu-onednn")
EVERY_BACKEND = (*CPU_CONFIGS, pytest.param("gpu", marks=pytest.mark.gpu))


def on_every_backend(cases, long_cases=()):
    """Parametrize a test by `case` and `backend`, with each back end that can take the case."""
    parameters = [
        pytest.param(
            case, backend, id=f"{case.name}-{backend}", marks=[*marks, *[pytest.mark.gpu] * (backend == "gpu")]
        )
        for group, marks in ((cases, []), (long_cases, [pytest.mark.long]))
        for case in group
        for backend in (*CPU_CONFIGS, *["gpu"] * case.runs_on_gpu)
    ]
    return pytest.mark.parametrize(("case", "backend"), parameters, indirect=["backend"])
