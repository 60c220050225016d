"""Clients of one wave that start from different models. Their hooks see a server with a row for each."""

from copy import copy
from dataclasses import replace

import torch
from torch import Tensor

from fedsim.algorithm import Clients, Server
from fedsim.state.hooks import Hooks, blank_clients
from fedsim.state.server import ServerState
from fedsim.util.seeding import reseeded
from fedsim.util.tensors import Rows, cloned

_CLIENTS = 3


def read_by_clients(server: ServerState) -> Rows:
    """One row of each of the server's tensors that clients' hooks may read, as views. A number is [1, 1]."""
    facts = server.hook_facts
    tensors = _tensors(server.hooks.server)
    # A hook that goes by the round may later read what it has not read yet.
    keys = {"x", *facts.client_reads} if facts.clients_are_steady else set(tensors)
    return {key: torch.atleast_1d(value)[None] for key, value in tensors.items() if key in keys}


def takes_rows(server: ServerState) -> bool:
    """Whether the hooks give each client the same from its row as from a server of its own.

    `clients.x - server.x` does, by broadcasting. `server.x.norm()` would run, and be wrong.
    """
    if not server.hook_facts.clients_are_steady:
        # One trial would say nothing about their later rounds.
        return False
    hooks = server.hooks
    with reseeded(0):
        received = {key: _varied(row) for key, row in read_by_clients(server).items()}
        state = {name: _varied(row) for name, row in hooks.initial.items()}
        x = _varied(received["x"][:1])
        together = _clients(x, state, slice(None))
        together.received = received
        try:
            found = _outcome(hooks, together)
        except Exception:
            return False
        for client in range(_CLIENTS):
            row = slice(client, client + 1)
            expected = _outcome(_with_own_server(hooks, received, client), _clients(x, state, row))
            if not all(_close(found[key][row], value) for key, value in expected.items()):
                return False
    return True


def _tensors(server: Server) -> Rows:
    return {"x": server.x} | {f"state/{name}": value for name, value in server.state.items()}


def _varied(row: Tensor) -> Tensor:
    """Unlike rows, all above 0, so that a root or a quotient is finite."""
    shape = (_CLIENTS, *row.shape[1:])
    values = torch.rand(shape) + 0.5 if row.is_floating_point() else torch.randint(2, shape)
    return values.to(row)


def _clients(x: Tensor, state: Rows, rows: slice) -> Clients:
    clients = blank_clients(x[rows].clone())
    clients.grad += clients.x.cos()
    clients.state = cloned({name: value[rows] for name, value in state.items()})
    return clients


def _with_own_server(hooks: Hooks, received: Rows, client: int) -> Hooks:
    tensors = _tensors(hooks.server)
    tensors |= {key: rows[client].view(tensors[key].shape) for key, rows in received.items()}
    own = copy(hooks)
    state = {name: tensors[f"state/{name}"] for name in hooks.server.state}
    own.server = Server(tensors["x"], hooks.server.clients, state=state)
    return own


def _outcome(hooks: Hooks, clients: Clients) -> Rows:
    hooks = copy(hooks)
    hooks.reads = set()
    count = len(clients.x)
    clients.local = hooks.dry("receive", count)
    hooks.receive(clients)
    losses = {}
    if "loss" in hooks.defined:
        clients.local = hooks.dry("loss", count)
        with torch.enable_grad():
            leaves = replace(clients, x=clients.x.detach().requires_grad_())
            losses["loss"] = hooks.loss(leaves, clients.batch.real.shape[1]).detach()
    clients.local = hooks.dry("correct", count)
    hooks.correct(clients)
    clients.local = hooks.dry("send", count)
    message = {f"message/{name}": value for name, value in hooks.send(clients).items()}
    state = {f"state/{name}": value for name, value in clients.state.items()}
    return {"x": clients.x, "grad": clients.grad} | losses | message | state


def _close(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and torch.allclose(found, expected, rtol=1e-4, atol=1e-6)
