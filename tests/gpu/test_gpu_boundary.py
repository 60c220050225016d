"""A round's boundary as graphs, and a host that is far ahead of its GPU."""

import pytest
import torch
from running import small, weights

import fedsim
from fedsim import Algorithm

pytestmark = pytest.mark.gpu


def run(folder, **changes):
    usual = {"algo": "localsgd", "device": "cuda", "engine": None, "workers": 1}
    return fedsim.run(**small(folder, **usual | changes))


class HalvesTheMean(Algorithm):
    def update(self, server, mean):
        server.x += mean["delta"].mul_(0.5)


class CountsOnItself(Algorithm):
    def __post_init__(self):
        object.__setattr__(self, "calls", [])

    def update(self, server, mean):
        self.calls.append(None)
        server.x += mean["delta"] * (1 - 0.01 * (len(self.calls) > 100))


class CountsInATensor(Algorithm):
    def init(self, clients, server):
        server.state["rounds"] = 0

    def update(self, server, mean):
        server.state["rounds"] += 1
        server.x += mean["delta"] / server.state["rounds"]


@pytest.mark.parametrize(
    ("algorithm", "rounds"), [(HalvesTheMean, 8), (CountsInATensor, 8), (CountsOnItself, 120)]
)
def test_an_update_gives_what_it_gives_on_a_cpu_and_costs_the_steps_no_graph(tmp_path, algorithm, rounds):
    common = {"algo": algorithm, "rounds": rounds, "eval_every": rounds, "tau": 1, "schedule": "constant"}
    found = run(tmp_path / "cuda", **common)
    assert found.info["steps"]["replayed"] == found.info["steps"]["taken"] - 2
    expected = run(tmp_path / "cpu", **common, device="cpu")
    torch.testing.assert_close(weights(found.path), weights(expected.path), atol=1e-4, rtol=0)


def test_a_long_round_of_graphs_is_not_taken_for_a_frozen_worker(tmp_path, gpus):
    gpus.set(gpus=1, graph_us=100_000)
    assert run(tmp_path, tau=50, rounds=1, timeout=3).status == "done"
