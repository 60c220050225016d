"""Which kind of worker plays each family of orders."""

from fedsim.orders import Order
from fedsim.worker.rounds import RoundWorker

WORKERS: dict[type, type[RoundWorker]] = {Order: RoundWorker}


def worker_for(order: Order) -> type[RoundWorker]:
    """That of the order's nearest parent."""
    return next(WORKERS[parent] for parent in type(order).__mro__ if parent in WORKERS)
