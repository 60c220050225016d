"""Trying the hooks that use a step's batch for the faults that would not show in a run."""

from copy import copy
from typing import cast

import torch
from torch import Tensor

from fedsim.algorithm import Clients
from fedsim.errors import require
from fedsim.startup.constant_terms import ConstantTerms
from fedsim.startup.made_up import REAL, MadeUp, MadeUpData
from fedsim.state.hooks import Hooks
from fedsim.state.rehearsal import CLIENTS, new_clients, on_copies
from fedsim.tasks.batch import tensors_of
from fedsim.util.tensors import cloned

_ROUNDS = 2
"""A term may act only once a client, or the server, has something from an earlier round."""


def check_steps(hooks: Hooks, made_up: MadeUp) -> bool:
    """Refuse a loss whose term has no gradient. Returns whether filler in a batch changes nothing."""
    plain = _rounds(hooks, made_up, filler=False)
    filled = _rounds(hooks, made_up, filler=True)
    return all(
        one.shape == other.shape and torch.allclose(one, other, rtol=1e-4, atol=1e-6, equal_nan=True)
        for one, other in zip(plain, filled, strict=True)
    )


def _rounds(real_hooks: Hooks, made_up: MadeUp, filler: bool) -> list[Tensor]:
    """All that some rounds of one step give."""
    hooks = on_copies(real_hooks)
    clients = new_clients(hooks, hooks.server.x)
    results = []
    for _ in range(_ROUNDS):
        # Each client is some way from the server, as after a few steps.
        clients.x += 0.01 * (clients.x * 1000).cos()
        if "loss" in hooks.defined:
            results.append(_checked_loss(hooks, clients, cast(MadeUpData, made_up("loss", CLIENTS, filler))))
        clients.grad.copy_(clients.x.sin())
        clients.local = made_up("correct", CLIENTS, filler)
        hooks.correct(clients)
        results += cloned({"grad": clients.grad} | clients.state).values()
        clients.local = made_up("send", CLIENTS)
        mean = {name: rows.mean(0) for name, rows in hooks.send(clients).items()}
        with hooks.same_draws("update"):
            hooks.update(mean, 1.0)
        hooks.server.round += 1
    return results


@torch.enable_grad()
def _checked_loss(hooks: Hooks, clients: Clients, local: MadeUpData) -> Tensor:
    clients = copy(clients)
    clients.x = clients.x.detach().requires_grad_()
    clients.local = local
    with ConstantTerms(local.made_up_batch.task_losses) as constant_terms:
        losses = hooks.loss(clients, local.width)
    own = local.made_up_batch.own
    parts = [vars(own)[part] for part in ("output", "features") if part in vars(own)]
    leaves = [leaf for leaf in (clients.x, *tensors_of(parts)) if leaf.requires_grad]
    of_loss, *of_others = torch.autograd.grad(losses.sum(), [own.loss, *leaves], allow_unused=True)
    only_the_tasks = all(grad is None for grad in of_others) and of_loss is not None and (of_loss == 1).all()
    adds_only_constants = only_the_tasks and not torch.equal(losses, own.loss)
    require(
        not (adds_only_constants or constant_terms.are_in(losses)),
        f"{hooks.name}.loss adds a term that has no gradient, so it would change nothing. Gradients come "
        "only from clients.batch.forward(), without weights, and from clients.x",
    )
    return losses[:, :REAL].detach()
