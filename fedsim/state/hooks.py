"""Calling an algorithm's hooks, for the simulator and for `fedsim.optim` alike.

An author may assign a new tensor where the runtime holds a view. The value is copied into the view,
so that stored rows and CUDA graphs see it.
"""

from collections import UserDict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from fedsim.algorithm import Algorithm, Clients, Message, Server
from fedsim.cohort import Candidates, Inbox
from fedsim.errors import require
from fedsim.util.seeding import derive, reseeded

_PROGRESS = ("cohort", "fraction", "lr", "round", "epoch")
"""The server's numbers that change between rounds."""
_ASSIGNMENTS = {
    "init": 'server.state["u"] = ...',
    "correct": "clients.grad = ...",
    "update": "server.x = ...",
}


@dataclass(frozen=True)
class HookFacts:
    """What a dry round showed."""

    shapes: dict[str, torch.Size]
    """Of one client's messages."""
    reads: dict[str, set[str]]
    """What each hook read of the server: `lr`, `state/c` and so on."""

    def is_steady(self, hook: str) -> bool:
        """Whether it does the same in every round, since it reads none of the numbers that change."""
        return self.reads[hook].isdisjoint(_PROGRESS)

    def steady_reads(self, hook: str) -> set[str]:
        """What a hook is known to read even in a replayed graph, where nothing can watch it."""
        return self.reads[hook] if self.is_steady(hook) else set()

    @property
    def reads_epoch(self) -> bool:
        """A user's own loop must then supply it."""
        return any("epoch" in reads for reads in self.reads.values())


class Hooks:
    """An algorithm and its server. It guards what each hook may change, and notes what clients read."""

    def __init__(self, algorithm: Algorithm, x: Tensor, clients: int, seed: int = 0) -> None:
        self.algorithm = algorithm
        self._name = type(algorithm).__name__
        self._seed = seed
        self._corrects = algorithm.overrides("correct")
        self.server = Server(x, clients)
        self.reads: set[str] = set()
        """What clients have read of the server since this was cleared: `lr`, `state/c` and so on."""
        first = blank_clients(x[None].clone())
        with self.same_draws("init"):
            self._edit("init", first, self.server)
        self.server.x = x.copy_(self.server.x)
        for state in (self.server.state, first.state):
            state.update({name: _owned(value, x) for name, value in state.items()})
        for name, value in first.state.items():
            require(
                value.shape[:1] == (1,),
                f"{self._name}.init: clients.state[{name!r}] needs one row for each client, "
                f"as clients.zeros() has, not the shape {list(value.shape)}",
            )
        self.initial = first.state
        """The one row of state that every client starts from."""

    def correct(self, clients: Clients) -> None:
        if self._corrects:
            held = _Held(clients, "x", "grad")
            with self._read_only_server(self.reads, clients) as server:
                self._edit("correct", clients, server)
            held.restore(f"{self._name}.correct")

    def send(self, clients: Clients) -> Message:
        held = _Held(clients, "x")
        with self._read_only_server(self.reads, clients) as server:
            message = self.algorithm.send(clients, server)
        require(
            isinstance(message, dict)
            and all(isinstance(v, Tensor) and v.shape[:1] == clients.x.shape[:1] for v in message.values()),
            f"{self._name}.send must return a dict of tensors with one row for each client",
        )
        # The message may be an old value that is about to be overwritten.
        copy = bool(held.replaced())
        message = {name: value.to(clients.x.dtype, copy=copy) for name, value in message.items()}
        held.restore(f"{self._name}.send")
        return message

    def update(self, mean: Message, lr: float, reads: set[str] | None = None) -> None:
        """`lr` is the rate of the round that sent the message. Call it within `same_draws`."""
        server = _WatchedServer(self.server, set() if reads is None else reads)
        server.lr = lr
        held = _Held(server, "x")
        self._edit("update", server, mean)
        held.restore(f"{self._name}.update")

    def aggregate(self, inbox: Inbox) -> Message:
        server = _WatchedServer(self.server, set())
        held = _Held(server, "x")
        with self.same_draws("aggregate"):
            message = self.algorithm.aggregate(server, inbox)
        held.restore(f"{self._name}.aggregate")
        return message

    def select(self, candidates: Candidates) -> Tensor:
        with self._read_only_server(set()) as server, self.same_draws("select"):
            return self.algorithm.select(server, candidates)

    def global_model(self) -> Tensor:
        with self._read_only_server(set()) as server, self.same_draws("global_model"):
            weights = self.algorithm.global_model(server)
        require(
            isinstance(weights, Tensor) and weights.shape == self.server.x.shape,
            f"{self._name}.global_model must return a tensor with the shape of server.x",
        )
        return weights

    def rehearse(self) -> HookFacts:
        """Run each hook once on copies, for two clients, and refuse what would go silently wrong."""
        real = self.server
        state = {name: value.clone() for name, value in real.state.items()}
        self.server = Server(real.x.clone(), real.clients, lr=1.0, state=state)
        try:
            return self._dry_round()
        finally:
            self.server = real
            self.reads = set()

    def _dry_round(self) -> HookFacts:
        clients = blank_clients(self.server.x.repeat(2, 1), _WatchedClients)
        clients.state = {name: torch.cat([row, row]) for name, row in self.initial.items()}
        client_reads = cast(_WatchedClients, clients).reads = set()
        reads: dict[str, set[str]] = {hook: set() for hook in ("correct", "send", "lockstep", "update")}
        self.reads = reads["correct"]
        self.correct(clients)
        require(
            "reach" not in client_reads,
            f"{self._name}.correct reads clients.reach, which is known only in `send`; use clients.lr",
        )
        self.reads = reads["send"]
        message = self.send(clients)
        with self._read_only_server(reads["lockstep"]) as server:
            self.algorithm.lockstep(server)
        with self.same_draws("update"):
            self.update({name: value.mean(0) for name, value in message.items()}, 1.0, reads["update"])
        return HookFacts({name: value.shape[1:] for name, value in message.items()}, reads)

    def in_lockstep(self) -> bool:
        with self._read_only_server(set()) as server:
            return bool(self.algorithm.lockstep(server))

    @contextmanager
    def _read_only_server(self, reads: set[str], clients: Clients | None = None) -> Iterator[Server]:
        """The server as `correct`, `send` and `lockstep` get it. What they read is added to `reads`."""
        server = _WatchedServer(self.server, reads)
        state = _WatchedState(self.server.state, reads)
        if clients is not None and clients.received:
            server.x = clients.received["x"]
            state.data = {
                name: clients.received.get(f"state/{name}", own) for name, own in state.data.items()
            }
        server.state = cast(dict[str, Tensor], state)
        before = _versions(server.x, state.data)
        yield server
        require(
            _versions(server.x, state.data) == before,
            f"{self._name} changes the server in a hook that may only read it; "
            "only `init`, `aggregate` and `update` may",
        )

    def _edit(self, hook: str, *arguments: object) -> None:
        """A hook that returned its result, in the manner of optax, would silently have no effect."""
        require(
            getattr(self.algorithm, hook)(*arguments) is None,
            f"{self._name}.{hook} returns a value, which nothing reads; "
            f"assign it instead, as in `{_ASSIGNMENTS[hook]}`",
        )

    def same_draws(self, hook: str) -> AbstractContextManager[None]:
        """Each process runs its own copy of the server, and with unlike noise the copies would part."""
        return reseeded(derive(self._seed, hook, self.server.round))


class _WatchedServer(Server):
    """A copy of a server, on the same tensors, that notes which of its changing numbers are read."""

    def __init__(self, server: Server, reads: set[str]) -> None:
        progress = {name: getattr(server, name) for name in _PROGRESS}
        super().__init__(server.x, server.clients, state=server.state, **progress)
        self._reads = reads

    def __getattribute__(self, name: str) -> Any:
        if name in _PROGRESS:
            self._reads.add(name)
        return object.__getattribute__(self, name)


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


class _WatchedClients(Clients):
    reads: set[str]

    def __getattribute__(self, name: str) -> Any:
        if name == "reach":
            self.reads.add(name)
        return object.__getattribute__(self, name)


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
        self._fields = {name: getattr(side, name) for name in fields}
        self._state = dict(side.state)

    def replaced(self) -> list[tuple[str, Tensor, Any]]:
        pairs = [(name, old, getattr(self._side, name)) for name, old in self._fields.items()]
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
            setattr(self._side, name, tensor)
        self._side.state.update(self._state)
