"""The stand-in for the CUDA driver: the other GPU tests are only as good as it is."""

import os
import subprocess
import sys

import pytest
import torch
from running import PATIENCE, ROOT
from standin.control import IS_ACTIVE

needs_the_standin = pytest.mark.skipif(not IS_ACTIVE, reason="needs tests/standin/run.py")

COUNTS_DEVICES = """
import ctypes
count = ctypes.c_int()
ctypes.CDLL(None).cudaGetDeviceCount(ctypes.byref(count))
print(count.value)
"""
STARTS_CUDA_INSIDE_A_MODE = """
import torch
from torch.utils._python_dispatch import TorchDispatchMode

class Watches(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})

    @classmethod
    def _should_skip_dynamo(cls):
        return False

with Watches():
    torch.cuda.init()
print(torch.ones(3, device="cuda").sum().item())
"""


def python(*words, **env):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=PATIENCE)


def captured(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph


def test_without_a_compiler_the_command_is_told_why_and_require_fails(tmp_path):
    run = ROOT / "tests/standin/run.py"
    command = ["--", sys.executable, "-c", "import os; print(os.environ['STANDIN_UNAVAILABLE'])"]
    bare = {"PATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    lenient = python(run, *command, **bare)
    assert lenient.returncode == 0
    assert "unavailable: it needs" in lenient.stdout
    strict = python(run, "--require", *command, **bare)
    assert strict.returncode == 1
    assert strict.stdout == ""
    assert "unavailable: it needs" in strict.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(("visible", "count"), [("3,1", 2), ("", 0), ("-1", 0), ("0,7,1", 1)])
def test_cuda_visible_devices_counts_up_to_its_first_bad_entry(gpus, visible, count):
    gpus.set(gpus=4)
    assert int(python("-c", COUNTS_DEVICES, CUDA_VISIBLE_DEVICES=visible).stdout) == count


@pytest.mark.gpu
@needs_the_standin
def test_work_that_escapes_a_capture_is_a_fault(gpus):
    total = torch.zeros(1, device="cuda")

    def step():
        total.add_(1)
        with torch.cuda.stream(torch.cuda.default_stream()):
            total.add_(10)

    captured(step)
    (fault,) = gpus.unexpected_faults()
    assert "escapes the capture" in fault
    gpus.expect_fault("escapes the capture")


@pytest.mark.gpu
def test_replays_compute_and_keep_their_stream_busy(gpus):
    gpus.set(graph_us=20_000)
    total = torch.zeros(1, device="cuda")
    graph = captured(lambda: total.add_(1))
    stream = torch.cuda.current_stream()
    start = stream.record_event(torch.cuda.Event(enable_timing=True))
    for _ in range(3):
        graph.replay()
    end = stream.record_event(torch.cuda.Event(enable_timing=True))
    assert total.item() == 3
    assert start.elapsed_time(end) > 59.9
    (log,) = gpus.logs()
    assert log.graph_sizes() == [1]
    assert log.count("replay") == 3


@pytest.mark.gpu
def test_a_generator_of_ones_own_moves_on_and_repeats():
    generator = torch.Generator("cuda")

    def two_draws():
        generator.manual_seed(0)
        return [torch.rand(4, device="cuda", generator=generator).tolist() for _ in range(2)]

    first, second = two_draws()
    assert first != second
    assert two_draws() == [first, second]


@pytest.mark.gpu
@needs_the_standin
def test_values_outlast_a_dispatch_mode_inside_which_cuda_started():
    done = python("-c", STARTS_CUDA_INSIDE_A_MODE)
    assert done.stdout == "3.0\n", done.stderr
