"""`fedsim sweep`."""

import os
import sys
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from shlex import quote

from fedsim.cli import compare, flags
from fedsim.complaints import complain
from fedsim.errors import BadInput, require
from fedsim.fields import convert, flag, positive, types_of
from fedsim.results.folder import RunFolder, check_name
from fedsim.results.run import Run
from fedsim.runtime.launch import stopped_by_signals
from fedsim.settings.sources import Values, key_of, read_config, split_flags
from fedsim.sweep import grid, plan, pool
from fedsim.sweep.plan import Entry

_USAGE = """usage: fedsim sweep [FLAGS]

Runs every combination of the values given. Each flag of `fedsim run` takes a list:

  fedsim sweep --algo localsgd overlap --tau 2 8 --seed 0 1 2 --overlap.alpha 0.4 0.6

Give the same command again to go on: finished runs are skipped and the others resumed.

  --config FILE            A TOML file with lists and [ALGO] tables, or a shipped config; flags win.
  --ALGO.FLAG VALUES       Values for one algorithm only."""
_AGAIN = "the same command goes on from here"


@dataclass(frozen=True)
class SweepSettings:
    out: str | None = None
    """The folder that holds the runs' folders (default: runs/NAME)."""
    name: str = "sweep"
    """The sweep's name; a config's name stands in for it."""
    jobs: int | None = None
    """Runs at once, sharing the machine (default: one for each GPU, or else each core)."""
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

    def say(self, text: str) -> None:
        if not self.quiet:
            with suppress(OSError):  # a closed pipe, as after `| head`, must not end the training
                print(text, flush=True)


def main(argv: list[str]) -> int:
    given: Values = {key: words or [True] for key, words in split_flags(argv).items()}
    if given.keys() & {"h", "help"}:
        print(f"{_USAGE}\n{flags.describe(SweepSettings)}")
        return 0
    settings, points = _read(given)
    entries = plan.locate(points, settings.folder)
    due = [entry for entry in entries if entry.due]
    _show_plan(settings, entries)
    if due:
        findings = plan.try_all([entry.point for entry in due])
        jobs = min(settings.jobs or pool.side_by_side(points, findings), len(points))
        settings.say(f"Checked. {len(due)} to run, {min(jobs, len(due))} at a time.")
    if settings.dry_run:
        return 0
    if due:
        with stopped_by_signals() as stop:
            ended = _run(settings, due, jobs, stop)
        entries = [ended.get(entry.folder, entry) for entry in entries]
        if stop.is_set() and any(entry.due for entry in entries):
            complain(f"interrupted ({_tally(entries)}); {_AGAIN}")
            return 130
    _summarise(settings, entries)
    return int(any(entry.status != "done" for entry in entries))


def _read(given: Values) -> tuple[SweepSettings, list[grid.Point]]:
    require("resume" not in given, "a sweep needs no --resume: give the same command again")
    spec = _take(given, {"config": str}).get("config")
    config = {key_of(key): value for key, value in read_config(spec).items()} if spec else {}
    named: Values = {"name": Path(spec).absolute().stem} if spec else {}
    own = types_of(SweepSettings)
    from_config, from_flags = _take(config, own), _take(given, own)
    if "name" in from_flags:
        from_config.pop("out", None)
    settings = SweepSettings(**(named | from_config | from_flags))
    return settings, grid.expand(grid.Source.read(given), grid.Source.read(config))


def _take(values: Values, kinds: dict[str, type]) -> Values:
    """Remove the values that are about the sweep as a whole, and return them."""
    taken = {}
    for name in [name for name in values if name in kinds or kinds.get(name.removeprefix("no_")) is bool]:
        key, value = name.removeprefix("no_"), values.pop(name)
        first, *others = value if value and isinstance(value, list) else [value]
        require(not others, f"a sweep has one {flag(key)}")
        taken[key] = convert(key, kinds[key], first) if key == name else not convert(key, bool, first)
    return taken


def _show_plan(settings: SweepSettings, entries: list[Entry]) -> None:
    settings.say(f"The plan for {settings.folder} ({_tally(entries)}):")
    width = max(len(entry.folder.name) for entry in entries)
    for entry in entries:
        action = "run" if entry.status == "new" else f"{'resume' if entry.due else 'skip'} ({entry.status})"
        settings.say(f"  {entry.folder.name:<{width}}  {action}")


def _run(settings: SweepSettings, due: list[Entry], jobs: int, stop: threading.Event) -> dict[Path, Entry]:
    ended: dict[Path, Entry] = {}
    try:
        for entry in pool.run_all(due, jobs, stop):
            ended[entry.folder] = entry
            head = f"[{len(ended)}/{len(due)}] {entry.point.label}:"
            if entry.status == "done":
                last = {key: column[-1] for key, column in Run(entry.folder).columns().items()}
                settings.say(f"{head} test accuracy {last['test_acc']:.2f}% in {last['wall_s']:,.1f} s")
            elif entry.status != "interrupted":
                print(head, "failed: " * (entry.status == "failed") + entry.message, file=sys.stderr)
    except KeyboardInterrupt:
        # A second Ctrl-C does not wait for threads. Workers end with their parent, and checkpoints are whole.
        complain(f"interrupted; {_AGAIN}")
        os._exit(130)
    return ended


def _summarise(settings: SweepSettings, entries: list[Entry]) -> None:
    folders = [str(entry.folder.absolute()) for entry in entries if RunFolder(entry.folder).is_run()]
    if folders and not settings.quiet:
        settings.say("")
        with suppress(OSError, BadInput):
            compare.main([*folders, "--no-plot"])
    settings.say(
        f"\n{_tally(entries)}. For curves and a report: fedsim compare {quote(str(settings.folder))}"
    )


def _tally(entries: list[Entry]) -> str:
    counts = Counter(entry.status for entry in entries)
    return ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
