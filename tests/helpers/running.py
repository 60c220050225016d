"""Small real runs, in this process's fork server or as a command, for the tests of the runtime."""

import csv
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import torch

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "stored"
SABOTEUR = Path(__file__).with_name("saboteur.py")
PATIENCE = 120


def write_blobs(path, samples=240, ordered=False, shift=0.0):
    """Three well-separated classes of 8 features."""
    random = np.random.default_rng(0)
    arrays = {}
    for split, count in (("train", samples), ("test", 60)):
        labels = np.arange(count) % 3
        labels = np.sort(labels) if ordered else labels
        arrays[f"x_{split}"] = random.normal(size=(count, 8)) + 3 * np.eye(8)[labels] + shift
        arrays[f"y_{split}"] = labels
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **arrays)
    return str(path)


def small(folder, **changes):
    """The settings of a run of 8 rounds into folder/run. A change to None leaves a setting out."""
    settings = {
        **{"algo": f"{SABOTEUR}:Saboteur", "dataset": write_blobs(folder / "blobs.npz"), "model": "linear"},
        **{"clients": 4, "workers": 2, "device": "cpu", "precision": "fp32", "engine": "plain"},
        **{"rounds": 8, "tau": 2, "batch_size": 8, "lr": 0.05, "eval_every": 1, "out": str(folder / "run")},
    }
    return {key: value for key, value in (settings | changes).items() if value is not None}


def as_flags(settings):
    return [str(word) for key, value in settings.items() for word in (f"--{key}", value)]


def info(folder):
    return json.loads(Path(folder, "run.json").read_text())


def rows(folder):
    """Those that follow round 0."""
    return [row for row in all_rows(folder) if row["round"] != "0"]


def all_rows(folder):
    """metrics.csv as text, without the columns that are measured in real seconds."""
    with suppress(FileNotFoundError), Path(folder, "metrics.csv").open() as file:
        timed = ("compute_s", "comm_s", "wall_s")
        return [{key: row[key] for key in row if key not in timed} for row in csv.DictReader(file)]
    return []


def weights(folder):
    state = torch.load(Path(folder, "model.pt"), weights_only=True)
    return torch.cat([tensor.flatten().double() for tensor in state.values()])


def assert_same_run(found, expected):
    assert torch.equal(weights(found), weights(expected))
    assert all_rows(found) == all_rows(expected)
    assert Path(found, "rounds.csv").read_text() == Path(expected, "rounds.csv").read_text()


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.name != ".lock"}


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return found


def workers_of(folder):
    return [worker["pid"] for worker in info(folder)["workers"]]


@contextmanager
def command(*words, env=None, **options):
    """Python with these arguments, in a process group of its own. Whatever is left of it is ended."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    arguments, env = [sys.executable, *map(str, words)], os.environ | (env or {})
    with subprocess.Popen(arguments, env=env, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                parent = psutil.Process(process.pid)
                for member in [parent, *parent.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()


def torchrun(*words, **options):
    env = {"GLOO_SOCKET_IFNAME": next(name for name in psutil.net_if_addrs() if name.startswith("lo"))}
    env |= options.pop("env", {})
    return command("-m", "torch.distributed.run", "--master-addr", "127.0.0.1", *words, env=env, **options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
