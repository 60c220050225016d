"""The memory in which clients train, a row each."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedsim.algorithm import Clients
from fedsim.state.layout import Layout, Views
from fedsim.state.schema import ClientSchema
from fedsim.state.table import StepTable
from fedsim.util.tensors import Rows


class WaveShape(NamedTuple):
    """The most that a wave may have of each."""

    clients: int
    steps: int
    width: int
    """Samples in one client's batch."""
    scores: int


@dataclass(frozen=True)
class RowViews:
    """Some consecutive rows, in each of the forms that a step needs."""

    parts: Rows
    """Under the keys of the clients' schema."""
    tensors: Rows
    """The same memory with the model's rows whole, and whatever else a step writes."""
    model: Views
    grad: Tensor
    grad_views: list[Tensor]
    clients: Clients
    """As the algorithm's hooks get them."""


class WaveRows:
    """Rows for one wave. They are allocated once and never move, so CUDA graphs can work on them."""

    def __init__(
        self, layout: Layout, schema: ClientSchema, shape: WaveShape, scratch: "WaveRows | None" = None
    ) -> None:
        """Rows that clients do not keep are borrowed from `scratch`, since waves train one at a time."""
        self.shape = shape
        self._layout = layout
        self._state_keys = {name: f"state/{name}" for name in _names_of(schema.algorithm)}
        if scratch is None or schema.keeps_model or schema.personal:
            self._model = layout.empty(shape.clients)
        else:
            self._model = scratch._model
        self._others: Rows = {}
        for key, row in schema.initial.items():
            if key in schema.personal:
                continue
            if scratch is None or key in schema.kept:
                self._others[key] = row.new_zeros(shape.clients, *row.shape[1:])
            else:
                self._others[key] = scratch._others[key]
        self._grad: Tensor = torch.zeros_like(self._model["weights"]) if scratch is None else scratch._grad
        self._received: Rows = (
            {key: row.new_zeros(shape.clients, *row.shape[1:]) for key, row in schema.received.items()}
            if scratch is None
            else scratch._received
        )
        self.table = StepTable(*shape, like=self._grad)
        self._staleness = self._grad.new_zeros(shape.clients, 1)
        self.views = lru_cache(maxsize=256)(self._views)

    def _views(self, low: int, high: int) -> RowViews:
        layout = self._layout
        table = self.table
        model = {kind: rows[low:high] for kind, rows in self._model.items()}
        others = {key: rows[low:high] for key, rows in self._others.items()}
        parts = layout.parts(model) | others
        grad = self._grad[low:high]
        clients = Clients(
            x=parts["weights"],
            grad=grad[:, : layout.shared["weights"]],
            lr=table.lr[low:high],
            reach=table.reach[low:high],
            state={name: parts[key] for name, key in self._state_keys.items()},
            received={key: rows[low:high] for key, rows in self._received.items()},
            stale=self._staleness[low:high],
        )
        tensors = model | others | {"gradient": grad, "scores": table.scores[low:high]}
        grad_views = [slot.view(grad) for slot in layout.slots["weights"]]
        return RowViews(parts, tensors, layout.views(model), grad, grad_views, clients)


@dataclass(frozen=True)
class Wave:
    """Clients that train at once, and the rows that they are in. Those with more steps come first."""

    ids: np.ndarray
    shares: np.ndarray
    """Their weights in the round's mean."""
    rows: WaveRows

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def views(self) -> RowViews:
        return self.rows.views(0, len(self))


def _names_of(keys: Collection[str]) -> list[str]:
    return [key.removeprefix("state/") for key in keys]
