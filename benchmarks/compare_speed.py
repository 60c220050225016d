"""Time `fedsim compare` on 500 made-up runs: python benchmarks/compare_speed.py [FOLDER]."""

import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from fedsim.network.clock import Clock, Round
from fedsim.runs.folder import RunFolder
from fedsim.runs.log import COLUMNS
from fedsim.settings.run import resolve

ALGORITHMS = ("localsgd", "overlap", "easgd", "cocod", "fedavg")
PARTITIONS = ("iid", "dirichlet:0.5", "dirichlet:0.1", "labels:2")
RATES = (0.01, 0.03, 0.1, 0.3, 1.0)
SEEDS = range(5)
ROUNDS, EVAL_EVERY = 1000, 10
COMMANDS = {
    "table": ["--no-plot"],
    "table and plot": [],
    "re-timed table and plot": ["--network", "wan", "--target", "60"],
}


def make_run(path: Path, algo: str, partition: str, lr: float, seed: int) -> None:
    settings = resolve({"algo": algo, "partition": partition, "lr": lr, "seed": seed, "rounds": ROUNDS})
    folder = RunFolder.create(str(path), None, algo)
    folder.write_config(settings.flat())
    log, clock = folder.open_log([], 0), Clock(settings.network, 4, seed)
    random = np.random.default_rng(seed)
    for number in range(1, ROUNDS + 1):
        round = Round(number, np.arange(4), np.full(4, 8), 248_024, 248_024)
        clock.advance(round)
        log.round(round)
        if number % EVAL_EVERY == 0:
            row = dict(zip(COLUMNS, random.random(len(COLUMNS)), strict=True))
            row["test_acc"] += 80 * (1 - np.exp(-number * lr**0.5 / 100))
            row |= {"bytes_up": clock.bytes_up, "bytes_down": clock.bytes_down, "sim_s": clock.seconds}
            log.metrics(row | {"round": number, "epoch": number / EVAL_EVERY})
    log.close()
    folder.update_info(status="done", explicit=settings.explicit, algo_flags=list(settings.algorithm_values))
    folder.release()


def main(root: Path) -> None:
    grid = list(itertools.product(ALGORITHMS, PARTITIONS, RATES, SEEDS))
    for index, values in enumerate(grid):
        if not (root / str(index)).exists():
            make_run(root / str(index), *values)
    print(f"{len(grid)} runs of {ROUNDS} rounds and {ROUNDS // EVAL_EVERY} evaluations; median of 3")
    for name, flags in COMMANDS.items():
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            command = [sys.executable, "-m", "fedsim", "compare", str(root), *flags]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            seconds.append(time.perf_counter() - start)
        print(f"{name}: {np.median(seconds):.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
