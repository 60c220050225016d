"""What happens to a message on the client's side: faults, compression and clipping."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedsim.algorithm import Message
from fedsim.errors import require
from fedsim.exchange import compress
from fedsim.exchange.message import MessageLayout
from fedsim.settings.stages import StageSettings
from fedsim.state.layout import Layout
from fedsim.util.seeding import derive, stream
from fedsim.util.tensors import Rows, upload


class When(NamedTuple):
    """Tells a run's exchanges apart, for their seeds. Only rounds in lockstep have more than one."""

    round_index: int
    step: int = 0


def faulty_clients(settings: StageSettings, clients: int, seed: int) -> np.ndarray:
    """Whether each client misbehaves."""
    return stream(seed, "faulty").permutation(clients) < settings.faulty_among(clients)


@dataclass(frozen=True)
class Uplink:
    """The stages for one kind of message. What they carry between rounds is in each client's rows."""

    name: str
    layout: MessageLayout
    settings: StageSettings
    model: Layout
    clients: int
    seed: int

    @cached_property
    def nbytes(self) -> int:
        """The size of one client's message as it is sent."""
        compressors = self._compressors.values()
        uncompressed = self.layout.entries_length - sum(compressor.length for compressor in compressors)
        return uncompressed * self.model.dtype.itemsize + sum(compressor.nbytes for compressor in compressors)

    @property
    def summable(self) -> bool:
        """Whether messages can be added up in transit, as a ring all-reduce needs."""
        return not self.settings.robust and self.settings.compress in (None, "bf16")

    @cached_property
    def state(self) -> Rows:
        """One row of each thing that a client carries from one message to the next."""
        state = {}
        for entry, compressor in self._compressors.items():
            if self.settings.error_feedback:
                state[f"{self.name}/residual/{entry}"] = torch.zeros(1, compressor.length)
            memory = compressor.memory()
            if memory is not None:
                state[f"{self.name}/memory/{entry}"] = memory
        return {key: row.to(self.model.device, self.model.dtype) for key, row in state.items()}

    @cached_property
    def _vectors(self) -> list[str]:
        """A single number, such as FedNova's reach, is bookkeeping: never compressed and never faked."""
        return [entry for entry, shape in self.layout.shapes.items() if shape.numel() > 1]

    @cached_property
    def _compressors(self) -> dict[str, compress.Compressor]:
        method = self.settings.compress
        if not method:
            return {}
        shared = self.model.shared["weights"]
        slots = [slot for slot in self.model.slots["weights"] if slot.span.stop <= shared]
        return {
            entry: compress.choose(method, self.layout.shapes[entry], slots, self.settings.error_feedback)
            for entry in self._vectors
        }

    @cached_property
    def _is_faulty(self) -> np.ndarray:
        """Whether each client corrupts its messages. One with wrong labels sends what it has learnt."""
        if self.settings.fault == "labels":
            return np.zeros(self.clients, bool)
        return faulty_clients(self.settings, self.clients, self.seed)

    def transmit(self, message: Message, clients: np.ndarray, rows: Rows, when: When) -> Message:
        """What arrives, each entry as [n, length]. `rows` holds these clients' `state`."""
        found = {entry: value.shape[1:] for entry, value in message.items()}
        require(
            found == self.layout.shapes,
            f"`send` must return the same names and shapes each time, not {found}",
        )
        flat = {entry: message[entry].reshape(len(clients), -1) for entry in self.layout.shapes}
        for entry in self._vectors:
            if self.settings.faulty and self._is_faulty[clients].any():
                seeds = self._seeds(f"fault {entry}", clients, when)
                flat[entry] = self._corrupt(flat[entry], clients, seeds)
            if entry in self._compressors:
                flat[entry] = self._compress(entry, flat[entry], rows, self._seeds(entry, clients, when))
        return flat if self.settings.dp_clip is None else _clipped(flat, self.settings.dp_clip)

    def _seeds(self, purpose: str, clients: np.ndarray, when: When) -> Iterator[int]:
        return (derive(self.seed, f"uplink {purpose}", *when, client) for client in clients.tolist())

    def _corrupt(self, values: Tensor, clients: np.ndarray, seeds: Iterator[int]) -> Tensor:
        faulty = self._is_faulty[clients]
        scale = self.settings.fault_scale
        if self.settings.fault == "signs":
            return values * upload(np.where(faulty, -scale, 1)[:, None], values.device, values.dtype)
        values = values.clone()
        for row, is_faulty, seed in zip(values, faulty, seeds, strict=True):
            if is_faulty:
                size = row.norm() * scale / len(row) ** 0.5
                row.normal_(generator=torch.Generator(row.device).manual_seed(seed)).mul_(size)
        return values

    def _compress(self, entry: str, values: Tensor, rows: Rows, seeds: Iterator[int]) -> Tensor:
        residual = rows.get(f"{self.name}/residual/{entry}")
        owed = values if residual is None else residual.add_(values)
        decoded = self._compressors[entry].apply(owed, rows.get(f"{self.name}/memory/{entry}"), seeds)
        if residual is not None:
            residual -= decoded
        return decoded


def _clipped(flat: Message, bound: float) -> Message:
    """Scale each client's entries, taken together, to a length of at most `bound`."""
    # On a CPU `norm` comes out too low for long rows, which would let a message exceed the bound.
    squares = torch.stack([value.square().sum(1, keepdim=True) for value in flat.values()]).sum(0)
    factors = (bound / squares.sqrt()).clamp_(max=1)
    return {entry: value * factors for entry, value in flat.items()}
