"""The stacked engine with patches in place of its narrow grouped convolutions."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from fedsim.engine.engines import Objective, Outcome, Tuned
from fedsim.engine.stacked import patches
from fedsim.state.layout import Layout, Views
from fedsim.tasks.batch import Batch


@dataclass(frozen=True)
class Patched(Tuned):
    """Trains with patches and batched matrix products. It evaluates as `Tuned` does."""

    def gradient(
        self,
        views: Views,
        batch: Batch,
        into: list[Tensor],
        descend: Tensor | None = None,
        objective: Objective | None = None,
        after_backward: Callable[[], None] | None = None,
    ) -> Outcome:
        with patches.preferred():
            return super().gradient(views, batch, into, descend, objective, after_backward)


def has_narrow_kernel(layout: Layout) -> bool:
    """Without one, `Patched` is `Tuned`."""
    weights = layout.module.parameters()
    return any(weight.ndim == 4 and weight.shape[1] <= patches.FEW_CHANNELS for weight in weights)
