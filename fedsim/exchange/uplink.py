"""What happens to a message on the client's side: faults, compression and clipping."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedsim.algorithm import Message
from fedsim.exchange import compress, faults
from fedsim.exchange.message import MessageLayout
from fedsim.settings.stages import StageSettings
from fedsim.state.fragments import Fragment
from fedsim.state.layout import Layout
from fedsim.util.seeding import derive
from fedsim.util.tensors import Rows


class When(NamedTuple):
    """Tells a run's exchanges apart, for their seeds. Only rounds in lockstep have more than one."""

    round_index: int
    step: int = 0


@dataclass(frozen=True)
class Uplink:
    """The stages for one kind of message. What they carry between rounds is in each client's rows."""

    name: str
    layout: MessageLayout
    settings: StageSettings
    model: Layout
    clients: int
    seed: int
    cohort: int | None = None
    """How many clients a round has, where that is not all."""
    is_inspected: bool = False
    """The algorithm looks at each message, in `aggregate`."""
    columns: slice | None = None
    """The weights that a message stands for, where that is not all the shared ones."""

    def of_fragment(self, fragment: Fragment) -> "Uplink":
        name = f"fragment from {fragment.span.start}"
        return replace(self, name=name, layout=MessageLayout(fragment.shapes, {}), columns=fragment.span)

    @cached_property
    def nbytes(self) -> int:
        """The size of one client's message as it is sent."""
        compressors = self._compressors.values()
        uncompressed = self.layout.entries_length - sum(compressor.length for compressor in compressors)
        return uncompressed * self.model.dtype.itemsize + sum(compressor.nbytes for compressor in compressors)

    @property
    def summable(self) -> bool:
        """Whether messages can be added up in transit, as a ring all-reduce needs."""
        return not (self.settings.robust or self.is_inspected) and self.settings.compress in (None, "bf16")

    @property
    def holds_messages(self) -> bool:
        """Whether a round's messages are all needed at once, so that they cannot join a running sum."""
        return self.settings.robust or self.settings.colluding or self.is_inspected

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
    def center(self) -> Tensor:
        """The latest aggregate, around which `--aggregate clip` clips the next messages."""
        return torch.zeros(self.layout.entries_length, dtype=self.model.dtype, device=self.model.device)

    @property
    def server_state(self) -> Rows:
        """What the server carries from one aggregate to the next."""
        return {f"{self.name}/center": self.center} if self.settings.clips_around_center else {}

    @cached_property
    def vectors(self) -> list[str]:
        """A single number, such as FedNova's reach, is bookkeeping: never compressed and never faked."""
        return [entry for entry, shape in self.layout.shapes.items() if shape.numel() > 1]

    @cached_property
    def _compressors(self) -> dict[str, compress.Compressor]:
        method = self.settings.compress
        if not method:
            return {}
        columns = self.columns or slice(0, self.model.shared["weights"])
        slots = [
            replace(slot, span=slice(slot.span.start - columns.start, slot.span.stop - columns.start))
            for slot in self.model.slots["weights"]
            if columns.start <= slot.span.start and slot.span.stop <= columns.stop
        ]
        return {
            entry: compress.choose(method, self.layout.shapes[entry], slots, self.settings.error_feedback)
            for entry in self.vectors
            if not self._holds_statistics(entry)
        }

    def _holds_statistics(self, entry: str) -> bool:
        """Those of a further model go whole too, since a change that comes late makes a variance negative."""
        return entry == "statistics" and self.layout.shapes[entry] == (self.model.shared["buffers"],)

    @cached_property
    def is_faulty(self) -> np.ndarray:
        return faults.faulty_clients(self.settings, self.clients, self.seed)

    def transmit(self, message: Message, clients: np.ndarray, rows: Rows, when: When) -> Message:
        """What arrives, each entry as [n, length]. `rows` holds these clients' `state`."""
        self.layout.check(message)
        flat = {entry: message[entry].reshape(len(clients), -1) for entry in self.layout.shapes}
        for entry in self.vectors:
            flat[entry] = self._corrupt(entry, flat[entry], clients, when)
            if entry in self._compressors:
                flat[entry] = self._compress(entry, flat[entry], rows, self._seeds(entry, clients, when))
        return flat if self.settings.dp_clip is None else _clipped(flat, self.settings.dp_clip)

    def transmit_statistics(self, clients: np.ndarray, rows: Rows, when: When) -> Tensor | None:
        """[n, m] the changes of the model's statistics, as they arrive. Faulty clients lie about them too."""
        changes = self.layout.statistics_changes(rows, self.model.dtype)
        span = self.layout.statistics_spans.get("buffers")
        if changes is not None and span and self.settings.faulty:
            buffers = changes[:, : span.stop - span.start]
            buffers.copy_(self._corrupt("statistics", buffers, clients, when))
        return changes

    def _seeds(self, purpose: str, clients: np.ndarray, when: When) -> Iterator[int]:
        return (derive(self.seed, f"uplink {purpose}", *when, client) for client in clients.tolist())

    def _corrupt(self, entry: str, values: Tensor, clients: np.ndarray, when: When) -> Tensor:
        """Wrong labels corrupt the training instead, and colluding clients wait for the others."""
        settings = self.settings
        if not settings.faulty or settings.fault not in ("signs", "noise"):
            return values
        faulty = self.is_faulty[clients]
        if not faulty.any():
            return values
        scale = settings.scale_of_fault(self.cohort or self.clients)
        if settings.fault == "signs":
            return faults.flip_signs(values, faulty, scale)
        return faults.replace_with_noise(values, faulty, scale, self._seeds(f"fault {entry}", clients, when))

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
