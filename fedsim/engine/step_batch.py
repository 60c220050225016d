"""`clients.batch`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsim.engine.passes import ForwardPass, Passes
from fedsim.errors import BadInput
from fedsim.tasks.batch import Batch
from fedsim.util.tensors import Rows

NO_OWN_PASS = (
    "forward() without weights is the pass that clients train on, which only `loss` has, on clients.batch; "
    "write forward(clients.x) for a frozen one"
)
NO_GRADIENT = "`loss` cannot call gradient(), which calls `loss`; edit the gradient in `correct`"


@dataclass(frozen=True)
class StepBatch:
    """A `fedsim.local.LocalBatch`, which has the docstrings."""

    _passes: Passes
    _batch: Batch
    _own: ForwardPass | None
    _model_at: Callable[[Tensor, Tensor | None, bool], Rows]
    _gradient: Callable[[Batch, Tensor, Tensor | None], Tensor] | None
    _look_along: Callable[[Batch, float, bool], None]
    _may_step_early: bool
    """Whether a further gradient is the engine's own, for rows that are given whole."""

    @property
    def data(self) -> dict[str, Tensor]:
        return self._batch.fields

    @property
    def real(self) -> Tensor:
        batch = self._batch
        if batch.real is not None:
            return batch.real
        return torch.ones(batch.clients, batch.width, dtype=torch.bool, device=batch.fields["x"].device)

    def forward(self, x: Tensor | None = None, statistics: Tensor | None = None) -> ForwardPass:
        if x is not None:
            return self._passes.frozen(self._model_at(x, statistics, False), self._batch)
        if self._own is None:
            raise BadInput(NO_OWN_PASS)
        return self._own

    def loss(self, output: Tensor) -> Tensor:
        return self._passes.engine.losses(output, self._batch)

    def gradient(self, x: Tensor, statistics: Tensor | None = None) -> Tensor:
        if self._gradient is None:
            raise BadInput(NO_GRADIENT)
        return self._gradient(self._batch, x, statistics)

    def look_along(self, size: float, normalise: bool = False) -> None:
        if self._gradient is None:
            raise BadInput(NO_GRADIENT)
        self._look_along(self._batch, size, normalise)

    def descend(
        self,
        x: Tensor,
        lr: Tensor | float,
        statistics: Tensor | None = None,
        towards: Tensor | None = None,
        pull: float = 0.0,
    ) -> None:
        def draw_near() -> None:
            if towards is not None:
                x.lerp_(towards, pull * lr)

        rates = lr.expand(len(x), 1) if isinstance(lr, Tensor) else x.new_full((len(x), 1), lr)
        if self._gradient and self._may_step_early and x.stride(1) == 1:
            buffers = self._passes.descend(self._model_at(x, statistics, True), self._batch, rates, draw_near)
            if statistics is not None:
                statistics.copy_(buffers)
            return
        grad = self.gradient(x, statistics)
        draw_near()
        x.addcmul_(grad, rates, value=-1)
