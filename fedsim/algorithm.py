"""The interface that every algorithm is written against.

Nothing here imports torch at run time, so that listing an algorithm's flags is instant.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor, nn

Message: TypeAlias = "dict[str, Tensor]"
Defaults: TypeAlias = Mapping[str, object]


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

    def zeros(self) -> Tensor:
        """A new zero tensor with the shape of `x`."""
        return self.x.new_zeros(self.x.shape)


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
    """The local rate at the end of the round. In `update` it is the rate when the message was sent."""
    round: int = 0
    """Rounds finished before this one."""
    epoch: float = 0.0
    """Epochs finished before this round."""
    state: dict[str, Tensor] = field(default_factory=dict)
    """Whatever `init` declared. Entries that clients read count as downloaded bytes."""

    def zeros(self) -> Tensor:
        """A new zero tensor with the shape of `x`."""
        return self.x.new_zeros(self.x.shape)


@dataclass(frozen=True)
class Algorithm:
    """Local steps followed by plain averaging. Subclass it; fields become flags.

    A blocking round is: clients start from `server.x`, take steps (`correct`), `send`; the runtime
    takes the weighted mean; `update`. An overlapped round is: steps, `update` with the previous
    round's mean, `send`; the mean is taken behind the next round, and clients keep their models.
    """

    overlap: ClassVar[bool] = False
    """Use the overlapped order."""
    defaults: ClassVar[Defaults] = {}
    """This algorithm's defaults for other flags, such as `{"lr": 0.05}`. They add to its parents'."""
    needs_reach: ClassVar[bool] = False
    """The rule reads `clients.reach`, which is exact only for SGD whose momentum is reset each round."""
    needs_mean: ClassVar[bool] = False
    """The server's state tracks a sum over clients, so a robust --aggregate would corrupt it."""

    def validate(self, clients: int) -> None:
        """Raise `ValueError` if the fields make no sense for this many clients."""

    def init(self, clients: Clients, server: Server) -> None:
        """Declare state on either side. `clients` has one row, which every client starts from."""

    def correct(self, clients: Clients, server: Server) -> None:
        """Edit `clients.grad` at each local step, before weight decay and momentum."""

    def send(self, clients: Clients, server: Server) -> Message:
        """Return what each client uploads, a row each. Send differences: they compress and clip well."""
        return {"delta": clients.x - server.x}

    def update(self, server: Server, mean: Message) -> None:
        """Advance the server, given the mean of each message over the cohort."""
        server.x += mean["delta"]

    def lockstep(self, server: Server) -> bool:
        """Whether this round averages gradients at every step, in place of `send` and `update`."""
        return False

    def personal(self, module: nn.Module) -> bool:
        """Whether this layer's weights and statistics stay on each client, outside `clients.x`."""
        return False

    def overrides(self, hook: str) -> bool:
        """Whether this algorithm defines `hook`; the runtime skips the work around those it does not."""
        return getattr(type(self), hook) is not getattr(Algorithm, hook)
