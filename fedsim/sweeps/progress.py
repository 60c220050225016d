"""What a sweep says: its plan, and a line as each run ends."""

import math
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedsim.runs.run import Run
from fedsim.sweeps.folder import Entry
from fedsim.util.terminal import discard_output


@dataclass(frozen=True)
class Progress:
    """Prints, unless it is `quiet`. Errors are always printed."""

    quiet: bool

    def say(self, text: str) -> None:
        if self.quiet:
            return
        try:
            print(text, flush=True)
        except OSError:  # a closed pipe or terminal must not cost the runs under way
            discard_output()

    def show_plan(self, folder: Path, entries: list[Entry], due: list[Entry]) -> None:
        """Runs that wait for a pick are only counted."""
        first = {entry.point for entry in due}
        certain = [entry for entry in entries if entry.point in first or not entry.due]
        width = max(len(entry.folder.name) for entry in certain)
        lines = [f"The plan for {folder} ({tally(certain)}):"]
        lines += [f"  {entry.folder.name:<{width}}  {_action(entry)}" for entry in certain]
        if due and len(certain) < len(entries):
            lines.append("  (other seeds run only at picked values)")
        self.say("\n".join(lines))

    def show_end(self, entry: Entry, number: int, total: int) -> None:
        """A run that was interrupted is only counted."""
        head = f"[{number}/{total}] {entry.point.label}:"
        if entry.status == "done":
            run = Run(entry.folder)
            last = {key: column[-1] for key, column in run.columns().items()}
            # Under a personalised algorithm, the global model may be one that nobody uses.
            scope = "personal" if "personal_loss" in last else "test"
            headline = f"{scope}_{run.scoring.goal}"
            score = run.scoring.phrase(headline, last.get(headline, math.nan))
            self.say(f"{head} {score} in {last['wall_s']:,.1f} s")
        elif entry.status != "interrupted":
            cause = f"failed: {entry.message}" if entry.status == "failed" else entry.message
            with suppress(OSError):
                print(head, cause, file=sys.stderr)


def tally(entries: list[Entry]) -> str:
    """Such as `1 diverged, 5 done`."""
    counts = Counter(entry.status for entry in entries)
    return ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))


def _action(entry: Entry) -> str:
    if entry.outdated:
        return f"run ({entry.outdated.name} is not known to have this code, these files and these samples)"
    if entry.status == "new":
        return "run"
    if entry.status == "running":
        return "wait (running in another process)"
    return f"resume ({entry.status})" if entry.due else f"skip ({entry.status})"
