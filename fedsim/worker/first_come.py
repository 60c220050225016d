"""Synchronous rounds that go on without the clients who are late or away."""

import math
from typing import Any

import numpy as np

from fedsim.network.round import Round, Timing
from fedsim.util.seeding import stream
from fedsim.worker.timed import TimedWorker


class FirstComeWorker(TimedWorker):
    """Starts some of the clients who are online, and keeps the first `--cohort` that beat the deadline.

    The clock knows in advance who will be late. Those are never trained, so they keep their old state.
    """

    _now = 0.0
    """When the last round ended."""
    _timing = Timing(0.0, 0, ())

    def cohort(self, round_index: int, secret: str) -> np.ndarray:
        plan = self._plan
        devices = self._clients.devices
        waits = devices.waits(self._now)
        now = self._now + float(waits.min())
        online = np.flatnonzero(waits == waits.min())
        # The same draws as `Plan.cohort` makes.
        random = stream(plan.settings.seed, "cohort", round_index)
        count = min(plan.settings.started(plan.clients), len(online))
        started = np.sort(random.choice(online, count, replace=False))
        started = started[random.random(count) >= plan.settings.client_dropout]

        trips = devices.race(round_index + 1, now, started, plan.steps[started], *self._message_bytes)
        deadline = now + (plan.settings.deadline or math.inf)
        wanted = trips[: plan.cohort_size]
        used = tuple(trip for trip in wanted if trip.arrived <= deadline)
        end = min(wanted[-1].arrived, deadline) if wanted else now
        self._timing = Timing(end, len(started), used, tuple(trips[len(used) :]))
        return np.sort(np.array([trip.client for trip in used], int))

    def for_the_clock(self, usual: Round) -> Round:
        self._now = self._timing.end
        return self._timed(usual, "first-come", self._timing)

    def state_dict(self) -> dict[str, Any]:
        return {"now": self._now}

    def load_state_dict(self, state: dict[str, Any], rounds_finished: int) -> None:
        self._now = state["now"]
