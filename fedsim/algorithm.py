"""The interface that every algorithm is written against.

Nothing here imports torch at run time, so that listing an algorithm's flags is instant.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Mapping
from dataclasses import MISSING, Field, dataclass, field, fields, is_dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias, get_type_hints

from fedsim.errors import BadInput

if TYPE_CHECKING:
    from torch import Tensor, nn

Message: TypeAlias = "dict[str, Tensor]"
Defaults: TypeAlias = Mapping[str, object]

HOOKS = ("validate", "init", "correct", "send", "update", "lockstep", "personal")
"""The methods of an `Algorithm` that fedsim calls."""
_COMPARISONS = {"above": operator.gt, "at least": operator.ge, "below": operator.lt, "at most": operator.le}


@dataclass(frozen=True)
class Bounds:
    """The values that a field may take."""

    limits: Mapping[str, float]
    """Such as `{"at least": 0, "below": 1}`."""

    def __contains__(self, value: float) -> bool:
        return all(_COMPARISONS[words](value, limit) for words, limit in self.limits.items())

    def __str__(self) -> str:
        return " and ".join(f"{words} {limit:g}" for words, limit in self.limits.items())


def bounded(
    default: Any = MISSING,
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
) -> Any:
    """A field that refuses values outside these limits, as in `mu: float = bounded(0.01, at_least=0)`.

    A subclass that gives the field another default keeps the limits. `None` always passes.
    """
    given = {"above": above, "at least": at_least, "below": below, "at most": at_most}
    limits = {words: limit for words, limit in given.items() if limit is not None}
    return field(default=default, metadata={"bounds": Bounds(limits)})


def bounds_of(kind: type) -> dict[str, Bounds]:
    """The bounds of a dataclass's fields. Those of the nearest parent that declares any apply."""
    declared = {}
    for parent in reversed(kind.__mro__):
        for name, each in vars(parent).get("__dataclass_fields__", {}).items():
            if "bounds" in each.metadata:
                declared[name] = each.metadata["bounds"]
    return {each.name: declared[each.name] for each in fields(kind) if each.name in declared}


def check_bounds(flags: object) -> None:
    for name, bounds in bounds_of(type(flags)).items():
        value = getattr(flags, name)
        if value is not None and value not in bounds:
            raise BadInput(f"--{name.replace('_', '-')} must be {bounds}, not {value}")


def order_fields(order: object) -> tuple[Field[Any], ...]:
    """An order's flags. A plug-in's `order` may be something else altogether, which has none."""
    return fields(order) if is_dataclass(order) and hasattr(order, "play") else ()


def is_norm(module: nn.Module) -> bool:
    """Whether this is a batch, instance, group, layer or RMS normalisation layer."""
    from torch import nn

    # Batch and instance norms have no public parent class, but they all have this switch.
    if hasattr(module, "track_running_stats"):
        return True
    return isinstance(module, nn.GroupNorm | nn.LayerNorm | nn.RMSNorm)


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
    """The mean local rate over the round's steps. In `update`, of the round that sent the message."""
    round: int = 0
    """Rounds finished before this one."""
    epoch: float = 0.0
    """Epochs finished before this round."""
    state: dict[str, Tensor] = field(default_factory=dict)
    """Whatever `init` declared. An entry counts as downloaded in each round in which clients read it."""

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

    def __init_subclass__(cls, **options: Any) -> None:
        """The flags of an algorithm's order become fields of its own, unless it has them already."""
        super().__init_subclass__(**options)
        order = vars(cls).get("order")
        for each in order_fields(order):
            if not hasattr(cls, each.name):
                cls.__annotations__ = inspect.get_annotations(cls) | {
                    each.name: get_type_hints(order)[each.name]
                }
                setattr(cls, each.name, field(default=each.default, metadata=each.metadata))

    def __new__(cls, *values: object, **named_values: object) -> Self:
        collect_fields(cls)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        check_bounds(self)

    def validate(self, clients: int) -> None:
        """Raise `ValueError` for what `bounded` cannot say, such as a limit that depends on `clients`."""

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


def collect_fields(algorithm: type[Algorithm]) -> None:
    """Apply `@dataclass(frozen=True)` wherever it was left out, so that no field is ignored."""
    for parent in reversed(algorithm.__mro__):
        if issubclass(parent, Algorithm) and "__dataclass_fields__" not in vars(parent):
            dataclass(frozen=True)(parent)
