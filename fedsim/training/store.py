"""What clients keep between rounds. A client that has not trained yet takes no memory."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from fedsim.training.layout import Rows

Kept = dict[str, dict[int, Tensor]]
"""Key, then client."""
_LARGE = 2**22


class Store:
    """Changes are staged until the round is known to be whole, so an interrupted round leaves no trace."""

    def __init__(self, template: Rows, device: torch.device) -> None:
        self.template = template
        """One row for each key: what a client starts from when it has kept nothing there."""
        self.kept: Kept = {}
        self._staged: Kept = {}
        self._device = device

    def load(self, clients: list[int], into: Rows) -> None:
        for key in self.template:
            staged, kept = self._staged.get(key, {}), self.kept.get(key, {})
            if not staged and not kept:
                into[key].copy_(self.template[key])
                continue
            for row, client in zip(into[key], clients, strict=True):
                row.copy_(staged.get(client, kept.get(client, self.template[key][0])))

    def stage(self, clients: list[int], rows: Rows, keys: Collection[str]) -> None:
        for key in keys:
            copies = map(self._copy, rows[key])
            self._staged.setdefault(key, {}).update(zip(clients, copies, strict=True))

    def commit(self) -> None:
        for key, rows in self._staged.items():
            self.kept.setdefault(key, {}).update(rows)
        self._staged = {}

    def restore(self, kept: Kept) -> None:
        self.kept = {
            key: {client: self._copy(row) for client, row in rows.items()} for key, rows in kept.items()
        }

    def _copy(self, row: Tensor) -> Tensor:
        if self._device.type != "cpu" or row.nbytes < _LARGE:
            return row.to(self._device, copy=True)
        # NumPy asks for huge pages. With small ones, touching a new row costs several times the copy.
        return torch.from_numpy(np.empty(row.nbytes, np.uint8)).view(row.dtype).view(row.shape).copy_(row)
