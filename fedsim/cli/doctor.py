"""`fedsim doctor`."""

import atexit
import multiprocessing
import os
import signal
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

import psutil

from fedsim.cli.parser import read_options, wants_help
from fedsim.doctor import surroundings
from fedsim.doctor.advice import Finding
from fedsim.doctor.checks import SLOW_CHECK, Doctor
from fedsim.errors import require
from fedsim.process.heartbeat import handling_signals

_DEFAULT_TIMEOUT = 20
_USAGE = f"""usage: fedsim doctor [--timeout SECONDS]

Check this machine's GPUs and the links between them, and train a few rounds against the CPU's answer.
Each failure comes with a way out. The exit status is 1 if any check fails.

  --timeout SECONDS   When a check counts as hung ({_DEFAULT_TIMEOUT}).
                      torch's import and training get {SLOW_CHECK}x."""
_LONGEST_TIMEOUT = 3600
_INDENT = " " * 8
_WIDTH = 108


def main(argv: list[str]) -> int:
    if wants_help(argv):
        print(_USAGE)
        return 0
    arguments, given = read_options(argv, {"timeout": float})
    require(not arguments, f"fedsim doctor takes only --timeout, not {' '.join(arguments)}")
    seconds = given.get("timeout", _DEFAULT_TIMEOUT)
    require(0 < seconds <= _LONGEST_TIMEOUT, f"--timeout must be above 0 and at most {_LONGEST_TIMEOUT}")

    findings = []

    def report(finding: Finding) -> None:
        findings.append(finding)
        _print(render(finding))

    _print("\n".join(surroundings.describe()) + "\n")
    # SIGTERM, like Ctrl-C, then ends the children and removes their files.
    with handling_signals(signal.default_int_handler):
        Doctor(seconds, report).examine()
    failures = sum(finding.verdict == "FAILED" for finding in findings)
    _print(f"\n{failures} of {len(findings)} checks failed." if failures else "\nNo check failed.")
    torch_is_stuck = findings[0].verdict == "FAILED"
    if torch_is_stuck or multiprocessing.active_children():
        atexit.register(_abandon_children)
    return 1 if failures else 0


def render(finding: Finding) -> str:
    lines = [f"{finding.verdict:<8}{finding.summary}"]
    # Evidence is not wrapped, so that an error can be searched for as it stands.
    lines += [_INDENT + line for text in finding.evidence for line in text.splitlines() if line.strip()]
    if finding.way_out:
        text = f"Way out: {finding.way_out}"
        lines += textwrap.wrap(
            text, _WIDTH, initial_indent=_INDENT, subsequent_indent=_INDENT, break_on_hyphens=False
        )
    return "\n".join(lines)


def _print(text: str) -> None:
    """The text is meant for a public bug report, so the user's home folder goes unnamed."""
    home = os.path.expanduser("~")
    print(text.replace(f"{home}/", "~/") if Path(home).name else text, flush=True)


def _abandon_children() -> None:
    """Python would wait for them as it exits, and one that is stuck inside a driver never ends."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    sys.stdout.flush()
    os._exit(1)
