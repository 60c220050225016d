"""How many clients train at once, and whether a run fits in memory."""

import math
from dataclasses import dataclass

import torch

from fedsim.engine.facts import ModelFacts
from fedsim.errors import require
from fedsim.experiment.experiment import Experiment
from fedsim.experiment.placement import Placement
from fedsim.orders import Gossip, Hierarchical, order_of
from fedsim.process import machine
from fedsim.startup.build import AlgorithmState
from fedsim.startup.feeds import data_bytes, is_streamed

MB = 2**20
GB = 2**30
# A CPU is fastest while a wave stays near its last cache. A GPU gains until its kernels are large, and
# from there on grouped convolutions are no faster than separate ones.
_CPU_WAVE = 32 * MB
_CPU_ROWS = 256 * MB
_GPU_WAVE = 4 * GB
_GPU_CLIENT = 400 * MB
_CPU_EVALUATION = 16 * MB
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
    def wave_peak(self) -> int:
        return _WAVE_PEAK * self.wave

    @property
    def evaluation(self) -> int:
        return min(GB, self.total // 16)


def gpu_room(placement: Placement, device: torch.device) -> GpuRoom | None:
    if device.type != "cuda":
        return None
    sharers = placement.devices.count(str(device))
    free, total = torch.cuda.mem_get_info(device)
    return GpuRoom(total // sharers, free // sharers)


def evaluation_batch(facts: ModelFacts, output_bytes: int, room: GpuRoom | None) -> int:
    """`output_bytes` are one sample's. Over a large vocabulary they dwarf all else."""
    budget = room.evaluation if room else _CPU_EVALUATION
    fits = budget // max(1, facts.sample_bytes)
    outputs_fit = budget // max(1, output_bytes)
    return max(facts.smallest_batch, min(max(fits, 32), 2048, outputs_fit))


@dataclass(frozen=True)
class Footprint:
    """Estimates of what a run takes, in bytes."""

    experiment: Experiment
    state: AlgorithmState
    facts: ModelFacts
    low_rank: int = 0
    """Of one client's weights, the bytes that its steps never touch, since the wave shares them."""

    @property
    def batch(self) -> int:
        return int(self.experiment.plan.batch.max())

    @property
    def _weights(self) -> int:
        return self.state.server.model["weights"].nbytes

    @property
    def client(self) -> int:
        """Bytes for one client in training: its rows, two gradients and a batch's activations."""
        schema = self.state.schema
        rows = sum(row.nbytes for row in (*schema.everything.values(), *schema.received.values()))
        gradients = 3 if self._at_once < self.batch else 2
        # A further pass has weights and a gradient of its own.
        further = 2 if self._takes_passes else 0
        return rows + (gradients + further) * self._weights + self._activations

    @property
    def _at_once(self) -> int:
        return min(self.batch, self.experiment.settings.optimizer.micro_batch or self.batch)

    @property
    def _activations(self) -> int:
        return self._at_once * self.facts.sample_bytes

    @property
    def _takes_passes(self) -> bool:
        return self.state.server.hook_facts.takes_passes

    @property
    def _is_mostly_personal(self) -> bool:
        return 2 * sum(row.nbytes for row in self.state.schema.personal.values()) > self._weights

    @property
    def stored(self) -> int:
        """Bytes that all clients keep by the end of the run, and a round's staged copies."""
        plan = self.experiment.plan
        trained = plan.clients * (1 - max(1 - plan.participation, 0) ** plan.rounds)
        return int((trained + plan.cohort_size) * self.state.schema.kept_bytes)

    def of_order(self, workers: int) -> int:
        """Bytes that all workers hold for gossip's messages, or for the servers of a hierarchy's groups."""
        order = order_of(self.experiment.settings.algorithm)
        message = 4 * self.state.uplink.layout.length
        if isinstance(order, Gossip):
            return self.experiment.plan.clients * message
        if isinstance(order, Hierarchical):
            server = sum(tensor.nbytes for tensor in self.state.server.tensors().values())
            return workers * order.groups * (server + message)
        return 0

    def wave(self, workers: int, room: GpuRoom | None) -> int:
        """How many clients one worker trains at once, where nothing is timed."""
        is_large = room is not None and self.client >= _GPU_CLIENT
        if is_large and not self.experiment.settings.engine.wave:
            return 1
        return self.largest_wave(workers, room)

    def largest_wave(self, workers: int, room: GpuRoom | None) -> int:
        settings = self.experiment.settings.engine
        plan = self.experiment.plan
        if settings.deterministic or self.state.schema.trains_alone:
            return 1
        if room:
            fits = room.wave // self.client
        else:
            # A low-rank layer's rows and gradients never enter the cache, but they do take memory.
            cached = self.client - 3 * self.low_rank
            if self._takes_passes or self._is_mostly_personal:
                # Further passes, or loading personal layers, push even one client's rows out of the cache.
                # A narrow wave then gains nothing.
                cached = max(1, self._activations)
            fits = min(_CPU_WAVE // cached, _CPU_ROWS // self.client)
        return max(1, min(settings.wave or fits, math.ceil(plan.at_once / workers)))

    def store_fits(self, workers: int, way: str, wave: int, room: GpuRoom) -> bool:
        """Whether what clients keep can lie on the GPU, and still leave a margin for its libraries."""
        peak = _WAVE_PEAK * wave * self.client
        if way in ("patches", "streams"):
            # The estimate leaves out patches and each stream's scratch. Their trial stayed below this.
            peak = max(peak, room.wave_peak)
        left = room.free - peak - room.evaluation
        return (self.stored + self.of_order(workers)) / workers < 0.75 * left

    def check(self, placement: Placement) -> None:
        """Refuse a run that cannot fit, with the largest part of it and what would shrink that."""
        plan = self.experiment.plan
        workers = len(placement.devices)
        wave = self.wave(workers, None) if self.experiment.settings.engine.wave else 1
        are_held = self.state.uplink.holds_messages
        messages = 2 * plan.cohort_size * self.state.uplink.layout.length * 4 if are_held else 0
        in_flight = (plan.concurrency + plan.cohort_size) if plan.concurrency else 0
        on_device = {
            "training; lower --batch-size, --micro-batch, --wave or --workers": workers * wave * self.client,
            "copies of the model; lower --workers": workers * 4 * self._weights,
            "frozen weights, which each worker holds; lower --workers": workers * self.facts.frozen_bytes,
            "messages in flight; lower --concurrency": 2 * in_flight * self.state.uplink.layout.length * 4,
            "messages that the server compares; lower --cohort": messages,
            "neighbours' messages or groups' servers; lower --clients or --groups": self.of_order(workers),
        }
        # A checkpoint brings every worker's clients to the first.
        remedy = "state that clients keep; lower --clients, or keep less (momentum, controls, error feedback)"
        on_host = {remedy: self.stored * (2 * workers - 1) // workers, "workers": workers * _PROCESS}
        if placement.devices[0] == "cpu":
            _require_room(on_host | on_device, machine.memory(), "memory")
            return
        if not is_streamed(self.experiment, torch.device(placement.devices[0])):
            data = workers * data_bytes(self.experiment.dataset)
            on_device["the data set, which each worker holds; add --stream-data"] = data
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
