"""The speed and the memory of asynchronous training, on the `device` workload with unequal clients.

    python benchmarks/asynchronous.py speed --peer-python that/bin/python
    python benchmarks/asynchronous.py memory

`speed` gives samples a second for FedAvg, FedBuff and FedAsync, and for FedBuff on APPFL's simulator if
that interpreter has `appfl` and can import fedsim. All keep 50 clients at work and train the same number
of them; the first third of a run is not timed. APPFL runs in a network namespace that has only loopback.
FedBuff's buffer is 10, and in one more run as large as FedAvg's cohort.
`memory` gives FedBuff's peak over all of its processes, for few and many clients and at two concurrencies.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from peers import measure, offline
from peers.job import Job
from peers.report import spread
from side_by_side import environment

from fedsim.process.machine import cores
from fedsim.settings.sources import read_config

WORKLOAD = read_config("device")
CONCURRENCY = WORKLOAD["cohort"]
BUFFER = 10
ROWS = 3
TIMEOUT = 900
Command = Callable[[str, int], list[str]]
"""Takes the run's folder and its seed."""


def fedsim_command(args: argparse.Namespace, flags: dict[str, Any], folder: str, seed: int) -> list[str]:
    per_round = {"fedavg": CONCURRENCY, "fedbuff": BUFFER, "fedasync": 1}[flags["algo"]]
    per_round = flags.get("buffer", per_round)
    rounds = args.arrivals // per_round
    usual = {"config": "device", "speed_spread": 1, "rounds": ROWS * rounds, "eval_every": rounds}
    usual |= {"test_samples": 100, "seed": seed, "out": folder}
    usual |= {name: getattr(args, name) for name in ("device", "dataset", "model", "precision")}
    words = [f"--{key}={value}" for key, value in (usual | flags).items()]
    return [sys.executable, "-m", "fedsim", "run", "--quiet", *words]


def appfl_command(args: argparse.Namespace, bf16: bool, folder: str, seed: int) -> list[str]:
    rounds = args.arrivals // BUFFER
    copied = (
        "clients",
        "local_epochs",
        "batch_size",
        "lr",
        "momentum",
        "nesterov",
        "weight_decay",
        "augment",
    )
    Job(
        folder=folder,
        dataset=args.dataset,
        model=args.model,
        device=args.device,
        gpus=int(args.device == "cuda"),
        cores=cores(),
        workers=1,
        bf16=bf16,
        cohort=BUFFER,
        rounds=ROWS * rounds,
        tau=None,
        keep_momentum=False,
        normalize=True,
        seed=seed,
        **{key: WORKLOAD[key] for key in copied},
    ).save()
    isolated = [*offline.UNSHARE, args.peer_python, "-m", "peers.offline"]
    return [*isolated, args.peer_python, "-m", "peers.appfl_sim", folder, str(CONCURRENCY), str(rounds)]


def run_once(command: Command, seed: int, device: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        folder.mkdir()
        log = Path(scratch, "log")
        env = environment(device) | {"WANDB_MODE": "disabled"}
        try:
            cost = measure.watch(command(str(folder), seed), env, log, TIMEOUT)
            return cost | measure.read_metrics(folder / "metrics.csv", ROWS)
        except measure.Failed as failure:
            sys.exit(f"{log.read_text()[-2000:]}\nThe run failed: {failure}")


def speed(args: argparse.Namespace) -> None:
    contenders: dict[str, Command] = {
        algo: partial(fedsim_command, args, {"algo": algo}) for algo in ("fedavg", "fedbuff", "fedasync")
    }
    like_fedavg = {"algo": "fedbuff", "buffer": CONCURRENCY}
    contenders[f"fedbuff, buffer {CONCURRENCY}"] = partial(fedsim_command, args, like_fedavg)
    finds_appfl = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('appfl'))"
    if subprocess.call([args.peer_python, "-c", finds_appfl]):
        print(f"Skipping APPFL, which {args.peer_python} does not have", file=sys.stderr)
    else:
        contenders["appfl fp32"] = partial(appfl_command, args, False)
        if args.precision != "fp32":
            contenders["appfl bf16"] = partial(appfl_command, args, True)
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in contenders}
    for repeat in range(args.repeats):
        # Every other repeat runs backwards, so that a drift in the machine's speed favours nobody.
        for name in reversed(contenders) if repeat % 2 else contenders:
            runs[name].append(run_once(contenders[name], repeat, args.device))
            print(f"{name}: {runs[name][-1]['rate']:,.0f} samples/s", file=sys.stderr)
    print("| contender | samples/s | fedbuff ÷ this | peak MB | last loss |\n|---|---|---|---|---|")
    for name, own in runs.items():
        ratios = [ours["rate"] / theirs["rate"] for ours, theirs in zip(runs["fedbuff"], own, strict=True)]
        rates, peaks = ([run[key] for run in own] for key in ("rate", "peak_mb"))
        losses = [run["losses"][-1] for run in own]
        cells = spread(rates, ",.0f"), spread(ratios, ".2f"), spread(peaks, ",.0f"), spread(losses, ".3f")
        print(f"| {name} | {' | '.join(cells)} |")


def memory(args: argparse.Namespace) -> None:
    # Among 10,000 clients each has 5 images, so all runs take batches of 5.
    work = {"algo": "fedbuff", "tau": 5, "batch_size": 5}
    print("| clients | concurrency | peak MB |\n|---|---|---|")
    for clients, concurrency in ((100, 50), (10_000, 50), (10_000, 100)):
        flags = work | {"clients": clients, "concurrency": concurrency}
        peak = run_once(partial(fedsim_command, args, flags), 0, args.device)["peak_mb"]
        print(f"| {clients:,} | {concurrency} | {peak:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("what", choices=["speed", "memory"])
    add("--peer-python", type=os.path.abspath, default=sys.executable, help="the interpreter that has appfl")
    add("--repeats", type=int, default=3)
    add("--arrivals", type=int, default=100, help=f"in each third of a run; a multiple of {CONCURRENCY}")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--precision", choices=["auto", "fp32"], default="auto")
    add("--dataset", default="cifar10")
    add("--model", default=WORKLOAD["model"], help="for a quick trial; it changes the workload")
    args = parser.parse_args()
    if args.arrivals <= 0 or args.arrivals % CONCURRENCY or args.repeats <= 0:
        parser.error(f"--arrivals must be a multiple of {CONCURRENCY}, and it and --repeats above 0")
    {"speed": speed, "memory": memory}[args.what](args)


if __name__ == "__main__":
    main()
