"""An algorithm's hooks under gossip, where each client is its own server. `fedsim.optim` uses it too."""

import torch
from torch import Tensor

from fedsim.algorithm import Clients, Message
from fedsim.errors import require
from fedsim.exchange.message import MessageLayout
from fedsim.needs import PERSONAL_LAYERS, Needs
from fedsim.orders import Gossip, order_of
from fedsim.state.hooks import Hooks
from fedsim.state.server import ServerState
from fedsim.util.tensors import Rows

MODEL = "x"
"""A message with an entry of this name carries its sender's model."""
_START = "fedsim/start"


class GossipMessages:
    """What travels between neighbours, and how their weighted sum reaches `update`.

    A change means nothing to a client that started elsewhere. So in place of the usual `delta` the model
    travels, and each receiver measures the mean from its own. Any other message that lacks the entry "x"
    has its sender's starting model travel beside it, and `update` then starts from the mean of those.
    """

    def __init__(self, order: Gossip, server: ServerState) -> None:
        algorithm = server.hooks.algorithm
        hooks = Needs.of(algorithm).hooks
        self.only_averages = hooks <= PERSONAL_LAYERS | {"validate"}
        """Then a client's next model is the weighted sum itself, and it needs no server."""
        self._is_usual = "send" not in hooks
        shapes = dict(server.hook_facts.shapes)
        require(
            not order.pushes or MODEL in shapes,
            f"under {type(order).__name__}, the weights that a client hears do not add up to 1, so `send` "
            'must return the model as "x" with a weight to divide it by; start from fedsim.algorithms.sgp',
        )
        if self._is_usual:
            shapes = {MODEL: server.hooks.server.x.shape}
        elif MODEL not in shapes:
            shapes[_START] = server.hooks.server.x.shape
        self.layout = MessageLayout(shapes, statistics={})

    def send(self, hooks: Hooks, clients: Clients, start: Tensor) -> Message:
        """`start` has a row for each client: its own server's model."""
        if self._is_usual:
            return {MODEL: clients.x}
        message = hooks.send(clients)
        if _START in self.layout.shapes:
            message[_START] = start
        self.layout.check(message)
        return message

    def update(self, own: Hooks, total: Tensor, rate: float, client: int) -> None:
        """Advance one client's `own` server, given the flat weighted sum, which this may overwrite."""
        mean = self.layout.unpack(total)
        if self._is_usual:
            mean = {"delta": mean[MODEL].sub_(own.server.x)}
        elif _START in mean:
            own.server.x.copy_(mean.pop(_START))
        with own.same_draws(f"update {client}"):
            own.update(mean, rate)


def first_server(server: ServerState) -> Rows:
    """The row of each tensor that a client's own server starts from, under its key in the client's store."""
    order = order_of(server.hooks.algorithm)
    if not isinstance(order, Gossip) or GossipMessages(order, server).only_averages:
        return {}
    first = server.hooks.server
    state = {f"server/state/{name}": value for name, value in first.state.items()}
    return {key: torch.unsqueeze(value, 0) for key, value in ({"server/x": first.x} | state).items()}
