"""Which kind of worker plays each family of orders."""

from fedsim.experiment.plan import Plan
from fedsim.orders import Asynchronous, Gossip, Hierarchical, Order, Streaming
from fedsim.worker.asynchronous import AsynchronousWorker
from fedsim.worker.first_come import FirstComeWorker
from fedsim.worker.gossip import GossipWorker
from fedsim.worker.hierarchical import HierarchicalWorker
from fedsim.worker.rounds import RoundWorker
from fedsim.worker.streaming import StreamingWorker

WORKERS: dict[type, type[RoundWorker]] = {
    Order: RoundWorker,
    Asynchronous: AsynchronousWorker,
    Gossip: GossipWorker,
    Hierarchical: HierarchicalWorker,
    Streaming: StreamingWorker,
}


def worker_for(order: Order, plan: Plan) -> type[RoundWorker]:
    """That of the order's nearest parent, unless the clock picks a synchronous round's clients."""
    if plan.first_come:
        return FirstComeWorker
    return next(WORKERS[parent] for parent in type(order).__mro__ if parent in WORKERS)
