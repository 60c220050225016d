"""Asynchronous orders and first-come rounds, on real workers, against plain event loops and identities."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from event_loop import ASYNCHRONOUS, LINK, SIZES, EventLoop, first_to_arrive, write_profiles
from reference import BASE, FLAGS, Reference, assert_same, bare, normed, write_data
from running import assert_same_run, rows, small

import fedsim
from fedsim.algorithms.fedavg import FedAvg
from fedsim.algorithms.fedbuff import FedBuff
from fedsim.errors import BadInput, RunFailed
from fedsim.launch.launch import launch
from fedsim.orders import Buffered
from fedsim.settings.run import resolve

STRAGGLERS = {"speed_spread": 1.0, "jitter": 0.5, "link_spread": 0.5, "availability": 0.7}
STRAGGLERS |= {"availability_period": 1.0, "network": LINK, "server_bandwidth": "10Mbps"}


@pytest.fixture
def given(tmp_path):
    data = write_data(tmp_path / "data.npz", SIZES)
    return BASE | {"dataset": data, "model": bare, "engine": "plain", "tau": 3, "rounds": 9, "workers": 1}


@pytest.fixture
def timed(given, tmp_path):
    return given | {"profiles": write_profiles(tmp_path / "profiles.csv"), "network": LINK}


@pytest.fixture
def run(tmp_path):
    folders = (tmp_path / f"run{number}" for number in range(10))
    return lambda settings, **changes: fedsim.run(**settings | changes, out=next(folders))


def model(run):
    return torch.load(run.path / "model.pt")


def buffered(algo, **flags):
    return (
        {"algo": algo, "order": "buffered", "buffer": 2, "staleness": "polynomial:0.5"} | FLAGS[algo] | flags
    )


@pytest.mark.parametrize(
    "flags",
    [
        {"algo": "fedbuff", "model": normed, "workers": 2},
        {"algo": "fedbuff", "buffer": 9, "rounds": 4, "weighting": "samples", "keep_momentum": True},
        {"algo": "fedasync", "model": normed, "rounds": 20, "tau": None, "local_epochs": 1},
        {"algo": "asyncdiloco", "optimizer": "adamw", "keep_momentum": True, "rounds": 20, "concurrency": 6},
        buffered("fedprox"),
        buffered("fedadam"),
        buffered("fednova", tau=None, local_epochs=1),
        buffered("scaffold", staleness="constant"),
    ],
    ids=lambda flags: flags["algo"],
)
def test_each_rule_equals_its_event_loop(timed, run, tmp_path, flags):
    settings = timed | {"concurrency": 4, "engine": "tuned"} | ASYNCHRONOUS.get(flags["algo"], {}) | flags
    loop = EventLoop(settings, tmp_path)
    found = run(settings)
    assert_same(model(found), loop.run())
    last = found.metrics.iloc[-1]
    losses, counts = np.array(loop.losses).T
    assert last.samples == counts.sum()
    assert last.train_loss == pytest.approx(losses @ counts / counts.sum(), abs=1e-6)
    assert last.sim_s == pytest.approx(loop.times[-1])
    assert last.staleness == pytest.approx(np.mean(loop.staleness))
    assert last.staleness_max == max(loop.staleness) > 0
    extra = 8 * len(loop.z) if flags["algo"] == "scaffold" else 0
    assert last.bytes_down == loop.downloads * (loop.model_bytes + extra)
    extra += 8 if flags["algo"] == "fednova" else 0
    assert last.bytes_up == len(loop.staleness) * (loop.model_bytes + extra)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param(
            {"algo": "fedbuff", "concurrency": 3, "buffer": 3, "model": normed},
            {"algo": "fedavg", "cohort": 3, "weighting": "uniform", "model": normed},
            id="FedBuff with M = B and equal times is FedAvg",
        ),
        pytest.param(
            {"algo": "fedasync", "concurrency": 1, "alpha": 0.4},
            {"algo": "fedbuff", "concurrency": 1, "buffer": 1, "server_lr": 0.4},
            id="FedAsync with M = 1 is FedBuff with B = 1",
        ),
        pytest.param(
            {"algo": "asyncdiloco", "rounds": 18, "schedule": "constant", "outer_momentum": 0.9},
            {"algo": "diloco", "rounds": 3, "schedule": "constant", "topology": "server"},
            id="delayed Nesterov with B = N and equal times is DiLoCo",
        ),
        pytest.param(
            {"algo": "asyncdiloco", "concurrency": 1, "buffer": 1, "outer_momentum": 0.9},
            {"algo": "diloco", "cohort": 1, "topology": "server"},
            id="delayed Nesterov with B = 1 is Nesterov at every arrival",
        ),
        pytest.param(
            {"algo": "fedavg", "cohort": 3, "client_dropout": 0.2, "overselect": 1, "jitter": 0.5},
            {"algo": "fedavg", "cohort": 3, "client_dropout": 0.2, "jitter": 0.5},
            id="over-selection at 1 is FedAvg",
        ),
    ],
)
def test_identities(given, run, tmp_path, first, second):
    if first.get("rounds") == 18:
        # A client's batches go by the server's steps, of which there are now six times as many.
        given |= {"batch_size": max(SIZES)}
    found, expected = run(given | first), run(given | second)
    assert_same(model(found), model(expected))
    for column in ("sim_s", "bytes_up", "bytes_down", "samples"):
        assert found.metrics[column].iloc[-1] == pytest.approx(expected.metrics[column].iloc[-1])


def test_fedasync_with_one_client_and_alpha_1_trains_clients_one_after_another(given, run, tmp_path):
    one_at_a_time = Reference(given | {"algo": "fedavg", "cohort": 1, "server_lr": 1.0}, tmp_path)
    assert_same(model(run(given, algo="fedasync", concurrency=1, alpha=1)), one_at_a_time.run())


@pytest.mark.parametrize(
    ("flags", "started", "deadline"),
    [({"algo": "fedavg", "overselect": 1.7}, 5, np.inf), ({"algo": "scaffold", "deadline": 0.15}, 3, 0.15)],
    ids=["overselect", "deadline"],
)
def test_late_clients_are_left_out_and_keep_their_state(timed, run, tmp_path, flags, started, deadline):
    settings = timed | flags | {"cohort": 3, "server_lr": 1.0, "eval_every": 1, "workers": 2}
    reference = Reference(settings, tmp_path)
    times, late = first_to_arrive(reference, started, 3, deadline)
    found = run(settings)
    assert_same(model(found), reference.server.state_dict())
    assert found.metrics.sim_s.tolist() == pytest.approx([0, *times])
    assert found.metrics.late[1:].tolist() == late
    last = found.metrics.iloc[-1]
    assert last.bytes_up / last.bytes_down == pytest.approx(1 - sum(late) / (9 * started))
    assert deadline == np.inf or 3 in late


@pytest.mark.parametrize(
    "flags",
    [
        {"algo": "fedbuff", "buffer": 4, "concurrency": 5, "compress": "topk:0.3", "aggregate": "median"},
        {"algo": "fedasync", "concurrency": 4, "model": normed},
        {"algo": "fedavg", "cohort": 3, "overselect": 1.5},
    ],
    ids=lambda flags: flags["algo"],
)
def test_the_same_bits_on_1_and_3_workers_and_across_a_resume(given, run, flags):
    settings = given | STRAGGLERS | flags | {"deterministic": True, "eval_every": 5, "rounds": 10}
    half = run(settings, workers=3, rounds=5)
    fedsim.run(resume=half.path, rounds=10, workers=2, quiet=True)
    assert_same_run(half.path, run(settings).path)


def test_a_resume_is_exact_without_deterministic(given, run):
    settings = given | STRAGGLERS | {"algo": "fedbuff", "buffer": 2, "workers": 2, "eval_every": 3}
    half = run(settings, rounds=3)
    fedsim.run(resume=half.path, rounds=9, quiet=True)
    assert_same_run(half.path, run(settings).path)


def test_a_round_that_is_called_off_leaves_no_message_behind(tmp_path, monkeypatch):
    flags = {"order": "buffered", "buffer": 3, "speed_spread": 0.5, "quiet": True}
    whole = launch(small(tmp_path / "whole", **flags))
    monkeypatch.setenv("ROUNDS", "long")
    monkeypatch.setenv("TROUBLE", "SIGTERM 4 1")
    part = launch(small(tmp_path / "part", **flags))
    assert (part.status, len(rows(part.folder))) == ("interrupted", 4)
    monkeypatch.delenv("TROUBLE")
    launch({"resume": str(part.folder)})
    assert_same_run(part.folder, whole.folder)


def test_fedasync_trains_in_waves(given, run):
    found = run(given, algo="fedasync", rounds=24, engine="tuned")
    assert found.info["steps"]["taken"] == 3 * 24 / len(SIZES)


class OwnWeight(FedBuff):
    staleness: str = "constant"

    def send(self, clients, server):
        return {"delta": (clients.x - server.x) * (1 + clients.staleness).rsqrt()}


def test_hooks_know_the_staleness(timed, run):
    timed |= {"engine": "tuned"}
    assert_same(model(run(timed, algo=OwnWeight, buffer=2)), model(run(timed, algo="fedbuff", buffer=2)))


@dataclass(frozen=True)
class Scaled(FedAvg):
    order = Buffered
    by_rows: bool = False

    def send(self, clients, server):
        size = server.x.norm(dim=-1, keepdim=True) if self.by_rows else server.x.norm()
        return {"delta": (clients.x - server.x) / size}


def test_a_hook_that_cannot_take_a_row_for_each_client_gets_one_server(timed, run):
    timed |= {"engine": "tuned"}
    alone, together = (run(timed, algo=Scaled, buffer=2, by_rows=by_rows) for by_rows in (False, True))
    assert_same(model(alone), model(together))
    assert together.info["steps"]["taken"] < alone.info["steps"]["taken"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"algo": "fedexp", "order": "buffered"}, "would favour stale messages"),
        ({"algo": "qfedavg", "order": "mixing"}, r"\(weight, curvature\) would still be about the old one"),
        ({"algo": "fednova", "order": "mixing"}, 'the change of the model as "delta"'),
        ({"algo": "fedavg", "deadline": 0.02}, "the quickest takes 0.0302 seconds"),
    ],
    ids=str,
)
def test_what_a_trial_shows_is_refused_before_the_run(given, run, tmp_path, flags, message):
    with pytest.raises(BadInput, match=message):
        run(given | flags)
    assert not (tmp_path / "run0").exists()


def test_fedexp_is_itself_when_messages_count_in_full(given, run):
    flags = {"algo": "fedexp", "weighting": "uniform", "rounds": 3}
    found = run(given | flags, order="buffered", buffer=len(SIZES), staleness="constant")
    assert_same(model(found), model(run(given | flags)))


def test_a_changed_file_of_profiles_is_refused_on_resume(timed, run):
    half = run(timed, algo="fedbuff", rounds=2, eval_every=2)
    before = rows(half.path)
    with open(timed["profiles"], "a") as file:
        file.write("\n0.5")
    with pytest.raises((BadInput, RunFailed), match="has changed since this run began"):
        fedsim.run(resume=half.path, rounds=4, quiet=True)
    assert rows(half.path) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"algo": "fedbuff", "concurrency": 9}, "exceeds --clients"),
        ({"algo": "fedbuff", "buffer": 0}, "--buffer must be above 0"),
        ({"algo": "fedbuff", "staleness": "hinge:1:2:3"}, "as in hinge:10:4"),
        ({"algo": "fedbuff", "staleness": "polynomal"}, "Did you mean polynomial"),
        ({"algo": "fedbuff", "dp_clip": 1, "dp_noise": 0}, "favour fast clients"),
        ({"algo": "fedbuff", "topology": "ring"}, "--topology server"),
        ({"algo": "fedbuff", "client_dropout": 0.1}, "--availability"),
        ({"algo": "fedbuff", "deadline": 1}, "rounds that wait for a cohort"),
        ({"algo": "fedbuff", "order": "mixing"}, "an order of its own"),
        ({"algo": "fedasync", "aggregate": "median"}, "one message at a time"),
        ({"algo": "asyncdiloco", "c": 0.5}, "at most 1 / 4"),
        ({"algo": "scaffold", "order": "buffered"}, "--staleness constant"),
        ({"algo": "fedbn", "order": "buffered"}, "keeps layers on its clients"),
        ({"algo": "sync", "order": "buffered"}, "lockstep"),
        ({"algo": "overlap", "order": "buffered"}, "an order of its own"),
        ({"algo": "fedavg", "overselect": 1.3}, "starts no more than"),
        ({"algo": "fedavg", "buffer": 4}, "comes with --order buffered"),
        ({"algo": "fedavg", "overselect": 0.5}, "at least 1"),
        ({"algo": "fedavg", "cohort": 2, "select": "power:3", "deadline": 1}, "--select"),
        ({"algo": "fedavg", "cohort": 2, "select": "power:3", "availability": 0.5}, "--select"),
        ({"algo": "localsgd", "deadline": 1}, "--topology server"),
        ({"algo": "fedavg", "availability": 0.5, "dp_clip": 1, "dp_noise": 0}, "favours some clients"),
        ({"algo": "localsgd", "server_bandwidth": "1Gbps"}, "a ring has no server"),
    ],
    ids=str,
)
def test_what_is_not_sound_is_refused(flags, message):
    with pytest.raises(BadInput, match=message):
        resolve(flags)
