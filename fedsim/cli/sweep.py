"""`fedsim sweep`."""

import math
import os
import shlex
import signal
import sys
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedsim.cli import compare, flags
from fedsim.cli.parser import read_lists, wants_help
from fedsim.errors import BadInput, require
from fedsim.launch.launch import stopped_by_signals
from fedsim.process.heartbeat import handling_signals
from fedsim.runs.folder import RunFolder, check_name
from fedsim.runs.run import Run
from fedsim.settings.layers import merge, without_no
from fedsim.settings.sources import Values, key_of, read_config
from fedsim.sweeps import grid, picking, pool, preflight
from fedsim.sweeps.folder import Entry, SweepFolder
from fedsim.util import pinning
from fedsim.util.fields import convert, flag, positive, types_of
from fedsim.util.terminal import complain, discard_output

_USAGE = """usage: fedsim sweep [FLAGS]

Runs every combination of the values given. Each flag of `fedsim run` takes a list:

  fedsim sweep --algo localsgd overlap --tau 2 8 --seed 0 1 2 --overlap.alpha 0.4 0.6

Give the same command again to go on: finished runs are skipped and the others resumed.

  --config FILE            A TOML file with lists and [ALGO] tables, or a shipped config; flags win.
  --ALGO.FLAG VALUES       Values for one algorithm only."""
_AGAIN = "the same command goes on from here"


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
    """Run only the best value of these settings beyond the first seed: lr or lr,mu."""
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
        if self.quiet:
            return
        try:
            print(text, flush=True)
        except OSError:  # a closed pipe or terminal must not cost the runs under way
            discard_output()


def main(argv: list[str]) -> int:
    if wants_help(argv):
        print(f"{_USAGE}\n{flags.describe(SweepSettings)}")
        return 0
    settings, points = read(argv)
    texts = {path: text for point in points for path, text in point.settings.code.texts.items()}
    # The last run gets the code that the first got, whatever the user edits meanwhile.
    with pinning.pinned(texts):
        return _sweep(settings, points)


def read(argv: list[str]) -> tuple[SweepSettings, list[grid.Point]]:
    """The sweep's own settings, and its runs."""
    given = read_lists(argv)
    require("resume" not in given, "a sweep needs no --resume: give the same command again")
    spec = _take(given, {"config": str}).get("config")
    config = {key_of(key): value for key, value in read_config(spec).items()} if spec else {}
    named = {"name": Path(spec).absolute().stem} if spec else {}
    from_config = _take(config, types_of(SweepSettings))
    from_flags = _take(given, types_of(SweepSettings))
    if "name" in from_flags:
        from_config.pop("out", None)
    settings = SweepSettings(**merge([named, from_config, from_flags]))
    return settings, grid.expand(grid.Source.read(given), grid.Source.read(config))


def _take(values: Values, kinds: dict[str, type]) -> Values:
    """Remove the values of these `kinds`, which take no lists, and return them."""
    taken = {}
    for name in list(values):
        items = values[name] if values[name] and isinstance(values[name], list) else [values[name]]
        key, value = without_no(name, items[0], kinds)
        if key in kinds:
            if key == "pick" and all(isinstance(item, str) for item in items):
                value = ",".join(items)
            else:
                require(len(items) == 1, f"a sweep has one {flag(key)}")
            taken[key] = convert(key, kinds[key], value)
            del values[name]
    return taken


def _sweep(settings: SweepSettings, points: list[grid.Point]) -> int:
    folder = SweepFolder(settings.folder)
    keys = picking.keys_to_pick(settings.pick, points) if settings.pick else []
    # There is no work to keep yet, but scratch folders must still go.
    with handling_signals(signal.default_int_handler):
        entries = folder.plan(points)
        due = [entry for entry in (picking.trials(entries) if keys else entries) if entry.due]
        _show_plan(settings, entries, due)
        wanted = picking.picked(entries, keys) if keys and not due else entries
        unchecked = [entry.point for entry in wanted if entry.due]
        preflights = preflight.try_all(unchecked) if unchecked else []
    jobs = min(settings.jobs or pool.side_by_side(points, preflights), len(points))
    if due:
        settings.say(f"Checked. {len(due)} to run, {min(jobs, len(due))} at a time.")
    if settings.dry_run:
        return 0
    with stopped_by_signals() as stop:
        ended = _run(settings, folder, due, jobs, stop)
        wanted = entries = [ended.get(entry.point, entry) for entry in entries]
        # If a picked value diverges at a later seed, the next best takes its place.
        while keys and not stop.is_set():
            wanted = picking.picked(entries, keys)
            due = [entry for entry in wanted if entry.due and entry.point not in ended]
            if not due:
                break
            settings.say(f"Picked {', '.join(keys)}. {len(due)} to run at the picked values.")
            ended |= _run(settings, folder, due, jobs, stop)
            wanted = entries = [ended.get(entry.point, entry) for entry in entries]
    if stop.is_set() and any(entry.due for entry in wanted):
        complain(f"interrupted ({_tally(entries)}); {_AGAIN}")
        return 130
    entries = [entry for entry in entries if entry.status != "new"]
    _summarise(settings, entries, keys)
    has_failed = any(entry.status == "failed" for entry in entries)
    return 0 if all(entry.status == "done" for entry in wanted) and not has_failed else 1


def _show_plan(settings: SweepSettings, entries: list[Entry], due: list[Entry]) -> None:
    """Runs that wait for a pick are only counted."""
    settings.say(f"The plan for {settings.folder} ({_tally(entries)}):")
    first = {entry.point for entry in due}
    certain = [entry for entry in entries if entry.point in first or not entry.due]
    width = max(len(entry.folder.name) for entry in certain)
    for entry in certain:
        settings.say(f"  {entry.folder.name:<{width}}  {_action(entry)}")
    if len(certain) < len(entries):
        settings.say(f"  and of {len(entries) - len(certain)} with further seeds, those at the picked values")


def _action(entry: Entry) -> str:
    if entry.outdated:
        return f"run ({entry.outdated.name} is not known to have this code and these samples)"
    if entry.status == "new":
        return "run"
    if entry.status == "running":
        return "wait (running in another process)"
    return f"resume ({entry.status})" if entry.due else f"skip ({entry.status})"


def _run(
    settings: SweepSettings, folder: SweepFolder, due: list[Entry], jobs: int, stop: threading.Event
) -> dict[grid.Point, Entry]:
    ended: dict[grid.Point, Entry] = {}
    try:
        for entry in pool.Pool(folder, due, stop).run(jobs):
            ended[entry.point] = entry
            _report(settings, f"[{len(ended)}/{len(due)}] {entry.point.label}:", entry)
    except KeyboardInterrupt:
        # A second Ctrl-C does not wait for threads. Workers end with their parent, and checkpoints are whole.
        complain(f"interrupted; {_AGAIN}")
        os._exit(130)
    return ended


def _report(settings: SweepSettings, head: str, entry: Entry) -> None:
    """A line for a run that has ended. One that was interrupted is only counted."""
    if entry.status == "done":
        run = Run(entry.folder)
        last = {key: column[-1] for key, column in run.columns().items()}
        # Under a personalised algorithm, the global model may be one that nobody uses.
        scope = "personal" if "personal_loss" in last else "test"
        headline = f"{scope}_{run.scoring.goal}"
        score = run.scoring.phrase(headline, last.get(headline, math.nan))
        settings.say(f"{head} {score} in {last['wall_s']:,.1f} s")
    elif entry.status != "interrupted":
        cause = f"failed: {entry.message}" if entry.status == "failed" else entry.message
        with suppress(OSError):
            print(head, cause, file=sys.stderr)


def _summarise(settings: SweepSettings, entries: list[Entry], keys: list[str]) -> None:
    picks = ["--pick", ",".join(keys)] if keys else []
    folders = [str(entry.folder.absolute()) for entry in entries if RunFolder(entry.folder).is_run()]
    if folders and not settings.quiet:
        settings.say("")
        with suppress(OSError, BadInput):
            compare.main([*folders, *picks, "--no-plot"])
    command = shlex.join(["fedsim", "compare", str(settings.folder), *picks])
    settings.say(f"\n{_tally(entries)}. For curves and a report: {command}")


def _tally(entries: list[Entry]) -> str:
    counts = Counter(entry.status for entry in entries)
    return ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
