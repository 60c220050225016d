"""Each client's batches and their augmentation, as a function of (seed, client, round)."""

from functools import lru_cache, partial

import numpy as np

from fedsim.data.dataset import PAD
from fedsim.seeding import stream
from fedsim.training.plan import Plan

SAMPLE, TOP, LEFT, FLIP, LABEL = range(5)
"""The last axis of a draw."""
NO_LABEL = -100
"""Marks the filler in a short batch; the loss ignores it."""
# Small clients shuffle several passes at once, because making a generator costs more than using it.
_BLOCK = 512


class Batches:
    """A client reads an endless series of reshuffled passes, so a round's place in it needs no state."""

    def __init__(self, plan: Plan, members: np.ndarray, labels: np.ndarray, no_lone: bool = False) -> None:
        """`members` lists the samples of client 0, then those of client 1, and so on.

        With `no_lone`, a pass that would end on a single sample has its last two batches evened out.
        That is for models that refuse a batch of one, as BatchNorm on vectors does.
        """
        self._no_lone = no_lone
        self._plan, self._members, self._labels = plan, members, labels
        self._starts = np.cumsum(plan.sizes) - plan.sizes
        # Recent clients keep only their latest block, since a finished one is never read again.
        self._block_of = lru_cache(maxsize=128)(lambda client: lru_cache(1)(partial(self._shuffle, client)))

    def draws(self, number: int, clients: np.ndarray, width: int) -> np.ndarray:
        """[step, client, width, 5] for one round."""
        plan = self._plan
        table = np.zeros((plan.steps[clients].max(), len(clients), width, 5), np.int64)
        table[..., LABEL] = NO_LABEL
        for column, client in enumerate(clients.tolist()):
            count, batch = int(plan.samples[client]), int(plan.batch[client])
            drawn = self._read(client, number * count, count)
            # Filler repeats a sample of the client's own: under BatchNorm it may share a lone one's batch.
            table[:, column, :, :LABEL] = drawn[0, :LABEL]
            passes = plan.settings.local_epochs or 1
            step_in_pass, place = self._places(count // passes, batch)
            step = np.arange(passes)[:, None] * (plan.steps[client] // passes) + step_in_pass
            table[step, column, place] = drawn.reshape(passes, -1, 5)
        return table

    def _places(self, count: int, batch: int) -> tuple[np.ndarray, np.ndarray]:
        """The step of each of `count` samples, and its place in that step's batch."""
        step, place = np.divmod(np.arange(count), batch)
        if self._no_lone and count % batch == 1 and count > batch > 2:
            last = (batch + 1) // 2
            step[-last:] = step[-1]
            place[-last:] = np.arange(last)
        return step, place

    def _read(self, client: int, start: int, count: int) -> np.ndarray:
        size = int(self._plan.sizes[client])
        length = size * max(1, _BLOCK // size)
        blocks = range(start // length, (start + count - 1) // length + 1)
        block = self._block_of(client)
        return np.concatenate(
            [block(b)[max(start - b * length, 0) : start + count - b * length] for b in blocks]
        )

    def _shuffle(self, client: int, block: int) -> np.ndarray:
        random = stream(self._plan.settings.seed, "batches", client, block)
        own = self._members[self._starts[client] :][: self._plan.sizes[client]]
        samples = random.permuted(np.tile(own, (max(1, _BLOCK // len(own)), 1)), axis=1).ravel()
        shifts = 2 * PAD + 1
        crops = np.unravel_index(random.integers(shifts * shifts * 2, size=len(samples)), (shifts, shifts, 2))
        return np.stack([samples, *crops, self._labels[samples]], axis=1)
