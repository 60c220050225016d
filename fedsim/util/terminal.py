"""How an error reaches the terminal, and what happens when nobody reads the output."""

import errno
import os
import sys
from contextlib import suppress
from typing import TextIO


def complain(message: str) -> None:
    """Under torchrun every rank knows of an error, and one on each machine tells it."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("LOCAL_RANK") == "0":
        try:
            print(f"fedsim: {message}", file=sys.stderr, flush=True)
        except OSError:
            discard_output(sys.stderr)


def shows_bold() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def discard_output(stream: TextIO | None = None) -> None:
    """Python would otherwise fail again at each later print, and once more as it exits."""
    with suppress(OSError):
        _discard((stream or sys.stdout).fileno())


def discard_dead_output() -> None:
    """Discard what goes to a terminal that has hung up, which refuses even an empty write."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError as error:
            if error.errno == errno.EIO:
                _discard(descriptor)


def _discard(descriptor: int) -> None:
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)
