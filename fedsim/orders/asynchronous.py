"""The rounds of FedBuff, FedAsync and asynchronous DiLoCo. A round is one step of the server."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from fedsim.algorithm import Defaults, bounded
from fedsim.errors import BadInput, require
from fedsim.needs import AVERAGING, Needs
from fedsim.network.round import Mode
from fedsim.orders.order import Order, Worker
from fedsim.util.names import choose

_STALENESS = {"constant": (), "polynomial": (0.5,), "hinge": (10.0, 4.0)}
"""Each kind of weight, with the defaults of its numbers."""
_HOOKS = AVERAGING | {"loss", "receive", "global_model"}
_SMALL_WAVE = 8


@dataclass(frozen=True)
class Asynchronous(Order):
    """Some clients are always at work, and the server steps as soon as any message arrives.

    `update` gets that message times a weight for its staleness. A client that has reported makes room for
    an idle one, which starts from the model as it is then.
    """

    mode: ClassVar[Mode] = "asynchronous"
    defaults: ClassVar[Defaults] = {"weighting": "uniform", "topology": "server"}
    can_group_starts: ClassVar[bool] = True
    mixes_models: ClassVar[bool] = False
    """The entry "delta" arrives as the client's model less the server's present one."""

    concurrency: int | None = bounded(None, above=0)
    """Clients at work at any moment (default: --cohort, or else all)."""
    staleness: str = "polynomial:0.5"
    """The weight of a message that is t steps old: constant; polynomial:A for (1 + t)^-A; or hinge:A:B for 1
    up to t = B and then 1 / (1 + A (t - B))."""

    @property
    def arrivals(self) -> int:
        """The messages in one step of the server."""
        return 1

    @property
    def starts_differ(self) -> bool:
        """So few clients start from each version that a wave must take them from several."""
        return self.arrivals < _SMALL_WAVE

    @property
    def weighs_messages(self) -> bool:
        """Whether any staleness has a weight below 1."""
        return self.weight(2**31) != 1

    def weight(self, staleness: int) -> float:
        kind, numbers = _parse(self.staleness)
        if kind == "polynomial":
            return float((1 + staleness) ** -numbers[0])
        if kind == "hinge":
            return 1 / (1 + numbers[0] * max(staleness - numbers[1], 0))
        return 1.0

    def play(self, worker: Worker[Any]) -> None:
        for wave in worker.trained_waves():
            # These messages are held until they arrive, which may be many rounds on.
            worker.send(wave)
        worker.commit()
        # Of those that arrive in this round.
        worker.start_mean()
        worker.update()

    def check(self, settings: Any) -> None:
        name = settings.label
        rounds = settings.rounds
        stages = settings.stages
        needs = Needs.of(settings.algorithm)
        needs.refuse_all_but(_HOOKS, name, "an asynchronous order cannot run")
        require(
            not (self.concurrency and rounds.clients and self.concurrency > rounds.clients),
            f"--concurrency {self.concurrency} exceeds --clients {rounds.clients}",
        )
        require(
            not (needs.mean and (self.weighs_messages or self.mixes_models)),
            f"{name}'s server tracks the sum of its clients' states, so each message must count in full; "
            "use --order buffered with --staleness constant",
        )
        require(
            stages.dp_clip is None,
            "privacy is accounted for cohorts that are drawn at random, and asynchronous arrivals favour "
            "fast clients; use a synchronous algorithm, such as fedavg",
        )
        require(settings.network.topology == "server", "asynchronous clients need --topology server")
        require(
            not rounds.client_dropout,
            "asynchronous clients have no round to drop out of; to have them come and go, use --availability",
        )
        if self.arrivals == 1:
            alone = f"{name}'s server takes one message at a time, so"
            require(not stages.robust, f"{alone} --aggregate has none to compare it with")
            require(not stages.colluding, f"{alone} --fault {stages.fault} has no honest ones to go by")
            require(rounds.weighting == "uniform", f"{alone} --weighting samples would change nothing")

    def __post_init__(self) -> None:
        super().__post_init__()
        _parse(self.staleness)


@dataclass(frozen=True)
class Buffered(Asynchronous):
    """The server steps after every --buffer arrivals, with the mean of their weighted messages."""

    buffer: int = bounded(10, above=0, at_most=100_000)
    """Arrivals in one step of the server."""

    @property
    def arrivals(self) -> int:
        return self.buffer


@dataclass(frozen=True)
class Mixing(Asynchronous):
    """At each arrival the server moves toward the client's model, so a stale one undoes newer progress."""

    mixes_models: ClassVar[bool] = True


def _parse(staleness: str) -> tuple[str, list[float]]:
    name, *given = staleness.split(":")
    kind = choose("staleness weight", "polynomial" if name.lower() == "poly" else name, _STALENESS)
    usual = _STALENESS[kind]
    example = ":".join([kind, *(f"{number:g}" for number in usual)])
    problem = f"--staleness {staleness}: write it as in {example}, with no number below 0"
    try:
        numbers = [*map(float, given), *usual[len(given) :]]
    except ValueError:
        raise BadInput(problem) from None
    require(len(numbers) == len(usual) and all(0 <= number < math.inf for number in numbers), problem)
    return kind, numbers
