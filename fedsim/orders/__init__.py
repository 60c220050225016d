"""The orders in which a round's steps can come. The simulator's workers and `fedsim.optim` both run them."""

from fedsim.algorithm import Algorithm
from fedsim.orders.blocking import Blocking
from fedsim.orders.lockstep import Lockstep
from fedsim.orders.order import Order, Worker
from fedsim.orders.overlapped import Overlapped

__all__ = ["Blocking", "Lockstep", "Order", "Overlapped", "Worker", "order_of"]


def order_of(algorithm: Algorithm) -> type[Order]:
    """The order of this algorithm's rounds, apart from those that it takes in lockstep."""
    # A plug-in may use the name for a flag or a helper of its own.
    chosen = getattr(algorithm, "order", None)
    if isinstance(chosen, type) and issubclass(chosen, Order):
        return chosen
    return Overlapped if algorithm.overlap else Blocking
