"""A private run is refused if its server divides by a number that has noise on it."""

import pytest
import torch
from running import small
from torch import nn

import fedsim
from fedsim import Algorithm, BadInput
from fedsim.algorithms.fedavg import FedAvg
from fedsim.algorithms.fedexp import FedExP
from fedsim.algorithms.fednova import FedNova
from fedsim.startup.noisy_messages import check_noisy_messages
from fedsim.state.layout import Layout
from fedsim.state.server import ServerState


class Weighted(Algorithm):
    floor: float = 0.0

    def send(self, clients, server):
        weight = torch.ones_like(clients.lr)
        return {"delta": weight * (clients.x - server.x), "weight": weight}

    def update(self, server, mean):
        server.x += mean["delta"] / mean["weight"].clamp(min=self.floor)


def server_of(algorithm):
    layout = Layout(nn.Linear(3, 2), personal=lambda module: False)
    return ServerState(layout, algorithm, clients=4, seed=0, averages_statistics=False)


def test_a_noisy_divisor_is_refused_unless_it_has_a_floor():
    with pytest.raises(BadInput, match=r"divides by a number that its clients send \(weight\)"):
        check_noisy_messages(server_of(Weighted()), "weighted")
    for algorithm in (Weighted(floor=0.1), FedAvg(), FedExP(), FedNova()):
        check_noisy_messages(server_of(algorithm), "other")


def test_private_qfedavg_is_refused_before_it_has_a_folder(tmp_path):
    pytest.importorskip("opacus")
    with pytest.raises(BadInput, match="privacy noise can bring to 0"):
        fedsim.run(**small(tmp_path, algo="qfedavg", dp_clip=1, dp_noise=0.7))
    assert not (tmp_path / "run").exists()
