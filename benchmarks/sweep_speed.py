"""Time `fedsim sweep` against a shell loop over the same short runs: python benchmarks/sweep_speed.py."""

import argparse
import itertools
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FEDSIM = [sys.executable, "-m", "fedsim"]
SHORT = shlex.split("--dataset synthetic --model lenet --epochs 1 --quiet")


def seconds(commands: list[list[str]]) -> float:
    start = time.perf_counter()
    for command in commands:
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def as_a_sweep(algos: list[str], seeds: list[str], out: Path) -> float:
    return seconds([[*FEDSIM, "sweep", *SHORT, "--algo", *algos, "--seed", *seeds, "--out", str(out)]])


def as_a_loop(algos: list[str], seeds: list[str], out: Path) -> float:
    return seconds(
        [
            [*FEDSIM, "run", *SHORT, "--algo", algo, "--seed", seed, "--out", str(out / f"{algo}-{seed}")]
            for algo, seed in itertools.product(algos, seeds)
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algos", nargs="+", default=["localsgd", "overlap", "easgd", "cocod"])
    parser.add_argument("--seeds", type=int, default=6, help="for each algorithm (6)")
    parser.add_argument("--repeats", type=int, default=1, help="of both, in alternating order (1)")
    args = parser.parse_args()
    seeds = [str(seed) for seed in range(args.seeds)]
    # This fills the data cache, so that neither side pays for it.
    seconds([[*FEDSIM, "sweep", *SHORT, "--dry-run"]])
    times: dict[str, list[float]] = {"sweep": [], "loop": []}
    for repeat in range(args.repeats):
        for name, way in [("sweep", as_a_sweep), ("loop", as_a_loop)][:: -1 if repeat % 2 else 1]:
            with tempfile.TemporaryDirectory() as out:
                times[name].append(way(args.algos, seeds, Path(out)))
    sweep, loop = map(statistics.median, times.values())
    print(f"{len(args.algos) * len(seeds)} runs of {shlex.join(SHORT)}; median of {args.repeats}")
    print(f"shell loop {loop:.1f} s, sweep {sweep:.1f} s: {sweep / loop:.2f} of the loop's time")


if __name__ == "__main__":
    main()
