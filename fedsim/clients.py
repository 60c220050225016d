"""The clients, as an algorithm's hooks see them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from fedsim.local import LocalBatch, LocalData

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(slots=True)
class Clients:
    """Any subset of the clients, one row each. Edit the tensors in place or assign new ones."""

    x: Tensor
    """[n, P] the trainable weights, flattened."""
    grad: Tensor
    """[n, P] this step's gradient; meaningful in `correct`."""
    lr: Tensor
    """[n, 1] the rate of the current or latest step."""
    reach: Tensor
    """[n, 1] how far a constant unit gradient would have moved the client this round; for `send`."""
    state: dict[str, Tensor] = field(default_factory=dict)
    """[n, ...] whatever `init` declared. It is kept between rounds and checkpointed."""
    received: dict[str, Tensor] = field(default_factory=dict)
    """For the runtime. Where clients start from different models, the rows that hooks see as the server."""
    stale: Tensor | None = field(default=None, repr=False)
    """For the runtime. The memory of `staleness`."""
    local: LocalData = field(default_factory=LocalData, repr=False)
    """For the runtime. It answers all the properties and methods below."""

    def zeros(self) -> Tensor:
        """A new zero tensor with the shape of `x`."""
        return self.x.new_zeros(self.x.shape)

    @property
    def batch(self) -> LocalBatch:
        """This step's samples, and passes on them; in `loss` and `correct`."""
        return self.local.batch("batch")

    @property
    def second_batch(self) -> LocalBatch:
        """Other samples for the same step, drawn independently."""
        return self.local.batch("second_batch")

    @property
    def ids(self) -> Tensor:
        """[n] each client's number, from 0."""
        return self.local.fact("ids")

    @property
    def staleness(self) -> Tensor:
        """[n, 1] the server's steps between each client's download and the use of its message."""
        return self.lr.new_zeros(self.lr.shape) if self.stale is None else self.stale

    @property
    def samples(self) -> Tensor:
        """[n, 1] how many training samples each client has."""
        return self.local.fact("samples")

    @property
    def class_counts(self) -> Tensor:
        """[n, classes] how many of them are of each class."""
        return self.local.fact("class_counts")

    @property
    def step(self) -> Tensor:
        """[n, 1] the steps finished in this round."""
        return self.local.fact("step")

    @property
    def steps(self) -> Tensor:
        """[n, 1] the steps of the whole round."""
        return self.local.fact("steps")

    @property
    def steps_per_epoch(self) -> Tensor:
        """[n, 1] the steps of one pass over the client's data."""
        return self.local.fact("steps_per_epoch")

    @property
    def extra_steps(self) -> Tensor:
        """[n, 1] those of the round's steps that the algorithm's `extra_local_epochs` add."""
        return self.local.fact("extra_steps")

    @property
    def progress(self) -> Tensor:
        """[n, 1] the part of the round's steps that is finished: 0 in the first step, and 1 in `send`."""
        return self.step / self.steps

    @property
    def statistics(self) -> Tensor:
        """[n, S] the shared layers' running statistics, such as BatchNorm's, flattened."""
        return self.local.statistics()

    @statistics.setter
    def statistics(self, values: Tensor) -> None:
        self.local.statistics().copy_(values)

    @property
    def classes(self) -> int:
        """How many classes the data has."""
        return self.local.size("classes")

    @property
    def features(self) -> int:
        """How many numbers the model's `head` takes for one sample."""
        return self.local.size("features")

    def columns(self, pattern: str) -> Tensor:
        """[P] True for the weights whose names in the `state_dict` fit the pattern, such as "*.bias"."""
        return self.local.columns(pattern)

    def full_loss(self, x: Tensor | None = None, statistics: Tensor | None = None) -> Tensor:
        """[n, 1] the task's loss on all of each client's training data, as a frozen pass at `x` gives it.

        Without `x`, it is that of each client's own model.
        """
        return self.local.full_loss(x, statistics)

    def full_gradient(self, x: Tensor | None = None) -> Tensor:
        """[n, P] the gradient of the task's loss on all of that data, in training mode and not clipped."""
        return self.local.full_gradient(x)

    def log(self, name: str, values: Tensor) -> None:
        """Log the mean of these [n, batch] or [n, 1] values over all steps' samples, as `train_NAME`."""
        self.local.log(name, values)
