"""Gossip in real workers, against plain loops and its identities."""

import numpy as np
import pytest
import torch
from decentralised import (
    ONE_WAY,
    TWO_WAY,
    Lab,
    kept,
    metropolis,
    model_of,
    pushed,
    shifts,
    write_graph,
)
from reference import assert_same, bare, write_data
from running import assert_same_run
from torch import nn

import fedsim
from fedsim.algorithms.dpsgd import DPSGD
from fedsim.algorithms.fedadam import FedAdam
from fedsim.algorithms.fednova import FedNova
from fedsim.algorithms.fedprox import FedProx
from fedsim.algorithms.scaffold import Scaffold
from fedsim.errors import BadInput
from fedsim.orders import Gossip, PushSum
from fedsim.orders.graph import MixingMatrix
from fedsim.settings.run import resolve

MODEL_BYTES = 99 * 8


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)


class GossipProx(FedProx):
    order = Gossip


class GossipAdam(FedAdam):
    order = Gossip


class GossipNova(FedNova):
    order = Gossip


class GossipScaffold(Scaffold):
    order = Gossip


class PushedProx(FedProx):
    order = PushSum


class Deaf(Gossip):
    def mixings(self, clients):
        return [MixingMatrix(np.arange(clients), np.arange(clients), np.ones(clients))]


class Alone(DPSGD):
    order = Deaf


def test_dpsgd_with_one_peer_a_round(lab):
    flags = {"graph": "one-peer", "local_epochs": 1}
    run = lab.run("dpsgd", **flags, workers=2, wave=2, engine="tuned")
    expected = lab.loops("dpsgd", **flags).gossip("dpsgd", [shifts(6, [offset]) for offset in (1, 2, 4)])
    assert_same(model_of(run), expected)
    assert run.metrics.bytes_up.iloc[-1] == run.metrics.bytes_down.iloc[-1] == 5 * 6 * MODEL_BYTES


def test_fedproxs_correction_pulls_each_client_to_its_own_start(lab):
    flags = {"graph": write_graph(lab.folder / "edges.txt", TWO_WAY), "mu": 0.4}
    run = lab.run(GossipProx, **flags)
    expected = lab.loops("dpsgd", keep_momentum=False)
    expected.s.mu = 0.4
    assert_same(model_of(run), expected.gossip("dpsgd", [metropolis(6, TWO_WAY)]))
    assert run.metrics.bytes_up.iloc[-1] == 5 * 2 * len(TWO_WAY) * MODEL_BYTES


def test_sgp_on_an_irregular_one_way_graph(lab):
    graph = write_graph(lab.folder / "edges.txt", ONE_WAY, " -> ")
    run = lab.run("sgp", graph=graph, workers=2)
    assert_same(model_of(run), lab.loops("sgp").gossip("sgp", [pushed(6, ONE_WAY)]))
    w = kept(run, "server/state/w")
    assert w.sum() == pytest.approx(6)
    assert w.max() > 1.5 * w.min()


def test_sgp_reaches_the_plain_mean_once_the_steps_stop(lab):
    graph = write_graph(lab.folder / "edges.txt", ONE_WAY, " -> ")
    flags = {"local_epochs": 1, "batch_size": 64, "schedule": "1 1e-300", "model": bare, "engine": "tuned"}
    run = lab.run("sgp", graph=graph, rounds=50, **flags)
    assert_same(model_of(run), lab.loops("dpsgd", rounds=1, **flags).gossip("dpsgd", [np.eye(6)]), 1e-8)
    assert run.metrics.drift.iloc[-1] < 1e-7


def test_sgp_is_dpsgd_on_the_exponential_graph(lab):
    expected = lab.loops("dpsgd").gossip("dpsgd", [shifts(6, [1, 2, 4])])
    assert_same(lab.model("sgp", graph="exponential"), expected)


def test_tracking_is_the_same_on_any_placement_and_after_a_resume(lab):
    flags = {"deterministic": True, "eval_every": 1, "network": "1Mbps,20ms"}
    whole = lab.run("tracking", **flags)
    assert_same(model_of(whole), lab.loops("tracking").gossip("tracking", [shifts(6, [1, -1])]))
    corrections = kept(whole, "server/state/y") - kept(whole, "state/u")
    assert corrections.sum(0).abs().max() < 1e-12 < corrections.abs().max()
    assert whole.metrics.bytes_up.iloc[-1] == 5 * 12 * 2 * MODEL_BYTES
    # Two messages of two models each share a client's link.
    assert whole.metrics.sim_s.iloc[-1] == pytest.approx(5 * (3 * 0.01 + 0.02 + 4 * MODEL_BYTES / 125e3))

    half = lab.run("tracking", **flags, rounds=2, workers=3)
    fedsim.run(resume=half.path, rounds=5, workers=2, model=lab.given("tracking")["model"], quiet=True)
    assert_same_run(half.path, whole.path)


def convex(input_shape=None, classes=None):
    model = nn.Sequential(nn.Flatten(), nn.Linear(32, 3)).double()
    nn.init.zeros_(model[1].weight)
    nn.init.zeros_(model[1].bias)
    return model


def test_tracking_is_the_textbook_form_and_ends_at_the_optimum_where_dpsgd_does_not(lab):
    flags = {"model": convex, "tau": 1, "batch_size": 64, "momentum": 0.0, "weight_decay": 3.0}
    flags |= {"lr": 0.05, "schedule": "constant", "engine": "tuned"}
    loops = lab.loops("tracking", **flags)
    mix = torch.tensor(shifts(6, [1, -1]))

    def gradients(x):
        return loops.changes(0, x) / -0.05

    x = loops.z.repeat(6, 1)
    y = old = gradients(x)
    for _ in range(5):
        x = mix @ (x - 0.05 * y)
        new = gradients(x)
        y = mix @ y + new - old
        old = new
    torch.testing.assert_close(kept(lab.run("tracking", **flags), "weights"), x)

    def distance_from_optimum(algo):
        x = kept(lab.run(algo, **flags, rounds=80), "weights")
        return max(gradients(row.repeat(6, 1)).mean(0).norm() for row in x)

    assert distance_from_optimum("tracking") < 1e-4 < 1e-2 < distance_from_optimum("dpsgd")


def test_dpsgd_on_a_ring_of_three_is_local_sgd(lab):
    data = write_data(lab.folder / "three.npz", (6, 19, 26))
    assert_same(lab.model("dpsgd", dataset=data), lab.loops("localsgd", dataset=data, gmf=0.0).run())


@pytest.mark.parametrize(
    ("algo", "central", "flags"),
    [
        ("dpsgd", "localsgd", {}),
        (GossipAdam, "fedadam", {"server_lr": 0.02, "beta1": 0.9, "beta2": 0.99, "eps": 1e-3}),
        (GossipNova, "fednova", {"local_epochs": 1, "model": bare}),
    ],
)
def test_on_the_complete_graph_an_algorithm_is_its_central_self(lab, algo, central, flags):
    reference = lab.loops(central, weighting="uniform", **flags)
    reference.s.gmf = 0.0
    assert_same(lab.model(algo, graph="complete", **flags), reference.run())


def test_a_users_own_matrix_without_edges_leaves_clients_alone(lab):
    run = lab.run(Alone)
    assert_same(model_of(run), lab.loops("dpsgd").gossip("dpsgd", [np.eye(6)]))
    assert run.metrics.bytes_up.iloc[-1] == 0


def test_a_graphs_file_is_found_from_any_folder_and_may_not_change(lab, monkeypatch):
    monkeypatch.chdir(lab.folder)
    write_graph(lab.folder / "edges.txt", TWO_WAY)
    run = lab.run("dpsgd", graph="edges.txt", model="linear", rounds=1)
    monkeypatch.chdir(run.path)
    write_graph(lab.folder / "edges.txt", [*TWO_WAY, (5, 0)])
    with pytest.raises(BadInput, match=r"--graph .* has changed since this run began"):
        fedsim.run(resume=run.path, rounds=2, quiet=True)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"compress": "topk"}, "whole models"),
        ({"aggregate": "median"}, "only its neighbours"),
        ({"faulty": 0.25}, "--fault labels"),
        ({"dp_clip": 1.0, "dp_noise": 0.0}, "no noise covers"),
        ({"cohort": 2}, "every client in every round"),
        ({"weighting": "samples"}, "plain mean"),
        ({"graph": "torus"}, "4 make none"),
        ({"topology": "server", "server_bandwidth": "1Gbps"}, "leave out --server-bandwidth"),
        ({"algo": GossipScaffold}, "gossip has no server"),
    ],
    ids=str,
)
def test_what_is_not_sound_is_refused(flags, words):
    with pytest.raises(BadInput, match=words):
        resolve({"algo": "dpsgd"} | flags)


def test_pushing_needs_a_weight(lab):
    with pytest.raises(BadInput, match="do not add up to 1"):
        lab.run(PushedProx)
