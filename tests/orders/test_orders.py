"""Orders of one's own: what they may do, and the mistakes that are refused."""

from unittest.mock import Mock

import pytest
import torch
from running import assert_same_run, small
from torch import nn

import fedsim
from fedsim.algorithms.fedavg import FedAvg
from fedsim.errors import BadInput
from fedsim.orders import Blocking, Lockstep, Order, Overlapped, order_of
from fedsim.orders.guard import Guard


def run(folder, **changes):
    return fedsim.run(**small(folder, quiet=True, workers=1, **changes))


def guarded(order, round_index=0):
    worker = Mock(round_index=round_index)
    worker.trained_waves.return_value = worker.waves.return_value = ["first", "second"]
    return Guard(order, worker, holds_mean=lambda: worker.start_mean.call_count > worker.update.call_count)


def scripted(script):
    """`waves:send` loops over the waves and sends each. `late` sends the first wave outside any loop."""

    class Scripted(Order):
        keeps_model = "own" in script

        def play(self, worker):
            for word in script.removeprefix("own").split():
                name, *steps = word.split(":")
                if name == "late":
                    worker.send("first")
                elif steps:
                    for wave in getattr(worker, name)():
                        for step in filter(None, steps):
                            getattr(worker, step)(wave)
                else:
                    getattr(worker, name)()

    return Scripted()


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("commit trained_waves:send", "finish `worker.trained_waves"),
        ("trained_waves: commit", "`send` or `keep`"),
        ("trained_waves:keep late", "inside the loop"),
        ("trained_waves:send:send", "only once for a mean"),
        ("trained_waves:keep trained_waves:send", "only once"),
        ("trained_waves:send commit commit", "only once"),
        ("trained_waves:send commit", "start_mean"),
        ("trained_waves:keep commit start_mean", "every wave"),
        ("trained_waves:keep commit waves:send", "keeps_model"),
        ("own trained_waves:keep commit waves:download", "`send` or `keep`"),
        ("own trained_waves:send commit start_mean waves:send", "worker.update"),
    ],
)
def test_steps_out_of_turn_are_refused(script, message):
    with pytest.raises(BadInput, match=f"Scripted.play must .*{message}"):
        guarded(scripted(script)).play()


def test_a_client_must_get_a_model():
    class Forgetful(Blocking):
        def receive(self, worker, wave):
            pass

    with pytest.raises(BadInput, match="receive must call"):
        guarded(Forgetful(), round_index=1).receive("first")


def test_an_order_has_no_state():
    with pytest.raises(BadInput, match="round_index"):
        Blocking().count = 1


@pytest.mark.parametrize("order", [Blocking(), Lockstep, Order, type("Typo", (Blocking,), {"mode": "async"})])
def test_what_is_meant_as_an_order_is_never_ignored(order):
    with pytest.raises(BadInput):
        order_of(type("Mine", (FedAvg,), {"order": order})())


class Slow(Overlapped):
    """One mean in three rounds, which is used two rounds later."""

    def play(self, worker):
        phase = worker.round_index % 3
        for wave in worker.trained_waves():
            worker.send(wave) if phase == 0 else worker.keep(wave)
        worker.commit()
        if phase == 0:
            worker.start_mean()
        if phase == 2:
            worker.update()
            for wave in worker.waves():
                worker.download(wave)
                worker.keep(wave)


class ByRate(FedAvg):
    order = Slow

    def update(self, server, mean):
        server.x += mean["delta"] * server.lr


def normed(shape, classes):
    return nn.Sequential(nn.Linear(shape[0], 8), nn.BatchNorm1d(8), nn.Linear(8, classes))


def test_a_mean_that_is_held_for_two_rounds(tmp_path):
    common = {"algo": ByRate, "model": normed, "tau": 2, "schedule": "0.01 0.5", "warmup_epochs": 0}
    whole = run(tmp_path / "whole", **common, rounds=3, eval_every=1)
    part = run(tmp_path / "part", **common, rounds=2, eval_every=1)
    resumed = fedsim.run(resume=part.path, algo=ByRate, model=normed, rounds=3, quiet=True)
    assert_same_run(resumed.path, whole.path)
    # Only the first round sends, and the download leaves the clients' statistics alone.
    assert whole.metrics.bytes_up.iloc[-1] == whole.metrics.bytes_up.iloc[-3] > 0
    assert torch.load(whole.path / "model.pt")["1.num_batches_tracked"] == 6
