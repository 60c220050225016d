"""How an error reaches the terminal, and what happens when nobody reads the output."""

import os
import sys
from contextlib import suppress


def complain(message: str) -> None:
    """Under torchrun every rank knows of an error, and one on each machine tells it."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("LOCAL_RANK") == "0":
        with suppress(OSError):
            print(f"fedsim: {message}", file=sys.stderr, flush=True)


def discard_output() -> None:
    """Python would otherwise fail again at each later print, and once more as it exits."""
    with suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
