"""Running each hook once on copies, to learn what the algorithm uses and to refuse what would go wrong."""

from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fedsim.algorithm import Clients, Message, Server
from fedsim.errors import require
from fedsim.needs import PASSES, Needs
from fedsim.state.hooks import PROGRESS, Hooks, blank_clients
from fedsim.state.logged import Logged, require_column_name
from fedsim.util.tensors import cloned

CLIENTS = 2
_CLIENT_HOOKS = ("receive", "correct", "send")
_WHOLE_DATA = ("full_loss", "full_gradient")
"""These depend on who the clients are, which a graph cannot follow."""


@dataclass(frozen=True)
class HookFacts:
    """What a dry round showed."""

    shapes: dict[str, torch.Size]
    """Of one client's messages."""
    reads: dict[str, set[str]]
    """What each hook read of the server: `lr`, `state/c` and so on. A step's `loss` counts as `correct`."""
    asks: frozenset[str] = frozenset()
    """The `PASSES` that the hooks may use."""
    loss_reads_weights: bool = False
    """Whether `loss` may read `clients.x`."""
    edits_gradient: bool = False
    """Whether a step needs its weights and its whole gradient in the rows, so that no layer steps early."""
    looks_along: bool = False
    """Whether a step's gradient is taken anew by `look_along`, which low-rank layers can follow."""
    starts_from_server: bool = True
    """Whether `receive` leaves `clients.x` alone."""
    downloads_x: bool = True
    """False if `receive` replaces all of `clients.x`, and clients never read `server.x`."""
    step_logs: tuple[str, ...] = ()
    """The names given to `clients.log`."""
    ignores_filler: bool = True
    """Whether a short batch may be filled up, as far as the hooks are concerned."""

    @property
    def takes_passes(self) -> bool:
        return bool(self.asks)

    def is_steady(self, hook: str) -> bool:
        """Whether it does the same in every round, since it reads none of the numbers that change."""
        return self.reads[hook].isdisjoint((*PROGRESS, *_WHOLE_DATA))

    @property
    def client_reads(self) -> set[str]:
        """What any hook of a client in training read."""
        return set().union(*(self.reads[hook] for hook in _CLIENT_HOOKS))

    @property
    def clients_are_steady(self) -> bool:
        return all(map(self.is_steady, _CLIENT_HOOKS))

    def steady_reads(self, hook: str) -> set[str]:
        """What a hook is known to read even in a replayed graph, where nothing can watch it."""
        return self.reads[hook] if self.is_steady(hook) else set()

    @property
    def reads_epoch(self) -> bool:
        """A user's own loop must then supply it."""
        return any("epoch" in reads for reads in self.reads.values())


def rehearse(hooks: Hooks) -> HookFacts:
    return _Rehearsal(hooks).play()


def on_copies(hooks: Hooks) -> Hooks:
    """The same hooks with a server of their own, so that calling them leaves no trace."""
    real = hooks.server
    other = copy(hooks)
    other.server = Server(real.x.clone(), real.clients, lr=1.0, state=cloned(real.state))
    other.reads = set()
    other.logged = Logged(real.x.device)
    return other


def new_clients(hooks: Hooks, x: Tensor, kind: type[Clients] = Clients) -> Clients:
    """Clients with these weights that have never trained."""
    clients = blank_clients(x.repeat(CLIENTS, 1), kind)
    clients.state = {name: torch.cat([row] * CLIENTS) for name, row in hooks.initial.items()}
    return clients


class _WatchedClients(Clients):
    reads: set[str]

    def __getattribute__(self, name: str) -> Any:
        if name in ("reach", "x", "grad", *PASSES):
            self.reads.add(name)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        # They are first set before there are any `reads`.
        if name in ("x", "grad") and hasattr(self, "reads"):
            self.reads.add(name)
        object.__setattr__(self, name, value)


class _Rehearsal:
    def __init__(self, hooks: Hooks) -> None:
        self._hooks = on_copies(hooks)
        self._clients: Any = new_clients(hooks, hooks.server.x, _WatchedClients)
        names = ("receive", "correct", "send", "lockstep", "update", "local_model")
        self._reads: dict[str, set[str]] = {hook: set() for hook in names}
        self._reads["loss"] = self._reads["correct"]
        self._client_reads: dict[str, set[str]] = {}
        self._logs: list[str] = []

    def play(self) -> HookFacts:
        hooks = self._hooks
        writes_x, replaces_x = self._receive()
        self._step()
        looks_along = self._clients.local.looks_along
        hooks.local_model(self._turn_to("local_model"))
        message = hooks.send(self._turn_to("send"))
        self._update(message)
        for hook, names in self._client_reads.items():
            require(
                "reach" not in names or hook == "send",
                f"{hooks.name}.{hook} reads clients.reach, which is known only in `send`; use clients.lr",
            )
            self._reads[hook].update(names.intersection(_WHOLE_DATA))

        facts = HookFacts({name: value.shape[1:] for name, value in message.items()}, self._reads)
        # A hook that goes by the round may do later what it has not done here.
        loss_may_read_x = "x" in self._client_reads["loss"] or not facts.is_steady("correct")
        loss_reads_weights = "loss" in hooks.defined and loss_may_read_x
        receives_alike = self._reads["receive"].isdisjoint(PROGRESS)
        asked = PASSES.intersection(set().union(*self._client_reads.values()))
        return replace(
            facts,
            asks=asked | Needs.of(hooks.algorithm).passes,
            loss_reads_weights=loss_reads_weights,
            edits_gradient=loss_reads_weights or self._correct_needs_rows(facts),
            looks_along=looks_along,
            starts_from_server=receives_alike and not writes_x,
            downloads_x="x" in facts.client_reads or not (replaces_x and receives_alike),
            step_logs=tuple(dict.fromkeys(self._logs)),
        )

    def _correct_needs_rows(self, facts: HookFacts) -> bool:
        """It does not if all that it does is to train a second model, as Ditto's does, or to look along."""
        used = self._client_reads["correct"]
        # A pass reads the personal layers from the rows.
        uses_batches = not used.isdisjoint({"batch", "second_batch"})
        takes_passes_only = uses_batches and not Needs.of(self._hooks.algorithm).personal_layers
        stands_aside = takes_passes_only and used.isdisjoint({"x", "grad"}) and facts.is_steady("correct")
        return "correct" in self._hooks.defined and not stands_aside

    def _turn_to(self, hook: str) -> Clients:
        """Note what is read from now on under this hook's name."""
        self._clients.local = self._hooks.dry(hook, CLIENTS)
        self._clients.reads = self._client_reads.setdefault(hook, set())
        self._hooks.reads = self._reads[hook]
        return self._clients

    def _receive(self) -> tuple[bool, bool]:
        """Whether the hook writes to `clients.x`, and whether it leaves nothing of the old value."""
        hooks = self._hooks
        clients = self._turn_to("receive")
        version = clients.x._version
        hooks.receive(clients)
        if clients.x._version == version:
            return False, False
        unknown = new_clients(hooks, torch.full_like(hooks.server.x, torch.nan))
        unknown.local = hooks.dry("receive", CLIENTS)
        hooks.receive(unknown)
        return True, bool(unknown.x.isfinite().all())

    def _step(self) -> None:
        x = self._clients.x
        self._clients.x = x.detach().requires_grad_()
        clients = self._turn_to("loss")
        if "loss" in self._hooks.defined:
            with torch.enable_grad():
                self._hooks.loss(clients, clients.batch.real.shape[1])
            self._logs += clients.local.logged
        object.__setattr__(clients, "x", x)
        if "trains" in self._hooks.defined:
            self._hooks.trains(self._turn_to("correct"))
        self._hooks.correct(self._turn_to("correct"))
        self._logs += clients.local.logged
        for name in self._logs:
            require_column_name(name)

    def _update(self, message: Message) -> None:
        hooks = self._hooks
        hooks.in_lockstep(self._reads["lockstep"])
        with hooks.same_draws("update"):
            hooks.update({name: rows.mean(0) for name, rows in message.items()}, 1.0, self._reads["update"])
