"""--order: giving an algorithm another order from the command line."""

from dataclasses import dataclass
from functools import cache

from fedsim.algorithm import Algorithm
from fedsim.errors import require
from fedsim.flags import order_fields
from fedsim.orders.asynchronous import Asynchronous, Buffered, Mixing
from fedsim.orders.gossip import Gossip
from fedsim.orders.hierarchical import Hierarchical
from fedsim.orders.order import Order
from fedsim.orders.streaming import Streaming
from fedsim.util.fields import flag
from fedsim.util.names import choose

NAMED: dict[str, type[Order]] = {
    "buffered": Buffered,
    "asynchronous": Asynchronous,
    "mixing": Mixing,
    "gossip": Gossip,
    "hierarchical": Hierarchical,
    "streaming": Streaming,
}


def with_order(algorithm: type[Algorithm], name: str | None) -> type[Algorithm]:
    """The subclass that a user would get by writing `order = ...`."""
    if name is None:
        return algorithm
    return _subclass(algorithm, NAMED[choose("order", name, NAMED)])  # type: ignore[arg-type]


@cache
def _subclass(algorithm: type[Algorithm], order: type[Order]) -> type[Algorithm]:
    name = algorithm.__name__
    require(
        not algorithm.overlap and not hasattr(algorithm, "order"),
        f"{name} has an order of its own; use --order with an algorithm such as fedavg, fedprox or fedadam",
    )
    for each in order_fields(order):
        require(not hasattr(algorithm, each.name), f"{name} and its --order both have {flag(each.name)}")
    namespace = {"order": order, "__module__": __name__, "__doc__": algorithm.__doc__}
    return dataclass(frozen=True)(type(name, (algorithm,), namespace))
