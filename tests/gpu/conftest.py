import pytest


@pytest.fixture(autouse=True)
def untimed(monkeypatch, tmp_path_factory):
    """Runs take the first way in the order of preference, whatever the card. test_gpu_ways.py times them."""
    monkeypatch.setenv("FEDSIM_TIMING", "0")
    monkeypatch.setenv("FEDSIM_STARTUP_CACHE", str(tmp_path_factory.mktemp("startup")))
