"""Steps in which an algorithm's `trains` holds the shared layers still, or the personal ones."""

from torch import Tensor

from fedsim.engine.optimizer import RowOptimizer
from fedsim.state.layout import Layout
from fedsim.util.tensors import Rows

_STEPS = "optimizer/steps"
_PERSONAL_STEPS = "optimizer/personal steps"


def initial_state(usual: Rows) -> Rows:
    """AdamW counts the steps of each part by itself."""
    return usual | {_PERSONAL_STEPS: usual[_STEPS]} if _STEPS in usual else usual


class Phases:
    """Steps the two parts of the rows apart.

    A zero gradient would not hold a part still, since decay and momentum move it too. So it gets a rate of
    0, and its optimizer starts afresh when it next trains.
    """

    def __init__(self, optimizer: RowOptimizer, layout: Layout) -> None:
        self._optimizer = optimizer
        self._shared = slice(0, layout.shared["weights"])
        self._personal = slice(layout.shared["weights"], layout.size["weights"])
        self._spans = [slot.span for slot in layout.slots["weights"]]

    def clip(self, grad: Tensor, trains: Tensor) -> None:
        """`trains` is [n, 2]: 1 or 0 for each client's shared and personal layers."""
        if self._optimizer.settings.clip_grad:
            grad[:, self._shared] *= trains[:, :1]
            grad[:, self._personal] *= trains[:, 1:]
            self._optimizer.clip(grad)

    def step(
        self, x: Tensor, grad: Tensor, state: Rows, lr: Tensor, trains: Tensor, untouched: list[slice]
    ) -> None:
        of_personal = state | {_STEPS: state[_PERSONAL_STEPS]} if _STEPS in state else state
        parts = (self._shared, state), (self._personal, of_personal)
        for (span, own_state), is_on in zip(parts, trains.split(1, dim=1), strict=True):
            left_alone = [
                each for each in self._spans if each in untouched or not span.start <= each.start < span.stop
            ]
            self._optimizer.step(x, grad, own_state, lr * is_on, left_alone)
            for key, rows in own_state.items():
                if key == _STEPS:
                    rows.mul_(is_on)
                elif key.startswith("optimizer/") and key != _PERSONAL_STEPS:
                    rows[:, span].mul_(is_on)
