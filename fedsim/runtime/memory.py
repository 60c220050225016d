"""How many clients train at once, and whether a run fits in memory."""

import math
from dataclasses import dataclass

import torch

from fedsim.errors import require
from fedsim.runtime import machine
from fedsim.runtime.job import Experiment
from fedsim.runtime.kit import Kit
from fedsim.runtime.placement import Placement
from fedsim.training.traits import Traits

MB, GB = 2**20, 2**30
# A CPU is fastest while a wave stays near its last cache. A GPU gains until its kernels are large, and
# from there on grouped convolutions are no faster than separate ones.
_CPU_WAVE, _GPU_WAVE, _GPU_CLIENT = 32 * MB, 4 * GB, 400 * MB
_PROCESS = 150 * MB
# With its graph's pool and the copies that check a replay, a wave peaks at this multiple of its estimate.
_WAVE_PEAK = 3


@dataclass(frozen=True)
class GpuRoom:
    """One worker's bytes of its GPU, and the one budget for its wave, its evaluation and its store.

    Waves and evaluation batches change the rounding, so they follow `total`, which is the same in every
    run. Only the store, whose place changes no number, looks at what is `free`.
    """

    total: int
    free: int

    @property
    def wave(self) -> int:
        return min(_GPU_WAVE, self.total // 8)

    @property
    def evaluation(self) -> int:
        return min(GB, self.total // 16)


def gpu_room(placement: Placement, device: torch.device) -> GpuRoom | None:
    if device.type != "cuda":
        return None
    sharers = placement.devices.count(str(device))
    free, total = torch.cuda.mem_get_info(device)
    return GpuRoom(total // sharers, free // sharers)


@dataclass(frozen=True)
class Footprint:
    experiment: Experiment
    kit: Kit
    traits: Traits

    @property
    def batch(self) -> int:
        return int(self.experiment.plan.batch.max())

    @property
    def client(self) -> int:
        """Bytes for one client in training: its rows, two gradients and a batch's activations."""
        rows = sum(row.nbytes for row in self.kit.template.values()) + 2 * self.kit.model["weights"].nbytes
        return rows + self.batch * self.traits.sample_bytes

    @property
    def stored(self) -> int:
        """Bytes that all clients keep by the end of the run, and a round's staged copies."""
        plan = self.experiment.plan
        trained = plan.clients * (1 - (1 - plan.participation) ** plan.rounds)
        return int((trained + plan.cohort_size) * self.kit.kept_bytes)

    def wave(self, workers: int, room: GpuRoom | None) -> int:
        """The most clients that one worker trains at once."""
        settings, plan = self.experiment.settings.engine, self.experiment.plan
        if settings.deterministic:
            return 1
        if room is None:
            fits = _CPU_WAVE // self.client
        else:
            fits = room.wave // self.client if self.client < _GPU_CLIENT else 1
        return max(1, min(settings.wave or fits, math.ceil(plan.cohort_size / workers)))

    def store_fits(self, workers: int, wave: int, room: GpuRoom) -> bool:
        """Whether what clients keep can lie on the GPU, and still leave a margin for its libraries."""
        left = room.free - _WAVE_PEAK * wave * self.client - room.evaluation
        return self.stored / workers < 0.75 * left

    def check(self, placement: Placement) -> None:
        """Refuse a run that cannot fit, with the largest part of it and what would shrink that."""
        plan, workers = self.experiment.plan, len(placement.devices)
        wave = self.wave(workers, None) if self.experiment.settings.engine.wave else 1
        robust = self.experiment.settings.stages.robust
        messages = 2 * plan.cohort_size * self.kit.uplinks["round"].length * 4 if robust else 0
        on_device = {
            "training; lower --batch-size, --wave or --workers": workers * wave * self.client,
            "copies of the model; lower --workers": workers * 4 * self.kit.model["weights"].nbytes,
            "messages that --aggregate compares; lower --cohort": messages,
        }
        # A checkpoint brings every worker's clients to the first.
        remedy = "state that clients keep; lower --clients, or keep less (momentum, controls, error feedback)"
        on_host = {remedy: self.stored * (2 * workers - 1) // workers, "workers": workers * _PROCESS}
        if placement.devices[0] == "cpu":
            _require_room(on_host | on_device, machine.memory(), "memory")
            return
        data = workers * self.experiment.dataset.train.inputs().nbytes
        on_device["the data set, which each worker holds; lower --train-samples"] = data
        room = sum(torch.cuda.get_device_properties(gpu).total_memory for gpu in set(placement.devices))
        _require_room(on_device, room, "GPU memory")
        _require_room(on_host, machine.memory(), "memory")


def _require_room(parts: dict[str, int], room: int, what: str) -> None:
    largest = max(parts, key=parts.__getitem__)
    require(
        sum(parts.values()) <= room,
        f"this run needs about {sum(parts.values()) / GB:,.1f} GiB of {what}, and there are {room / GB:,.1f}."
        f"\n{parts[largest] / GB:,.1f} GiB of it is for {largest}.",
    )
