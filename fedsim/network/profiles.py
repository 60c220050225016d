"""--profiles: a table of devices, with their speeds, their links and the times at which they are online."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fedsim.errors import BadInput, require
from fedsim.network.availability import Availability
from fedsim.util.names import choose, normalise_name

if TYPE_CHECKING:
    from fedsim.util.sheets import Sheet

_MEGABIT = 1e6 / 8
_FIGURES = {
    "step_time": ("step_time", 1.0),
    "speed": ("speed", 1.0),
    "up_mbps": ("up", _MEGABIT),
    "down_mbps": ("down", _MEGABIT),
    "latency_ms": ("latency", 1e-3),
}
"""Each column with the name of its figure, and its unit in seconds and bytes."""
_COLUMNS = ("client", *_FIGURES, "online_from", "online_until")

Window = tuple[float, float]


@dataclass(frozen=True)
class Profiles:
    """Client i is device i. With more clients than devices, they are taken again from the first."""

    figures: dict[str, np.ndarray] = field(default_factory=dict)
    """A value for each device; NaN where the flag applies."""
    windows: list[list[Window]] = field(default_factory=list)
    """Of each device, in order. One without any is always online."""
    digest: str = ""
    numbers: tuple[int, ...] = ()
    """The devices' names, if all are numbers."""

    def check_clients(self, clients: int) -> None:
        """A file that lists only some of these clients would give their figures to all the others."""
        if not self.numbers or max(self.numbers) > clients:
            return
        first = min(*self.numbers, 1)
        missing = sorted(set(range(first, max(self.numbers))) - set(self.numbers))
        if missing:
            raise BadInput(
                f"--profiles has a row for client {max(self.numbers)} and none for client {missing[0]}; give "
                "each client a row, with empty cells where the flags apply, or leave out the column `client`"
            )

    @property
    def has_windows(self) -> bool:
        return any(self.windows)

    def column(self, name: str, clients: int, usual: float) -> np.ndarray:
        values = np.resize(self.figures.get(name, np.nan), clients)
        return np.where(np.isnan(values), usual, values)

    def availability(self, clients: int, period: float | None) -> Availability:
        end = max(own[-1][1] for own in self.windows if own)
        period = period or end
        require(period >= end, f"--profiles has times up to {end:g}, beyond --availability-period {period:g}")
        windows = [self.windows[client % len(self.windows)] or [(0, period)] for client in range(clients)]
        start, until = np.concatenate(windows).T
        owners = np.repeat(np.arange(clients), list(map(len, windows)))
        return Availability(owners, start, until - start, period)


def read_profiles(path: str) -> Profiles:
    try:
        return _parse(Path(path), Path(path).read_bytes())
    except OSError as error:
        raise BadInput(f"--profiles: cannot read {path}: {error.strerror}") from error


@lru_cache(maxsize=4)
def _parse(path: Path, content: bytes) -> Profiles:
    # pyarrow takes a while to load, and most runs have no such file.
    from fedsim.util.sheets import NoHeader, read_sheet

    try:
        sheet = read_sheet(path, content, _is_header)
    except NoHeader:
        raise BadInput(f"{path} needs a header with some of the columns {', '.join(_COLUMNS)}") from None
    places = _places(path, sheet.header)
    require(len(sheet.lines), f"{path} has no rows under its header")
    values = _numbers(sheet, places)
    rows_of = _rows_of_devices(sheet, places)
    devices = [rows_of[name] for name in _in_order(list(rows_of))]
    windows = _windows(sheet, values, devices)
    figures = {
        name: unit * _one_for_each(sheet, column, values[column], devices)
        for column, (name, unit) in _FIGURES.items()
    }
    meaning = repr(([each.tolist() for each in figures.values()], windows))
    digest = hashlib.sha256(meaning.encode()).hexdigest()
    return Profiles(figures, windows, digest, tuple(map(int, rows_of)) if _are_numbers(rows_of) else ())


def _numbers(sheet: Sheet, places: dict[str, int]) -> dict[str, np.ndarray]:
    """Every column but the client's. An empty cell is NaN, as is all of a column that the file lacks."""
    from fedsim.util.numbers import read_numbers

    given = {name: index for name, index in places.items() if name != "client"}
    numbers = read_numbers(sheet, given.values())
    columns = {name: np.full(len(sheet.lines), np.nan) for name in _COLUMNS[1:]}
    for name, index in given.items():
        values, is_text = numbers[index]
        may_be_zero = name in ("latency_ms", "online_from")
        too_low = values < 0 if may_be_zero else values <= 0
        is_bad = is_text | too_low | np.isinf(values)
        if is_bad.any():
            row = int(is_bad.argmax())
            raise BadInput(
                f"{sheet.place(row)}: {name} must be a number {'from' if may_be_zero else 'above'} 0, "
                f"not {sheet.columns[index][row].as_py()!r}"
            )
        columns[name] = values
    return columns


def _rows_of_devices(sheet: Sheet, places: dict[str, int]) -> dict[str, list[int]]:
    """Under each device's name. Without a column `client`, each row is a device."""
    if "client" not in places:
        return {str(row): [row] for row in range(len(sheet.lines))}
    rows_of = defaultdict(list)
    for row, name in enumerate(sheet.columns[places["client"]].to_pylist()):
        require(name, f"{sheet.place(row)}: the client is missing")
        rows_of[name].append(row)
    return rows_of


def _one_for_each(sheet: Sheet, column: str, values: np.ndarray, devices: list[list[int]]) -> np.ndarray:
    """Each device's figure, which any of its rows may state."""
    figures = []
    for rows in devices:
        # NaN sorts last.
        stated = np.unique(values[rows])
        require(
            np.isfinite(stated).sum() <= 1,
            f"{sheet.place(rows[0])}: this client has another {column} in a later row",
        )
        figures.append(stated[0])
    return np.array(figures)


def _windows(sheet: Sheet, values: dict[str, np.ndarray], devices: list[list[int]]) -> list[list[Window]]:
    start = values["online_from"]
    until = values["online_until"]
    is_window = start < until
    is_bad = ~is_window & ~(np.isnan(start) & np.isnan(until))
    if is_bad.any():
        place = sheet.place(int(is_bad.argmax()))
        raise BadInput(f"{place}: online_from and online_until go together, the earlier first")
    return [_merged([(start[row], until[row]) for row in rows if is_window[row]]) for rows in devices]


def _is_header(names: list[str]) -> bool:
    return not {_plain(name) for name in names}.isdisjoint(map(normalise_name, _COLUMNS))


def _plain(heading: str) -> str:
    return normalise_name(heading.replace(" ", ""))


def _places(path: Path, header: list[str]) -> dict[str, int]:
    """A misspelt column must not pass for a remark, so every heading has to be known."""
    places: dict[str, int] = {}
    for index, heading in enumerate(header):
        if heading:
            try:
                name = choose("column", heading.replace(" ", "_"), _COLUMNS)
            except BadInput as error:
                raise BadInput(f"{path}: {error}") from None
            require(name not in places, f"{path} has two columns {name}")
            places[name] = index
    require(places.keys() - {"client"}, f"{path} needs some of the columns {', '.join(_COLUMNS[1:])}")
    return places


def _in_order(names: list[str]) -> list[str]:
    """Numbers by their value, and other names as they first appear."""
    return sorted(names, key=int) if _are_numbers(names) else names


def _are_numbers(names: Iterable[str]) -> bool:
    return all(name.isdecimal() for name in names)


def _merged(windows: list[Window]) -> list[Window]:
    merged: list[Window] = []
    for start, until in sorted(windows):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], float(until)))
        else:
            merged.append((float(start), float(until)))
    return merged
