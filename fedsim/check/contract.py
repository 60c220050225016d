"""What an algorithm must promise. Each pair of runs differs in one thing, so a failure names its cause."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from fedsim.check import own_loop, problem
from fedsim.check.clients import CLIENTS, with_clients
from fedsim.check.ranks import Ranks
from fedsim.errors import BadInput, RunFailed
from fedsim.experiment.experiment import build_experiment
from fedsim.experiment.placement import Share
from fedsim.launch.launch import launch
from fedsim.orders import Asynchronous, Streaming, order_of
from fedsim.process import machine
from fedsim.runs.run import Run
from fedsim.settings.run import resolve
from fedsim.settings.stages import StageSettings

_ROUNDS = 6
_MANY_STEPS = 1000
_LEARNING_ROUNDS = 12
_LEAST_ACCURACY = 70.0
_ROUNDING = 1e-7
_STATE = "Keep all state in `clients.state` and `server.state`, not on the algorithm or in a global"
_NOISE = "random numbers are repeatable only in `init` and `update`, and only torch's"


@dataclass(frozen=True)
class Verdict:
    """Whether one promise holds."""

    promise: str
    fault: str | None
    """What broke, and the likely cause. None if the promise holds."""
    exemption: str | None = None
    """Why the promise does not apply to this algorithm."""


class _DoesNotApply(Exception):
    pass


class Contract:
    """The promises, tested on two kinds of run.

    A short run has clients with unequal numbers of steps and, if the algorithm allows, a sampled cohort.
    A long run has every client take the same steps, so that a user's own loop can repeat it.
    """

    def __init__(self, given: Mapping[str, Any], scratch: Path, ranks: Ranks) -> None:
        """`given` has `algo` and its flags; bad ones raise `BadInput`. There are `CLIENTS` `ranks`."""
        self._scratch = scratch
        self._ranks = ranks
        problem.write_data(scratch / "data.npz")
        # An algorithm's defaults may turn on compression or clipping, which a user's own loop lacks.
        no_stages = vars(StageSettings()) | {"clip_grad": None, "client_dropout": 0.0}
        no_stages |= {"decay_vectors": None, "micro_batch": None}
        common = no_stages | {
            **with_clients(given),
            "dataset": scratch / "data.npz",
            "partition": "natural",
            "model": f"{problem.__name__}:model",
            "batch_size": 8,
            # The rate changes in the middle of a round.
            "schedule": "2.5 0.5",
            "warmup_epochs": 0,
            "eval_every": 100,
            "device": "cpu",
            "engine": "tuned",
            "workers": 1,
            "wave": 1,
        }
        # A streaming order's flags need enough steps in a round.
        chosen = resolve(common | {"tau": _MANY_STEPS})
        if chosen.optimizer.optimizer == "muon":
            # torch's own Muon rounds to bf16, so no loop could repeat the run. The hooks do not depend on it.
            common["optimizer"] = "adamw"
        tau = 4
        steps = {"local_epochs": 1}
        order = order_of(chosen.algorithm)
        if isinstance(order, Streaming):
            # All clients send a fragment after the same step.
            tau = max(tau, order.fragments, order.delay + 1)
            steps = {"tau": tau}
        self._long: dict[str, Any] = common | {"tau": tau, "rounds": _LEARNING_ROUNDS}
        order = order_of(resolve(self._long).algorithm)
        if isinstance(order, Asynchronous):
            # As much local work, where a round has fewer messages.
            self._long["rounds"] *= math.ceil(CLIENTS / order.arrivals)
        settings = resolve(self._long)
        cohort = CLIENTS if order_of(settings.algorithm).keeps_model else CLIENTS - 1
        self._short = common | steps | {"rounds": _ROUNDS, "cohort": cohort}
        self._experiment = build_experiment(settings, scratch)

    def verdicts(self) -> Iterator[Verdict]:
        """One for each promise, as it is found. If the algorithm does not run, that is the only one."""
        first = _judge("it runs", self._runs)
        yield first
        if first.fault:
            return
        yield _judge("it learns", self._learns)
        yield _judge("1 worker = several", self._workers)
        yield _judge("waves = all at once", self._waves)
        yield _judge("tuned engine = plain engine", self._engines)
        yield _judge("simulator = fedsim.optim", self._own_loop)
        yield _judge("resumed = uninterrupted", self._resumed)

    @cached_property
    def _baseline(self) -> Run:
        return self._run("baseline", self._short)

    @cached_property
    def _trained(self) -> Run:
        return self._run("trained", self._long)

    def _runs(self) -> None:
        _model(self._baseline)

    def _learns(self) -> str | None:
        columns = self._trained.columns()
        accuracy = columns.get("personal_acc", columns["test_acc"])[-1]
        if accuracy >= _LEAST_ACCURACY:
            return None
        return (
            f"test accuracy is {accuracy:.0f}% after {self._long['rounds']} rounds of an easy problem, "
            f"where chance is {100 / problem.CLASSES:.0f}% and {_LEAST_ACCURACY:.0f}% passes.\n"
            "Look at the sign and size of the step in `update`, or try another --lr."
        )

    def _workers(self) -> str | None:
        cause = f"Each worker has its own copy of the algorithm. {_STATE}; {_NOISE}."
        return self._same_with("workers", 3, cause)

    def _waves(self) -> str | None:
        cause = (
            "A hook mixes the rows of different clients, or counts its calls. "
            "Reduce along dimension 1 only, as in `norm(dim=1, keepdim=True)`."
        )
        return self._same_with("wave", CLIENTS, cause)

    def _engines(self) -> str | None:
        cause = f"A hook magnifies rounding errors or is random; {_NOISE}."
        return self._same_with("engine", "plain", cause)

    def _own_loop(self) -> str | None:
        expected = _model(self._trained)
        cause = f"{_STATE}. In `correct` read `clients.lr`, since a loop cannot foresee `server.lr`."
        for found in self._ranks.call(partial(own_loop.train, self._experiment)):
            if isinstance(found, str):
                raise _DoesNotApply(found)
            fault = _difference(found, expected, _ROUNDING, "in a user's own loop", cause)
            if fault:
                return fault
        return None

    def _resumed(self) -> str | None:
        half = self._run("resumed", self._short | {"rounds": _ROUNDS // 2})
        again = {key: self._short[key] for key in ("algo", "rounds", "workers", "device")}
        whole = _finished(again | {"resume": half.path})
        cause = f"The checkpoint misses something. {_STATE}; {_NOISE}."
        return _difference(_outcome(whole), _outcome(self._baseline), 0, "after --resume", cause)

    def _same_with(self, key: str, value: object, cause: str) -> str | None:
        """The fault, if changing this one setting changes the short run's model."""
        found = _outcome(self._run(key, self._short | {key: value}))
        return _difference(found, _outcome(self._baseline), _ROUNDING, f"with --{key} {value}", cause)

    def _run(self, name: str, settings: dict[str, Any]) -> Run:
        return _finished(settings | {"out": self._scratch / name})


def _finished(settings: dict[str, Any]) -> Run:
    # A share of one core means one thread. More only wait for each other on so small a model.
    outcome = launch(settings | {"quiet": True}, Share(count=machine.cores()))
    run = Run(outcome.folder)
    if outcome.status == "interrupted":
        raise KeyboardInterrupt
    if outcome.status != "done":
        hint = "\nLook for a division by 0, or lower --lr." if outcome.status == "diverged" else ""
        raise RunFailed(f"the run {outcome.status}: {run.info['error']}{hint}")
    return run


def _judge(promise: str, test: Callable[[], str | None]) -> Verdict:
    try:
        return Verdict(promise, test())
    except _DoesNotApply as reason:
        return Verdict(promise, None, str(reason))
    except (BadInput, RunFailed) as error:
        return Verdict(promise, str(error))


def _model(run: Run) -> dict[str, torch.Tensor]:
    return torch.load(run.path / "model.pt", weights_only=True)


def _outcome(run: Run) -> dict[str, torch.Tensor]:
    """The global model, and a figure that depends on what each client is scored with."""
    personal = run.columns().get("personal_loss")
    return _model(run) | ({} if personal is None else {"personal_loss": torch.tensor(personal[-1])})


def _difference(
    found: dict[str, torch.Tensor], expected: dict[str, torch.Tensor], limit: float, when: str, cause: str
) -> str | None:
    for key, value in found.items():
        scale = expected[key].abs().max().clamp(min=1)
        gap = float((value - expected[key]).abs().max() / scale)
        if math.isnan(gap) or gap > limit:
            return f"the final model differs by {gap:.1e} {when}.\n{cause}"
    return None
