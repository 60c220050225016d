"""An algorithm's hooks on some of the model's columns, for streaming. `fedsim.optim` uses it too."""

from copy import copy
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fedsim.algorithm import Clients, Message
from fedsim.errors import BadInput, require
from fedsim.needs import PASSES
from fedsim.state.hooks import Hooks, blank_clients
from fedsim.state.layout import Layout
from fedsim.state.server import ServerState
from fedsim.util.seeding import reseeded
from fedsim.util.tensors import Rows, cloned

# The made-up model on which hooks are tried. Its length is a prime, so that no other size is taken for it.
_TRIAL_CUTS = (0, 5, 22, 61)
# A limit on a norm shows only for changes that exceed it, and a floor only for those below.
_TRIAL_SCALES = (1.0, 1e-6, 1e-3, 1.0, 1e3, 1e6)


class Fragment:
    """Some consecutive columns, on which `send` and `update` run as if those were the whole model.

    State that has a value for each weight is narrowed with them. Each fragment has its own copy of the rest
    of the server's state, such as a count of updates.
    """

    def __init__(self, hooks: Hooks, span: slice) -> None:
        self.span = span
        self._whole = hooks
        state = hooks.server.state
        self.own_state = cloned({name: value for name, value in state.items() if not self._is_wide(value)})
        trial = _first_clients(hooks, count=1)
        self.shapes = {name: value.shape[1:] for name, value in self.send(trial).items()}
        """Of one client's messages."""

    @property
    def x(self) -> Tensor:
        """The server's weights in these columns."""
        return self._whole.server.x[self.span]

    def narrowed(self, state: Rows) -> Rows:
        return {
            name: value[..., self.span] if self._is_wide(value) else value for name, value in state.items()
        }

    def send(self, clients: Clients) -> Message:
        part = copy(clients)
        part.x = clients.x[:, self.span]
        part.grad = clients.grad[:, self.span]
        part.state = self.narrowed(clients.state)
        return self._hooks().send(part)

    def update(self, mean: Message, rate: float, round_index: int) -> None:
        """`rate` and `round_index` are those of the round that sent the fragment."""
        hooks = self._hooks(round=round_index)
        with hooks.same_draws("update"):
            hooks.update(mean, rate)

    def blend(self, x: Tensor, own_part: float) -> None:
        """Move these clients' weights towards the server's."""
        x[:, self.span].lerp_(self.x, 1 - own_part)

    def _hooks(self, **changes: Any) -> Hooks:
        state = self.narrowed(self._whole.server.state) | self.own_state
        return self._whole.with_server(x=self.x, state=state, **changes)

    def _is_wide(self, value: Tensor) -> bool:
        return value.shape[-1:] == self._whole.server.x.shape


def split(layout: Layout, server: ServerState, count: int) -> list[Fragment]:
    """Fragments of whole tensors, in the model's order. Each cut is the nearest to that of equal parts."""
    hooks = server.hooks
    require(
        server.hook_facts.reads["send"].isdisjoint(PASSES),
        f"{hooks.name}'s `send` runs the whole model, and under streaming it sees one fragment at a time",
    )
    _require_column_by_column(hooks)
    size = layout.shared["weights"]
    ends = sorted({slot.span.stop for slot in layout.slots["weights"] if 0 < slot.span.stop <= size})
    require(count <= len(ends), f"--fragments {count} exceeds the {len(ends)} tensors that this model shares")
    cuts = [0]
    for number in range(1, count + 1):
        # Each later fragment needs a tensor too.
        allowed = [end for end in ends[: len(ends) - count + number] if end > cuts[-1]]
        distances = [abs(end * count - size * number) for end in allowed]
        cuts.append(allowed[distances.index(min(distances))])
    fragments = [Fragment(hooks, slice(start, stop)) for start, stop in pairwise(cuts)]
    for name in fragments[0].own_state:
        require(
            f"state/{name}" not in server.hook_facts.reads["correct"],
            f"{hooks.name}'s steps read server.state[{name!r}], of which each fragment has its own under "
            "streaming; give it a value for each weight, as server.zeros() has",
        )
    return fragments


def _require_column_by_column(hooks: Hooks) -> None:
    """Play some rounds on a made-up model, whole and in fragments, and refuse hooks that tell them apart."""
    problem = (
        "under streaming, `send` and `update` see one fragment of the model at a time, so they must treat "
        f"each weight by itself. {hooks.name}'s"
    )
    try:
        whole = _trial(hooks, (0, _TRIAL_CUTS[-1]))
        in_fragments = _trial(hooks, _TRIAL_CUTS)
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(f"{problem} fail on a fragment ({type(error).__name__}: {error})") from error
    for found, expected in zip(in_fragments, whole, strict=True):
        require(
            torch.allclose(found, expected, rtol=1e-9, atol=0, equal_nan=True),
            f"{problem} give another result on fragments, as a norm, a mean over weights, a top-k, random "
            "noise or a client's count of its messages does",
        )


def _trial(real: Hooks, cuts: tuple[int, ...]) -> list[Tensor]:
    """The server's and two clients' weights after each round."""
    random = torch.Generator().manual_seed(0)
    first, *changes = torch.randn(1 + len(_TRIAL_SCALES), 2, cuts[-1], generator=random).to(
        real.server.x.device
    )
    hooks = Hooks(real.algorithm, first[0].double(), real.server.clients, dry=real.dry)
    hooks.server.lr = 1.0
    fragments = [Fragment(hooks, slice(start, stop)) for start, stop in pairwise(cuts)]
    pair = _first_clients(hooks, count=2)
    history = []
    with reseeded(0):
        for round_index, scale in enumerate(_TRIAL_SCALES):
            hooks.server.round = round_index
            pair.x.copy_(hooks.server.x).add_(changes[round_index], alpha=scale)
            for fragment in fragments:
                mean = {name: value.mean(0) for name, value in fragment.send(pair).items()}
                fragment.update(mean, 1.0, round_index)
            history += [hooks.server.x.clone(), pair.x.clone()]
            history += [value.double().clone() for value in pair.state.values()]
    return history


def _first_clients(hooks: Hooks, count: int) -> Clients:
    clients = blank_clients(hooks.server.x.repeat(count, 1))
    clients.local = hooks.dry("send", count)
    clients.state = {name: torch.cat([row] * count) for name, row in hooks.initial.items()}
    return clients
