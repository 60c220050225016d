"""What an algorithm's hooks can ask about their clients' own data. Each answer has a row for each client."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from fedsim.errors import BadInput

if TYPE_CHECKING:
    from torch import Tensor


class Pass(Protocol):
    """One forward pass on a batch."""

    @property
    def output(self) -> Tensor:
        """[n, batch, ...] the model's output: for a classifier, its logits."""

    @property
    def features(self) -> Tensor:
        """[n, batch, ...] the input of the model's `head`."""

    @property
    def loss(self) -> Tensor:
        """[n, batch] the task's loss of each sample."""


class LocalBatch(Protocol):
    """The samples of the current step.

    Other weights `x` are [P] for all clients or [n, P], laid out like `clients.x`. Personal layers are always
    each client's own. `statistics` are laid out like `clients.statistics`, which no further pass changes.
    """

    @property
    def data(self) -> dict[str, Tensor]:
        """[n, batch, ...] the inputs "x", the targets "y", and any other field of the data."""

    @property
    def real(self) -> Tensor:
        """[n, batch] False for the filler that makes short batches as long as the others."""

    def forward(self, x: Tensor | None = None, statistics: Tensor | None = None) -> Pass:
        """In `loss`, the pass that the clients train on. With `x`, a frozen pass at those weights.

        A frozen pass has no gradient, and is in evaluation mode. Its statistics are by default those that
        the clients started the round with.
        """

    def loss(self, output: Tensor) -> Tensor:
        """[n, batch] the task's loss of this output."""

    def gradient(self, x: Tensor, statistics: Tensor | None = None) -> Tensor:
        """[n, P] what `clients.grad` would be at `x`: in training mode, with `loss`, and clipped.

        The pass updates the [n, S] `statistics`, if it is given any.
        """

    def look_along(self, size: float, normalise: bool = False) -> None:
        """g <- gradient(x + size * g), for the clients' own x and g. With `normalise`, g / |g| is added.

        It is faster than writing that out, since wide dense layers may never store their gradient.
        """

    def descend(
        self,
        x: Tensor,
        lr: Tensor | float,
        statistics: Tensor | None = None,
        towards: Tensor | None = None,
        pull: float = 0.0,
    ) -> None:
        """x <- x - lr * (gradient(x) + pull * (x - towards)), in place, for [n, P] weights.

        It is faster than writing that out, since dense layers never store their gradient.
        """


class LocalData:
    """The runtime's side of `Clients`, which has the docstrings. It refuses all that no subclass answers."""

    def __init__(self, reason: str = "is known only in a run") -> None:
        self.logged: list[str] = []
        """In a rehearsal, the names that were given to `log`."""
        self.looks_along = False
        """In a rehearsal, whether `look_along` was called."""
        self._reason = reason

    def batch(self, name: str) -> LocalBatch:
        raise self._refusal(name)

    def fact(self, name: str) -> Tensor:
        raise self._refusal(name)

    def size(self, name: str) -> int:
        raise self._refusal(name)

    def statistics(self) -> Tensor:
        raise self._refusal("statistics")

    def columns(self, pattern: str) -> Tensor:
        raise self._refusal("columns")

    def full_loss(self, x: Tensor | None, statistics: Tensor | None) -> Tensor:
        raise self._refusal("full_loss")

    def full_gradient(self, x: Tensor | None) -> Tensor:
        raise self._refusal("full_gradient")

    def log(self, name: str, values: Tensor) -> None:
        raise self._refusal("log")

    def _refusal(self, name: str) -> BadInput:
        return BadInput(f"clients.{name} {self._reason}")
