"""`fedsim sweep`."""

import os
import shlex
from contextlib import suppress

from fedsim.cli import flags
from fedsim.cli.parser import read_lists, wants_help
from fedsim.errors import BadInput
from fedsim.sweeps.progress import tally
from fedsim.sweeps.request import SweepSettings
from fedsim.sweeps.sweep import Sweep, planned
from fedsim.util.terminal import complain, shows_bold

_USAGE = """usage: fedsim sweep [FLAGS]

Runs every combination of the values given. Each flag of `fedsim run` takes a list:

  fedsim sweep --algo localsgd overlap --tau 2 8 --seed 0 1 2 --overlap.alpha 0.4 0.6

Give the same command again to go on: finished runs are skipped and the others resumed.

  --config FILE            A TOML file with lists and [ALGO] tables, or a shipped config; flags win.
  --ALGO.FLAG VALUES       Values for one algorithm only."""
_AGAIN = "the same command goes on from here"


def main(argv: list[str]) -> int:
    if wants_help(argv):
        print(f"{_USAGE}\n{flags.describe(SweepSettings)}")
        return 0
    with planned(read_lists(argv)) as sweep:
        if sweep.settings.dry_run:
            return 0
        try:
            sweep.run()
        except KeyboardInterrupt:
            # A second Ctrl-C waits for no thread. Workers end with their parent, and checkpoints are whole.
            complain(f"interrupted; {_AGAIN}")
            os._exit(130)
    if sweep.was_stopped:
        complain(f"interrupted ({tally(sweep.entries)}); {_AGAIN}")
        return 130
    if not sweep.settings.quiet:
        _summarise(sweep)
    return 0 if sweep.has_succeeded else 1


def _summarise(sweep: Sweep) -> None:
    with suppress(OSError, BadInput):
        sweep.progress.say("\n" + sweep.results().to_text(shows_bold()).rstrip())
    started = [entry for entry in sweep.entries if entry.status != "new"]
    picks = ["--pick", ",".join(sweep.keys)] if sweep.keys else []
    command = shlex.join(["fedsim", "compare", str(sweep.settings.folder), *picks])
    sweep.progress.say(f"\n{tally(started)}. For curves and a report: {command}")
