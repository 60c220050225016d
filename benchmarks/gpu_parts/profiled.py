"""Algorithms that run torch's profiler inside their worker, for a few rounds after the warm-up."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from fedsim import Algorithm, Message, Server
from fedsim.algorithms.fedavg import FedAvg
from fedsim.algorithms.localsgd import LocalSGD


@dataclass(frozen=True)
class Profiled(Algorithm):
    """Profiles from the end of one round to the end of a later one."""

    totals: str = "totals.json"
    """The file for the count and the microseconds of each kernel and each call."""
    after_round: int = 4
    """The round, counted from 0, at whose end the profiler starts."""
    for_rounds: int = 2
    """How many rounds it sees."""

    def update(self, server: Server, mean: Message) -> None:
        super().update(server, mean)
        if server.round == self.after_round:
            torch.cuda.synchronize()
            _profiler().start()
        elif server.round == self.after_round + self.for_rounds:
            torch.cuda.synchronize()
            _profiler().stop()
            Path(self.totals).write_text(json.dumps(_totals(_profiler())))


@dataclass(frozen=True)
class ProfiledLocalSGD(Profiled, LocalSGD):
    """Local SGD under the profiler."""


@dataclass(frozen=True)
class ProfiledFedAvg(Profiled, FedAvg):
    """FedAvg under the profiler."""


@cache
def _profiler() -> profile:
    return profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA])


def _totals(profiler: profile) -> dict[str, list[tuple[float, int, str]]]:
    totals: dict[str, list[tuple[float, int, str]]] = {"GPU": [], "host": []}
    for event in profiler.key_averages():
        if event.device_type == DeviceType.CPU:
            totals["host"].append((event.self_cpu_time_total, event.count, event.key))
        else:
            totals["GPU"].append((event.self_device_time_total, event.count, event.key))
    return totals
