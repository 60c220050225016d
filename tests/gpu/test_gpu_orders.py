"""Gossip, hierarchy and streaming on two GPUs."""

import pytest
import torch
from running import small, weights

import fedsim
from fedsim.algorithms.fedprox import FedProx
from fedsim.orders import Gossip, Hierarchical

pytestmark = pytest.mark.gpu


class GossipProx(FedProx):
    order = Gossip


class GroupedProx(FedProx):
    order = Hierarchical


@pytest.mark.parametrize(
    "changes",
    [
        {"algo": "dpsgd", "graph": "one-peer"},
        {"algo": GossipProx, "mu": 0.5},
        {"algo": GroupedProx, "mu": 0.5, "groups": 3, "group_rounds": 3},
        {"algo": "streaming", "tau": 4, "delay": 3, "lr": 0.01},
    ],
    ids=["dpsgd", "gossip-prox", "grouped-prox", "streaming"],
)
def test_steps_replay_as_graphs_and_agree_with_the_cpu(tmp_path, gpus, capsys, changes):
    gpus.use(2)
    common = {"eval_every": 8} | changes
    found = fedsim.run(**small(tmp_path / "cuda", **common, device="cuda", engine=None))
    assert found.info["backend"] == "nccl"
    assert "without CUDA graphs" not in capsys.readouterr().out
    assert found.info["steps"]["replayed"] == found.info["steps"]["taken"] - 2
    expected = fedsim.run(**small(tmp_path / "cpu", **common, workers=1))
    torch.testing.assert_close(weights(found.path), weights(expected.path), atol=1e-4, rtol=0)
