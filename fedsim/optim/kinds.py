"""Which kind of client plays each family of orders in a user's own loop."""

from fedsim.algorithm import Algorithm
from fedsim.optim.abilities import SimulatorOnly
from fedsim.optim.client import Client
from fedsim.optim.gossip import GossipClient
from fedsim.optim.streaming import StreamingClient
from fedsim.orders import order_of

_BY_MODE: dict[str, type[Client]] = {
    "blocking": Client,
    "overlapped": Client,
    "gossip": GossipClient,
    "streaming": StreamingClient,
}


def client_for(algorithm: Algorithm) -> type[Client]:
    order = order_of(algorithm)
    if order.mode not in _BY_MODE:
        raise SimulatorOnly(
            f"{type(algorithm).__name__} takes the order {type(order).__name__}, which fedsim.optim cannot "
            "run; run it with `fedsim run`"
        )
    return _BY_MODE[order.mode]
