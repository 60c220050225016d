"""From lists of values, in flags or a config, to the settings of each run."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby, product
from pathlib import Path
from typing import Any

from fedsim.comparisons.names import as_stored
from fedsim.errors import BadInput, require
from fedsim.identity.code import Code
from fedsim.settings import algorithms, tasks
from fedsim.settings.layers import merge, without_no
from fedsim.settings.run import DEFAULT_ALGORITHM, TYPES, RunSettings, resolve
from fedsim.settings.sources import SWITCHES, Values, key_of, spell_out
from fedsim.util import usercode
from fedsim.util.fields import CliText, flag, types_of
from fedsim.util.names import normalise_name

MAX_RUNS = 10_000
Lists = dict[str, list[Any]]
Algo = str | type
_WITH_COMMAS = ("network", "group_network", "label", "ignore_columns", "lora_targets", "class_weights")
"""One value of these may hold a comma."""


@dataclass(frozen=True, eq=False)
class Point:
    """One run of a sweep."""

    given: Values
    """Its one value from each list."""
    settings: RunSettings
    swept: Values
    """Its values of the settings that have several."""

    @property
    def label(self) -> str:
        return _label(self.settings.label, self.swept)

    @property
    def identity(self) -> Values:
        """Its settings, with a user's objects as themselves: two functions or data sets may share a name."""
        return self.settings.flat() | {key: id(value) for key, value in self.given.items() if callable(value)}


@dataclass(frozen=True)
class Source:
    """The command line, or a config."""

    general: Lists
    tables: dict[str, Lists]
    """The values that are for one algorithm, under its name."""

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> "Source":
        """`ALGO.flag` on the command line stands for a table in a file."""
        general: Values = {}
        tables: dict[str, Values] = {}
        for name, value in values.items():
            owner, _, key = name.rpartition(".")
            if isinstance(value, dict):
                tables.setdefault(normalise_name(name), {}).update(value)
            elif owner:
                tables.setdefault(normalise_name(owner), {})[key] = value
            else:
                general[key] = value
        for name, table in tables.items():
            require("algo" not in table, f"the values for {name} cannot choose an algorithm")
        return cls(_lists(general), {name: _lists(table) for name, table in tables.items()})

    def check_tables(self, algos: list[Algo]) -> None:
        names = {name for algo in algos for name in _names(algo)}
        for name in self.tables:
            require(
                name in names,
                f"there are values for {name}, which is not among the sweep's algorithms; add it to --algo",
            )

    def layers(self, algo: Algo, of_any_algorithm: dict[str, Any]) -> list[Lists]:
        """What applies to `algo`, the weaker first. The other algorithms' own flags are left out."""
        own = _own_flags(algo)
        names = _names(algo)
        kinds = TYPES | of_any_algorithm | own
        general = {
            key: values
            for key, values in _without_no(self.general, kinds).items()
            if key in own or key not in of_any_algorithm
        }
        tables = [_without_no(table, kinds) for name, table in self.tables.items() if name in names]
        return [general, *tables]


def expand(flags: Source, config: Source) -> list[Point]:
    """Every combination, checked, with all of one seed before any of the next."""
    in_config = config.general.get("algo", [])
    algos = flags.general.get("algo") or in_config or [DEFAULT_ALGORITHM]
    for algo in [*algos, *in_config]:
        require(isinstance(algo, str | type), "--algo takes names, files or classes")
    config.check_tables([*algos, *in_config])
    flags.check_tables(algos)
    known_to_config = _own_flags(*algos, *in_config)
    known_to_flags = _own_flags(*algos)
    grids = [
        merge([*config.layers(algo, known_to_config), *flags.layers(algo, known_to_flags), {"algo": [algo]}])
        for algo in algos
    ]
    count = sum(math.prod(map(len, grid.values())) for grid in grids)
    require(count <= MAX_RUNS, f"these lists make {count:,} runs, and a sweep is limited to {MAX_RUNS:,}")
    points: dict[frozenset[Any], Point] = {}
    for grid in grids:
        for point in _points(grid):
            # Two spellings of one value, such as 0.1 and 1e-1, make one run.
            points.setdefault(frozenset(point.identity.items()), point)
    return sorted(_with_code(list(points.values())), key=lambda point: point.settings.rounds.seed)


def is_own_flag(key: str, algos: Any) -> bool:
    """Whether any of these algorithms, as a command line, a config or a call lists them, has this flag."""
    listed = _items("algo", algos if isinstance(algos, list) else [algos])
    return any(key in _own_flags(algo) for algo in listed if isinstance(algo, str | type))


def _points(grid: Lists) -> Iterator[Point]:
    swept = [key for key, values in grid.items() if len(values) > 1]
    # A label ends with the seed.
    swept.sort(key=lambda key: key == "seed")
    task_flags = {spec: tasks.own_flags(spec).keys() for spec in grid.get("task", [None])}
    for values in product(*grid.values()):
        chosen = dict(zip(grid, values, strict=True))
        # A task's own flag goes only to the tasks that have it.
        others = set().union(*task_flags.values()) - task_flags[chosen.get("task")]
        chosen = {key: value for key, value in chosen.items() if key not in others}
        varied = [key for key in swept if key in chosen]
        given = {key: value for key, value in chosen.items() if value is not None}
        try:
            settings = resolve(given)
        except BadInput as error:
            label = _label(_text(given["algo"]), {key: chosen[key] for key in varied})
            raise BadInput(f"{label}: {error}") from error
        flat = settings.flat()
        yield Point(given, settings, {key: flat.get(key, chosen[key]) for key in varied})


def _with_code(points: list[Point]) -> Iterator[Point]:
    """The points with the user's code, which is read once for all that share it."""
    codes: dict[tuple[Any, ...], Code] = {}
    for point in points:
        settings = point.settings
        places = tuple(settings.sources.items())
        if places not in codes:
            codes[places] = settings.with_code().code
        yield replace(point, settings=replace(settings, code=codes[places]))


def _label(algo: str, swept: Values) -> str:
    """Such as `overlap tau=8 seed=1`. A file goes by its name alone."""
    return " ".join([algo, *(f"{key}={_text(value)}" for key, value in swept.items())])


def _text(value: Any) -> str:
    return Path(as_stored(value)).name.removeprefix("__main__:")


def _lists(values: Mapping[str, Any]) -> Lists:
    """The values of each setting as a list, under the setting's full name."""
    lists: Lists = {}
    for name, value in values.items():
        items = _items(key_of(name), value if isinstance(value, list) else [value])
        require(items, f"the list for {flag(name)} is empty")
        require(len(items) == 1 or key_of(name) not in SWITCHES, f"{flag(name)} takes one value")
        spelled = [spell_out({name: item}) for item in items]
        for key in spelled[0]:
            require(key not in lists, f"{flag(key)} is given twice, once as {flag(name)}")
            require(key not in ("resume", "config"), f"a sweep takes no {flag(key)} here")
            lists[key] = [_or_none(key, each[key]) for each in spelled]
    return lists


def _items(key: str, values: list[Any]) -> list[Any]:
    """A schedule is made of several numbers. In most other flags, a typed comma separates values."""
    items: list[Any] = []
    if key == "schedule":
        for are_numbers, group in groupby(values, _is_number):
            neighbours = list(group)
            items += [neighbours] if are_numbers else neighbours
        return items
    for value in values:
        if isinstance(value, CliText) and key not in _WITH_COMMAS:
            items += [CliText(part) for part in value.split(",") if part]
        else:
            items.append(value)
    return items


def _is_number(value: Any) -> bool:
    return bool(re.fullmatch(r"[\d.][\d.e+-]*", str(value)))


def _or_none(key: str, value: Any) -> Any:
    """Neither TOML nor a shell has another way to put "not given" in a list."""
    return None if key in TYPES and str(value).lower() == "none" else value


def _without_no(lists: Lists, kinds: Mapping[str, Any]) -> Lists:
    plain: Lists = {}
    for name, values in lists.items():
        pairs = [without_no(name, value, kinds) for value in values]
        key = pairs[0][0]
        plain[key] = [value for _, value in pairs]
    return plain


def _own_flags(*algos: Algo) -> dict[str, Any]:
    return {key: kind for algo in algos for key, kind in types_of(algorithms.find(algo)[1]).items()}


def _names(algo: Algo) -> set[str]:
    """A user's algorithm goes by its class or by its file."""
    place, _, name = usercode.describe(algorithms.find(algo)[0]).rpartition(":")
    return {normalise_name(name), normalise_name(Path(place).stem)}
