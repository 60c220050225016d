"""Orders of one's own, clients that stay in their rows, and when workers meet."""

import gc
import os
import re
import signal
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from running import ROOT, assert_same_run, small, weights
from torch import nn

import fedsim
from fedsim.algorithms.diloco import DiLoCo
from fedsim.algorithms.fedavg import FedAvg
from fedsim.errors import Stopped
from fedsim.exchange.collectives import Group
from fedsim.orders import Order
from fedsim.process.heartbeat import Heartbeat
from fedsim.worker.control import Control


def run(folder, **changes):
    return fedsim.run(**small(folder, **{"quiet": True} | changes))


def test_the_architecture_pages_order_gives_easgds_models_later(tmp_path):
    page = (ROOT / "docs/architecture.md").read_text()
    (tmp_path / "waiting.py").write_text(re.search(r"# waiting\.py\n(.*?)```", page, re.DOTALL)[1])
    waiting = run(tmp_path / "waiting", algo=f"{tmp_path}/waiting.py:WaitingEASGD", network="1Mbps,20ms")
    overlapped = run(tmp_path / "overlapped", algo="easgd", network="1Mbps,20ms")
    torch.testing.assert_close(weights(waiting.path), weights(overlapped.path), atol=1e-6, rtol=0)
    assert waiting.metrics.sim_s.iloc[-1] > overlapped.metrics.sim_s.iloc[-1]


def test_a_flag_may_be_called_order(tmp_path):
    class Normed(FedAvg):
        order: int = 2

        def send(self, clients, server):
            return {"delta": nn.functional.normalize(clients.x - server.x, p=self.order)}

    assert run(tmp_path, algo=Normed, order=1, rounds=1, workers=1).config["order"] == 1


@pytest.mark.parametrize("algo", ["overlap", "scaffold", "postlocal"])
def test_resident_clients_train_as_those_in_the_store_do(tmp_path, algo):
    """One worker has too many waves to keep them resident, and two have few enough."""
    common = {"algo": algo, "clients": 10, "deterministic": True, "compress": "topk:0.5", "rounds": 4}
    common |= {"switch_epoch": 1} if algo == "postlocal" else {}
    assert_same_run(*(run(tmp_path / str(count), **common, workers=count).path for count in (1, 2)))


def wide(shape, classes):
    return nn.Sequential(nn.Linear(shape[0], 20_000), nn.Linear(20_000, classes))


class Counting(DiLoCo):
    def send(self, clients, server):
        message = super().send(clients, server)
        gc.collect()
        tensors = [value for value in gc.get_objects() if type(value) in (torch.Tensor, nn.Parameter)]
        storages = [tensor.untyped_storage() for tensor in tensors if tensor.device == server.x.device]
        large = {storage.data_ptr(): storage.nbytes() for storage in storages if storage.nbytes() > 50_000}
        if server.round > 2:
            with open(os.environ["COUNTS"], "a") as file:
                print(sum(large.values()) / server.x.nbytes, file=file)
        return message


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_diloco_holds_eight_tensors_of_the_models_size(tmp_path, monkeypatch, device):
    monkeypatch.setenv("COUNTS", str(tmp_path / "counts"))
    settings = {"algo": Counting, "model": wide, "clients": 1, "workers": 1, "lr": 1e-4, "engine": None}
    run(tmp_path, **settings, device=device, rounds=6, eval_every=6)
    # A round that a busy machine makes long has a backup on the host, which on a CPU is the device.
    assert 7 < np.loadtxt(tmp_path / "counts").min() <= 8.01


def control():
    return Control(Group(SimpleNamespace(), 0, 1, "gloo", torch.device("cpu")), Heartbeat(), None)


def meet(control, round_seconds):
    rounds = control.rounds_between_meetings
    return control.meet(False, False, np.zeros((rounds, 0), bool), rounds * round_seconds)


def test_workers_meet_five_times_a_second_however_short_the_rounds():
    quick = control()
    for _ in range(5):
        meet(quick, 0.004)
    assert quick.rounds_between_meetings in (49, 50)
    assert not quick.interruptible
    meet(quick, 3.0)
    assert quick.rounds_between_meetings == 1
    assert quick.interruptible


def test_only_a_long_round_is_dropped_on_a_stop():
    short = control()
    meet(short, 0.5)
    short.heartbeat.ask_to_stop()
    short.beat()
    short.confirm()
    assert meet(short, 2.0).stop
    with pytest.raises(Stopped):
        short.beat()


class StopsItself(FedAvg):
    """Its rounds are long, and it is told to stop in the middle of one."""

    def init(self, clients, server):
        clients.state["pull"] = clients.zeros()

    def correct(self, clients, server):
        clients.state["pull"].lerp_(clients.x, 0.5)
        clients.grad += clients.state["pull"]
        if os.environ.get("STOP") and server.round == 1 and not os.path.exists(os.environ["STOP"]):
            os.mkdir(os.environ["STOP"])
            time.sleep(1.1)
        if os.environ.get("STOP") and server.round == 2:
            os.kill(os.getpid(), signal.SIGTERM)


def test_a_dropped_round_leaves_resident_clients_as_they_were(tmp_path, monkeypatch):
    common = {"algo": StopsItself, "keep_momentum": True, "workers": 1, "rounds": 4}
    whole = run(tmp_path / "whole", **common)
    monkeypatch.setenv("STOP", str(tmp_path / "slept"))
    with pytest.raises(KeyboardInterrupt, match="after round 2"):
        run(tmp_path / "stopped", **common)
    monkeypatch.delenv("STOP")
    resumed = fedsim.run(resume=tmp_path / "stopped/run", algo=StopsItself, quiet=True)
    assert_same_run(resumed.path, whole.path)


def test_an_order_that_never_commits_is_refused(tmp_path):
    class Hasty(Order):
        def play(self, worker):
            for wave in worker.trained_waves():
                worker.send(wave)
            worker.start_mean()

    class Mine(FedAvg):
        order = Hasty

    with pytest.raises(fedsim.RunFailed, match=r"Hasty.play must call `worker.commit\(\)`"):
        run(tmp_path, algo=Mine, workers=1)
