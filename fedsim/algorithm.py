"""The interface that every algorithm is written against.

Its hooks work on `Clients` (clients.py) and on the `Server` (server.py). None of these files imports torch
at run time, so that listing an algorithm's flags is instant.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias, get_type_hints

from fedsim.clients import Clients
from fedsim.cohort import Candidates, Inbox
from fedsim.flags import bounded, check_bounds, collect_fields, order_fields
from fedsim.layers import dense_layers, head, is_norm, last_layers
from fedsim.server import Server

if TYPE_CHECKING:
    from torch import Tensor, nn

__all__ = [
    "FIRST_HOOKS",
    "HOOKS",
    "Algorithm",
    "Clients",
    "Defaults",
    "Message",
    "Server",
    "bounded",
    "dense_layers",
    "head",
    "is_norm",
    "last_layers",
    "order_fields",
]

Message: TypeAlias = "dict[str, Tensor]"
Defaults: TypeAlias = Mapping[str, object]

FIRST_HOOKS = ("validate", "init", "correct", "send", "update", "lockstep", "personal")
"""Those of fedsim 0.1.0. A plug-in may have used any newer name for a flag or a helper."""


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
        collect_fields(cls, Algorithm)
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
        chances = candidates.samples.new_ones(candidates.samples.shape).double()
        return chances.multinomial(candidates.count)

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
