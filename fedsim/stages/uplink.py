"""The way from `send` to `update`: faults, compression and clipping, then the reduce and the noise."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from fedsim.algorithm import Message
from fedsim.errors import require
from fedsim.seeding import derive, stream
from fedsim.settings.stages import StageSettings
from fedsim.stages import compress
from fedsim.training.inputs import upload
from fedsim.training.layout import Layout, Rows


def faulty_clients(settings: StageSettings, clients: int, seed: int) -> np.ndarray:
    """Whether each client misbehaves."""
    return stream(seed, "faulty").permutation(clients) < settings.faulty_among(clients)


@dataclass(frozen=True)
class Uplink:
    """What happens to one kind of message on the client's side."""

    name: str
    shapes: dict[str, torch.Size]
    settings: StageSettings
    layout: Layout
    clients: int
    seed: int

    @cached_property
    def spans(self) -> dict[str, slice]:
        """Where each entry lies in the flat message."""
        ends = accumulate(shape.numel() for shape in self.shapes.values())
        return {k: slice(end - s.numel(), end) for (k, s), end in zip(self.shapes.items(), ends, strict=True)}

    @cached_property
    def length(self) -> int:
        return sum(shape.numel() for shape in self.shapes.values())

    @cached_property
    def nbytes(self) -> int:
        whole = self.length - sum(compressor.length for compressor in self._compressors.values())
        return whole * self.layout.dtype.itemsize + sum(c.nbytes for c in self._compressors.values())

    @property
    def summable(self) -> bool:
        return not self.settings.robust and self.settings.compress in (None, "bf16")

    @cached_property
    def state(self) -> Rows:
        """One row of each thing that a client carries from one message to the next."""
        state = {}
        for entry, compressor in self._compressors.items():
            if self.settings.error_feedback:
                state[f"{self.name}/residual/{entry}"] = torch.zeros(1, compressor.length)
            if (memory := compressor.memory()) is not None:
                state[f"{self.name}/memory/{entry}"] = memory
        return {key: row.to(self.layout.device, self.layout.dtype) for key, row in state.items()}

    @cached_property
    def _vectors(self) -> list[str]:
        """A single number, such as FedNova's reach, is bookkeeping: never compressed and never faked."""
        return [entry for entry, shape in self.shapes.items() if shape.numel() > 1]

    @cached_property
    def _compressors(self) -> dict[str, compress.Compressor]:
        spec, feedback = self.settings.compress, self.settings.error_feedback
        slots = [s for s in self.layout.slots["weights"] if s.span.stop <= self.layout.shared["weights"]]
        return (
            {k: compress.choose(spec, self.shapes[k], slots, feedback) for k in self._vectors} if spec else {}
        )

    @cached_property
    def _liars(self) -> np.ndarray:
        return faulty_clients(self.settings, self.clients, self.seed) & (self.settings.fault != "labels")

    def transmit(self, message: Message, clients: np.ndarray, rows: Rows, when: tuple[int, int]) -> Message:
        """What arrives, each entry as [n, length]. `rows` holds these clients' `state`."""
        found = {entry: value.shape[1:] for entry, value in message.items()}
        require(found == self.shapes, f"`send` must return the same names and shapes each time, not {found}")
        flat = {entry: message[entry].reshape(len(clients), -1) for entry in self.shapes}
        for entry in self._vectors:
            if self.settings.faulty and self._liars[clients].any():
                flat[entry] = self._corrupt(
                    flat[entry], clients, self._seeds(f"fault {entry}", clients, when)
                )
            if entry in self._compressors:
                flat[entry] = self._compress(entry, flat[entry], rows, self._seeds(entry, clients, when))
        return flat

    def clip_factors(self, flat: Message) -> Tensor | None:
        """[n, 1] what scales all of each client's entries, taken together, to the privacy bound."""
        if self.settings.dp_clip is None:
            return None
        # On a CPU `norm` comes out too low for long rows, which would let a message exceed the bound.
        squares = torch.stack([value.square().sum(1, keepdim=True) for value in flat.values()]).sum(0)
        return (self.settings.dp_clip / squares.sqrt()).clamp_(max=1)

    def unpack(self, flat: Tensor) -> Message:
        return {entry: flat[span].view(self.shapes[entry]) for entry, span in self.spans.items()}

    def _seeds(self, purpose: str, clients: np.ndarray, when: tuple[int, int]) -> Iterator[int]:
        return (derive(self.seed, f"uplink {purpose}", *when, client) for client in clients.tolist())

    def _corrupt(self, values: Tensor, clients: np.ndarray, seeds: Iterator[int]) -> Tensor:
        liars, scale = self._liars[clients], self.settings.fault_scale
        if self.settings.fault == "signs":
            return values * upload(np.where(liars, -scale, 1)[:, None], values.device, values.dtype)
        values = values.clone()
        for row, lies, seed in zip(values, liars, seeds, strict=True):
            if lies:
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
