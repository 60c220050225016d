"""What an order is, and the steps that it has to arrange. Nothing here imports torch."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, NoReturn, Protocol, TypeVar

from fedsim.algorithm import Defaults
from fedsim.errors import BadInput
from fedsim.flags import check_bounds
from fedsim.network.round import Mode

Wave = TypeVar("Wave")
"""Some clients that train together. An order only hands them on."""


class Worker(Protocol[Wave]):
    """One process's part in a round. Every worker makes the same calls, each on its own clients."""

    round_index: int
    """The rounds finished before this one."""

    def trained_waves(self) -> Iterable[Wave]:
        """Each wave in turn, after `Order.receive` and its local steps. Loop over them once a round.

        The next one may reuse its memory, so `send` or `keep` each wave inside the loop.
        """

    def waves(self) -> Iterable[Wave]:
        """The same waves again, as they were kept. Only for an order that `keeps_model`."""

    def download(self, wave: Wave) -> None:
        """Give these clients the server's model. Under `keeps_model` their BatchNorm statistics stay."""

    def keep(self, wave: Wave) -> None:
        """Have these clients remember their state, without sending anything."""

    def send(self, wave: Wave) -> None:
        """Call the algorithm's `send`, add the messages to this round's mean, and `keep`."""

    def commit(self) -> None:
        """The round can no longer be called off. Call it once, after training, before the two below."""

    def start_mean(self) -> None:
        """Begin to average over all workers, in the background. Every wave must have sent in this round."""

    def update(self) -> None:
        """Wait for the mean that was started, and call the algorithm's `update`. Without one, do nothing."""


class Order(ABC):
    """When clients receive, when they send, and when the server moves.

    An algorithm takes one with `order = MyOrder`. It has no state: a mean that is still in flight at the end
    of a round belongs to the worker, which checkpoints it. A worker has room for one such mean,
    so `update` comes before the next `send`.

    An order that is a frozen dataclass has flags: its fields become fields of each algorithm that takes it.
    """

    keeps_model: ClassVar[bool] = False
    """Clients go on from their own models, so all train in every round. The global model is their mean."""
    mode: ClassVar[Mode] = "blocking"
    """For the simulated clock: the next steps wait for a mean ("blocking"), or hide it ("overlapped")."""
    defaults: ClassVar[Defaults] = {}
    """For other flags. They replace those that an algorithm inherits, but not those beside its `order`."""
    can_group_starts: ClassVar[bool] = False
    """With `starts_differ`, for hooks that need a single server: its worker can make up each wave of clients
    that start alike. Otherwise such hooks get one client at a time."""

    @property
    def starts_differ(self) -> bool:
        """Whether a wave's clients start from different models. `server.x` is then [n, P] in their hooks."""
        return False

    def __post_init__(self) -> None:
        check_bounds(self)

    def check(self, settings: Any) -> None:  # noqa: B027
        """Raise `BadInput` for whatever in a run's `RunSettings` this order cannot go with.

        It is called again once `settings.rounds.clients` is known, which may at first be `None`.
        """

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise BadInput(
            f"{type(self).__name__} sets `self.{name}`, which a resume would lose. "
            "An order has no state: go by `worker.round_index`"
        )

    def receive(self, worker: Worker[Any], wave: Any) -> None:
        """Prepare a wave for its local steps: `download`, or leave clients with the models that they kept."""
        worker.download(wave)

    @abstractmethod
    def play(self, worker: Worker[Any]) -> None:
        """One whole round."""
