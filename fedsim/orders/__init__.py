"""The orders in which a round's steps can come. The simulator's workers and `fedsim.optim` both run them."""

import inspect

from fedsim.algorithm import Algorithm
from fedsim.errors import require
from fedsim.orders.blocking import Blocking
from fedsim.orders.lockstep import Lockstep
from fedsim.orders.order import Order, Worker
from fedsim.orders.overlapped import Overlapped

__all__ = ["Blocking", "Lockstep", "Order", "Overlapped", "Worker", "order_of"]


def order_of(algorithm: Algorithm) -> type[Order]:
    """The order of this algorithm's rounds, apart from those that it takes in lockstep."""
    chosen = getattr(algorithm, "order", None)
    if isinstance(chosen, type) and issubclass(chosen, Order):
        require(
            chosen.mode in ("blocking", "overlapped"),
            f'{chosen.__name__}.mode must be "blocking" or "overlapped", not {chosen.mode!r}',
        )
        require(not inspect.isabstract(chosen), f"{chosen.__name__} needs a method `play(self, worker)`")
        return chosen
    # A plug-in may use the name for a flag or a helper of its own, but not for what was meant as an order.
    require(
        not hasattr(chosen, "play"),
        f"{type(algorithm).__name__}.order must be a subclass of `Order`, as in `order = MyOrder`",
    )
    return Overlapped if algorithm.overlap else Blocking
