"""The `torch.optim.Optimizer` that a user's loop sees."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fedsim.algorithm import Algorithm
from fedsim.errors import require
from fedsim.models.synchronised import refuse_synchronised
from fedsim.optim.abilities import require_own_loop_can_run
from fedsim.optim.kinds import client_for
from fedsim.optim.lockstep import Lockstep
from fedsim.optim.rates import Groups, Rates
from fedsim.optim.watch import Watch
from fedsim.orders import order_of
from fedsim.settings import algorithms
from fedsim.settings.combinations import check_lockstep
from fedsim.util.tensors import Rows, shapes_of, tree_leaves, tree_map_only

Closure = Callable[[], Any]


@dataclass
class _Round:
    """Where this rank stands, counted in calls of `average`."""

    number: int = 0
    began: int = 0
    """Calls before this round."""
    calls: int = 0
    """Calls in this round."""


class Wrapped(torch.optim.Optimizer):
    """A torch optimizer for the local steps, and an algorithm for the averages. `wrap` describes it.

    It shares `param_groups` and `state` with the optimizer inside, so a scheduler may be given either.
    """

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
        require_model(model)
        require(dist.is_initialized(), "call torch.distributed.init_process_group first, under torchrun")
        require(isinstance(tau, int) and tau >= 1, f"tau must be a whole number from 1, not {tau!r}")
        require(samples is None or samples > 0, f"samples must be above 0, not {samples}")
        require(not isinstance(optimizer, Wrapped), "this optimizer is wrapped already")
        refuse_synchronised(model)
        self.algorithm = _instance_of(algorithm)
        if keep_momentum is None:
            keep_momentum = bool(algorithms.merged_defaults(type(self.algorithm)).get("keep_momentum", True))

        super().__init__(optimizer.param_groups, optimizer.defaults)
        self._inner = optimizer
        self._share_inner_state()
        optimizer.register_load_state_dict_post_hook(lambda _: self._share_inner_state())
        self._tau = tau
        self._keep_momentum = keep_momentum
        self._steps_per_epoch = steps_per_epoch

        self._client = client_for(self.algorithm)(model, self.algorithm, samples, seed)
        self._client.plan_rounds(tau, keep_momentum)
        require(
            steps_per_epoch or not self._client.server.hook_facts.reads_epoch,
            f"{type(self.algorithm).__name__} counts epochs; give steps_per_epoch",
        )
        self._lockstep = Lockstep(self._client, optimizer)
        self._watch = Watch(self._client.layout)
        self._watch.check_structure(self.param_groups)
        self._stepping = False
        """Between `step` and `average`, where a user's edits of the weights are part of the step."""
        self._own_model: Rows | None = None
        """This rank's model, while the module holds the global one."""
        self._rates = Rates.of(self.param_groups)
        self._round = _Round()
        self._begin_round()
        self._watch.remember()

    def step(self, closure: Closure | None = None) -> Any:
        """Take a local step. In lockstep (`sync`) the weights move in `average`, with the mean gradient."""
        require(self._own_model is None, "step() within global_model() would be undone when that ends")
        self._notice_new_weights()
        self._stepping = True
        self._check_optimizer()
        self._watch.record_step()
        self._rates.record_step(self.param_groups)
        if self._in_lockstep:
            loss = self._corrected(closure)
            self._lockstep.prepare()
            return loss
        if closure is not None:
            # LBFGS calls it several times, and each gradient needs the correction.
            return self._inner.step(partial(self._corrected, closure))
        self._corrected()
        return self._inner.step()

    def _corrected(self, closure: Closure | None = None) -> Any:
        """Evaluate the closure, if there is one, and let the algorithm correct the gradients."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._client.correct(self._rates.latest)
        return loss

    @torch.no_grad()
    def average(self, now: bool = False) -> None:
        """Call it after each step, equally often on every rank. Each tau-th call, or `now`, ends a round."""
        self._notice_new_weights()
        self._round.calls += 1
        if self._in_lockstep:
            self._lockstep.step()
        if now or self._round.calls >= self._tau:
            self._end_round()
        elif self._round.calls in self._client.pauses:
            with self._watch.ending_round(has_memory=True):
                self._client.pause(self._round.calls, self._rates.latest)
        self._watch.remember()
        self._stepping = False

    def _end_round(self) -> None:
        self._watch.check_structure(self.param_groups)
        has_memory = order_of(self.algorithm).keeps_model or bool(self._client.hooks.server.state)
        with self._watch.ending_round(has_memory):
            if not self._in_lockstep:
                rate = self._rates.end_round(self.param_groups, self._client.layout.dtype)
                # A rank that has not moved must not send 0 / 0 to the others.
                reach = max(self._rates.reach, rate) if rate else 1.0
                self._client.end_round(rate, self._rates.latest, reach)
        if not self._keep_momentum:
            self.state.clear()
        self._rates.begin_round()
        self._round = _Round(self._round.number + 1, began=self._round.began + self._round.calls)
        self._begin_round()

    def _begin_round(self) -> None:
        self._announce_round()
        self._client.receive()

    def _announce_round(self) -> None:
        """Tell the server which round this is, and ask the algorithm for its order."""
        epoch = self._round.began / self._steps_per_epoch if self._steps_per_epoch else 0.0
        self._client.begin_round(self._round.number, epoch, self._rates.latest)
        self._in_lockstep = self._client.hooks.in_lockstep()

    @contextmanager
    def global_model(self) -> Iterator[None]:
        """Put the global model into the module for a while, to evaluate or save it. Every rank must enter."""
        self._notice_new_weights()
        layout = self._client.layout
        outer = self._own_model
        own = layout.read()
        layout.write(self._client.global_model(own))
        self._own_model = outer or own
        try:
            yield
        finally:
            layout.write(own)
            self._own_model = outer

    @property
    def _has_trained(self) -> bool:
        return self._round != _Round() or self._rates.steps > 0

    def _notice_new_weights(self) -> None:
        """If the user has loaded or initialised weights, start the algorithm anew from them."""
        if self._stepping or self._own_model is not None:
            return
        self._watch.check_structure(self.param_groups)
        if self._watch.replaced(self._has_trained):
            self._client.restart()
            self._rates.begin_round()
            self._begin_round()
            self._watch.remember()

    def _check_optimizer(self) -> None:
        """Refuse a local optimizer under which the algorithm would be wrong. Its groups may change."""
        name = type(self.algorithm).__name__
        groups = self.param_groups
        if self.algorithm.overrides("correct"):
            require(
                not any(group.get("line_search_fn") for group in groups),
                f"{name} changes the gradient but not the loss, which would mislead a line search",
            )
        if self.algorithm.needs_sgd:
            require(isinstance(self._inner, torch.optim.SGD), f"{name} is only right for SGD")
        if self.algorithm.needs_reach:
            rules = {(float(group["lr"]), group.get("momentum"), group.get("nesterov")) for group in groups}
            require(
                isinstance(self._inner, torch.optim.SGD)
                and len(rules) == 1
                and not groups[0]["dampening"]
                and not (groups[0]["momentum"] and self._keep_momentum),
                f"{name} is only right for SGD with one rate, no dampening, "
                "and momentum that is reset each round",
            )

    def _share_inner_state(self) -> None:
        # Loading a state into the inner optimizer gives it new objects for both.
        self.param_groups = self._inner.param_groups
        self.state = self._inner.state

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, with the algorithm's. Each rank saves its own.

        It holds this rank's weights too: a model that is loaded before `wrap` loses them to the broadcast.
        """
        # Later on, other weights may be there only for the moment, as an average that is being saved is.
        if not self._has_trained:
            self._notice_new_weights()
        own = {
            "tensors": self._client.tensors(self._own_model or self._client.layout.read()),
            "round": asdict(self._round),
            "rates": asdict(self._rates),
            "in_flight": self._client.in_flight(),
        }
        return self._inner.state_dict() | {"fedsim": tree_map_only(Tensor, Tensor.clone, own)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        layout = self._client.layout
        model = layout.empty(1)
        tensors = self._client.tensors(model)
        saved = state_dict.get("fedsim", {"tensors": None})
        require(
            shapes_of(saved["tensors"]) == shapes_of(tensors),
            "this state was not saved by a fedsim optimizer with the same model and algorithm",
        )
        self._inner.load_state_dict({key: value for key, value in state_dict.items() if key != "fedsim"})
        for tensor, value in zip(tree_leaves(tensors), tree_leaves(saved["tensors"]), strict=True):
            tensor.copy_(value)
        layout.write(model)
        self._client.resume(saved["in_flight"])
        self._watch.remember()
        self._stepping = False

        position = saved["round"]
        self._round = _Round(position["number"], position["began"], position["calls"])
        self._rates = Rates(**saved["rates"]) if "rates" in saved else _old_rates(position, self.param_groups)
        self._announce_round()


def require_model(model: object) -> None:
    require(
        isinstance(model, nn.Module),
        f"pass the model itself, not {type(model).__name__}: unlike torch's optimizers, which take "
        "model.parameters(), fedsim's also average its buffers",
    )


def _instance_of(algorithm: Algorithm | type[Algorithm] | str) -> Algorithm:
    if isinstance(algorithm, Algorithm):
        algorithms.find(type(algorithm))
    else:
        algorithm = algorithms.find(algorithm)[1]()
    require_own_loop_can_run(algorithm)
    algorithm.validate(dist.get_world_size())
    check_lockstep(algorithm, type(algorithm).__name__)
    return algorithm


def _old_rates(position: dict[str, Any], groups: Groups) -> Rates:
    """From a state of fedsim 0.1.0, which kept only the latest rate and the reach."""
    rate = position["lr"]
    momentum = groups[0].get("momentum", 0)
    return replace(
        Rates.of(groups),
        latest=rate,
        mean=rate,
        peak=rate,
        previous=rate,
        steps=position["steps"],
        reach=position["reach"],
        velocity=sum(momentum**step for step in range(position["steps"])),
    )
