"""Time a round of each algorithm against FedAvg's: python benchmarks/algorithm_costs.py [moon fedsam ...].

MOON, FedSAM and Ditto are also timed on silo as PyTorch loops that train one client at a time. They and
FedAvg are timed in every repeat, and each other algorithm in one, unless it is named. A run has four rounds,
of which the last two are timed, without evaluation. Silo takes 20 steps a round, unless the flags say
otherwise. That is far fewer than its own 790, which counts against fedsim and against algorithms that do more
between rounds.
"""

import argparse
import statistics
import sys
import tempfile
from typing import Any

from peers import one_at_a_time

import fedsim

OBJECTIVES = ("moon", "fedsam", "fedlc", "fedrs", "fedntd", "feddecorr", "fedproto")
PERSONALISED = ("ditto", "fedper", "lgfedavg", "fedrep", "fedbabu", "apfl", "pfedme", "perfedavg", "local")
SERVER_RULES = ("fedexp", "qfedavg", "mimelite")
WORKLOADS: dict[str, dict[str, Any]] = {
    "silo": {"config": "silo"},
    # 1,000 clients that each keep a model would take 6.5 GB. These rounds do the same work on fewer.
    "device": {"config": "device", "clients": 60, "train_samples": 3000},
}
_TIMED_ROUNDS = 2
Times = dict[str, list[float]]


def seconds_in_fedsim(settings: dict[str, Any]) -> float:
    rounds = {"rounds": 2 * _TIMED_ROUNDS, "eval_every": _TIMED_ROUNDS}
    untimed = {"test_samples": 120, "finetune": 0, "checkpoint_every": 1e9, "quiet": True}
    with tempfile.TemporaryDirectory() as out:
        run = fedsim.run(**settings, **rounds, **untimed, out=out)
        if run.status != "done":
            raise SystemExit(f"{settings}: {run.status}")
        metrics = run.columns()
    halfway, whole = (metrics["compute_s"] + metrics["comm_s"])[-2:]
    return float(whole - halfway) / _TIMED_ROUNDS


def turns(names: list[str], named: list[str], repeats: int) -> list[str]:
    """The order of the runs, in which a machine that slows down favours nobody."""
    repeated = [name for name in names if name in one_at_a_time.RULES or name in named]
    others = [name for name in names if name not in repeated]
    order = []
    for repeat in range(repeats):
        order += repeated[:: -1 if repeat % 2 else 1] + others[repeat::repeats]
    return order


def summary(times: list[float]) -> str:
    spread = f" ({min(times):.3f} to {max(times):.3f})" if len(times) > 1 else ""
    return f"{statistics.median(times):.3f}{spread}"


def print_table(workload: str, found: Times, loops: Times) -> None:
    print(f"\n{workload}: seconds a round. Of repeats, the median with the lowest and highest.\n")
    print("| Algorithm | fedsim | Times FedAvg's | PyTorch loop | Times fedsim's |\n|---|---|---|---|---|")
    for name, times in found.items():
        middle = statistics.median(times)
        cells = [name, summary(times), f"{middle / statistics.median(found['fedavg']):.2f}", "", ""]
        if name in loops:
            cells[3:] = summary(loops[name]), f"{statistics.median(loops[name]) / middle:.2f}"
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="*", help="default: all that use the further hooks")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3, help="default: 3")
    parser.add_argument("--local-epochs", type=int, default=1, help="on silo (1; its own are 10)")
    parser.add_argument("--train-samples", type=int, default=12800, help="on silo (12800; its own are 50000)")
    parser.add_argument("--dataset", default="cifar10")
    args = parser.parse_args()
    chosen = args.algorithms or OBJECTIVES + PERSONALISED + SERVER_RULES
    names = list(dict.fromkeys(["fedavg", *chosen]))
    for workload in args.workloads:
        common = {"dataset": args.dataset} | WORKLOADS[workload]
        found: Times = {name: [] for name in names}
        loops: Times = {}
        if workload == "silo":
            common |= {"local_epochs": args.local_epochs, "train_samples": args.train_samples}
            loops = {name: [] for name in names[1:] if name in one_at_a_time.RULES}
        for name in turns(names, args.algorithms, args.repeats):
            found[name].append(seconds_in_fedsim(common | {"algo": name}))
            print(f"{workload}, {name}: {found[name][-1]:.3f} s", file=sys.stderr)
            if name in loops:
                loops[name].append(one_at_a_time.seconds(name, common))
        print_table(workload, found, loops)


if __name__ == "__main__":
    main()
