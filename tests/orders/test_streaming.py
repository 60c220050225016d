"""Streaming in real workers, against a plain loop and its identities."""

import os
import signal
from collections import defaultdict

import numpy as np
import pytest
import torch
from decentralised import Lab, kept, model_of
from reference import FLAGS, assert_same, bare, normed
from running import assert_same_run

import fedsim
from fedsim import Algorithm
from fedsim.algorithms.fedadam import FedAdam
from fedsim.algorithms.fedprox import FedProx
from fedsim.algorithms.localsgd import LocalSGD
from fedsim.algorithms.scaffold import Scaffold
from fedsim.algorithms.streaming import StreamingDiLoCo
from fedsim.errors import BadInput
from fedsim.orders import Streaming
from fedsim.settings.run import resolve
from fedsim.state.fragments import split
from fedsim.state.layout import Layout
from fedsim.state.server import ServerState

# The model's tensors have 54, 3, 3, 36 and 3 weights.
HALVES = slice(0, 54), slice(54, 99)
THIRDS = slice(0, 54), slice(54, 60), slice(60, 99)
ADAMW = {"optimizer": "adamw", "lr": 0.01}


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)


def nesterov():
    momenta = defaultdict(float)

    def outer_step(turn, mean):
        momenta[turn] = 0.9 * momenta[turn] + mean
        return 0.7 * (mean + 0.9 * momenta[turn])

    return outer_step


class StreamedProx(FedProx):
    order = Streaming


class StreamedScaffold(Scaffold):
    order = Streaming


class Counting(FedProx):
    """Its count of updates is no column of the model, so each fragment needs its own."""

    order = Streaming

    def init(self, clients, server):
        server.state["updates"] = 0

    def update(self, server, mean):
        server.state["updates"] += 1
        server.x += mean["delta"] / server.state["updates"]


def test_three_fragments_of_which_two_are_always_in_flight(lab):
    flags = {"fragments": 3, "delay": 4, "mix": 0.3, "tau": 5, "rounds": 3, **ADAMW}
    run = lab.run("streaming", **flags, workers=2, engine="tuned", wave=2)
    fragments = dict(zip((1, 3, 5), THIRDS, strict=True))
    assert_same(model_of(run), lab.loops("streaming", **flags).streaming(fragments, 4, 0.3, nesterov()))
    assert run.metrics.bytes_up.iloc[-1] == run.metrics.bytes_down.iloc[-1] == 3 * 6 * 99 * 8


def test_a_correction_and_a_servers_own_numbers_work_unchanged(lab):
    updates = defaultdict(int)

    def outer_step(turn, mean):
        updates[turn] += 1
        return mean / updates[turn]

    flags = {"tau": 4, "mu": 0.4, "weighting": "uniform"}
    expected = lab.loops(Counting, **flags).streaming(
        dict(zip((2, 4), HALVES, strict=True)), 1, 0.5, outer_step
    )
    assert_same(lab.model(Counting, **flags), expected)


def test_one_fragment_without_delay_or_mix_is_diloco(lab):
    found = lab.model("streaming", fragments=1, delay=0, mix=0.0, **ADAMW)
    assert_same(found, lab.loops("diloco", **FLAGS["diloco"]).run())


def test_with_mix_1_clients_train_alone(lab):
    assert_same(lab.model("streaming", mix=1.0), lab.loops("dpsgd").gossip("dpsgd", [np.eye(6)]))


def test_a_delay_that_covers_the_link_hides_it(lab):
    run = lab.run("streaming", tau=6, delay=2, network="1Gbps,9ms", topology="server")
    assert run.metrics.sim_s.iloc[-1] == pytest.approx(5 * 6 * 0.01)


class Interrupted(StreamingDiLoCo):
    """Every round counts as long. With STOP set, a signal comes after the server has moved in round 2."""

    def init(self, clients, server):
        from fedsim.worker import control

        control._LONG_ROUND = 0
        super().init(clients, server)

    def update(self, server, mean):
        import torch.distributed as dist

        super().update(server, mean)
        is_real = len(server.x) == 54 and dist.is_initialized() and dist.get_rank() == 1
        if os.environ.get("STOP") and is_real and server.round == 2:
            os.kill(os.getpid(), signal.SIGTERM)


def test_a_round_that_is_called_off_leaves_no_trace_on_any_placement(lab, monkeypatch):
    flags = {"tau": 6, "deterministic": True, "eval_every": 1, "rounds": 4, "model": bare}
    flags |= {"compress": "lowrank:1", "aggregate": "clip:0.1"}
    whole = lab.run(Interrupted, **flags)
    # Each matrix travels as two factors, so the bytes show that compression has found it in its fragment.
    assert whole.metrics.bytes_up.iloc[-1] == 4 * 6 * 4 * ((3 + 18) + (3 + 12) + 3)

    monkeypatch.setenv("STOP", "1")
    with pytest.raises(KeyboardInterrupt, match="after round 2"):
        lab.run(Interrupted, **flags, workers=2)
    monkeypatch.delenv("STOP")
    resumed = fedsim.run(resume=lab.folder / "1", algo=Interrupted, model=bare, workers=3, quiet=True)
    assert_same_run(resumed.path, whole.path)
    assert torch.equal(kept(resumed, "weights"), kept(whole, "weights"))


class Normalises(Algorithm):
    def update(self, server, mean):
        server.x += mean["delta"] / mean["delta"].norm()


class ClipsRarely(Algorithm):
    def send(self, clients, server):
        return {"delta": (clients.x - server.x).renorm(2, 0, maxnorm=500)}


class CountsMessages(Algorithm):
    def init(self, clients, server):
        clients.state["sent"] = torch.zeros(1, 1)

    def send(self, clients, server):
        clients.state["sent"] += 1
        return {"delta": (clients.x - server.x) / clients.state["sent"]}


class Reshapes(Algorithm):
    def update(self, server, mean):
        server.x.view(9, 11).add_(mean["delta"].view(9, 11))


class StepsReadACount(Counting):
    def correct(self, clients, server):
        clients.grad /= 1 + server.state["updates"]


def fragments_of(algorithm, count=2):
    layout = Layout(normed(), lambda module: False)
    return split(layout, ServerState(layout, algorithm, 4, 0, averages_statistics=False), count)


@pytest.mark.parametrize(
    ("algorithm", "words"),
    [
        (Normalises, "another result on fragments"),
        (ClipsRarely, "another result on fragments"),
        (CountsMessages, "another result on fragments"),
        (Reshapes, "fail on a fragment"),
        (StepsReadACount, "each fragment has its own"),
    ],
)
def test_a_hook_that_is_not_column_by_column_is_found(algorithm, words):
    with pytest.raises(BadInput, match=words):
        fragments_of(algorithm())


@pytest.mark.parametrize("algorithm", [FedAdam(), LocalSGD(gmf=0.5), StreamedProx()])
def test_released_servers_split_into_whole_tensors(algorithm):
    assert [each.span for each in fragments_of(algorithm, 3)] == list(THIRDS)
    assert [len(each.x) for each in fragments_of(algorithm, 5)] == [54, 3, 3, 36, 3]
    with pytest.raises(BadInput, match="exceeds the 5 tensors"):
        fragments_of(algorithm, 6)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"delay": 8}, "must be below --tau 8"),
        ({"fragments": 9}, "need a step each"),
        ({"local_epochs": 1}, "takes --tau"),
        ({"keep_momentum": False}, "starts anew"),
        ({"cohort": 2}, "every client in every round"),
        ({"dp_clip": 1.0, "dp_noise": 0.0}, "no noise covers"),
        ({"algo": StreamedScaffold}, "never start from that"),
    ],
    ids=str,
)
def test_what_is_not_sound_is_refused(flags, words):
    with pytest.raises(BadInput, match=words):
        resolve({"algo": "streaming"} | flags)
