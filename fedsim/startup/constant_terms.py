"""Finding a term without a gradient in a loss that has other terms with one."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

_SUMS = {"add", "sub", "rsub"}
_SCALINGS = {"mul", "div"}


class ConstantTerms(TorchFunctionMode):
    """Follows the task's loss through the sums and scalings that a hook makes of it.

    A constant within a term is left alone, since a divergence has one: the entropy of its target.
    """

    def __init__(self, task_losses: list[Tensor]) -> None:
        """The list grows while the hook runs."""
        super().__init__()
        self._task_losses = task_losses
        self._totals: list[Tensor] = []
        """The task's loss with any terms."""
        self._with_constant: list[Tensor] = []

    def are_in(self, losses: Tensor) -> bool:
        return _is_among(losses, self._with_constant)

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        if name not in _SUMS | _SCALINGS:
            return func(*args, **kwargs or {})
        tensors = [each for each in args if isinstance(each, Tensor)]
        live = [each for each in tensors if each.requires_grad]
        is_linear = name in _SUMS or len(live) == 1
        if not (is_linear and any(_is_among(each, self._task_losses + self._totals) for each in live)):
            return func(*args, **kwargs or {})
        # Before the call, since one in place changes its first operand.
        adds_constant = name in _SUMS and any(each.any() for each in tensors if not each.requires_grad)
        result = func(*args, **kwargs or {})
        self._totals.append(result)
        if adds_constant or any(map(self.are_in, live)):
            self._with_constant.append(result)
        return result


def _is_among(tensor: Tensor, tensors: Iterable[Tensor]) -> bool:
    return any(tensor is each for each in tensors)
