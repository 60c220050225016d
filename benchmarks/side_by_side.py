"""Time fedsim and its installed peers on the same workloads, interleaved. The method is in README.md."""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from peers import measure, offline, report
from peers.job import Job

from fedsim.errors import BadInput, require
from fedsim.process.machine import cores
from fedsim.settings.sources import Values, read_config

HERE = Path(__file__).resolve().parent
# How each workload is cut short.
LENGTHS: dict[str, dict[str, Values]] = {
    "resnet": {"cpu": {"rounds": 2}, "cuda": {"rounds": 40}},
    "silo": {"cpu": {"rounds": 2, "local_epochs": 2}, "cuda": {"rounds": 8, "local_epochs": 2}},
    "device": {"cpu": {"rounds": 3}, "cuda": {"rounds": 40}},
    "gpt": {"cpu": {"rounds": 3}, "cuda": {"rounds": 16}},
    "lora": {"cpu": {"rounds": 3}, "cuda": {"rounds": 16}},
    "lstm": {"cpu": {"rounds": 4}, "cuda": {"rounds": 16}},
}
TEXT = ("gpt", "lora", "lstm")
"""These workloads have their configs beside this script, and their data is made up."""
READING = ("context", "label", "text_column", "tokenizer", "train_samples")
NEEDS = {"fedsim": set(), "torch": set(), "loop": set(), "pfl": {"pfl"}, "flower": {"flwr", "ray"}}
OVERRIDES = ("model", "clients", "cohort", "rounds", "tau", "local_epochs", "batch_size")
PRECISIONS = ["auto", "fp32"]
WORKERS_PER_GPU = 5


def count(text: str) -> int:
    require(int(text) > 0, "not above 0")
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=LENGTHS, default=list(LENGTHS), help="default: all")
    add(
        "--contenders",
        nargs="+",
        choices=NEEDS,
        help="default: all, but only fedsim, torch and loop for resnet on a CPU",
    )
    add("--repeats", type=count, default=3, help="default: 3")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto")
    add("--dataset", default="cifar10", help="cifar10 (the default), synthetic, or a .npz of colour images")
    add("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS, help="fedsim's (default: both)")
    add("--peer-precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS, help="default: both")
    add("--peer-python", default=sys.executable, help="the interpreter that has the peers (default: this)")
    add(
        "--peer-workers",
        type=count,
        nargs="+",
        default=[None],
        help=f"processes to try for loop, pfl and Flower (default: 1 a core, {WORKERS_PER_GPU} a GPU)",
    )
    add("--rounds", type=count, help="at least 2 (default: by workload and device)")
    add("--tau", type=count, help="for the workloads that count local work in steps")
    add("--local-epochs", type=count, help="for the workloads that count local work in epochs")
    for name, kind in (("--model", str), ("--clients", count), ("--cohort", count), ("--batch-size", count)):
        add(name, type=kind, help="for a quick trial; it changes the workload")
    add("--timeout", type=count, default=900, help="seconds for one run (default: 900)")
    add("--out", type=Path, help="the folder for results.json and logs (default: runs/side-by-side-TIME)")
    return parser.parse_args()


def inspect(args: argparse.Namespace) -> Values:
    """The machine as the peers' interpreter sees it."""
    require(shutil.which(args.peer_python), f"--peer-python {args.peer_python} is not a program")
    images = "" if set(args.workloads) <= set(TEXT) else args.dataset
    command = [args.peer_python, "-m", "peers.probe", args.device, images]
    done = subprocess.run(command, env=environment(args.device), stdout=subprocess.PIPE, text=True)
    require(not done.returncode, f"{args.peer_python} must be able to import fedsim and load {args.dataset}")
    machine = json.loads(done.stdout.splitlines()[-1])
    require(machine["gpus"] or args.device != "cuda", "there is no GPU; use --device cpu")
    isolated = shutil.which("unshare") and not subprocess.call([*offline.UNSHARE, "true"])
    return machine | {
        "device": "cuda" if machine["gpus"] else "cpu",
        "cores": cores(),
        "unshare": bool(isolated),
    }


def environment(device: str) -> dict[str, str]:
    """Every contender chooses its own threads, whatever the shell has set."""
    env = {key: value for key, value in os.environ.items() if not key.endswith("_NUM_THREADS")}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE), env.get("PYTHONPATH")]))
    return env | {"GLOO_SOCKET_IFNAME": "lo"} | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})


def config_of(workload: str) -> str:
    return str(HERE / "configs" / f"{workload}.toml") if workload in TEXT else workload


def data_of(workload: str, args: argparse.Namespace, scratch: str) -> Values:
    """The flags that name the workload's data, and its model if that is made up too."""
    if workload not in TEXT:
        return {"dataset": args.dataset}
    command = [args.peer_python, "-m", "peers.generate", workload, scratch]
    done = subprocess.run(command, env=environment("cpu"), stdout=subprocess.PIPE, text=True)
    require(not done.returncode, f"{args.peer_python} could not make the data for {workload}")
    return json.loads(done.stdout.splitlines()[-1])


def settings_of(workload: str, args: argparse.Namespace, machine: Values, data: Values) -> Values:
    values = read_config(config_of(workload)) | LENGTHS[workload][machine["device"]] | data
    values |= {key: getattr(args, key) for key in OVERRIDES if key in values and getattr(args, key)}
    return {"cohort": values["clients"], "normalize": True} | values


def obstacle(contender: str, workload: str, args: argparse.Namespace, machine: Values) -> str | None:
    """Why this contender sits this workload out."""
    values = settings_of(workload, args, machine, {})
    if workload == "lora" and "peft" not in machine["versions"]:
        return "transformers and peft are not installed"
    if workload in TEXT and contender in ("flower", "torch"):
        return "it has no script for text"
    if not NEEDS[contender] <= machine["versions"].keys():
        return "not installed; install the bench extra, or give --peer-python"
    if NEEDS[contender] and not machine["unshare"]:
        return f"it is kept off the network, and `{' '.join(offline.UNSHARE)}` does not work here"
    if contender == "torch" and values["cohort"] < values["clients"]:
        return f"it would take {values['clients']:,} processes, most of them idle"
    if NEEDS[contender] and (workload, machine["device"]) == ("resnet", "cpu") and not args.contenders:
        return "slow on a CPU; name it in --contenders to run it"
    return None


def rounds_per_record(values: Values, device: str) -> int:
    """Timing starts at the first record. On a GPU, peers first tune kernels and fedsim captures graphs."""
    return values["rounds"] // 2 if device == "cuda" else 1


def fedsim_command(workload: str, values: Values, flags: Values) -> list[str]:
    flags = {key: values[key] for key in OVERRIDES if key in values} | flags
    flags["config"] = config_of(workload)
    flags["eval_every"] = rounds_per_record(values, flags["device"])
    flags["test_samples"] = 8 if workload in TEXT else 100
    words = [word for key, value in flags.items() for word in ("--" + key.replace("_", "-"), str(value))]
    return [sys.executable, "-m", "fedsim", "run", "--quiet", *words]


def peer_command(
    run: report.Run, values: Values, flags: Values, args: argparse.Namespace, machine: Values
) -> list[str]:
    peer = run["contender"]
    most = run["processes"] or min(machine["cores"], WORKERS_PER_GPU * machine["gpus"] or machine["cores"])
    # A round lasts as long as its busiest worker; workers that would not shorten it are left out.
    workers = math.ceil(values["cohort"] / math.ceil(values["cohort"] / most))
    copied = "model clients cohort rounds batch_size lr momentum nesterov weight_decay augment normalize"
    copied += " optimizer adam_beta2 decay_vectors clip_grad lora lora_targets"
    reading = {key: values[key] for key in READING if key in values}
    Job(
        folder=flags["out"],
        dataset=flags["dataset"],
        device=flags["device"],
        seed=flags["seed"],
        bf16=flags["precision"] == "auto",
        gpus=machine["gpus"],
        cores=machine["cores"],
        workers=values["clients"] if peer == "torch" else workers,
        tau=values.get("tau"),
        local_epochs=values.get("local_epochs"),
        keep_momentum=values["algo"] == "localsgd",
        reading=reading,
        rounds_per_record=rounds_per_record(values, flags["device"]),
        **{key: values[key] for key in copied.split() if key in values},
    ).save()
    isolation = [*offline.UNSHARE, args.peer_python, "-m", "peers.offline"] if machine["unshare"] else []
    return [*isolation, str(shutil.which(args.peer_python)), "-m", f"peers.{peer}_sim", flags["out"]]


def time_one(run: report.Run, values: Values, args: argparse.Namespace, machine: Values) -> report.Run:
    log = args.out / f"{run['workload']} {report.label(run)} {run['repeat']}.log".replace(" ", "-")
    # Not under --out: Ray's sockets go here, and their paths must be short.
    with tempfile.TemporaryDirectory(prefix="") as folder:
        flags = {"device": machine["device"], "dataset": values["dataset"], "precision": run["precision"]}
        flags |= {"seed": run["repeat"], "out": folder}
        if run["contender"] == "fedsim":
            command = fedsim_command(run["workload"], values, flags)
        else:
            command = peer_command(run, values, flags, args, machine)
        try:
            cost = measure.watch(command, environment(machine["device"]), log, args.timeout)
            records = math.ceil(values["rounds"] / rounds_per_record(values, machine["device"]))
            return run | cost | measure.read_metrics(Path(folder, "metrics.csv"), records)
        except measure.Failed as failure:
            return run | {"error": f"{failure}; see {log}"}


def entrants(workload: str, args: argparse.Namespace, machine: Values) -> list[dict[str, Any]]:
    found = []
    for contender in dict.fromkeys(args.contenders or NEEDS):
        if reason := obstacle(contender, workload, args, machine):
            print(f"{workload}: skipping {contender}: {reason}", file=sys.stderr)
            continue
        wanted = args.precisions if contender == "fedsim" else args.peer_precisions
        for precision in dict.fromkeys(wanted) if machine["bf16"] else ["fp32"]:
            entrant = {"workload": workload, "contender": contender, "precision": precision}
            for processes in [None] if contender in ("fedsim", "torch") else args.peer_workers:
                found.append(entrant | {"processes": processes})
    return found


def main(scratch: str) -> int:
    args = parse()
    require(args.rounds != 1, "--rounds must be at least 2, because the first is left out")
    args.out = args.out or Path("runs", time.strftime("side-by-side-%Y%m%d-%H%M%S"))
    path = args.out / "results.json"
    require(not path.exists(), f"{path} exists; choose another --out")
    machine = inspect(args)
    plan = {workload: entrants(workload, args, machine) for workload in args.workloads}
    plan = {workload: field for workload, field in plan.items() if field}
    require(plan, "there is nothing to run; choose other --contenders")
    args.out.mkdir(parents=True, exist_ok=True)
    settings = {name: settings_of(name, args, machine, data_of(name, args, scratch)) for name in plan}
    runs: list[report.Run] = []
    for repeat in range(args.repeats):
        for field in plan.values():
            # Every other repeat runs backwards, so that a drift in the machine's speed favours nobody.
            for entrant in reversed(field) if repeat % 2 else field:
                run = time_one(entrant | {"repeat": repeat}, settings[entrant["workload"]], args, machine)
                runs.append(run)
                results = {"options": vars(args), "machine": machine, "workloads": settings, "runs": runs}
                path.write_text(json.dumps(results, indent=1, default=str))
                outcome = run.get("error") or f"{run['rate']:,.0f} samples/s, {run['process_s']:.0f} s"
                progress = f"{repeat + 1}/{args.repeats}"
                print(progress, run["workload"], report.label(run), outcome, file=sys.stderr)

    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    print("\nOn {device} ({hardware}, {cores} cores);".format(**machine), versions)
    for workload, values in settings.items():
        length = ", ".join(f"{key.replace('_', ' ')} {values[key]}" for key in OVERRIDES if key in values)
        print(f"\n{workload} on {'made-up text' if workload in TEXT else args.dataset}: {length}\n")
        print(report.table([run for run in runs if run["workload"] == workload]))
    print(f"\nMedians (lowest–highest) of {args.repeats}. Every run is in {path}.")
    return int(any("error" in run for run in runs))


if __name__ == "__main__":
    try:
        with tempfile.TemporaryDirectory() as folder:
            sys.exit(main(folder))
    except BadInput as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
