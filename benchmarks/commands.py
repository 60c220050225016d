"""Time each command and Python call on a small and a large input: python benchmarks/commands.py [JOB ...].

Each is a new process, so its seconds include the imports. The CPU seconds are those of all its processes,
and need Linux. The data is a generated table, in which each row has a site that stands for its client.
"""

import argparse
import ctypes
import itertools
import os
import resource
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import tomli_w

PR_SET_CHILD_SUBREAPER = 36


class Size(NamedTuple):
    """The input of one column of the table."""

    rows: int
    measurements: int
    """Columns of numbers."""
    clients: int
    cohort: int
    rounds: int
    seeds: int
    """A sweep has a run for each seed and each of two algorithms."""
    compared: int
    """Runs."""
    checked: str
    """The algorithm for `fedsim check`."""


SIZES = {
    "small": Size(
        rows=700, measurements=9, clients=6, cohort=6, rounds=10, seeds=1, compared=5, checked="fedavg"
    ),
    "large": Size(
        rows=200_000,
        measurements=30,
        clients=2_500,
        cohort=60,
        rounds=60,
        seeds=2,
        compared=500,
        checked="ifca",
    ),
}


class Seconds(NamedTuple):
    wall: float
    cpu: float


def jobs(size: Size) -> dict[str, list[str]]:
    """Python's arguments for each job. All from `resume` on read the folder that `run` has written."""
    data = {"dataset": "train.csv", "label": "outcome", "client_column": "site"}
    training = data | {"cohort": size.cohort, "rounds": size.rounds, "eval_every": 5, "schedule": "constant"}
    grid = {"algo": ["fedavg", "scaffold"], "seed": list(range(size.seeds))}
    sweep = command("sweep", **training, **grid, out="sweep")
    return {
        "help": command("run --help"),
        "list": command("list"),
        "doctor": command("doctor"),
        "check": command(f"check {size.checked}"),
        "partition": command("partition", **data),
        "run": command("run", **training, algo="fedavg", out="run"),
        "resume": command("run", resume="run", rounds=size.rounds + 5),
        "eval": command("eval run", dataset="other.csv"),
        "sweep": sweep,
        "sweep again": sweep,
        "compare": command("compare copies"),
        "compare --report": command("compare copies --network wan --report report.html"),
        "fedsim.run": call(f"run(**{training}, algo='fedavg', out='called').metrics"),
        "fedsim.sweep": call(f"sweep(**{training | grid}, out='swept')"),
        "fedsim.compare": call("compare('copies').table"),
        "Run.model": call("Run('run').model()"),
    }


def command(words: str, **flags: object) -> list[str]:
    arguments = ["-m", "fedsim", *words.split()]
    for name, value in flags.items():
        values = value if isinstance(value, list) else [value]
        arguments += [f"--{name}", *map(str, values)]
    return arguments


def call(expression: str) -> list[str]:
    return ["-c", f"import fedsim; fedsim.{expression}"]


def write_table(path: Path, rows: int, size: Size) -> None:
    """Measurements, of which one has gaps, two categories, and an outcome that follows from them."""
    random = np.random.default_rng(rows)
    values = random.normal(size=(rows, size.measurements)).round(3)
    table = pd.DataFrame(values).add_prefix("measure ")
    table.loc[::11, "measure 2"] = np.nan
    table["ward"] = random.choice(["east", "west", "north", "day care"], rows)
    table["drug"] = np.char.add("D", random.integers(18, size=rows).astype(str))
    table["site"] = np.char.add("site ", (np.arange(rows) % size.clients).astype(str))
    table["outcome"] = np.array(["home", "ward", "transfer"])[values[:, :3].argmax(axis=1)]
    table.to_csv(path, index=False)


def copy_run(run: Path, into: Path, count: int) -> None:
    """Stand-ins for the runs of a study, which differ only in their configs."""
    config = tomllib.loads((run / "config.toml").read_text())
    grid = itertools.product(range(1, count), ("samples", "uniform"), range(5))
    for number, (rate, weighting, seed) in enumerate(itertools.islice(grid, count)):
        folder = shutil.copytree(run, into / str(number), ignore=shutil.ignore_patterns("*.pt"))
        changes = {"lr": rate / 100, "weighting": weighting, "seed": seed}
        (folder / "config.toml").write_text(tomli_w.dumps(config | changes))


def timed(arguments: list[str], folder: Path) -> Seconds:
    cpu_before = children_cpu()
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    wall = time.perf_counter() - start
    if done.returncode:
        sys.exit(f"python {shlex.join(arguments)} failed:\n{done.stdout}{done.stderr}")
    return Seconds(wall, children_cpu() - cpu_before)


def children_cpu() -> float:
    """A process counts once it has been waited for, and the fork server outlives its command."""
    with suppress(ChildProcessError):
        while True:
            os.wait()
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(size: Size, chosen: list[str], folder: Path) -> dict[str, Seconds]:
    folder.mkdir(parents=True)
    write_table(folder / "train.csv", size.rows, size)
    write_table(folder / "other.csv", size.rows // 2, size)
    seconds = {}
    for name, arguments in jobs(size).items():
        if name in chosen or name == "run":
            print(f"{folder.name}: {name}", file=sys.stderr)
            seconds[name] = timed(arguments, folder)
        if name == "run":
            copy_run(folder / "run", folder / "copies", size.compared)
    return seconds


def main() -> None:
    names = list(jobs(SIZES["small"]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(names)} (all; `run` always)")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the inputs and the runs")
    args = parser.parse_args()
    for name in set(args.jobs) - set(names):
        parser.error(f"unknown job {name!r}")
    if sys.platform == "linux":
        # Processes that outlive a command then become this one's children.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with tempfile.TemporaryDirectory() as scratch:
        root = args.keep or Path(scratch)
        results = {size: measure(SIZES[size], args.jobs or names, root / size) for size in args.sizes}
    for size in results:
        print(f"{size}: {', '.join(f'{key} {value}' for key, value in SIZES[size]._asdict().items())}")
    print(f"\n| Seconds (CPU seconds) | {' | '.join(results)} |")
    print("|---|" + "---:|" * len(results))
    for name in results[args.sizes[0]]:
        cells = [f"{seconds[name].wall:.1f} ({seconds[name].cpu:.1f})" for seconds in results.values()]
        print(f"| `{name}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
