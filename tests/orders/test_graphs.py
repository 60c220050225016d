"""Gossip's mixing matrices, its edge lists, and which rows travel between workers."""

from functools import reduce
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from decentralised import ONE_WAY, TWO_WAY, metropolis, pushed, write_graph
from hypothesis import given
from hypothesis import strategies as st

from fedsim.errors import BadInput
from fedsim.exchange.neighbours import Neighbours
from fedsim.orders.edge_list import read_edges
from fedsim.orders.graph import mixings


def matrices(graph, clients, push=False):
    found = []
    for mixing in mixings(graph, clients, push):
        found.append(np.zeros((clients, clients)))
        np.add.at(found[-1], (mixing.receivers, mixing.senders), mixing.weights)
    return found


def distance_from_mean(graph, clients):
    product = reduce(np.matmul, matrices(graph, clients))
    return np.linalg.norm(product - 1 / clients, 2)


@pytest.mark.parametrize(
    ("graph", "clients", "distance"),
    [
        ("ring", 16, (1 + 2 * np.cos(2 * np.pi / 16)) / 3),
        ("ring", 3, 0),
        ("ring", 2, 0),
        ("torus", 16, 0.6),
        ("torus", 15, (3 + 2 * np.cos(2 * np.pi / 5)) / 5),
        ("exponential", 16, 0.6),
        ("one-peer", 16, 0),
        ("one-peer", 12, 0.209),
        ("complete", 7, 0),
    ],
)
def test_how_fast_each_graph_mixes(graph, clients, distance):
    assert distance_from_mean(graph, clients) == pytest.approx(distance, abs=5e-4 if clients == 12 else 1e-12)


@given(st.sampled_from(["ring", "exponential", "one-peer", "complete"]), st.integers(1, 40))
def test_mixing_keeps_the_mean(graph, clients):
    for matrix in matrices(graph, clients):
        np.testing.assert_allclose([matrix.sum(0), matrix.sum(1)], 1)


def test_a_files_weights(tmp_path):
    two_way = write_graph(tmp_path / "two.txt", TWO_WAY)
    one_way = write_graph(tmp_path / "one.txt", ONE_WAY, " -> ")
    np.testing.assert_allclose(matrices(two_way, 6), [metropolis(6, TWO_WAY)])
    np.testing.assert_allclose(matrices(one_way, 6, push=True), [pushed(6, ONE_WAY)])


@pytest.mark.parametrize(
    "text",
    [
        "0 1\n1 2",
        "\ufeffsource,target\r\n0,1\r\n1,2\r\n,\r\n",
        '"from";"to"\n"0";"1"\n"2";"1"\n',
        "# a path of 3\n0\t1  # first\n\n1 0\n2 2\n1 -- 2\n",
        "0 1 {}\n1 2 {}\n",
        "0.000e+00 1.000e+00\n1.000e+00 2.000e+00\n",
        "0->1\n1 -> 0\n1 2\n",
    ],
)
def test_edge_lists_as_people_save_them(tmp_path, text):
    (tmp_path / "edges").write_bytes(text.encode())
    assert read_edges(tmp_path / "edges", 3) == {(0, 1), (1, 0), (1, 2), (2, 1)}


@pytest.mark.parametrize(
    ("text", "push", "words"),
    [
        ("0 1\n2 3\n", False, "not connected.*client 0 sends reaches client 2"),
        ("0 1\n1 2\n", False, "not connected.*reaches client 3"),
        ("0 1\n1 2\n2 -> 3\n", True, "not connected.*client 3 sends reaches client 0"),
        ("0 1\n1 2\n2 3\n3 -> 0\n", False, "3 -> 0 but no edge back.*sgp"),
        ("1 2\n2 3\n3 4\n", False, "line 3: there is no client 4.*0 to 3"),
        ("0 1 0.5\n", False, "line 1.*no weights"),
        ("0 1\n1 two\n", False, "line 2"),
        ("0,1\n#N/A,2\n", False, "line 2"),
        ("0 1\n2 <- 1\n", True, "line 2"),
        ("alice bob\n", False, "has no edges"),
    ],
)
def test_bad_graphs_are_refused(tmp_path, text, push, words):
    (tmp_path / "edges.txt").write_text(text)
    with pytest.raises(BadInput, match=words):
        mixings(str(tmp_path / "edges.txt"), 4, push)


@pytest.mark.parametrize(
    ("graph", "words"), [("torus", "8 make none"), ("rign", "Did you mean ring"), ("none.txt", "cannot read")]
)
def test_bad_names_are_refused(graph, words):
    with pytest.raises(BadInput, match=words):
        mixings(graph, 8, push=False)


@pytest.mark.parametrize(("graph", "rows"), [("ring", [1, 0, 1, 0]), ("complete", [16, 0, 16, 16])])
def test_only_rows_that_cross_workers_travel_and_each_only_once(graph, rows):
    calls = []

    def all_to_all(outgoing, sent, received):
        calls.append((len(outgoing), sent, received))
        return torch.zeros(sum(received))

    channel = SimpleNamespace(rank=1, size=4, all_to_all=all_to_all)
    Neighbours(mixings(graph, 64, False), np.arange(64) // 16, channel, 5, torch.zeros(1)).trade(0)
    lengths = [5 * count for count in rows]
    assert calls == [(sum(lengths), lengths, lengths)]
