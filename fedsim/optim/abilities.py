"""What a user's own loop can give an algorithm. It sees no batch, and only the mean of the messages."""

from torch import Tensor

from fedsim.algorithm import Algorithm
from fedsim.errors import BadInput
from fedsim.needs import AVERAGING, PERSONAL_LAYERS, Needs
from fedsim.orders import order_of
from fedsim.state.layout import Layout
from fedsim.state.outline import Outline

_HOOKS = AVERAGING | PERSONAL_LAYERS | {"lockstep", "global_model"}
_WAY_OUT = "run it with `fedsim run`"


class SimulatorOnly(BadInput):
    """The algorithm is sound, but needs what only the simulator has."""


def require_own_loop_can_run(algorithm: Algorithm) -> None:
    # A loop cannot know which round is its last, so it calls `receive` after that one too.
    # That would show in a global model that is made from the clients' own.
    hooks = _HOOKS if order_of(algorithm).keeps_model else _HOOKS | {"receive"}
    name = type(algorithm).__name__
    if algorithm.pools_data:
        raise SimulatorOnly(f"{name} pools the clients' data, and each rank has only its own; {_WAY_OUT}")
    try:
        Needs.of(algorithm).refuse_all_but(hooks, name, f"fedsim.optim cannot run; {_WAY_OUT}")
    except BadInput as error:
        raise SimulatorOnly(str(error)) from None


class RankData(Outline):
    """`Clients.local` for a rank: its id, its samples if they were given, and the model's outline."""

    def __init__(self, layout: Layout, buffers: Tensor, name: str, rank: int, samples: int | None) -> None:
        super().__init__(layout, buffers, f"fedsim.optim cannot give it; {_WAY_OUT}")
        self._name = name
        self._rank = rank
        self._samples = samples

    def fact(self, name: str) -> Tensor:
        clients = len(self._buffers)
        if name == "ids":
            return self._buffers.new_full((clients,), self._rank).long()
        if name == "samples" and self._samples:
            return self._buffers.new_full((clients, 1), self._samples)
        return super().fact(name)

    def _refusal(self, name: str) -> BadInput:
        reason = "`wrap` was given no samples" if name == "samples" else self._reason
        return SimulatorOnly(f"{self._name} uses clients.{name}, but {reason}")
