"""The values that an algorithm puts in `server.log`, on their way to metrics.csv."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from fedsim.errors import require
from fedsim.runs.log import COLUMNS, EXTRAS

_PREFIXES = ("train_", "test_", "val_", "personal_", "swa_", "client_")


class Logged:
    """Holds each value in a tensor that never moves, so a replayed `update` logs too."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._values: dict[str, Tensor] = {}

    def tensors(self) -> dict[str, Tensor]:
        return {f"server.log[{name!r}]": value for name, value in self._values.items()}

    def write(self, values: Mapping[str, Tensor | float]) -> None:
        for name, value in values.items():
            if name not in self._values:
                require_column_name(name)
                require(
                    name not in (*COLUMNS, *EXTRAS) and not name.startswith(_PREFIXES),
                    f"server.log[{name!r}] has a name like one of fedsim's own columns; choose another",
                )
                self._values[name] = torch.empty((), dtype=torch.float64, device=self._device)
            if isinstance(value, Tensor):
                require(value.numel() == 1, f"server.log[{name!r}] takes one number, not {list(value.shape)}")
                self._values[name].copy_(value.reshape(()))
            else:
                self._values[name].fill_(value)

    def clear(self) -> None:
        for value in self._values.values():
            value.fill_(math.nan)

    def read(self) -> dict[str, float]:
        """What has been logged since `clear`. It makes the host wait for the device."""
        numbers = {name: value.item() for name, value in self._values.items()}
        return {name: number for name, number in numbers.items() if not math.isnan(number)}


def require_column_name(name: object) -> None:
    require(
        isinstance(name, str) and name.isidentifier(),
        f"cannot log {name!r}: a column's name has only letters, digits and _",
    )
