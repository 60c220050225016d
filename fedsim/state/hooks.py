"""Calling an algorithm's hooks, for the simulator and for `fedsim.optim` alike.

An author may assign a new tensor where the runtime holds a view. The value is copied into the view,
so that stored rows and CUDA graphs see it.
"""

from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from fedsim.algorithm import Algorithm, Clients, Message, Server
from fedsim.cohort import Candidates, Inbox
from fedsim.errors import require
from fedsim.local import LocalData
from fedsim.needs import Needs
from fedsim.state.hidden_rows import without_rows
from fedsim.state.logged import Logged
from fedsim.util.seeding import derive, reseeded

PROGRESS = ("cohort", "fraction", "lr", "round", "epoch")
"""The server's numbers that change between rounds."""
_ASSIGNMENTS = {
    "receive": "clients.x = ...",
    "init": 'server.state["u"] = ...',
    "correct": "clients.grad = ...",
    "update": "server.x = ...",
}
Dry = Callable[[str, int], LocalData]
"""Stands in for clients' data in `init` and in a rehearsal, given the hook and the number of clients."""


class Hooks:
    """An algorithm and its server. It guards what each hook may change, and notes what clients read."""

    def __init__(
        self,
        algorithm: Algorithm,
        x: Tensor,
        clients: int,
        seed: int = 0,
        dry: Dry | None = None,
        redraw: Callable[[int], Tensor] | None = None,
    ) -> None:
        self.algorithm = algorithm
        self.defined = Needs.of(algorithm).hooks
        self.dry: Dry = dry or (lambda hook, clients: LocalData())
        self.logged = Logged(x.device)
        self.hides_rows = False
        """Set where layers step early. A step's hooks then cannot read `clients.x` or `clients.grad`."""
        self.name = type(algorithm).__name__
        self._seed = seed
        self._corrects = algorithm.overrides("correct")
        self.server = Server(x, clients, redraw=redraw)
        self.reads: set[str] = set()
        """What clients have read of the server since this was cleared: `lr`, `state/c` and so on."""
        first = blank_clients(x[None].clone())
        first.local = self.dry("init", 1)
        with self.same_draws("init"):
            self._edit("init", first, self.server)
        self.server.x = x.copy_(self.server.x)
        for state in (self.server.state, first.state):
            state.update({name: _owned(value, x) for name, value in state.items()})
        for name, value in first.state.items():
            require(
                value.shape[:1] == (1,),
                f"{self.name}.init: clients.state[{name!r}] needs one row for each client, "
                f"as clients.zeros() has, not the shape {list(value.shape)}",
            )
        self.initial = first.state
        """The one row of state that every client starts from."""

    def receive(self, clients: Clients) -> None:
        if "receive" in self.defined:
            held = _Held(clients, "x")
            with self._read_only_server(self.reads, clients) as server:
                self._edit("receive", clients, server)
            held.restore(f"{self.name}.receive")

    def loss(self, clients: Clients, width: int) -> Tensor:
        """For a batch of so many samples. Call it with gradients on."""
        held = _Held(clients)
        with self._read_only_server(self.reads, clients) as server:
            losses = self.algorithm.loss(self._in_a_step(clients), server)
        found = list(losses.shape) if isinstance(losses, Tensor) else losses
        require(
            found == [len(clients.lr), width],
            f"{self.name}.loss must return a loss for each sample, [clients, batch], which here is "
            f"{[len(clients.lr), width]}, not {found}. Give a term for a whole client the shape [clients, 1]",
        )
        require(
            losses.requires_grad,
            f"{self.name}.loss has no gradient. Start from clients.batch.forward(), without weights",
        )
        with torch.no_grad():
            held.restore(f"{self.name}.loss")
        # State that had joined the graph would keep every step's activations alive.
        require(
            not any(value.requires_grad for value in clients.state.values()),
            f"{self.name}.loss puts a value with a gradient into clients.state; call .detach() on it",
        )
        return losses.to(clients.lr.dtype)

    def local_model(self, clients: Clients) -> tuple[Tensor, Tensor | None]:
        """[n, P] weights to score clients with, and [n, S] statistics if they are not the clients' own."""
        if "local_model" not in self.defined:
            return clients.x, None
        before = _versions(clients.x, clients.state)
        with self._read_only_server(set(), clients) as server:
            model = self.algorithm.local_model(clients, server)
        x, statistics = model if isinstance(model, tuple) else (model, None)
        require(
            _versions(clients.x, clients.state) == before,
            f"{self.name}.local_model changes the clients, so evaluating would change the run; use copies",
        )
        require(
            isinstance(x, Tensor)
            and x.shape == clients.x.shape
            and (statistics is None or statistics.shape == clients.statistics.shape),
            f"{self.name}.local_model must return weights like clients.x, or a pair of those and "
            "statistics like clients.statistics",
        )
        return x, statistics

    def classify(self, features: Tensor) -> Tensor:
        """[sample, classes] scores for one client's [sample, ...] features."""
        with self._read_only_server(set()) as server:
            return self.algorithm.classify(server, features)

    def with_server(self, **changes: Any) -> "Hooks":
        """The same hooks on another server, such as a group's. `changes` are fields of `Server`."""
        other = copy(self)
        other.server = replace(self.server, **changes)
        other.logged = _Unlogged(self.server.x.device)
        return other

    def correct(self, clients: Clients) -> None:
        if self._corrects:
            held = _Held(clients, "x", "grad")
            with self._read_only_server(self.reads, clients) as server:
                self._edit("correct", self._in_a_step(clients), server)
            held.restore(f"{self.name}.correct")

    def _in_a_step(self, clients: Clients) -> Clients:
        return without_rows(clients) if self.hides_rows else clients

    def send(self, clients: Clients) -> Message:
        held = _Held(clients, "x")
        with self._read_only_server(self.reads, clients) as server:
            message = self.algorithm.send(clients, server)
        require(
            isinstance(message, dict)
            and all(isinstance(v, Tensor) and v.shape[:1] == clients.x.shape[:1] for v in message.values()),
            f"{self.name}.send must return a dict of tensors with one row for each client",
        )
        # The message may be an old value that is about to be overwritten.
        must_copy = bool(held.replaced())
        message = {name: value.to(clients.x.dtype, copy=must_copy) for name, value in message.items()}
        held.restore(f"{self.name}.send")
        return message

    def update(self, mean: Message, lr: float, reads: set[str] | None = None) -> None:
        """`lr` is the rate of the round that sent the message. Call it within `same_draws`."""
        server = _WatchedServer(self.server, set() if reads is None else reads)
        server.lr = lr
        held = _Held(server, "x")
        self._edit("update", server, mean)
        held.restore(f"{self.name}.update")
        self.logged.write(server.logged)

    def aggregate(self, inbox: Inbox) -> Message:
        server = _WatchedServer(self.server, set())
        held = _Held(server, "x")
        with self.same_draws("aggregate"):
            message = self.algorithm.aggregate(server, inbox)
        held.restore(f"{self.name}.aggregate")
        self.logged.write(server.logged)
        return message

    def select(self, candidates: Candidates) -> Tensor:
        with self._read_only_server(set()) as server, self.same_draws("select"):
            return self.algorithm.select(server, candidates)

    def global_model(self, weights: Tensor, statistics: Tensor) -> None:
        """Overwrite these [P] weights and [S] statistics with whatever is scored in their place."""
        if "global_model" not in self.defined:
            return
        with self._read_only_server(set()) as server, self.same_draws("global_model"):
            model = self.algorithm.global_model(server)
        x, own_statistics = model if isinstance(model, tuple) else (model, statistics)
        require(
            isinstance(x, Tensor) and x.shape == weights.shape and own_statistics.shape == statistics.shape,
            f"{self.name}.global_model must return weights like server.x, or a pair of those and "
            "one row of clients.statistics",
        )
        weights.copy_(x)
        statistics.copy_(own_statistics)

    def trains(self, clients: Clients) -> Tensor:
        """[n, 2] 1 or 0 for each client's shared layers and for its personal ones."""
        with self._read_only_server(self.reads, clients) as server:
            answer = self.algorithm.trains(clients, server)
        require(
            isinstance(answer, tuple)
            and len(answer) == 2
            and all(
                isinstance(each, bool) or getattr(each, "shape", ()) == clients.lr.shape for each in answer
            ),
            f"{self.name}.trains must return a pair, each a bool or a tensor of the shape [clients, 1]",
        )
        return torch.cat([torch.ones_like(clients.lr) * each for each in answer], 1)

    def in_lockstep(self, reads: set[str] | None = None) -> bool:
        with self._read_only_server(set() if reads is None else reads) as server:
            return bool(self.algorithm.lockstep(server))

    @contextmanager
    def _read_only_server(self, reads: set[str], clients: Clients | None = None) -> Iterator[Server]:
        """The server as `correct`, `send` and `lockstep` get it. What they read is added to `reads`."""
        server = _WatchedServer(self.server, reads)
        state = _WatchedState(self.server.state, reads)
        if clients is not None and clients.received:
            server.x = _as_received(clients, "x", self.server.x)
            state.data = {
                name: _as_received(clients, f"state/{name}", own) for name, own in state.data.items()
            }
        server.state = cast(dict[str, Tensor], state)
        before = _versions(server.unwatched_x, state.data)
        yield server
        require(
            _versions(server.unwatched_x, state.data) == before,
            f"{self.name} changes the server in a hook that may only read it; "
            "only `init`, `aggregate` and `update` may",
        )
        require(not server.logged, f"{self.name} calls server.log outside `update`; a step has clients.log")

    def _edit(self, hook: str, *arguments: object) -> None:
        """A hook that returned its result, in the manner of optax, would silently have no effect."""
        require(
            getattr(self.algorithm, hook)(*arguments) is None,
            f"{self.name}.{hook} returns a value, which nothing reads; "
            f"assign it instead, as in `{_ASSIGNMENTS[hook]}`",
        )

    def same_draws(self, hook: str) -> AbstractContextManager[None]:
        """Each process runs its own copy of the server, and with unlike noise the copies would part."""
        return reseeded(derive(self._seed, hook, self.server.round))


class _Unlogged(Logged):
    """For one of several servers, whose values would overwrite each other."""

    def write(self, values: Mapping[str, Tensor | float]) -> None:
        require(
            not values,
            "server.log takes one value a round, and this order calls `update` for each client, group or "
            "fragment; use clients.log",
        )


class _WatchedServer(Server):
    """A copy of a server, on the same tensors, that notes which of its changing numbers are read."""

    def __init__(self, server: Server, reads: set[str]) -> None:
        progress = {name: getattr(server, name) for name in PROGRESS}
        super().__init__(server.x, server.clients, state=server.state, **progress)
        self._reads = reads

    def __getattribute__(self, name: str) -> Any:
        if name in PROGRESS or name == "x":
            self._reads.add(name)
        return object.__getattribute__(self, name)

    @property
    def unwatched_x(self) -> Tensor:
        return object.__getattribute__(self, "x")


class _WatchedState(UserDict[str, Tensor]):
    """Notes which entries are read. A subclass of `dict` would miss `dict(state)` and `**state`."""

    def __init__(self, state: dict[str, Tensor], reads: set[str]) -> None:
        self.data = dict(state)
        self._reads = reads

    def __getitem__(self, name: str) -> Tensor:
        self._reads.add(f"state/{name}")
        return self.data[name]

    def __or__(self, other: Any) -> Any:
        return dict(self) | other


def _as_received(clients: Clients, key: str, own: Tensor) -> Tensor:
    """A row for each client in place of the server's `own` tensor. A lone client sees an ordinary server."""
    rows = clients.received.get(key)
    if rows is None:
        return own
    return rows.view(own.shape) if len(rows) == 1 else rows


def _versions(x: Tensor, state: dict[str, Tensor]) -> list[tuple[int, int]]:
    """Changes when any of these tensors is replaced or written to."""
    return [(id(value), getattr(value, "_version", 0)) for value in (x, *state.values())]


def blank_clients(x: Tensor, kind: type[Clients] = Clients) -> Clients:
    return kind(x, torch.zeros_like(x), x.new_ones(len(x), 1), x.new_ones(len(x), 1))


def _owned(value: Any, like: Tensor) -> Tensor:
    """A tensor that shares memory with nothing. A Python number becomes one, so that it is checkpointed."""
    dtype = like.dtype if like.is_floating_point() and not isinstance(value, Tensor) else None
    return torch.as_tensor(value, dtype=dtype, device=like.device).clone()


class _Held:
    """The tensors of one side before a hook runs."""

    def __init__(self, side: Clients | Server, *fields: str) -> None:
        self._side = side
        # Here and below, past the classes that watch what the hook itself uses.
        self._fields = {name: object.__getattribute__(side, name) for name in fields}
        self._state = dict(side.state)

    def replaced(self) -> list[tuple[str, Tensor, Any]]:
        pairs = [(name, old, object.__getattribute__(self._side, name)) for name, old in self._fields.items()]
        state = self._side.state
        pairs += [(f"state[{name!r}]", self._state.get(name), new) for name, new in state.items()]
        return [(name, old, new) for name, old, new in pairs if new is not old]

    def restore(self, hook: str) -> None:
        replaced = self.replaced()
        for name, old, _ in replaced:
            require(old is not None, f"{hook} sets {name}, which `init` has not declared")
        # One new value may be another's old tensor, so all are copied before any is written.
        for name, old, new in [(name, old, _owned(new, old)) for name, old, new in replaced]:
            require(
                new.shape == old.shape, f"{hook} changes {name} from {list(old.shape)} to {list(new.shape)}"
            )
            require(torch.can_cast(new.dtype, old.dtype), f"{hook} puts fractions in the integer {name}")
            old.copy_(new)
        for name, tensor in self._fields.items():
            object.__setattr__(self._side, name, tensor)
        self._side.state.update(self._state)
