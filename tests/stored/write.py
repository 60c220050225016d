"""How the folders beside this file were written. They stand for users' old runs, so never write them anew.

    git worktree add RELEASE 1b4be19 && PYTHONPATH=RELEASE python tests/stored/write.py

NAME/ is a run that ended half way. whole/NAME/ has the logs and the model of the same run made in one go.

Three things were changed afterwards, and only in text files: this folder's path became {stored} in
config.toml, the host's name became "host" in run.json, and the empty .lock files were removed.
"""

import json
import os
import shutil
import signal
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

import fedsim

HERE = Path(__file__).resolve().parent
COMMON = {
    **{"dataset": "blobs.npz", "model": "linear", "clients": 4, "tau": 2, "batch_size": 8, "lr": 0.05},
    **{"schedule": "constant", "rounds": 8, "eval_every": 2},
    **{"workers": 1, "device": "cpu", "precision": "fp32", "quiet": True},
}
RUNS = {
    "blocking": {"algo": "localsgd", "gmf": 0.5, "workers": 2},
    "overlapped": {"algo": "overlap"},
    "fedbn": {"algo": "fedbn", "model": "net.py:net", "partition": "dirichlet:0.5", "val_fraction": 0.2},
    "compressed": {"algo": "fedavg", "model": "net.py:net", "compress": "topk:0.5", "swa_start": 0.5},
    "private": {"algo": "fedavg", "clients": 12, "cohort": 6, "dp_clip": 0.5, "dp_noise": 1.0},
    "interrupted": {"algo": "scaffold", "cohort": 2, "schedule": "cosine", "rounds": 60, "eval_every": 10},
}


def write_data():
    random = np.random.default_rng(0)
    arrays = {}
    for split, count in (("train", 240), ("test", 60)):
        labels = np.arange(count) % 3
        arrays[f"x_{split}"] = (random.normal(size=(count, 8)) + 2 * np.eye(8)[labels]).astype(np.float32)
        arrays[f"y_{split}"] = labels
    np.savez("blobs.npz", **arrays)


def interrupt_after_a_row(folder):
    metrics = folder / "metrics.csv"
    while not metrics.exists() or metrics.read_text().count("\n") < 2:
        time.sleep(0.001)
    os.kill(json.loads((folder / "run.json").read_text())["workers"][0]["pid"], signal.SIGTERM)


def write_half(name, settings):
    if name == "interrupted":
        threading.Thread(target=interrupt_after_a_row, args=[Path(name)]).start()
        with suppress(KeyboardInterrupt):
            fedsim.run(**settings, out=name)
    else:
        fedsim.run(**settings | {"rounds": 4}, out=name)
    config = Path(name, "config.toml")
    config.write_text(config.read_text().replace(str(HERE), "{stored}"))
    info = Path(name, "run.json")
    info.write_text(info.read_text().replace(f'"host": "{socket.gethostname()}"', '"host": "host"'))
    Path(name, ".lock").unlink(missing_ok=True)


def write_whole(name, settings):
    fedsim.run(**settings, out="scratch")
    Path("whole", name).mkdir(parents=True)
    for file in ("metrics.csv", "rounds.csv", "model.pt"):
        shutil.copy(Path("scratch", file), Path("whole", name))
    shutil.rmtree("scratch")


if __name__ == "__main__":
    os.chdir(HERE)
    write_data()
    for name, own in RUNS.items():
        write_half(name, COMMON | own)
        write_whole(name, COMMON | own)
