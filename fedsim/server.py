"""The server, as an algorithm's hooks see it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from fedsim.errors import BadInput

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(slots=True)
class Server:
    """The one global side. Only `init` and `update` may change it."""

    x: Tensor
    """[P] the global model, or the anchor of an overlapped algorithm."""
    clients: int
    """How many clients exist."""
    cohort: float = 1
    """In `update`: how many clients the mean was taken over."""
    fraction: float = 1.0
    """In `update`: their part of all clients' weight. It turns their mean into a part of everyone's."""
    lr: float = 0.0
    """The mean local rate over the round's steps. In `update`, of the round that sent the message."""
    round: int = 0
    """Rounds finished before this one."""
    epoch: float = 0.0
    """Epochs finished before this round."""
    state: dict[str, Tensor] = field(default_factory=dict)
    """Whatever `init` declared. An entry counts as downloaded in each round in which clients read it."""
    logged: dict[str, Tensor | float] = field(default_factory=dict, repr=False)
    """For the runtime: what `log` was given."""
    redraw: Callable[[int], Tensor] | None = field(default=None, repr=False)
    """For the runtime. It answers `redrawn`."""

    def redrawn(self, number: int) -> Tensor:
        """In `init`: [P] the weights of the model when it is built anew. Each `number` gives other ones."""
        if self.redraw is None:
            raise BadInput("server.redrawn is only for `init`, under `fedsim run`")
        return self.redraw(number)

    def log(self, name: str, value: Tensor | float) -> None:
        """In `update`: give this round's row of metrics.csv a column of this name."""
        self.logged[name] = value

    def zeros(self) -> Tensor:
        """A new zero tensor with the shape of `x`."""
        return self.x.new_zeros(self.x.shape)
