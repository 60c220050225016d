"""One client of an algorithm, on top of a torch optimizer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fedsim.algorithm import Algorithm
from fedsim.collectives import Channel
from fedsim.errors import require
from fedsim.hooks import Hooks, blank_clients
from fedsim.models.catalog import refuse_synchronised
from fedsim.settings import algorithms
from fedsim.training.layout import KINDS, STATISTICS, Layout, Rows, cloned, shapes_of, shift
from fedsim.training.optimizer import unit_steps


@dataclass
class _Round:
    """Where this rank stands in the round."""

    number: int
    began: int
    """Calls of `average` before this round."""
    lr: float
    """Of the latest step."""
    calls: int = 0
    steps: int = 0
    """Fewer than `calls` where `GradScaler` has skipped some."""
    reach: float = 0.0


class Wrapped(torch.optim.Optimizer):
    """A torch optimizer for the local steps, and an algorithm for the averages. `wrap` describes it."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        algorithm: Algorithm | type[Algorithm] | str,
        tau: int = 1,
        *,
        samples: int | None = None,
        keep_momentum: bool | None = None,
        steps_per_epoch: float | None = None,
        seed: int = 0,
    ) -> None:
        require(dist.is_initialized(), "call torch.distributed.init_process_group first, under torchrun")
        require(isinstance(tau, int) and tau >= 1, f"tau must be a whole number from 1, not {tau!r}")
        require(samples is None or samples > 0, f"samples must be above 0, not {samples}")
        require(not isinstance(optimizer, Wrapped), "this optimizer is wrapped already")
        refuse_synchronised(model)
        kind = algorithms.find(type(algorithm) if isinstance(algorithm, Algorithm) else algorithm)[1]
        self.algorithm = algorithm if isinstance(algorithm, Algorithm) else kind()
        defaults = algorithms.merged_defaults(kind)
        self._keeps = bool(defaults.get("keep_momentum", True)) if keep_momentum is None else keep_momentum
        self._inner, self._tau, self._steps_per_epoch = optimizer, tau, steps_per_epoch
        self._channel = channel = Channel()
        self.algorithm.validate(channel.size)
        super().__init__(optimizer.param_groups, optimizer.defaults)
        self.param_groups, self.state = optimizer.param_groups, optimizer.state

        for tensor in (*model.parameters(), *model.buffers()):
            channel.broadcast(tensor.detach())
        self._layout = layout = Layout(model, self.algorithm.personal)
        self._local, self._global = layout.read(), layout.read()
        self._parts, self._shared = layout.parts(self._local), layout.parts(self._global)
        self._hooks = Hooks(self.algorithm, self._shared["weights"][0], channel.size, seed)
        self._restart(("weights",))
        layout.write(self._local)
        self._check_weights()
        traffic = self._hooks.rehearse()
        self._shapes = traffic.shapes
        require(
            steps_per_epoch or not traffic.reads_epoch, f"{kind.__name__} counts epochs; give steps_per_epoch"
        )
        self._grad = torch.zeros_like(self._local["weights"])
        self._client = blank_clients(self._parts["weights"])
        self._client.grad, self._client.state = self._grad[:, : self._client.x.shape[1]], self._hooks.initial
        weight = self._grad.new_tensor([samples or 1], dtype=torch.float64)
        self._share = float(weight / channel.sum(weight.clone()))
        # Clients that keep their own models keep their own statistics too.
        self._travelling = [] if kind.overlap else [name for name in STATISTICS if name in self._shared]
        self._round = _Round(0, 0, float(self.param_groups[0]["lr"]))
        self._in_flight: Tensor | None = None
        self._work: dist.Work | None = None
        self._deferred: tuple[list[float], list[bool]] | None = None
        self._begin_round()

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """Take a local step. In lockstep (`sync`) the weights move in `average`, with the mean gradient."""
        with torch.enable_grad():
            loss = closure() if closure else None
        now, group, slots = self._round, self.param_groups[0], self._layout.slots["weights"]
        now.lr = self._hooks.server.lr = float(group["lr"])
        self._check_reach()
        unit = unit_steps(np.array(now.steps), group.get("momentum", 0), group.get("nesterov", False))
        now.reach += now.lr * float(unit)
        now.steps += 1
        corrects = self.algorithm.overrides("correct")
        if corrects or self._lockstep:
            self._grad.zero_()
            used = [slot for slot in slots if slot.get().grad is not None]
            for slot in used:
                slot.view(self._grad).copy_(slot.get().grad.to_dense())
        if corrects:
            self._layout.read(self._local, ("weights",))
            self._client.lr.fill_(now.lr)
            self._hooks.correct(self._client)
            self._layout.write(self._local, ("weights",))
            for slot in used:
                slot.get().grad = slot.get().grad.to_dense().copy_(slot.view(self._grad)[0])
        if self._lockstep:
            require(not self._deferred, "call average() after every step()")
            rates = [float(group["lr"]) for group in self.param_groups]
            self._deferred = rates, [slot.get().grad is not None for slot in slots]
        else:
            self._inner.step()
        return loss

    @torch.no_grad()
    def average(self, now: bool = False) -> None:
        """Call it after each step, equally often on every rank. Each tau-th call, or `now`, ends a round."""
        current = self._round
        current.calls += 1
        if self._lockstep:
            self._step_together()
        if not now and current.calls < self._tau:
            return
        self._check_weights()
        if not self._lockstep:
            self._exchange()
        if not self._keeps:
            self.state.clear()
        self._round = _Round(current.number + 1, current.began + current.calls, current.lr)
        self._begin_round()

    @contextmanager
    def global_model(self) -> Iterator[None]:
        """Put the global model into the module for a while, to evaluate or save it. Every rank must enter."""
        self._wait()
        own = self._layout.read()
        rows = cloned(own)
        parts = self._layout.parts(rows)
        for kind in (kind for kind in KINDS if kind in parts):
            change = (parts[kind] - self._shared[kind]).to(self._grad.dtype) * self._share
            parts[kind].copy_(self._shared[kind])
            if self.algorithm.overlap:
                shift([parts[kind]], self._channel.sum(change.flatten()))
        self._layout.write(rows)
        try:
            yield
        finally:
            self._layout.write(own)

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, with the algorithm's. Each rank saves its own.

        It holds this rank's weights too: a model that is loaded before `wrap` loses them to the broadcast.
        """
        self._wait()
        self._layout.read(self._local)
        own = {"tensors": self._tensors(), "round": asdict(self._round), "in_flight": self._in_flight}
        return self._inner.state_dict() | {"fedsim": tree_map_only(Tensor, Tensor.clone, own)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._wait()
        own = state_dict.get("fedsim", {"tensors": None})
        require(
            shapes_of(own["tensors"]) == shapes_of(self._tensors()),
            "this state was not saved by a fedsim optimizer with the same model and algorithm",
        )
        self._inner.load_state_dict({key: value for key, value in state_dict.items() if key != "fedsim"})
        self.param_groups, self.state = self._inner.param_groups, self._inner.state
        for tensor, saved in zip(tree_leaves(self._tensors()), tree_leaves(own["tensors"]), strict=True):
            tensor.copy_(saved)
        self._layout.write(self._local)
        self._round, flying = _Round(**own["round"]), own["in_flight"]
        self._in_flight = None if flying is None else flying.to(self._grad.device, copy=True)
        self._begin_round()

    def _tensors(self) -> list[Rows]:
        return [self._local, self._global, self._hooks.server.state, self._client.state]

    def _begin_round(self) -> None:
        server = self._hooks.server
        server.round, server.cohort = self._round.number, self._channel.size
        server.epoch = self._round.began / (self._steps_per_epoch or float("inf"))
        server.lr = self._round.lr
        self._lockstep = self._hooks.in_lockstep()

    def _check_weights(self) -> None:
        averaged = {id(slot.get()) for slot in self._layout.slots["weights"]}
        require(
            all(id(w) in averaged for group in self.param_groups for w in group["params"] if w.requires_grad),
            "the optimizer trains weights that would never be averaged: they are outside the model, or were "
            "frozen or absent when it was wrapped. Put them in the model, and wrap again",
        )

    def _check_reach(self) -> None:
        if self.algorithm.needs_reach:
            rules = {(float(g["lr"]), g.get("momentum"), g.get("nesterov")) for g in self.param_groups}
            group = self.param_groups[0]
            require(
                isinstance(self._inner, torch.optim.SGD)
                and len(rules) == 1
                and not (group["dampening"] or (group["momentum"] and self._keeps)),
                f"{type(self.algorithm).__name__} is only right for SGD with one rate, no dampening, "
                "and momentum that is reset each round",
            )

    def _exchange(self) -> None:
        rate = self._round.lr
        self._layout.read(self._local)
        self._client.lr.fill_(rate)
        # A rank whose steps were all skipped has not moved, and 0 / 0 must not reach the others.
        self._client.reach.fill_(self._round.reach or 1.0)
        if self._in_flight is not None:
            self._update()
        self._hooks.server.lr = rate
        message = self._hooks.send(self._client)
        # The rate travels too. A rank that skipped a step has an older one, and all servers must agree.
        entries = [*(message[name] for name in self._shapes), self._grad.new_full((1,), rate)]
        self._in_flight = self._pack(entries)
        self._work = self._channel.start_sum(self._in_flight)
        if not self.algorithm.overlap:
            self._update()
            self._restart(("weights", *STATISTICS))
        self._layout.write(self._local)

    def _step_together(self) -> None:
        slots = self._layout.slots["weights"]
        rates, used = self._deferred or ([0.0] * len(self.param_groups), [False] * len(slots))
        self._layout.read(self._local)
        if not self._deferred:
            self._grad.zero_()
        counts = self._grad.new_tensor([bool(self._deferred), *rates, *used])
        flat = self._channel.sum(self._pack([self._grad, counts]))
        grad, counts = self._unpack(flat, [self._grad.numel(), len(counts)])
        self._restart(STATISTICS)
        self._layout.write(self._local, STATISTICS)
        stepped, *rest = counts.tolist()
        rates, wanted = [rate / (stepped or 1) for rate in rest[: len(rates)]], rest[len(rates) :]
        held, now = [slot.get().grad for slot in slots], [group["lr"] for group in self.param_groups]
        for slot, anywhere in zip(slots, wanted, strict=True):
            weight = slot.get()
            weight.grad = (
                torch.empty_like(weight).copy_(slot.view(grad[None])[0] / stepped) if anywhere else None
            )
        # A scheduler may have moved on since the step, and a rank that skipped it never saw its rate.
        self._set_rates(rates)
        self._inner.step()
        self._set_rates(now)
        for slot, own in zip(slots, held, strict=True):
            slot.get().grad = own
        self._layout.read(self._global, ("weights",))
        self._deferred = None

    def _set_rates(self, rates: list[float]) -> None:
        for group, rate in zip(self.param_groups, rates, strict=True):
            group["lr"] = rate

    def _pack(self, entries: list[Tensor]) -> Tensor:
        """One new buffer, which local steps do not touch, with this rank's share of the mean."""
        changes = [self._parts[kind] - self._shared[kind] for kind in self._travelling]
        flat = torch.cat([part.flatten().to(self._grad.dtype) for part in entries + changes])
        return flat.mul_(self._share)

    def _unpack(self, flat: Tensor, lengths: list[int]) -> list[Tensor]:
        """Move the global statistics by their mean change, and return the mean of each entry."""
        *entries, changes = flat.split([*lengths, len(flat) - sum(lengths)])
        shift([self._shared[kind] for kind in self._travelling], changes)
        return entries

    def _wait(self) -> Tensor | None:
        if self._work:
            self._channel.finish(self._work)
            self._work = None
        return self._in_flight

    def _update(self) -> None:
        flat, self._in_flight = self._wait(), None
        assert flat is not None
        *entries, rate = self._unpack(flat, [*(shape.numel() for shape in self._shapes.values()), 1])
        self._hooks.server.lr = float(rate)
        self._hooks.update({k: e.view(s) for (k, s), e in zip(self._shapes.items(), entries, strict=True)})

    def _restart(self, kinds: tuple[str, ...]) -> None:
        for kind in self._shared.keys() & kinds:
            self._parts[kind].copy_(self._shared[kind])
