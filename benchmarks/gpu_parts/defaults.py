"""Runs Local SGD and Overlap-Local-SGD to the end with default settings, on all GPUs."""

import sys
import time

import fedsim
from gpu_parts.task import Task

COLUMNS = [
    "algo",
    "placement",
    "replayed",
    "samples/s",
    "compute s",
    "comm s",
    "wall s",
    "with start-up",
    "test %",
]


def figures(task: Task, algo: str) -> list[str]:
    length = {"rounds": 2} if task.rehearse else {}
    start = time.perf_counter()
    run = fedsim.run(algo=algo, out=task.output.with_name(algo), **task.settings("default"), **length)
    seconds = time.perf_counter() - start
    if run.status != "done":
        raise RuntimeError(f"the run is {run.status}")
    info = run.info
    last = {name: column[-1] for name, column in run.columns().items()}
    return [
        "{count} × {backend}, {engine}, {precision}, wave {wave}".format(count=len(info["workers"]), **info),
        "{replayed:,} of {taken:,}".format(**info["steps"]),
        f"{last['samples'] / last['wall_s']:,.0f}",
        *(f"{last[name]:.2f}" for name in ("compute_s", "comm_s", "wall_s")),
        f"{seconds:.1f}",
        f"{last['test_acc']:.1f}",
    ]


if __name__ == "__main__":
    task = Task.from_command_line()
    task.write_heading_row(COLUMNS)
    for algo in ("localsgd", "overlap"):
        cells = [algo]
        with task.going_on(cells):
            cells += figures(task, algo)
        task.write_row(cells)
    sys.exit(bool(task.failures))
