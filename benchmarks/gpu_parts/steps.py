"""Shows where a step's time goes in each workload, from a profile of a real run on one GPU."""

import json
import re
import sys

import fedsim
from fedsim.settings.run import resolve
from gpu_parts.task import WORKLOADS, Task

_ALGORITHMS = {
    "localsgd": "gpu_parts.profiled:ProfiledLocalSGD",
    "fedavg": "gpu_parts.profiled:ProfiledFedAvg",
}
_SHOWN = {"GPU": 8, "host": 2}
_LONGEST_NAME = 110


def profile(task: Task, workload: str) -> None:
    settings = task.settings(workload)
    values = resolve(settings).flat()
    if "local_epochs" in values:
        # Ten epochs of silo would be 100,000 events a round, which say no more than one epoch does.
        settings["local_epochs"] = 1
    window = {"after_round": 2, "for_rounds": 1} if task.rehearse else {"after_round": 4, "for_rounds": 2}
    rounds = window["after_round"] + window["for_rounds"] + 1
    path = task.output.with_name(f"{workload}.json")
    run = fedsim.run(
        **settings | window,
        algo=_ALGORITHMS[values["algo"]],
        totals=str(path),
        workers=1,
        rounds=rounds,
        eval_every=rounds,
        out=task.output.with_name(workload),
    )
    info = run.info
    steps = info["steps"]["taken"] / rounds * window["for_rounds"]
    how = f"{info.get('way', info['engine'])}, {info['precision']}, wave {info['wave']}"
    replayed = "{replayed} of {taken} steps replayed".format(**info["steps"])
    for side, events in json.loads(path.read_text()).items():
        events.sort(reverse=True)
        print(workload, side, *events, sep="\n")
        microseconds = sum(event[0] for event in events)
        count = sum(event[1] for event in events)
        label = f"**all on the {side}**" + (f" ({how}; {replayed})" if side == "GPU" else "")
        task.write_row([workload, f"**{microseconds / steps:,.0f}**", f"**{count / steps:,.1f}**", label])
        for microseconds, count, name in events[: _SHOWN[side]]:
            task.write_row(
                ["", f"{microseconds / steps:,.0f}", f"{count / steps:,.1f}", f"`{shorten(name)}`"]
            )


def shorten(name: str) -> str:
    return re.sub(r"void |at::native::|at::|\(anonymous namespace\)::|c10::", "", name)[:_LONGEST_NAME]


if __name__ == "__main__":
    task = Task.from_command_line()
    task.write("Whole rounds, divided by their steps. A step is one batch of each client in a wave.\n")
    task.write_heading_row(["workload", "µs a step", "calls a step", "kernel or call"])
    for workload in WORKLOADS:
        failure: list[str] = []
        with task.going_on(failure):
            profile(task, workload)
        if failure:
            task.write_row([workload, "", "", *failure])
    sys.exit(bool(task.failures))
