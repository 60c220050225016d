"""Time a round of each algorithm against FedAvg's: python benchmarks/algorithm_costs.py moon fedsam.

MOON, FedSAM and Ditto are also timed on silo as PyTorch loops that train one client at a time. The first
round of a run is not timed. Silo takes 1 local epoch in place of 10, unless --local-epochs says otherwise,
which counts against the algorithms that do more between rounds.
"""

import argparse
import statistics
import tempfile
from typing import Any

import numpy as np
from peers import one_at_a_time

import fedsim

ALGORITHMS = ("moon", "fedsam", "fedlc", "fedrs", "fedntd", "feddecorr", "fedproto")
WORKLOADS: dict[str, dict[str, Any]] = {
    "silo": {"config": "silo", "rounds": 4},
    # 1,000 clients that each keep a model would take 6.5 GB. These rounds do the same work on fewer.
    "device": {"config": "device", "clients": 100, "train_samples": 5000, "rounds": 5},
}


def seconds_in_fedsim(settings: dict[str, Any]) -> float:
    """The median over a run's rounds, without evaluation."""
    unobtrusive = {"eval_every": 1, "test_samples": 100, "checkpoint_every": 1e9, "quiet": True}
    with tempfile.TemporaryDirectory() as out:
        run = fedsim.run(**settings, **unobtrusive, out=out)
        if run.status != "done":
            raise SystemExit(f"{settings}: {run.status}")
        metrics = run.columns()
    return float(np.median(np.diff(metrics["compute_s"] + metrics["comm_s"])))


def summary(times: list[float]) -> str:
    return f"{statistics.median(times):.2f} ({min(times):.2f} to {max(times):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="*", default=ALGORITHMS, help="as --algo takes them")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3, help="of all algorithms, in alternating order (3)")
    parser.add_argument("--local-epochs", type=int, default=1, help="on silo (1)")
    parser.add_argument("--dataset", default="cifar10")
    parser.add_argument("--train-samples", type=int, help="on silo, to try this script out")
    args = parser.parse_args()
    names = list(dict.fromkeys(["fedavg", *args.algorithms]))
    for workload in args.workloads:
        common = {"dataset": args.dataset} | WORKLOADS[workload]
        loops: dict[str, list[float]] = {}
        if workload == "silo":
            common |= {"local_epochs": args.local_epochs, "train_samples": args.train_samples}
            loops = {name: [] for name in names if name in one_at_a_time.RULES}
        found: dict[str, list[float]] = {name: [] for name in names}
        for repeat in range(args.repeats):
            for name in names[:: -1 if repeat % 2 else 1]:
                found[name].append(seconds_in_fedsim(common | {"algo": name}))
                if name in loops:
                    loops[name].append(one_at_a_time.seconds(name, common))

        print(f"\n{workload}: seconds a round, the median of {args.repeats} with the lowest and highest\n")
        print(
            "| Algorithm | fedsim | Times FedAvg's | PyTorch loop | Times fedsim's |\n|---|---|---|---|---|"
        )
        for name, times in found.items():
            middle = statistics.median(times)
            cells = [name, summary(times), f"{middle / statistics.median(found['fedavg']):.2f}", "", ""]
            if name in loops:
                cells[3:] = summary(loops[name]), f"{statistics.median(loops[name]) / middle:.2f}"
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
