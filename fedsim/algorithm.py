"""The interface that every algorithm is written against.

Nothing here imports torch at run time, so that listing an algorithm's flags is instant.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields, is_dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias, get_type_hints

from fedsim.cohort import Candidates, Inbox
from fedsim.errors import BadInput
from fedsim.local import LocalBatch, LocalData

if TYPE_CHECKING:
    from torch import Tensor, nn

Message: TypeAlias = "dict[str, Tensor]"
Defaults: TypeAlias = Mapping[str, object]

FIRST_HOOKS = ("validate", "init", "correct", "send", "update", "lockstep", "personal")
"""Those of fedsim 0.1.0. A plug-in may have used any newer name for a flag or a helper."""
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


def dense_layers(model: nn.Module) -> list[nn.Module]:
    """The model's dense and convolutional layers, in the order in which it defines them."""
    from torch import nn

    return [
        layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)
    ]


def last_layers(model: nn.Module, count: int) -> list[nn.Module]:
    """The last so many `dense_layers`, with all that the model defines after the first of them."""
    modules = list(model.modules())
    dense = dense_layers(model) or [head(model)]
    if count >= len(dense) and count > 1:
        return modules
    return modules[modules.index(dense[-count]) :] if count else []


def head(model: nn.Module) -> nn.Module:
    """The model's last dense or convolutional layer. Without any, its last layer that has weights."""
    with_weights = [layer for layer in model.modules() if list(layer.parameters(recurse=False))]
    return (dense_layers(model) or with_weights)[-1]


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


@dataclass(frozen=True)
class Algorithm:
    """Local steps followed by plain averaging. Subclass it; fields become flags.

    A blocking round is: clients start from `server.x`, take steps (`correct`), `send`; the runtime
    takes the weighted mean; `update`. An overlapped round is: steps, `update` with the previous
    round's mean, `send`; the mean is taken behind the next round, and clients keep their models.
    """

    family: ClassVar[str] = "Local SGD"
    """The heading that it has in `fedsim list`."""
    overlap: ClassVar[bool] = False
    """Use the overlapped order."""
    defaults: ClassVar[Defaults] = {}
    """This algorithm's defaults for other flags, such as `{"lr": 0.05}`. They add to its parents'."""
    needs_reach: ClassVar[bool] = False
    """The rule reads `clients.reach`, which is exact only for SGD whose momentum is reset each round."""
    needs_sgd: ClassVar[bool] = False
    """The rule takes the local rate for one of SGD, which AdamW's and Muon's are not."""
    needs_mean: ClassVar[bool] = False
    """The server's state tracks a sum over clients, so a robust --aggregate would corrupt it."""
    needs_classes: ClassVar[bool] = False
    """The rule is only for a task in which each sample has one class."""
    sends_changes: ClassVar[bool] = True
    """False where messages are whole values, which neither compression nor a lie about a change fits."""
    pools_data: ClassVar[bool] = False
    """One trainer has all the clients' samples, and does the work of them all."""

    @property
    def extra_local_epochs(self) -> int:
        """Passes that a round has beyond --local-epochs. With --tau, each is tau steps."""
        return 0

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
        _give_way(cls)

    def __new__(cls, *values: object, **named_values: object) -> Self:
        collect_fields(cls)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        check_bounds(self)

    def validate(self, clients: int) -> None:
        """Raise `ValueError` for what `bounded` cannot say, such as a limit that depends on `clients`."""

    def init(self, clients: Clients, server: Server) -> None:
        """Declare state on either side. `clients` has one row, which every client starts from."""

    def receive(self, clients: Clients, server: Server) -> None:
        """Prepare clients for their steps. `clients.x` is the model that they would otherwise start from."""

    def loss(self, clients: Clients, server: Server) -> Tensor:
        """[n, batch] what each sample adds to the local objective. A step descends on its mean."""
        return clients.batch.forward().loss

    def trains(self, clients: Clients, server: Server) -> tuple[Tensor | bool, Tensor | bool]:
        """Whether this step moves the shared layers, and the personal ones. Each is a bool, or [n, 1]."""
        return True, True

    def correct(self, clients: Clients, server: Server) -> None:
        """Edit `clients.grad` at each local step, before weight decay and momentum."""

    def send(self, clients: Clients, server: Server) -> Message:
        """Return what each client uploads, a row each. Send differences: they compress and clip well."""
        return {"delta": clients.x - server.x}

    def aggregate(self, server: Server, inbox: Inbox) -> Message:
        """Make what `update` gets out of all of a round's messages. It may change `server.state`."""
        return inbox.mean()

    def update(self, server: Server, mean: Message) -> None:
        """Advance the server, given the mean of each message over the cohort."""
        server.x += mean["delta"]

    def select(self, server: Server, candidates: Candidates) -> Tensor:
        """The ids of this round's cohort, at most `candidates.count`. Else they are drawn evenly."""
        return candidates.samples.new_ones(candidates.samples.shape).double().multinomial(candidates.count)

    def global_model(self, server: Server) -> Tensor | tuple[Tensor, Tensor]:
        """[P] the weights that are scored and saved, or a pair of those and their [S] statistics."""
        return server.x

    def lockstep(self, server: Server) -> bool:
        """Whether this round averages gradients at every step, in place of `send` and `update`."""
        return False

    def personal(self, module: nn.Module) -> bool:
        """Whether this layer's weights and statistics stay on each client, outside `clients.x`."""
        return False

    def personal_layers(self, model: nn.Module) -> Iterable[nn.Module]:
        """The same choice, made with the whole model in view, as in `[head(model)]`."""
        return [module for module in model.modules() if self.personal(module)]

    def local_model(self, clients: Clients, server: Server) -> Tensor | tuple[Tensor, Tensor]:
        """[n, P] the weights that each client is scored with, or a pair of those and their statistics."""
        return clients.x

    def classify(self, server: Server, features: Tensor) -> Tensor:
        """[sample, classes] scores, in place of the head's, for when clients' own models are scored."""
        raise NotImplementedError

    def overrides(self, hook: str) -> bool:
        """Whether this algorithm defines one of the `FIRST_HOOKS`. `Needs` answers for all hooks."""
        return getattr(type(self), hook) is not getattr(Algorithm, hook)


HOOKS = tuple(
    name
    for name, member in vars(Algorithm).items()
    if inspect.isfunction(member) and not name.startswith("_") and name != "overrides"
)
"""The methods of an `Algorithm` that fedsim calls."""


def _give_way(algorithm: type) -> None:
    """Keep the members of `Algorithm` from hiding a plug-in's own that have the same names."""
    # A flag without a default would take the member for one.
    for name, annotation in inspect.get_annotations(algorithm).items():
        if name in vars(Algorithm) and name not in vars(algorithm) and "ClassVar" not in str(annotation):
            setattr(algorithm, name, field())
    # A mixin may come after `Algorithm` among the parents.
    for name in {*HOOKS} - {*FIRST_HOOKS}:
        owners = [owner for owner in algorithm.__mro__ if name in vars(owner)]
        if owners[0] is Algorithm and len(owners) > 1:
            setattr(algorithm, name, vars(owners[1])[name])


def collect_fields(algorithm: type[Algorithm]) -> None:
    """Apply `@dataclass(frozen=True)` wherever it was left out, so that no field is ignored."""
    for parent in reversed(algorithm.__mro__):
        if issubclass(parent, Algorithm) and "__dataclass_fields__" not in vars(parent):
            dataclass(frozen=True)(parent)
