"""Times one command, follows the memory of its process tree, and reads the metrics that it leaves."""

import csv
import math
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

# Reading a process's memory map takes milliseconds of the cores that are being timed.
SAMPLE_S = 1.0


class Failed(Exception):
    """The run gave no valid timing."""


def watch(command: list[str], env: Mapping[str, str], log: Path, timeout: float) -> dict[str, float]:
    tree: set[psutil.Process] = set()
    peak, start = 0, time.perf_counter()
    with log.open("w") as output:
        process = psutil.Popen(command, env=env, stdout=output, stderr=subprocess.STDOUT)
    try:
        while (status := _wait(process)) is None:
            if time.perf_counter() - start > timeout:
                raise Failed(f"no end after {timeout:g} s")
            tree |= {process, *process.children(recursive=True)}
            peak = max(peak, sum(map(memory, tree)))
        seconds = time.perf_counter() - start
    finally:
        # What is left would slow the next contender.
        with suppress(psutil.Error):
            tree |= {process, *process.children(recursive=True)}
        for member in tree:
            with suppress(psutil.Error):
                member.kill()
    if status:
        raise Failed(f"exit status {status}")
    return {"process_s": seconds, "peak_mb": peak / 1e6}


def _wait(process: psutil.Popen) -> int | None:
    with suppress(psutil.TimeoutExpired):
        return process.wait(SAMPLE_S)
    return None


def memory(process: psutil.Process) -> int:
    """The proportional set size, which counts a page that several workers share once."""
    with suppress(psutil.Error):
        return process.memory_full_info().pss
    return 0


def read_metrics(path: Path, records: int) -> dict[str, Any]:
    """The rate from the first record of training to the last."""
    rows = list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []
    rows = [row for row in rows if int(row["round"])]
    if len(rows) != records:
        raise Failed(f"{len(rows)} of {records} records were written")
    samples, seconds, busy_s = (
        float(rows[-1].get(key, 0)) - float(rows[0].get(key, 0)) for key in ("samples", "wall_s", "busy_s")
    )
    losses = [float(row["train_loss"]) for row in rows]
    if not all(map(math.isfinite, losses)):
        raise Failed("the loss is not finite")
    return {
        "rate": samples / seconds,
        "samples": int(rows[-1]["samples"]),
        "overhead": 1 - busy_s / seconds if busy_s else None,
        "losses": losses,
        "wall_s": [float(row["wall_s"]) for row in rows],
    }
