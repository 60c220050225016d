"""`fedsim doctor`: its time limits, its advice, and whole examinations of working and broken machines."""

import ctypes
import os
import signal
import subprocess
import sys
from functools import partial

import psutil
import pytest
import torch

from fedsim.cli import doctor as command
from fedsim.cli.main import main
from fedsim.doctor import advice, checks, probes, surroundings, training
from fedsim.doctor.isolation import Answer, ask
from fedsim.doctor.probes import Build, Driver
from fedsim.process import children

PATIENCE = 120
CUDA_BUILD = Build("2.11.0+cu130", "13.0")
CPU_BUILD = Build("2.11.0+cpu", None)
TWO_CARDS = Driver((13, 0), ["0, A100, 580.1, Default", "1, A100, 580.1, Default"])
NONE_FOUND = "No CUDA GPUs are available"

on_the_stand_in = pytest.mark.skipif(
    "STANDIN_MAIL" not in os.environ, reason="only the stand-in can be told to break"
)


def examine(*flags, **variables):
    """The command's exit status and its output, with wrapped lines joined."""
    words = [sys.executable, "-m", "fedsim", "doctor", *map(str, flags)]
    done = subprocess.run(words, env=os.environ | variables, capture_output=True, text=True, timeout=600)
    assert "Traceback" not in done.stderr
    return done.returncode, " ".join(done.stdout.split())


def test_without_a_gpu_it_says_why_and_checks_gloo():
    status, output = examine("--timeout", PATIENCE, CUDA_VISIBLE_DEVICES="", NCCL_TOKEN="hunter2")
    assert status == 0, output
    assert "CUDA_VISIBLE_DEVICES='' hides them all" in output
    assert "ok Gloo on 2 CPU workers: the all-reduce is right" in output
    assert "ok training over Gloo on 2 CPU workers agrees" in output
    assert f"torch {torch.__version__}" in output
    assert "hunter2" not in output


def test_a_torch_that_never_finishes_importing_does_not_hang_it(tmp_path):
    (tmp_path / "torch.py").write_text("import time\ntime.sleep(1000)\n")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    status, output = examine("--timeout", 0.3, PYTHONPATH=path)
    assert status == 1
    assert "FAILED torch cannot be imported: hangs" in output


@pytest.mark.parametrize("error", ["ImportError", "OSError"])
def test_a_broken_torch_is_named(tmp_path, error):
    (tmp_path / "torch.py").write_text(f"raise {error}('libcudnn.so.9 is missing')\n")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    words = [sys.executable, "-m", "fedsim", "doctor"]
    done = subprocess.run(words, env=env, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 1
    assert "torch cannot be imported" in done.stdout
    assert "libcudnn.so.9 is missing" in done.stdout + done.stderr


def test_an_interface_that_does_not_exist_is_named(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nowhere0")
    preflight = []
    checks.Doctor(PATIENCE, preflight.append).examine()
    assert preflight[-1].summary == "Gloo on 2 CPU workers: fails while forming the group"
    assert "nowhere0" in " ".join(preflight[-1].evidence)
    assert "Unset GLOO_SOCKET_IFNAME" in preflight[-1].way_out


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "inf", "soon"])
def test_a_bad_timeout_is_refused(seconds, capsys):
    assert main(["doctor", "--timeout", seconds]) == 2
    assert "--timeout" in capsys.readouterr().err


def test_probes_that_hang_crash_or_fail_are_told_apart():
    def works(announce, folder):
        return 7

    def hangs(announce, folder):
        announce("sleeping")
        os.write(2, f"{os.getpid()}".encode())
        # It keeps Python's lock, as a call into a stuck driver may.
        ctypes.PyDLL(None).sleep(1000)

    def crashes(announce, folder):
        os.kill(os.getpid(), signal.SIGKILL)

    def fails(announce, folder):
        raise ValueError("no good")

    children.warm_up()
    assert ask([works], PATIENCE)[0].value == 7
    worked, hung, crashed, failed = ask([works, hangs, crashes, fails], 5)
    assert (worked.value, worked.error) == (7, None)
    assert (hung.hung, hung.stage) == (True, "sleeping")
    assert not psutil.pid_exists(int(hung.output))
    assert "SIGKILL" in crashed.error and not crashed.hung
    assert failed.error == "ValueError: no good"

    # In a group, nobody waits for the one that would never end.
    left, failed = ask([hangs, fails], PATIENCE, as_group=True)
    assert (left.error, failed.error) == (None, "ValueError: no good")


def test_a_sum_that_is_wrong_in_one_place_fails():
    def lossy(rank, announce, folder):
        import torch.distributed as dist

        real = dist.all_reduce

        def all_reduce(tensor):
            real(tensor)
            tensor[-1] += rank

        dist.all_reduce = all_reduce
        return probes.sum_in_group("gloo", ["cpu", "cpu"], rank, announce, folder)

    children.warm_up()
    answers = ask([partial(lossy, 0), partial(lossy, 1)], PATIENCE, as_group=True)
    assert "the sum is wrong in 1 of" in answers[1].error


def test_the_training_error_is_measured_against_the_weights_change(tmp_path):
    exercise = training.Exercise(1, tmp_path, PATIENCE)
    place = {"device": "cpu", "workers": 1, "engine": "plain"}
    expected = exercise.train("expected", **place)
    idle = exercise.train("idle", lr=1e-20, **place)
    assert exercise.error(expected, expected) == 0
    assert exercise.error(idle, expected) == pytest.approx(1, abs=1e-3)
    with pytest.raises(training.Hung):
        training.Exercise(1, tmp_path, 0.5).train("endless", rounds=100_000, **place)


@pytest.mark.parametrize(
    ("build", "driver", "complaint", "selection", "verdict", "words"),
    [
        (CUDA_BUILD, Driver(), "Found no NVIDIA driver", None, "note", "--gpus all"),
        (CPU_BUILD, Driver(), "", None, "note", "CPU-only"),
        (CPU_BUILD, TWO_CARDS, "", None, "FAILED", "install a CUDA build"),
        (CUDA_BUILD, TWO_CARDS, NONE_FOUND, "-1", "note", "hides them all"),
        (CUDA_BUILD, TWO_CARDS, NONE_FOUND, "2", "FAILED", "from 0 to 1"),
        (CUDA_BUILD, Driver((12, 4), ["0, T4"]), "", None, "FAILED", "built for CUDA 12.4"),
        (CUDA_BUILD, Driver(), "driver on your system is too old", None, "FAILED", "Update the driver"),
        (CUDA_BUILD, Driver(complaint="Driver/library version mismatch"), "", None, "FAILED", "Reboot"),
        (CUDA_BUILD, TWO_CARDS, "Error 802: system not yet initialized", None, "FAILED", "fabricmanager"),
        (CUDA_BUILD, TWO_CARDS, "CUDA unknown error", "0", "FAILED", "dmesg"),
    ],
)
def test_it_says_why_there_is_no_gpu(build, driver, complaint, selection, verdict, words):
    finding = advice.why_no_gpu(build, driver, complaint, selection)
    assert finding.verdict == verdict
    assert words in f"{finding.summary} {finding.way_out}"


class Machine:
    """Answers the doctor's probes as a machine with three GPUs would, and notes how training is placed."""

    def __init__(self, monkeypatch, nccl_needs=None, error="no answer", bad_gpu=None):
        self.nccl_needs = nccl_needs or {}
        self.error = error
        self.bad_gpu = bad_gpu
        for name in [name for name in os.environ if name.startswith("NCCL_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")
        monkeypatch.setattr(checks, "ask", lambda asked, *limit, **how: [self.answer(p) for p in asked])
        monkeypatch.setattr(checks.Doctor, "_check_training", self.train)
        preflight = []
        checks.Doctor(PATIENCE, preflight.append).examine()
        self.output = " ".join(" ".join(map(command.render, preflight)).split())

    def answer(self, probe):
        function = getattr(probe, "func", probe)
        if function is probes.try_gpu and probe.args == (self.bad_gpu,):
            return Answer(error="CUDA error: out of memory")
        is_nccl = function is probes.sum_in_group and probe.args[0] == "nccl"
        if is_nccl and not self.nccl_needs.items() <= os.environ.items():
            return Answer(error=self.error)
        values = {
            probes.read_build: CUDA_BUILD,
            probes.read_driver: Driver(),
            probes.count_gpus: probes.Visible(3),
            probes.try_gpu: "A100",
            probes.sum_in_group: probes.SUM_BYTES / 8e9,
        }
        return Answer(value=values[function], finished=True)

    def train(self, route):
        self.route = route
        self.variables = dict(os.environ)


@pytest.mark.parametrize(
    ("needs", "error", "exported"),
    [
        ("NCCL_P2P_DISABLE", "no answer", "NCCL_P2P_DISABLE=1"),
        ("NCCL_SHM_DISABLE", "cannot extend /dev/shm/nccl-x", "NCCL_SHM_DISABLE=1"),
        ("NCCL_SHM_DISABLE", "no answer", "NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1 NCCL_IB_DISABLE=1"),
    ],
)
def test_it_finds_the_variables_that_mend_nccl_and_trains_with_them(monkeypatch, needs, error, exported):
    machine = Machine(monkeypatch, {needs: "1"}, error)
    assert "FAILED NCCL on 3 GPUs:" in machine.output
    assert f"`export {exported}`" in machine.output
    assert "(8.00 GB/s)" in machine.output
    assert (machine.route.backend, machine.variables[needs]) == ("nccl", "1")
    assert needs not in os.environ


def test_it_falls_back_to_gloo_and_points_to_a_small_shm(monkeypatch):
    monkeypatch.setattr(surroundings, "free_shm", lambda: 64 * 2**20)
    machine = Machine(monkeypatch, {"NEVER": "set"})
    assert "--shm-size=1g" in machine.output
    assert "Run with --backend gloo" in machine.output
    assert machine.route == checks.Route("gloo", ["cuda:0", "cuda:1", "cuda:2"])


def test_a_bad_gpu_is_left_out_under_the_users_own_numbering(monkeypatch):
    machine = Machine(monkeypatch, bad_gpu=1)
    assert "set CUDA_VISIBLE_DEVICES=4,7" in machine.output
    assert machine.variables["CUDA_VISIBLE_DEVICES"] == "4,7"
    assert machine.route == checks.Route("nccl", ["cuda:0", "cuda:1"])


def test_only_relevant_variables_are_shown_and_no_secrets():
    given = {
        "NCCL_ALGO": "Ring",
        "CUDA_LICENSE_KEY": "a",
        "NVIDIA_API_KEY": "b",
        "HF_TOKEN": "c",
        "USER": "d",
    }
    assert surroundings.relevant_variables(given) == {"NCCL_ALGO": "Ring", "CUDA_LICENSE_KEY": "(hidden)"}


@pytest.mark.gpu
def test_the_doctor_passes_working_gpus():
    status, output = examine("--timeout", PATIENCE)
    assert status == 0, output
    assert f"ok GPU {torch.cuda.device_count() - 1}:" in output
    count = torch.cuda.device_count()
    assert f"ok NCCL on {count} GPU" in output
    assert ("ok training over NCCL" if count > 1 else "ok training on 1 GPU") in output
    assert "ok CUDA graphs" in output


@pytest.mark.gpu
@on_the_stand_in
@pytest.mark.parametrize(
    ("fault", "gpus", "seconds", "expected"),
    [
        ("hang", 1, 20, ["NCCL on 1 GPU: hangs while", "--backend gloo", "ok training on 1 GPU"]),
        ("sum", 2, PATIENCE, ["the sum is wrong", "--backend gloo", "ok training over Gloo on 2 GPUs"]),
        ("replay", 1, PATIENCE, ["ok training on 1 GPU", "FAILED CUDA graphs"]),
        ("driver", 1, PATIENCE, ["the driver is too old", "ok training over Gloo on 2 CPU workers"]),
    ],
)
def test_the_doctor_finds_each_fault_and_a_way_around_it(fault, gpus, seconds, expected):
    status, output = examine("--timeout", seconds, STANDIN_FAULT=fault, STANDIN_GPUS=str(gpus))
    assert status == 1, output
    for words in expected:
        assert words in output
