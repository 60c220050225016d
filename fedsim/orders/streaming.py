"""The round of Streaming DiLoCo, which exchanges the model a fragment at a time, behind the steps."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from fedsim.algorithm import Algorithm, Defaults, bounded
from fedsim.errors import require
from fedsim.needs import AVERAGING, PERSONAL_LAYERS, Needs
from fedsim.network.round import Mode
from fedsim.orders.order import Order, Worker


class FragmentWorker(Protocol):
    """One process's part in a streaming round. Hooks see only the columns of the fragment in hand."""

    tau: int
    """The steps in a round."""

    def steps(self) -> Iterable[int]:
        """Train up to each of the order's `pauses` in turn, and give the steps since the run began."""

    def start_fragment(self, fragment: int) -> None:
        """Call the algorithm's `send`, and begin to average the messages in the background."""

    def update_fragment(self, fragment: int) -> None:
        """Wait for that mean, and call the algorithm's `update`."""

    def blend(self, fragment: int, own_part: float) -> None:
        """Move clients to the server's model, but for this part of their own weights."""


@dataclass(frozen=True)
class Streaming(Order):
    """Each fragment is sent once a round, at evenly spaced steps. Clients train on while it travels."""

    keeps_model: ClassVar[bool] = True
    mode: ClassVar[Mode] = "streaming"
    defaults: ClassVar[Defaults] = {"keep_momentum": True}

    fragments: int = bounded(2, at_least=1)
    """Parts of the model, each of consecutive layers, that are exchanged in turn."""
    delay: int = bounded(1, at_least=0)
    """Steps that clients take while a fragment travels."""
    mix: float = bounded(0.5, at_least=0, at_most=1)
    """The part of its own weights that a client keeps when a fragment arrives."""

    def receive(self, worker: Worker[Any], wave: Any) -> None:
        if worker.round_index == 0:
            worker.download(wave)

    def play(self, worker: FragmentWorker) -> None:  # type: ignore[override]
        for step in worker.steps():
            for fragment in self._sent_after(step, worker.tau):
                worker.start_fragment(fragment)
            for fragment in self._sent_after(step - self.delay, worker.tau):
                worker.update_fragment(fragment)
                worker.blend(fragment, self.mix)

    def turns(self, tau: int) -> list[int]:
        """The step of a round, from 1, after which each fragment is sent."""
        return [(fragment + 1) * tau // self.fragments for fragment in range(self.fragments)]

    def pauses(self, tau: int) -> list[int]:
        """The steps of a round after which a fragment is sent or arrives. The last of them is `tau`."""
        arrivals = [(turn + self.delay - 1) % tau + 1 for turn in self.turns(tau)]
        return sorted({*self.turns(tau), *arrivals})

    def _sent_after(self, step: int, tau: int) -> list[int]:
        turns = enumerate(self.turns(tau))
        return [fragment for fragment, turn in turns if step >= turn and (step - turn) % tau == 0]

    def check_algorithm(self, algorithm: Algorithm, name: str) -> None:
        needs = Needs.of(algorithm)
        needs.refuse_all_but(AVERAGING | PERSONAL_LAYERS | {"loss"}, name, "streaming cannot run")
        require(not algorithm.overlap, f"{name} is written for the overlapped order, and cannot stream")
        require(
            not needs.reach and not needs.mean,
            f"{name} takes a client's change for the progress of one round from the server's model, "
            "and under streaming clients never start from that",
        )

    def check_steps(self, tau: int) -> None:
        require(self.fragments <= tau, f"--fragments {self.fragments} need a step each, and --tau is {tau}")
        require(
            self.delay < tau,
            f"--delay {self.delay} must be below --tau {tau}, or a fragment would miss its next turn",
        )

    def check(self, settings: Any) -> None:
        self.check_algorithm(settings.algorithm, settings.label)
        require(
            not settings.rounds.local_epochs,
            "all clients send a fragment after the same step, so streaming takes --tau, not --local-epochs",
        )
        self.check_steps(settings.rounds.tau)
        require(
            settings.optimizer.keep_momentum,
            "under streaming there is no step at which a client starts anew; leave out --no-keep-momentum",
        )
