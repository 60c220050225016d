"""All that the host tells the device about a wave's round, sent in one copy."""

import numpy as np
import torch
from torch import Tensor

from fedsim.experiment.batches import Draws

_TORCH_TYPES = {"bool": torch.bool, "int64": torch.int64, "float32": torch.float32, "float64": torch.float64}


class StepTable:
    """A wave's draws and rates for a whole round, on the device, with a cursor that steps move themselves.

    Its tensors are views of one buffer and never move, so a CUDA graph can read them. The buffer has a
    header, which includes the current step's record, and then a record for each step.
    """

    def __init__(self, clients: int, steps: int, width: int, scores: int, like: Tensor) -> None:
        rate_type = np.float64 if like.dtype == torch.float64 else np.float32
        self._record = np.dtype(
            [
                ("sample", np.int64, (clients, width)),
                ("variant", np.int64, (clients, width)),
                ("lr", rate_type, (clients, 1)),
                ("real", np.bool_, (clients, width)),
            ],
            align=True,
        )
        self._header = np.dtype(
            [
                ("current", self._record),
                ("cursor", np.int64, (1,)),
                ("shares", np.float64, (clients,)),
                ("scores", np.float64, (clients, scores)),
                ("reach", rate_type, (clients, 1)),
            ],
            align=True,
        )
        self._buffer = like.new_zeros(self._size(steps), dtype=torch.uint8)
        self._current = self._buffer[: self._record.itemsize].view(torch.int64)[None]
        self._records = self._buffer[self._header.itemsize :].view(torch.int64).view(steps, -1)

        self.sample = self._field(self._record, "sample")
        self.variant = self._field(self._record, "variant")
        """Which crop and flip each sample gets."""
        self.real = self._field(self._record, "real")
        self.lr = self._field(self._record, "lr")
        """Of the current step. A client that has finished keeps its last rate, for `send` to read."""
        self.cursor = self._field(self._header, "cursor")
        self.shares = self._field(self._header, "shares")
        """Each client's weight in the round's mean."""
        self.scores = self._field(self._header, "scores")
        """Each client's loss and metrics, summed over its samples so far."""
        self.reach = self._field(self._header, "reach")

    def write(self, shares: np.ndarray, rates: np.ndarray, reach: np.ndarray, draws: Draws | None) -> None:
        """Start a round at these [step, client] rates. Without `draws`, it stands as after its last step."""
        clients = len(shares)
        steps = 0 if draws is None else len(rates)
        # Pinned memory can be copied without making the host wait.
        staged = torch.zeros(self._size(steps), dtype=torch.uint8, pin_memory=self._buffer.is_cuda)
        header = staged.numpy()[: self._header.itemsize].view(self._header)[0]
        records = staged.numpy()[self._header.itemsize :].view(self._record)

        latest_step = np.maximum.accumulate(np.where(rates > 0, np.arange(len(rates))[:, None], 0))
        latest_rates = np.take_along_axis(rates, latest_step, axis=0)
        header["shares"][:clients] = shares
        header["reach"][:clients, 0] = reach
        header["current"]["lr"][:clients, 0] = latest_rates[-1]
        if draws is not None:
            records["sample"][:, :clients] = draws.sample
            records["variant"][:, :clients] = draws.variant
            records["real"][:, :clients] = draws.real
            records["lr"][:, :clients, 0] = latest_rates
        self._buffer[: len(staged)].copy_(staged, non_blocking=True)

    def advance(self) -> None:
        """Make the next step the current one."""
        torch.index_select(self._records, 0, self.cursor, out=self._current)
        self.cursor += 1

    def _size(self, steps: int) -> int:
        return self._header.itemsize + steps * self._record.itemsize

    def _field(self, struct: np.dtype, name: str) -> Tensor:
        """Both the header and the current record begin at the buffer's first byte."""
        assert struct.fields is not None
        kind, offset = struct.fields[name][:2]
        return (
            self._buffer[offset : offset + kind.itemsize].view(_TORCH_TYPES[kind.base.name]).view(kind.shape)
        )
