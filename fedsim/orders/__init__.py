"""The orders in which a round's steps can come. The simulator's workers and `fedsim.optim` both run them."""

import inspect

from fedsim.algorithm import Algorithm
from fedsim.errors import require
from fedsim.flags import order_fields
from fedsim.orders.asynchronous import Asynchronous, Buffered, Mixing
from fedsim.orders.blocking import Blocking
from fedsim.orders.gossip import Gossip, PushSum
from fedsim.orders.hierarchical import Hierarchical
from fedsim.orders.lockstep import Lockstep
from fedsim.orders.order import Order, Worker
from fedsim.orders.overlapped import Overlapped
from fedsim.orders.streaming import Streaming

__all__ = [
    "Asynchronous",
    "Blocking",
    "Buffered",
    "Gossip",
    "Hierarchical",
    "Lockstep",
    "Mixing",
    "Order",
    "Overlapped",
    "PushSum",
    "Streaming",
    "Worker",
    "order_of",
]


def order_of(algorithm: Algorithm) -> Order:
    """The order of this algorithm's rounds, apart from those that it takes in lockstep."""
    chosen = getattr(algorithm, "order", None)
    if isinstance(chosen, type) and issubclass(chosen, Order):
        require(
            chosen.mode in _modes_open_to(chosen),
            f'{chosen.__name__}.mode must be "blocking" or "overlapped", not {chosen.mode!r}',
        )
        require(not inspect.isabstract(chosen), f"{chosen.__name__} needs a method `play(self, worker)`")
        return chosen(**{each.name: getattr(algorithm, each.name) for each in order_fields(chosen)})
    # A plug-in may use the name for a flag or a helper of its own, but not for what was meant as an order.
    require(
        not hasattr(chosen, "play"),
        f"{type(algorithm).__name__}.order must be a subclass of `Order`, as in `order = MyOrder`",
    )
    return Overlapped() if algorithm.overlap else Blocking()


def _modes_open_to(order: type[Order]) -> set[str]:
    """Other modes need more of a round than a plain worker reports, so they come only from a parent."""
    shipped = [parent for parent in order.__mro__ if parent.__module__.startswith(f"{__name__}.")]
    return {"blocking", "overlapped", *(vars(parent).get("mode", "blocking") for parent in shipped)}
