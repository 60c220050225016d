"""Calling an algorithm's hooks, for the simulator and for `fedsim.optim` alike.

An author may assign a new tensor where the runtime holds a view. The value is copied into the view,
so that stored rows and CUDA graphs see it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fedsim.algorithm import Algorithm, Clients, Message, Server
from fedsim.errors import require
from fedsim.seeding import derive

_ASSIGNMENTS = {
    "init": 'server.state["u"] = ...',
    "correct": "clients.grad = ...",
    "update": "server.x = ...",
}


@dataclass(frozen=True)
class Traffic:
    """What a dry round showed."""

    shapes: dict[str, torch.Size]
    """Of one client's messages."""
    download: int
    """Bytes of the model and of the server's state that clients read."""
    steps_read_progress: bool
    """`correct` reads a Python number that changes between rounds, which a graph would freeze."""
    reads_epoch: bool
    """Some hook reads `server.epoch`, which a user's own loop must then supply."""


class Hooks:
    def __init__(self, algorithm: Algorithm, x: Tensor, clients: int, seed: int = 0) -> None:
        self.algorithm, self._name, self._seed = algorithm, type(algorithm).__name__, seed
        self._corrects = algorithm.overrides("correct")
        self.server = Server(x, clients)
        first = blank_clients(x[None].clone())
        with self._same_draws("init"):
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
            self._edit("correct", clients, self.server)
            held.restore(f"{self._name}.correct")

    def send(self, clients: Clients) -> Message:
        held = _Held(clients, "x")
        message = self.algorithm.send(clients, self.server)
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

    def update(self, mean: Message) -> None:
        held = _Held(self.server, "x")
        with self._same_draws("update"):
            self._edit("update", self.server, mean)
        held.restore(f"{self._name}.update")

    def rehearse(self) -> Traffic:
        """Run each hook once on copies, for two clients, and refuse what would go silently wrong."""
        real = self.server
        read: set[str] = set()

        class State(dict[str, Tensor]):
            def __getitem__(self, name: str) -> Tensor:
                read.add(f"state/{name}")
                return super().__getitem__(name)

            def get(self, name: str, default: Any = None) -> Any:
                return self[name] if name in self else default  # noqa: SIM401

            def items(self) -> Any:
                return {name: self[name] for name in self}.items()

            def values(self) -> Any:
                return dict(self.items()).values()

        class Watched(Server):
            def __getattribute__(self, name: str) -> Any:
                read.add(name)
                return super().__getattribute__(name)

        class WatchedClients(Clients):
            def __getattribute__(self, name: str) -> Any:
                read.add(f"clients/{name}")
                return super().__getattribute__(name)

        state = State({name: value.clone() for name, value in real.state.items()})
        self.server = Watched(real.x.clone(), real.clients, lr=1.0, state=state)
        try:
            clients = blank_clients(real.x.repeat(2, 1), WatchedClients)
            clients.state = {name: torch.cat([row, row]) for name, row in self.initial.items()}
            held, tensors = _Held(self.server, "x"), [self.server.x, *state.values()]
            versions = [tensor._version for tensor in tensors]
            read.clear()
            self.correct(clients)
            require(
                "clients/reach" not in read,
                f"{self._name}.correct reads clients.reach, which is known only in `send`; use clients.lr",
            )
            progress = bool(read & {"lr", "round", "epoch", "cohort", "fraction"})
            message = self.send(clients)
            download = real.x.nbytes + sum(v.nbytes for k, v in real.state.items() if f"state/{k}" in read)
            self.algorithm.lockstep(self.server)
            require(
                not held.replaced() and versions == [tensor._version for tensor in tensors],
                f"{self._name} changes the server in `correct`, `send` or `lockstep`; "
                "only `init` and `update` may",
            )
            self.update({name: value.mean(0) for name, value in message.items()})
        finally:
            self.server = real
        shapes = {name: value.shape[1:] for name, value in message.items()}
        return Traffic(shapes, download, progress, "epoch" in read)

    def in_lockstep(self) -> bool:
        return bool(self.algorithm.lockstep(replace(self.server)))

    def _edit(self, hook: str, *arguments: object) -> None:
        """A hook that returned its result, in the manner of optax, would silently have no effect."""
        require(
            getattr(self.algorithm, hook)(*arguments) is None,
            f"{self._name}.{hook} returns a value, which nothing reads; "
            f"assign it instead, as in `{_ASSIGNMENTS[hook]}`",
        )

    @contextmanager
    def _same_draws(self, hook: str) -> Iterator[None]:
        """Each process runs its own copy of the server, and with unlike noise the copies would part."""
        device, seed = self.server.x.device, derive(self._seed, hook, self.server.round)
        gpus = [device.index] if device.type == "cuda" else []
        with torch.random.fork_rng(gpus, device_type="cuda"):
            for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
                generator.manual_seed(seed)
            yield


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
