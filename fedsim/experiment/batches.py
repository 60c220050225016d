"""Each client's batches and their augmentation, as a function of (seed, client, round)."""

from dataclasses import dataclass

import numpy as np

from fedsim.data.dataset import PAD
from fedsim.experiment.plan import Plan
from fedsim.util.seeding import stream

VARIANTS = (2 * PAD + 1) ** 2 * 2
"""The ways to augment an image: each top, each left, and flipped or not, counted in that order."""
# Small clients shuffle several passes at once, because making a generator costs more than using it.
_BLOCK = 512
_MOST_CACHED = 128


@dataclass(frozen=True)
class Draws:
    """The samples of some clients' steps."""

    sample: np.ndarray
    """[step, client, width] places in the training set."""
    variant: np.ndarray
    """[step, client, width] each one's augmentation."""
    sizes: np.ndarray
    """[step, client] how many of a batch are real. The rest is filler, and 0 means no such step."""

    @property
    def real(self) -> np.ndarray:
        return np.arange(self.sample.shape[2]) < self.sizes[..., None]

    def of_steps(self, steps: slice) -> "Draws":
        return Draws(self.sample[steps], self.variant[steps], self.sizes[steps])

    def at(self, step: int, clients: int) -> "Draws":
        """One step of the first so many clients."""
        part = np.s_[step : step + 1, :clients]
        return Draws(self.sample[part], self.variant[part], self.sizes[part])


class Batches:
    """A client reads an endless series of reshuffled passes, so a round's place in it needs no state."""

    def __init__(self, plan: Plan, members: np.ndarray, no_lone: bool = False) -> None:
        """`members` lists the samples of client 0, then those of client 1, and so on.

        With `no_lone`, a pass that would end on a single sample has its last two batches evened out.
        That is for models that refuse a batch of one, as BatchNorm on vectors does.
        """
        self._plan = plan
        self._members = members
        self._no_lone = no_lone
        self._starts = np.cumsum(plan.sizes) - plan.sizes
        self._latest: dict[int, tuple[int, np.ndarray]] = {}
        """The latest block of each recent client, and its number. A finished one is never read again."""

    def draws(self, round_index: int | np.ndarray, clients: np.ndarray, width: int) -> Draws:
        """Each client may be in a round of its own."""
        plan = self._plan
        passes = plan.settings.local_epochs or 1
        table = np.zeros((plan.steps[clients].max(), len(clients), width, 2), np.int64)
        sizes = np.zeros(table.shape[:2], np.int64)
        rounds = np.broadcast_to(round_index, len(clients)).tolist()
        for column, client in enumerate(clients.tolist()):
            count = int(plan.samples[client])
            steps = int(plan.steps[client])
            drawn = self._read(client, rounds[column] * count, count)
            # Filler repeats a sample of the client's own: under BatchNorm it may share a lone one's batch.
            table[:, column] = drawn[0]
            step_in_pass, place = self._places(count // passes, int(plan.batch[client]))
            step = np.arange(passes)[:, None] * (steps // passes) + step_in_pass
            table[step, column, place] = drawn.reshape(passes, -1, 2)
            sizes[:steps, column] = np.bincount(step.ravel())
        return Draws(table[..., 0], table[..., 1], sizes)

    def _places(self, count: int, batch: int) -> tuple[np.ndarray, np.ndarray]:
        """The step of each of `count` samples, and its place in that step's batch."""
        step, place = np.divmod(np.arange(count), batch)
        if self._no_lone and count % batch == 1 and count > batch > 2:
            last = (batch + 1) // 2
            step[-last:] = step[-1]
            place[-last:] = np.arange(last)
        return step, place

    def _read(self, client: int, start: int, count: int) -> np.ndarray:
        """[count, 2] samples and variants, from this place in the client's series."""
        size = int(self._plan.sizes[client])
        length = size * max(1, _BLOCK // size)
        pieces = []
        for number in range(start // length, (start + count - 1) // length + 1):
            offset = start - number * length
            pieces.append(self._block(client, number)[max(offset, 0) : offset + count])
        return np.concatenate(pieces)

    def _block(self, client: int, number: int) -> np.ndarray:
        latest = self._latest.pop(client, None)
        if latest is None or latest[0] != number:
            latest = number, self._shuffle(client, number)
        self._latest[client] = latest
        if len(self._latest) > _MOST_CACHED:
            del self._latest[next(iter(self._latest))]
        return latest[1]

    def _shuffle(self, client: int, block: int) -> np.ndarray:
        random = stream(self._plan.settings.seed, "batches", client, block)
        own = self._members[self._starts[client] :][: self._plan.sizes[client]]
        passes = np.tile(own, (max(1, _BLOCK // len(own)), 1))
        samples = random.permuted(passes, axis=1).ravel()
        variants = random.integers(VARIANTS, size=len(samples))
        return np.stack([samples, variants], axis=1)
