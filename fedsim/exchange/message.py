"""Where each entry of a message lies in the one flat buffer that is averaged."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedsim.algorithm import Message
from fedsim.errors import require
from fedsim.state.layout import add_flat_
from fedsim.util.tensors import Rows


class MessageLayout:
    """A message's entries one after another, and then the changes of the model's statistics.

    The simulator and `fedsim.optim` both lay their messages out so, and checkpoints hold such buffers.
    """

    def __init__(self, shapes: Mapping[str, torch.Size], statistics: Rows) -> None:
        """`shapes` are one client's. `statistics` are the server's rows that travel, which `unpack` moves."""
        self.shapes = dict(shapes)
        self.spans: dict[str, slice] = {}
        self.entries_length = 0
        for name, shape in shapes.items():
            self.spans[name] = slice(self.entries_length, self.entries_length + shape.numel())
            self.entries_length += shape.numel()
        self._statistics = statistics
        self.statistics_spans: dict[str, slice] = {}
        self.length = self.entries_length
        for kind, row in statistics.items():
            self.statistics_spans[kind] = slice(self.length, self.length + row.numel())
            self.length += row.numel()

    def check(self, message: Message) -> None:
        """Refuse some clients' message unless it has the entries that were laid out."""
        found = {name: value.shape[1:] for name, value in message.items()}
        require(found == self.shapes, f"`send` must return the same names and shapes each time, not {found}")

    def statistics_changes(self, clients: Rows, dtype: torch.dtype) -> Tensor | None:
        """[n, m] how far these clients' statistics are from the server's. None if none travel."""
        changes = [clients[kind] - start for kind, start in self._statistics.items()]
        return torch.cat(changes, 1).to(dtype) if changes else None

    def pack(self, message: Message, client: Rows, dtype: torch.dtype) -> Tensor:
        """One client's whole buffer. The simulator adds each piece to its sum without making one."""
        pieces = [message[name].flatten().to(dtype) for name in self.shapes]
        changes = self.statistics_changes(client, dtype)
        return torch.cat(pieces if changes is None else [*pieces, changes[0]])

    def unpack(self, mean: Tensor) -> Message:
        """Move the server's statistics by their mean change, and return the mean of each entry."""
        add_flat_(self._statistics.values(), mean[self.entries_length :])
        return {name: mean[span].view(self.shapes[name]) for name, span in self.spans.items()}
