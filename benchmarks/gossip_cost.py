"""Time a round of gossip on 64 clients against one of Local SGD: python benchmarks/gossip_cost.py.

A run has two stretches of rounds, each of which ends in an evaluation of 100 images. The second is timed.
"""

import argparse
import statistics
import tempfile
from typing import Any

import numpy as np

import fedsim

CONTENDERS: dict[str, dict[str, Any]] = {
    "localsgd": {"algo": "localsgd"},
    "dpsgd, ring": {"algo": "dpsgd", "graph": "ring"},
    "dpsgd, exponential": {"algo": "dpsgd", "graph": "exponential"},
    "sgp, one-peer": {"algo": "sgp", "graph": "one-peer"},
    "tracking, ring": {"algo": "tracking", "graph": "ring"},
}


def seconds_a_round(settings: dict[str, Any], rounds: int) -> float:
    unobtrusive = {"test_samples": 100, "checkpoint_every": 1e9, "quiet": True}
    with tempfile.TemporaryDirectory() as out:
        run = fedsim.run(**settings, **unobtrusive, rounds=2 * rounds, eval_every=rounds, out=out)
        if run.status != "done":
            raise SystemExit(f"{settings}: {run.status}")
        return float(np.diff(run.columns()["wall_s"])[-1]) / rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default="cifar10")
    parser.add_argument("--model", default="lenet")
    parser.add_argument("--tau", type=int, default=8, help="with fewer steps, the mixing weighs more (8)")
    parser.add_argument("--rounds", type=int, default=4, help="that are timed in each run (4)")
    parser.add_argument("--repeats", type=int, default=3, help="of all contenders, in alternating order (3)")
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    common = {key: vars(args)[key] for key in ("dataset", "model", "tau", "workers")}
    common |= {"clients": 64, "lr": 0.01}

    found: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    for repeat in range(args.repeats):
        for name in list(CONTENDERS)[:: -1 if repeat % 2 else 1]:
            found[name].append(seconds_a_round(common | CONTENDERS[name], args.rounds))
    base = statistics.median(found["localsgd"])
    print(f"\n{args.model}, tau {args.tau}: median of {args.repeats}, with the lowest and highest\n")
    print("| Algorithm | Seconds a round | Of Local SGD's |\n|---|---|---|")
    for name, times in found.items():
        middle = statistics.median(times)
        print(f"| {name} | {middle:.3f} ({min(times):.3f} to {max(times):.3f}) | {middle / base:.2f} |")


if __name__ == "__main__":
    main()
