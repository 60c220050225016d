"""Refusing an algorithm whose messages lose their meaning when an asynchronous order changes them."""

import torch

from fedsim.algorithm import Message
from fedsim.errors import require
from fedsim.orders import Asynchronous
from fedsim.state.hooks import Hooks
from fedsim.state.rehearsal import CLIENTS, new_clients, on_copies
from fedsim.state.server import ServerState
from fedsim.util.seeding import reseeded

_TRIAL_WEIGHT = 0.25
_ROUNDING = 1e-3


def check_stale_messages(order: Asynchronous, server: ServerState, name: str) -> None:
    """The order changes a message's vectors, and leaves its single numbers, which may describe them."""
    shapes = server.hook_facts.shapes
    numbers = [entry for entry, shape in shapes.items() if shape.numel() == 1 and entry != "delta"]
    if order.mixes_models:
        require(
            shapes.get("delta") == server.hooks.server.x.shape,
            f'{type(order).__name__} needs `send` to return the change of the model as "delta"',
        )
        require(
            not numbers,
            f'{type(order).__name__} measures "delta" anew when it arrives, and what {name} sends beside it '
            f"({', '.join(numbers)}) would still be about the old one; use --order asynchronous or buffered",
        )
    if numbers and order.weighs_messages:
        mean = made_up_mean(server.hooks)
        stale = {entry: value * (1 if entry in numbers else _TRIAL_WEIGHT) for entry, value in mean.items()}
        require(
            not step_length(server.hooks, stale) > step_length(server.hooks, mean) * (1 + _ROUNDING),
            f"{name}'s server steps further when the mean message is shorter, so a weight for staleness "
            "would favour stale messages; use --staleness constant",
        )


def made_up_mean(real: Hooks) -> Message:
    hooks = on_copies(real)
    clients = new_clients(hooks, hooks.server.x)
    clients.local = hooks.dry("send", CLIENTS)
    with reseeded(0):
        clients.x += torch.randn_like(clients.x)
        return {entry: rows.mean(0) for entry, rows in hooks.send(clients).items()}


def step_length(real: Hooks, mean: Message) -> float:
    hooks = on_copies(real)
    with hooks.same_draws("update"):
        hooks.update(mean, 1.0)
    return float((hooks.server.x - real.server.x).norm())
