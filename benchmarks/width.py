"""Time fedsim away from the workloads that it was tuned on: python benchmarks/width.py [PART ...]."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
from peers.measure import memory

import fedsim
from fedsim.models.catalog import IMAGE_MODELS
from fedsim.settings import algorithms

Settings = dict[str, Any]
# Rough thousands of samples that two cores train in a second. They only size the runs.
PACE = {"linear": 100, "mlp": 30, "lenet": 15, "cnn": 2, "cnn-gn": 2, "cnn2": 1, "vgg11": 0.2}
BRIEF = {"test_samples": 20, "schedule": "constant", "lr": 0.001}


def rate(settings: Settings) -> float:
    """Samples a second after the first round."""
    with tempfile.TemporaryDirectory() as out:
        rows = fedsim.run(**BRIEF | {"eval_every": 1, "quiet": True, "out": out} | settings).metrics
    seconds = rows.compute_s + rows.comm_s
    return (rows.samples.iloc[-1] - rows.samples[1]) / (seconds.iloc[-1] - seconds[1])


def ratios(cases: dict[str, Settings], repeats: int) -> dict[str, float]:
    """Each case's median rate over the first case's, from interleaved runs."""
    tables = [
        {name: rate(cases[name]) for name in list(cases)[:: -1 if repeat % 2 else 1]}
        for repeat in range(repeats)
    ]
    first = next(iter(cases))
    return {name: statistics.median(table[name] / table[first] for table in tables) for name in cases}


def time_algorithms(args: argparse.Namespace) -> None:
    print("Time on silo, over FedAvg's")
    names = ["fedavg", *(name for name in algorithms.shipped() if name != "fedavg")]
    cases = {name: {"config": "silo", "algo": name, "tau": 16, "rounds": 3} for name in names}
    for name, ratio in ratios(cases, args.repeats).items():
        print(f"  {name:<12}{1 / ratio:.2f}", flush=True)


def time_engines(args: argparse.Namespace) -> None:
    print("The tuned engine's rate over the plain one's: model, batch, clients (cohort)")
    for model in args.models:
        for batch in args.batches:
            samples = 500 * PACE.get(model, 0.05)
            # A large model trains one client at a time, so more clients would only repeat the same steps.
            for clients in (2, 100) if samples > 4 * batch or model in PACE else (2,):
                cohort = min(clients, 2 * max(1, int(samples / batch / 2)))
                case = {
                    "algo": "fedavg",
                    "model": model,
                    "batch_size": batch,
                    "clients": clients,
                    "rounds": 2,
                }
                case |= {"cohort": cohort, "tau": min(200, max(1, int(samples / batch / cohort)))}
                found = ratios({name: case | {"engine": name} for name in ("plain", "tuned")}, args.repeats)
                print(f"  {model:<12}{batch:>4}{clients:>5} ({cohort:>3})  {found['tuned']:.2f}", flush=True)


def time_growth(args: argparse.Namespace) -> None:
    base = {"algo": "fedavg", "model": "lenet", "batch_size": 10, "tau": 5, "clients": 10, "rounds": 6}
    found = ratios(
        {"": base, "clients": base | {"clients": 100}, "rounds": base | {"rounds": 51}}, args.repeats
    )
    for name in ("clients", "rounds"):
        print(f"Ten times the {name} take {10 / found[name]:.1f} times as long")


@contextmanager
def started(settings: Settings) -> Iterator[tuple[subprocess.Popen[str], float]]:
    """A run from the command line, and the seconds until its first round began."""
    flags = [str(word) for pair in settings.items() for word in (f"--{pair[0]}", pair[1])]
    with tempfile.TemporaryDirectory() as out:
        start, command = time.perf_counter(), [sys.executable, "-m", "fedsim", "run", *flags, "--out", out]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        ) as process:
            try:
                # The first checkpoint is the last thing before the first round.
                while not Path(out, "checkpoint.pt").exists():
                    assert process.poll() is None, f"{command} failed"
                    time.sleep(0.02)
                yield process, time.perf_counter() - start
            finally:
                process.terminate()
                process.communicate()


def seconds_to_start(settings: Settings) -> float:
    with started(settings) as (_, seconds):
        return seconds


def seconds_of(*words: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *words], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def crowd(clients: int) -> Settings:
    settings = {"algo": "fedavg", "model": "lenet", "clients": clients, "cohort": 50, "batch_size": 5}
    return BRIEF | settings | {"tau": 2, "rounds": 110, "eval_every": 1}


def time_start(args: argparse.Namespace) -> None:
    ways: dict[str, Callable[[], float]] = {
        "import torch": lambda: seconds_of("-c", "import os, torch; os._exit(0)"),
        "run --help": lambda: seconds_of("-m", "fedsim", "run", "--help"),
        "defaults": lambda: seconds_to_start({}),
        "silo": lambda: seconds_to_start({"config": "silo"}),
        "device": lambda: seconds_to_start({"config": "device"}),
        "resnet": lambda: seconds_to_start({"config": "resnet"}),
        "100 clients": lambda: seconds_to_start(crowd(100)),
        "10,000 clients": lambda: seconds_to_start(crowd(10_000)),
    }
    tables = [{name: way() for name, way in ways.items()} for _ in range(args.repeats)]
    print("Seconds to the first round")
    for name in ways:
        print(f"  {name:<16}{statistics.median(table[name] for table in tables):.2f}")


def follow_memory(args: argparse.Namespace) -> None:
    for clients in (100, 10_000):
        with started(crowd(clients)) as (process, _):
            assert process.stdout
            parent, sizes = psutil.Process(process.pid), {}
            for line in process.stdout:
                if line.startswith("round") and (number := int(line[6:].partition("/")[0])) <= 100:
                    sizes[number] = sum(map(memory, [parent, *parent.children(recursive=True)])) / 1e6
        print(f"{clients:,} clients: {sizes[3]:.0f} MB at round 3, {sizes[100]:.0f} at round 100, ", end="")
        print(f"{max(sizes.values()):.0f} at most")


PARTS = {
    "algorithms": time_algorithms,
    "engines": time_engines,
    "growth": time_growth,
    "start": time_start,
    "memory": follow_memory,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (all)")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--models", nargs="+", default=list(IMAGE_MODELS), choices=IMAGE_MODELS)
    parser.add_argument("--batches", nargs="+", type=int, default=[10, 256])
    arguments = parser.parse_args()
    for part in arguments.parts or PARTS:
        PARTS[part](arguments)
