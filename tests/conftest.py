import os
import signal
import sys
from functools import partial

import pytest
import torch
from hypothesis import settings
from standin.control import StandIn

from fedsim.engine.stacked import cpu
from fedsim.process import children

# Test processes run side by side, each with workers of its own.
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Under nohup or in the background these are ignored, and the commands that tests send them to would inherit
# that. A handler is not inherited.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda number, frame: None)


@pytest.fixture(scope="session", autouse=True)
def preloaded():
    """The fork server imports these once, in place of every child that needs them.

    A child imports pytest with any model from a test file, Numba with the tuned engine on a CPU, Opacus
    with a private run, and torch's compiler with its first optimizer. The GPU tests check that a worker
    loads no compiler, so their server must not.
    """
    modules = ["pytest", cpu.RUNTIME]
    if not torch.cuda.is_available():
        modules += ["torch._dynamo", "opacus"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(children, "warm_up", partial(children.warm_up, *modules))
        yield


def pytest_collection_modifyitems(items):
    reason = os.environ.get("STANDIN_UNAVAILABLE", "needs a CUDA device, or tests/standin/run.py")
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True)
def gpus(request):
    """The GPUs of a GPU test. Under the stand-in, a test also fails if it breaks one of CUDA's rules."""
    if not request.node.get_closest_marker("gpu"):
        yield None
        return
    monkeypatch = request.getfixturevalue("monkeypatch")
    control = StandIn(monkeypatch, request.getfixturevalue("tmp_path_factory").mktemp("driver"))
    yield control
    assert control.unexpected_faults() == []


@pytest.fixture(autouse=True)
def untimed(monkeypatch, tmp_path):
    """Runs take the first way on any card, and share no cached check. test_gpu_ways.py times the ways."""
    monkeypatch.setenv("FEDSIM_TIMING", "0")
    monkeypatch.setenv("FEDSIM_STARTUP_CACHE", f"{tmp_path}-startup")


@pytest.fixture(autouse=True)
def own_imports(monkeypatch, tmp_path):
    """What a test imports from its folder is forgotten, since another test may use the same module name."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    loaded = set(sys.modules)
    yield
    for name in set(sys.modules) - loaded:
        if str(getattr(sys.modules[name], "__file__", "")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["with_numba", "without_numba"])
def cpu_kernels(request, monkeypatch):
    """Runs a test on the CPU's own kernels, and again on torch's, which are what a GPU takes."""
    monkeypatch.setenv("FEDSIM_NUMBA", "1" if request.param == "with_numba" else "0")
