"""What a GPU test uses to choose its GPUs, to break the stand-in on purpose, and to read its logs."""

import os
from dataclasses import dataclass

import pytest
import torch

IS_ACTIVE = "STANDIN_MAIL" in os.environ
LAUNCHES = {"kernel", "copy", "memset", "cublas", "cudnn", "nccl", "replay"}


@dataclass
class Log:
    """What one process asked of the driver: a (kind, detail) pair for each call."""

    lines: list

    def details(self, kind):
        return [detail for found, detail in self.lines if found == kind]

    def count(self, *kinds):
        return sum(kind in kinds for kind, _ in self.lines)

    def graph_sizes(self):
        """The nodes of each graph that was captured."""
        return [int(nodes) for nodes in self.details("graph")]


class StandIn:
    """The `gpus` fixture. Settings reach the workers of the runs that the test starts afterwards."""

    def __init__(self, monkeypatch, folder):
        self._monkeypatch = monkeypatch
        self._folder = folder
        self._expected = []
        monkeypatch.setenv("STANDIN_LOG", str(folder))

    def use(self, count):
        """Show so many GPUs. On real ones, the test is skipped if there are too few."""
        if IS_ACTIVE:
            self.set(gpus=count)
            return
        if torch.cuda.device_count() < count:
            pytest.skip(f"needs {count} GPUs")
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        present = visible.split(",") if visible else [str(index) for index in range(count)]
        self._monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(present[:count]))

    def set(self, **settings):
        """Set STANDIN_* variables, as in `set(graph_us=1000)`. On real GPUs this skips the test."""
        if not IS_ACTIVE:
            pytest.skip("only the stand-in can be told how to behave")
        for name, value in settings.items():
            self._monkeypatch.setenv(f"STANDIN_{name.upper()}", str(value))

    def expect_fault(self, words):
        self._expected.append(words)

    def logs(self):
        """One for each process that has used the stand-in; none on real GPUs."""
        paths = sorted(self._folder.glob("*.log"), key=lambda path: int(path.stem))
        return [_read(path) for path in paths]

    def log_of(self, worker):
        """Of an entry of run.json's `workers`."""
        return _read(self._folder / f"{worker['pid']}.log")

    def unexpected_faults(self):
        faults = [fault for log in self.logs() for fault in log.details("FAULT")]
        return [fault for fault in faults if not any(words in fault for words in self._expected)]


def _read(path):
    return Log([line.partition(" ")[::2] for line in path.read_text().splitlines()])
