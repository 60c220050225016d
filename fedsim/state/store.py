"""Where clients' tensors are between rounds: in a store, or still in their rows."""

from collections import defaultdict
from collections.abc import Collection
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fedsim.state.layout import Layout
from fedsim.state.schema import ClientSchema
from fedsim.state.wave import Wave, WaveRows, WaveShape

Kept = dict[str, dict[int, Tensor]]
"""Key, then client."""
_LARGE = 2**22


class ClientStore:
    """Owns what this worker's clients keep, and lends one set of rows to each wave in turn.

    A client that has not trained yet takes no memory. After `back_up`, changes are staged until `commit`,
    so a round that is called off leaves no trace.
    """

    is_resident: ClassVar[bool] = False

    def __init__(self, layout: Layout, schema: ClientSchema, shape: WaveShape, device: torch.device) -> None:
        """`device` is where copies of the clients' tensors lie."""
        self.schema = schema
        self.shape = shape
        self._rows = [WaveRows(layout, schema, shape)]
        self._device = device
        self._kept: Kept = {}
        self._staged: Kept = {}
        self._is_committed = True
        """Then changes go straight into `_kept`, and no client is held twice."""

    def rows_for(self, wave_index: int) -> WaveRows:
        return self._rows[0]

    def load(self, wave: Wave) -> None:
        """Put what these clients have kept into their rows; for a new client, its initial values."""
        self._load(wave, self.schema.kept)

    def keep(self, wave: Wave, keys: Collection[str]) -> None:
        for key in keys:
            copies = map(self._copy, wave.views.parts[key])
            into = self._kept if self._is_committed else self._staged
            into.setdefault(key, {}).update(zip(wave.ids.tolist(), copies, strict=True))

    def back_up(self) -> None:
        """Call it before a round that may be called off."""
        self._is_committed = False

    def commit(self) -> None:
        for key, rows in self._staged.items():
            self._kept.setdefault(key, {}).update(rows)
        self._staged = {}
        self._is_committed = True

    def roll_back(self) -> None:
        """Undo all since `back_up`."""
        self._staged = {}

    def kept(self) -> Kept:
        """What the clients have between rounds. These are not copies."""
        return self._kept

    def restore(self, kept: Kept) -> None:
        self._kept = self._copies(kept)

    def _load(self, wave: Wave, keys: Collection[str]) -> None:
        for key in keys:
            into = wave.views.parts[key]
            # The model has no initial value here: it is downloaded.
            initial = self.schema.initial.get(key)
            staged = self._staged.get(key, {})
            kept = self._kept.get(key, {})
            if staged or kept:
                for row, client in zip(into, wave.ids.tolist(), strict=True):
                    own = staged.get(client, kept.get(client))
                    if own is not None:
                        row.copy_(own)
                    elif initial is not None:
                        row.copy_(initial[0])
            elif initial is not None:
                into.copy_(initial)

    def _copies(self, kept: Kept) -> Kept:
        return {key: {client: self._copy(row) for client, row in rows.items()} for key, rows in kept.items()}

    def _copy(self, row: Tensor) -> Tensor:
        if self._device.type != "cpu" or row.nbytes < _LARGE:
            return row.to(self._device, copy=True)
        # NumPy asks for huge pages. With small ones, touching a new row costs several times the copy.
        return torch.from_numpy(np.empty(row.nbytes, np.uint8)).view(row.dtype).view(row.shape).copy_(row)


class ResidentStore(ClientStore):
    """For clients that are in the same wave in every round. Each wave has rows of its own, and stays there.

    Copies exist only on the host, and only after a resume or during a round that may be called off.
    """

    is_resident: ClassVar[bool] = True

    def __init__(self, layout: Layout, schema: ClientSchema, shape: WaveShape, waves: int) -> None:
        super().__init__(layout, schema, shape, torch.device("cpu"))
        self._rows += [WaveRows(layout, schema, shape, scratch=self._rows[0]) for _ in range(waves - 1)]
        self._in_rows: defaultdict[WaveRows, dict[str, Wave]] = defaultdict(dict)
        """The keys for which rows hold their clients' own values, and whose those are."""

    def rows_for(self, wave_index: int) -> WaveRows:
        return self._rows[wave_index]

    def load(self, wave: Wave) -> None:
        in_rows = self._in_rows[wave.rows]
        self._load(wave, [key for key in self.schema.kept if key not in in_rows])

    def keep(self, wave: Wave, keys: Collection[str]) -> None:
        for key in keys:
            # The first wave is whole. In lockstep, later ones lack the clients that have finished.
            self._in_rows[wave.rows].setdefault(key, wave)

    def back_up(self) -> None:
        self._kept = self._copies(self.kept())

    def commit(self) -> None:
        for in_rows in self._in_rows.values():
            for key in in_rows:
                self._kept.pop(key, None)

    def roll_back(self) -> None:
        self._in_rows.clear()

    def kept(self) -> Kept:
        kept = {key: dict(rows) for key, rows in self._kept.items()}
        for in_rows in self._in_rows.values():
            for key, wave in in_rows.items():
                kept.setdefault(key, {}).update(zip(wave.ids.tolist(), wave.views.parts[key], strict=True))
        return kept
