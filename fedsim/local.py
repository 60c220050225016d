"""What an algorithm's hooks can ask about their clients' own data. Every answer has a row for each client."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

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

    Weights are [P] for all clients or [n, P], laid out like `clients.x`. Personal layers and BatchNorm's
    statistics are each client's own, and only the pass at its current weights changes them.
    """

    @property
    def data(self) -> dict[str, Tensor]:
        """[n, batch, ...] the inputs "x", the targets "y", and any other field of the data."""

    @property
    def real(self) -> Tensor:
        """[n, batch] False for the filler that makes short batches as long as the others."""

    def forward(self, x: Tensor | None = None) -> Pass:
        """The pass that the clients train on. Or a frozen one at `x`: evaluation mode, and no gradient."""

    def loss(self, output: Tensor) -> Tensor:
        """[n, batch] the task's loss of this output."""

    def gradient(self, x: Tensor) -> Tensor:
        """[n, P] the gradient of the task's mean loss at `x`, in training mode, and clipped as any step's."""


class LocalData(Protocol):
    """The runtime's side of the attributes of `Clients` that have these names."""

    def batch(self, number: int) -> LocalBatch: ...

    def fact(self, name: str) -> Tensor: ...

    def full_loss(self, x: Tensor) -> Tensor: ...

    def full_gradient(self, x: Tensor) -> Tensor: ...
