"""What a server can see of single clients: their messages in `aggregate`, and their losses in `select`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor


class Inbox(Protocol):
    """The n messages of a round, in the order of their senders' ids. `name` is one of `send`'s entries."""

    def __len__(self) -> int: ...

    @property
    def ids(self) -> Tensor:
        """[n] the senders."""

    @property
    def weights(self) -> Tensor:
        """[n] their weights in the mean, which sum to 1."""

    def mean(self) -> dict[str, Tensor]:
        """What `update` gets when there is no `aggregate`."""

    def rows(self, name: str) -> Tensor:
        """[n, ...] this entry of every message. The two methods below need far less memory."""

    def gram(self, name: str) -> Tensor:
        """[n, n] the inner products of this entry between all messages, in float64."""

    def combine(self, name: str, weights: Tensor) -> Tensor:
        """The sum of this entry with these [n] weights, or k such sums for [k, n] weights."""


class Candidates(Protocol):
    """All N clients, before a round's cohort is chosen."""

    @property
    def count(self) -> int:
        """How many to choose: --cohort."""

    @property
    def samples(self) -> Tensor:
        """[N] how many training samples each client has."""

    def losses(self, ids: Tensor) -> Tensor:
        """The global model's mean loss on the training data of each of these clients. They download it."""
