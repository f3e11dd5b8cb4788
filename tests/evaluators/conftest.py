import pytest

from sea_eval.evaluators.dispatch import rate_limiter


@pytest.fixture(autouse=True)
def _reset_rate_limiters(monkeypatch):
    """A rate limiter outlives its test, and would delay a later emulator on the same port."""
    monkeypatch.setattr(rate_limiter, "_rate_limiters", {})
