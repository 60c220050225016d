"""Time a round with each stage against one with none: python benchmarks/stage_costs.py.

The first round of a run is not timed. Silo takes 1 local epoch in place of 10: a stage adds the same
seconds to a round either way, so its share of a full silo round is a tenth of the one shown.
"""

import argparse
import statistics
import tempfile
from typing import Any

import numpy as np

import fedsim

WORKLOADS: dict[str, dict[str, Any]] = {
    "silo": {"config": "silo"},
    "device": {"config": "device"},
    # The same rounds late in a run, when every client has its residual and the memory stops growing.
    "returning": {"config": "device", "clients": 50, "train_samples": 2500, "rounds": 4},
}
STAGES: dict[str, dict[str, Any]] = {
    "none": {},
    **{f"--compress {spec}": {"compress": spec} for spec in ("bf16", "quantize:4", "topk:0.01", "lowrank:4")},
    **{f"--aggregate {spec}": {"aggregate": spec} for spec in ("median", "trimmed", "krum", "geomedian")},
    "--faulty 0.2 --fault noise": {"faulty": 0.2, "fault": "noise"},
    "--dp-clip 0.4 --dp-noise 0.1": {"dp_clip": 0.4, "dp_noise": 0.1},
}


def measure(settings: dict[str, Any]) -> tuple[float, float]:
    """Median seconds for each sample, since a private round's cohort varies; and the samples of a round."""
    unobtrusive = {"eval_every": 1, "test_samples": 100, "checkpoint_every": 1e9, "quiet": True}
    with tempfile.TemporaryDirectory() as out:
        run = fedsim.run(**settings, **unobtrusive, local_epochs=1, out=out)
        if run.status != "done":
            raise SystemExit(f"{settings}: {run.status}")
        metrics = run.columns()
    seconds, samples = (np.diff(metrics[key][1:]) for key in ("wall_s", "samples"))
    return float(np.median(seconds / samples)), float(samples.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3, help="of all stages, in alternating order (3)")
    parser.add_argument("--dataset", default="cifar10")
    parser.add_argument("--only", default="", metavar="TEXT", help="the stages whose flags contain this")
    args = parser.parse_args()
    names = [name for name in STAGES if name == "none" or args.only in name]
    for workload in args.workloads:
        common = {"dataset": args.dataset, "rounds": 3} | WORKLOADS[workload]
        found: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
        for repeat in range(args.repeats):
            for name in names[:: -1 if repeat % 2 else 1]:
                found[name].append(measure(common | STAGES[name]))
        seconds = {name: [each * found["none"][0][1] for each, _ in runs] for name, runs in found.items()}
        base = statistics.median(seconds["none"])
        print(f"\n{workload}: median of {args.repeats}, with the lowest and highest\n")
        print("| Stage | Seconds a round | Added |\n|---|---|---|")
        for name, times in seconds.items():
            middle = statistics.median(times)
            spread = f"{middle:.2f} ({min(times):.2f} to {max(times):.2f})"
            print(f"| {name} | {spread} | {middle / base - 1:+.0%} |", flush=True)


if __name__ == "__main__":
    main()
