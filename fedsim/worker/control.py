"""The decisions that all workers must take together: to stop, to checkpoint, and when to meet again."""

from collections import deque
from typing import NamedTuple

import numpy as np
import torch

from fedsim.errors import Stopped
from fedsim.exchange.collectives import Group
from fedsim.process.heartbeat import Heartbeat

_MEETING_GAP = 0.2
"""Seconds of short rounds between meetings, each of which makes the host wait for its GPU and its peers."""
_LONG_ROUND = 1.0
"""Seconds. A stop does not wait for a round that is longer than this."""
_MOST_STEPS_AHEAD = 4
"""Of its GPU, for the host in a long round."""
_MICROSECONDS = 1e6


class Decisions(NamedTuple):
    stop: bool
    checkpoint: bool
    any_failed: bool
    reads: np.ndarray
    """[round, entry] whether any worker's clients read each entry of the server's state."""


class Control:
    """Workers meet every so many rounds, and in between run without a word to each other on the host.

    A short round is always finished. A long one can be called off, so it has a backup and its own meeting.
    Every worker holds the same `interruptible` and the same count of rounds to the next meeting.
    """

    def __init__(self, group: Group, heartbeat: Heartbeat, checkpoint_every: float | None) -> None:
        self.group = group
        self.heartbeat = heartbeat
        self._gap = _MEETING_GAP if checkpoint_every is None else min(_MEETING_GAP, checkpoint_every)
        self.interruptible = True
        """Whether the next rounds may be called off. Until one has been timed, they are taken to be long."""
        self.rounds_between_meetings = 1
        self._queued: deque[torch.cuda.Event] = deque()

    def beat(self) -> None:
        """Call it before each step. It raises `Stopped` where the round in hand is to be dropped."""
        if self.interruptible:
            self._keep_pace()
            self.heartbeat.beat_or_stop()
        else:
            self.heartbeat.beat()

    def _keep_pace(self) -> None:
        """A host can queue a whole round of graphs at once. It would then neither beat nor hear a stop."""
        if self.group.stopwatch.on_gpu:
            self._queued.append(torch.cuda.current_stream().record_event())
            if len(self._queued) > _MOST_STEPS_AHEAD:
                self._queued.popleft().synchronize()

    def confirm(self) -> None:
        """Within a round: raise `Stopped` on every worker, if any may have dropped its part."""
        if self.interruptible:
            self.stop_if_asked()

    def stop_if_asked(self) -> None:
        if self.group.any(self.heartbeat.stop):
            raise Stopped

    def meet(self, checkpoint_due: bool, failed: bool, reads: np.ndarray, seconds: float) -> Decisions:
        """Pool what each worker has seen in the rounds since the last meeting, which took it `seconds`."""
        own = [self.heartbeat.stop, checkpoint_due, failed, round(seconds * _MICROSECONDS), *reads.flatten()]
        totals = self.group.sum_on_host(torch.tensor(np.array(own, np.int64))).numpy()
        stop, checkpoint, any_failed, microseconds = totals[:4].tolist()

        round_seconds = max(microseconds, 1) / _MICROSECONDS / self.group.size / len(reads)
        self.interruptible = round_seconds > _LONG_ROUND
        # Growing slowly, so that a few rounds which happened to be empty or quick do not put a stop off.
        most = 4 * self.rounds_between_meetings
        self.rounds_between_meetings = int(np.clip(self._gap / round_seconds, 1, most))
        return Decisions(stop > 0, checkpoint > 0, any_failed > 0, totals[4:].reshape(reads.shape) > 0)
