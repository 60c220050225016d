"""The round of synchronous SGD, and of any algorithm while its `lockstep` hook says so."""

from collections.abc import Iterable
from typing import ClassVar, Protocol

from fedsim.network.round import Mode
from fedsim.orders.order import Wave


class Stepper(Protocol[Wave]):
    """A worker's part in steps that all clients take together."""

    def steps(self) -> Iterable[int]:
        """The steps to take now."""

    def waves_with_gradients(self, step: int) -> Iterable[Wave]:
        """Each wave in turn, with its gradients at the server's model."""

    def send_gradients(self, wave: Wave, step: int) -> None:
        """Add them to this step's mean."""

    def step_together(self, step: int) -> None:
        """Average the gradients over all workers, and move the server's model by one optimizer step."""


class Lockstep:
    """Clients share one model and one optimizer. The algorithm's `send` and `update` play no part."""

    mode: ClassVar[Mode] = "lockstep"

    @staticmethod
    def play(stepper: Stepper[Wave]) -> None:
        for step in stepper.steps():
            for wave in stepper.waves_with_gradients(step):
                stepper.send_gradients(wave, step)
            stepper.step_together(step)
