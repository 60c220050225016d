"""With their defaults, the built-in algorithms do the same local work."""

import pytest
import torch

from fedsim.algorithm import Clients, Server
from fedsim.algorithms.asyncdiloco import AsyncDiLoCo
from fedsim.algorithms.feddyn import FedDyn
from fedsim.settings import algorithms
from fedsim.settings.run import resolve


@pytest.mark.parametrize("algo", algorithms.shipped())
def test_only_sync_changes_the_local_work(algo):
    rounds = resolve({"algo": algo}).rounds
    assert rounds.tau == (1 if algo == "sync" else 8)
    assert (rounds.batch_size, rounds.epochs, rounds.clients) == (32, 10, 4)
    assert (rounds.local_epochs, rounds.rounds, rounds.cohort) == (None, None, None)


def path_in_a_flat_valley(algorithm):
    """The server's weight after each round of default local steps on the loss 0.005 x^2, from x = 1."""
    server = Server(torch.ones(1), clients=1)
    x = torch.ones(1, 1)
    x.grad = torch.zeros(1, 1)
    client = Clients(x, x.grad, lr=torch.full((1, 1), 0.1), reach=torch.zeros(1, 1))
    algorithm.init(client, server)
    path = []
    for _ in range(150):
        x.copy_(server.x)
        optimizer = torch.optim.SGD([x], lr=0.1, momentum=0.9, nesterov=True)
        for _ in range(8):
            x.grad.copy_(0.01 * x)
            algorithm.correct(client, server)
            optimizer.step()
        message = algorithm.send(client, server)
        algorithm.update(server, {key: rows.mean(0) for key, rows in message.items()})
        path.append(server.x.item())
    return path


def test_feddyns_default_does_not_oscillate_as_the_papers_does():
    assert min(path_in_a_flat_valley(FedDyn(alpha=0.01))) < -0.5
    path = path_in_a_flat_valley(FedDyn())
    assert path == sorted(path, reverse=True)
    # Once h has settled, a round is a gradient step of size 1 / alpha.
    assert path[-1] / path[-2] == pytest.approx(1 - 0.01 / FedDyn().alpha, abs=1e-3)


def distance_after_stale_messages(algorithm, clients):
    """Clients report in turn, and each reaches the optimum 0 from the model that it downloaded."""
    server = Server(torch.ones(1), clients=clients)
    algorithm.init(None, server)
    downloaded = torch.ones(clients, 1)
    path = []
    for arrival in range(60 * clients):
        server.round = arrival
        algorithm.update(server, {"delta": -downloaded[arrival % clients]})
        downloaded[arrival % clients] = server.x
        path.append(server.x.abs().item())
    return max(path[-10 * clients :])


@pytest.mark.parametrize("clients", [10, 50])
def test_async_dilocos_default_settles_where_dilocos_momentum_does_not(clients):
    assert distance_after_stale_messages(AsyncDiLoCo(outer_momentum=0.9), clients) > 1
    assert distance_after_stale_messages(AsyncDiLoCo(), clients) < 0.01
