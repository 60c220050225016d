"""All of a round's messages, with their columns spread over the workers."""

import numpy as np
import torch
from torch import Tensor

from fedsim.algorithm import Message
from fedsim.errors import require
from fedsim.exchange import robust
from fedsim.exchange.collectives import Channel
from fedsim.exchange.message import MessageLayout


class SpreadInbox:
    """The simulator's `fedsim.Inbox`.

    Each worker holds some columns of all messages, so only `rows` needs memory for a whole cohort.
    Every worker gets the same results, and must ask for them in the same order.
    """

    def __init__(
        self,
        senders: np.ndarray,
        shares: np.ndarray,
        rows: list[Tensor],
        start: int,
        layout: MessageLayout,
        channel: Channel,
    ) -> None:
        """`rows` are this worker's columns of each flat message, which begin at column `start`."""
        self.senders = senders
        self.shares = shares
        self._rows = rows
        self._start = start
        self._layout = layout
        self._channel = channel

    def __len__(self) -> int:
        return len(self.senders)

    @property
    def ids(self) -> Tensor:
        return torch.as_tensor(self.senders, device=self._rows[0].device)

    @property
    def weights(self) -> Tensor:
        return torch.as_tensor(self.shares).to(self._rows[0])

    def rows(self, name: str) -> Tensor:
        return self._joined(name, torch.stack(self.own_columns(self._span(name))))

    def gram(self, name: str) -> Tensor:
        return self._channel.sum(robust.inner_products(self.own_columns(self._span(name))))

    def combine(self, name: str, weights: Tensor) -> Tensor:
        require(
            weights.shape[-1:] == (len(self),),
            f"inbox.combine needs a weight for each of the {len(self)} messages, not {list(weights.shape)}",
        )
        return self._joined(name, robust.weighted_sum(self.own_columns(self._span(name)), weights))

    def mean(self) -> Message:
        return {name: self.combine(name, self.weights) for name in self._layout.shapes}

    def own_columns(self, span: slice) -> list[Tensor]:
        """Views of those of these columns that this worker holds, a row for each message."""
        own = self.own_span(span)
        return [row[own.start - self._start : own.stop - self._start] for row in self._rows]

    def own_span(self, span: slice) -> slice:
        stop = self._start + len(self._rows[0])
        low, high = np.clip([span.start, span.stop], self._start, stop).tolist()
        return slice(low, high)

    def _span(self, name: str) -> slice:
        names = ", ".join(self._layout.spans)
        require(name in self._layout.spans, f"the inbox has no entry {name!r}; `send` returns {names}")
        return self._layout.spans[name]

    def _joined(self, name: str, own: Tensor) -> Tensor:
        """Put every worker's columns of an entry side by side, in the entry's shape."""
        span = self._span(name)
        whole = own.new_zeros(*own.shape[:-1], span.stop - span.start)
        if own.shape[-1]:
            offset = self.own_span(span).start - span.start
            whole[..., offset : offset + own.shape[-1]] = own
        return self._channel.sum(whole).view((*own.shape[:-1], *self._layout.shapes[name]))
