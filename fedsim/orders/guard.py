"""Holds an order to the rules in `Worker`'s docstrings, alike in the simulator and in `fedsim.optim`.

An order that broke one would still run, but its result would follow the placement, or change on a resume.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Generic

from fedsim.errors import BadInput
from fedsim.orders.order import Order, Wave, Worker


class Guard(Generic[Wave]):
    """The `Worker` that an order sees for one round. It checks each call, and hands it to the real one."""

    def __init__(self, order: Order, worker: Worker[Wave], holds_mean: Callable[[], bool]) -> None:
        """`holds_mean` says whether a mean was started, in any round, and has had no `update`."""
        self.round_index = worker.round_index
        self.means_started = 0
        self._order = order
        self._worker = worker
        self._holds_mean = holds_mean
        self._wave: Wave | None = None
        """The one whose turn it is."""
        self._position = 0
        self._wave_count: int | None = None
        """Known once all have trained."""
        self._sent: set[int] = set()
        """The positions of the waves that are in the next mean."""
        self._has_begun = False
        self._is_changed = False
        """Whether the wave holds anything that its clients have not kept."""
        self._is_committed = False

    def play(self) -> None:
        self._order.play(self)
        self._require_boundary("returns")
        self._require(not self._sent, "call `worker.start_mean()` in the round in which it sends")

    def receive(self, wave: Wave) -> None:
        """Call the order's `receive`, on a guard that serves for nothing else."""
        self._wave = wave
        self._has_begun = True
        self._order.receive(self, wave)
        has_model = self._order.keeps_model and self.round_index > 0
        if not (has_model or self._is_changed):
            raise BadInput(
                f"{type(self._order).__name__}.receive must call `worker.download(wave)` in the first round, "
                "and in every round unless `keeps_model = True`"
            )

    def trained_waves(self) -> Iterator[Wave]:
        self._require(not self._has_begun, "loop over `worker.trained_waves()` only once")
        self._has_begun = True
        yield from self._in_turn(self._worker.trained_waves(), is_changed=True)
        self._wave_count = self._position

    def waves(self) -> Iterator[Wave]:
        self._require(self._order.keeps_model, "not use `worker.waves()` unless `keeps_model = True`")
        self._require_trained("calls `waves`")
        yield from self._in_turn(self._worker.waves(), is_changed=False)

    def _in_turn(self, waves: Iterable[Wave], is_changed: bool) -> Iterator[Wave]:
        self._position = 0
        for wave in waves:
            self._wave = wave
            self._is_changed = is_changed
            yield wave
            self._require(
                not self._is_changed,
                "`send` or `keep` a wave that has trained or downloaded, before it takes the next one",
            )
            self._position += 1
        self._wave = None

    def download(self, wave: Wave) -> None:
        self._require_turn(wave, "download")
        self._worker.download(wave)
        self._is_changed = True

    def keep(self, wave: Wave) -> None:
        self._require_turn(wave, "keep")
        self._worker.keep(wave)
        self._is_changed = False

    def send(self, wave: Wave) -> None:
        self._require_turn(wave, "send")
        self._require(self._position not in self._sent, "send each wave only once for a mean")
        self._require_no_mean()
        self._worker.send(wave)
        self._sent.add(self._position)
        self._is_changed = False

    def commit(self) -> None:
        self._require_trained("calls `commit`")
        # A second one could still raise a stop, after the server has moved.
        self._require(not self._is_committed, "call `worker.commit()` only once")
        self._worker.commit()
        self._is_committed = True

    def start_mean(self) -> None:
        self._require_boundary("calls `start_mean`")
        self._require(len(self._sent) == self._wave_count, "`send` every wave before it calls `start_mean`")
        self._require_no_mean()
        self._worker.start_mean()
        self._sent.clear()
        self.means_started += 1

    def update(self) -> None:
        self._require_boundary("calls `update`")
        self._worker.update()

    def _require_turn(self, wave: Wave, step: str) -> None:
        self._require(wave is self._wave, f"call `{step}` inside the loop that gave it the wave")

    def _require_no_mean(self) -> None:
        self._require(not self._holds_mean(), "call `worker.update()` for one mean before it sends the next")

    def _require_trained(self, action: str) -> None:
        is_between_loops = self._wave_count is not None and self._wave is None
        self._require(
            is_between_loops, f"finish `worker.trained_waves()`, and any loop over waves, before it {action}"
        )

    def _require_boundary(self, action: str) -> None:
        self._require_trained(action)
        # Otherwise a stop would leave a round half done, and the checkpoint would hold it.
        self._require(self._is_committed, f"call `worker.commit()` before it {action}")

    def _require(self, holds: bool, duty: str) -> None:
        if not holds:
            raise BadInput(f"{type(self._order).__name__}.play must {duty}")
