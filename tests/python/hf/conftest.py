import pytest


@pytest.fixture
def reads(monkeypatch):
    """An entry for each time that deferred logits are computed."""
    from gemmsmith.hf import _logits

    made, linear = [], _logits.linear
    monkeypatch.setattr(_logits, "linear", lambda *given, **options: made.append(1) or linear(*given, **options))
    return made
