"""`fedsim check`."""

import textwrap
from contextlib import closing
from typing import TYPE_CHECKING

from fedsim.check.clients import CLIENTS, with_clients
from fedsim.cli.parser import read_flags
from fedsim.errors import require
from fedsim.launch.launch import scratch_folder
from fedsim.process import children
from fedsim.settings.run import TYPES, resolve
from fedsim.settings.sources import spell_out
from fedsim.util.fields import flag

if TYPE_CHECKING:
    from fedsim.check.contract import Verdict

_OPEN = ("optimizer", "lr", "momentum", "nesterov", "weight_decay", "keep_momentum", "weighting", "seed")
"""The check chooses every other setting."""
_FIXED = {*TYPES, "config", "resume"} - set(_OPEN)
_TAKES = f"the algorithm's own flags, and {', '.join(map(flag, _OPEN))}"
_USAGE = f"""usage: fedsim check ALGO [FLAGS]

Test an algorithm on a small generated problem: it learns; 1 worker = several; waves = all at once;
tuned engine = plain engine; simulator = fedsim.optim; resumed = uninterrupted, bit for bit.
The exit status is 1 if any of these fails.

  ALGO     A name from `fedsim list`, file.py, file.py:Class or package.module:Class.
{textwrap.fill(f"  FLAGS    Any of {_TAKES}.", 108, subsequent_indent=" " * 11, break_on_hyphens=False)}"""


def main(argv: list[str]) -> int:
    if argv and not argv[0].startswith("-"):
        argv = ["--algo", *argv]
    given = spell_out(read_flags(argv))
    if given.keys() & {"h", "help"}:
        print(_USAGE)
        return 0
    require("algo" in given, "name the algorithm to check, as in: fedsim check my.py:MyAlgo")
    for key in given:
        require(key.removeprefix("no_") not in _FIXED, f"check chooses {flag(key)} itself; it takes {_TAKES}")
    label = resolve(with_clients(given)).label
    # A torch optimizer imports this, and each rank would otherwise spend seconds on it.
    children.warm_up("torch._dynamo")
    # These import torch, which --help and a refused flag do without.
    from fedsim.check.contract import Contract
    from fedsim.check.ranks import Ranks

    broken = False
    with scratch_folder() as scratch, closing(Ranks(CLIENTS)) as ranks:
        for verdict in Contract(given, scratch, ranks).verdicts():
            _show(verdict)
            if verdict.fault:
                broken = True
    print(f"{label} {'breaks' if broken else 'keeps'} the contract.")
    return 1 if broken else 0


def _show(verdict: "Verdict") -> None:
    if verdict.fault:
        print(f"FAILED  {verdict.promise}", flush=True)
    elif verdict.exemption:
        print(f"-       {verdict.promise}: does not apply", flush=True)
    else:
        print(f"ok      {verdict.promise}", flush=True)
    for line in (verdict.fault or verdict.exemption or "").splitlines():
        print(textwrap.fill(line, 108, initial_indent=" " * 8, subsequent_indent=" " * 8))
