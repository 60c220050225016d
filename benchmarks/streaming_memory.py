"""Train on data of up to ten times a memory cap, and print how much memory each run took. For Linux.

    python benchmarks/streaming_memory.py --cap-mb 1100 --folder /on/a/disk

The cap is a limit on the private memory of each process (RLIMIT_DATA), so a process that held the data would
fail. The folder needs room for twice the largest data set: the files, and the run's prepared copy.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

FEATURES = 4096
CLASSES = 10
TEST_SAMPLES = 500
ROWS_AT_ONCE = 1000
MB = 10**6


def write_data(folder: Path, megabytes: float) -> None:
    """Noise, with the class added to one feature so that there is something to learn."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((ROWS_AT_ONCE, FEATURES), np.float32) / 10
    for split, count in (("train", int(megabytes * MB / (4 * FEATURES))), ("test", TEST_SAMPLES)):
        labels = rng.integers(CLASSES, size=count)
        np.save(folder / f"y_{split}.npy", labels)
        inputs = np.lib.format.open_memmap(folder / f"x_{split}.npy", "w+", np.float32, (count, FEATURES))
        for start in range(0, count, ROWS_AT_ONCE):
            own = labels[start : start + ROWS_AT_ONCE]
            inputs[start : start + len(own)] = noise[: len(own)]
            inputs[start + np.arange(len(own)), own] += 3


def run(folder: Path, cap: int, epochs: float) -> tuple[int, int]:
    """The most private memory that the parent held, and that any other process did."""
    flags = f"--model linear --algo fedavg --clients 4 --workers 1 --tau 20 --epochs {epochs} --stream-data"
    command = [sys.executable, "-m", "fedsim", "run", *flags.split(), "--quiet"]
    parent = psutil.Popen(
        [*command, "--dataset", folder / "data", "--out", folder / "run"],
        env=os.environ | {"TMPDIR": str(folder)},
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap)),
    )
    in_parent = 0
    in_others = 0
    while parent.poll() is None:
        with suppress(psutil.Error):
            in_parent = max(in_parent, private_memory(parent))
            in_others = max([in_others, *map(private_memory, parent.children(recursive=True))])
        time.sleep(0.05)
    if parent.returncode:
        sys.exit(f"The run ended with status {parent.returncode}.")
    return in_parent, in_others


def private_memory(process: psutil.Process) -> int:
    """Without the pages of mapped files, which Linux takes back when it needs them."""
    memory = process.memory_info()
    return memory.rss - memory.shared


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cap-mb", type=int, default=1100, help="torch alone reserves about 800")
    parser.add_argument("--times", type=float, nargs="+", default=[0.1, 1, 10], help="data sizes, in caps")
    parser.add_argument("--epochs", type=float, default=0.2)
    parser.add_argument("--folder", help="where the data is written for a while (default: $TMPDIR)")
    arguments = parser.parse_args()
    print(
        f"Cap: {arguments.cap_mb:,} MB\n\n| Data, MB | Parent, MB | Worker, MB | Seconds |\n|---|---|---|---|"
    )
    for times in arguments.times:
        megabytes = times * arguments.cap_mb
        with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
            write_data(Path(name) / "data", megabytes)
            start = time.monotonic()
            in_parent, in_others = run(Path(name), arguments.cap_mb * MB, arguments.epochs)
            seconds = time.monotonic() - start
        print(
            f"| {megabytes:,.0f} | {in_parent / MB:,.0f} | {in_others / MB:,.0f} | {seconds:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
