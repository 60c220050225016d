"""From flags or keywords, and a config, to what a sweep is asked to do."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedsim.errors import require
from fedsim.runs.folder import check_name
from fedsim.settings.layers import merge, without_no
from fedsim.settings.sources import Values, key_of, read_config
from fedsim.sweeps import grid
from fedsim.util.fields import convert, flag, positive, types_of


@dataclass(frozen=True)
class SweepSettings:
    """The flags that are about the sweep as a whole."""

    out: str | None = None
    """The folder that holds the runs' folders (default: runs/NAME)."""
    name: str = "sweep"
    """The sweep's name; a config's name stands in for it."""
    jobs: int | None = None
    """Runs at once, sharing the machine (default: one for each GPU, or else each core)."""
    pick: str | None = None
    """Pick the best value of these settings on the first seed, and run only that further: lr or lr,mu."""
    dry_run: bool = False
    """Check every run and show the plan, but train nothing."""
    quiet: bool = False
    """Print nothing but errors."""

    def __post_init__(self) -> None:
        positive(self, "jobs")
        check_name(self.name)

    @property
    def folder(self) -> Path:
        return Path(os.path.expanduser(self.out)) if self.out else Path("runs", self.name)


def read(values: Mapping[str, Any]) -> tuple[SweepSettings, list[grid.Point]]:
    """The sweep's own settings, and its runs. `values` may hold lists and algorithms' tables."""
    given = dict(values)
    require("resume" not in given, "a sweep needs no --resume: give the same command again")
    spec = _take(given, {"config": str}).get("config")
    config = {key_of(key): value for key, value in read_config(spec).items()} if spec else {}
    named = {"name": Path(spec).absolute().stem} if spec else {}
    kinds = types_of(SweepSettings)
    # A user's algorithm may have had a flag of this name before sweeps did.
    if grid.is_own_flag("pick", given.get("algo") or config.get("algo") or []):
        del kinds["pick"]
    from_config = _take(config, kinds)
    from_flags = _take(given, kinds)
    if "name" in from_flags:
        from_config.pop("out", None)
    settings = SweepSettings(**merge([named, from_config, from_flags]))
    return settings, grid.expand(grid.Source.read(given), grid.Source.read(config))


def _take(values: Values, kinds: dict[str, type]) -> Values:
    """Remove the values of these `kinds`, which take no lists, and return them."""
    taken = {}
    for name in list(values):
        items = values[name] if isinstance(values[name], list) and values[name] else [values[name]]
        key, value = without_no(name, items[0], kinds)
        if key not in kinds:
            continue
        if key == "pick" and all(isinstance(item, str) for item in items):
            value = ",".join(items)
        else:
            require(len(items) == 1, f"a sweep has one {flag(key)}")
        taken[key] = convert(key, kinds[key], value)
        del values[name]
    return taken
