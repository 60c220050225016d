"""The ways to run a wave, and their order of merit on a GPU."""

import os
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fedsim.identity.syntax import digest
from fedsim.startup.choice import cache

_TIE = 1.05
_BUDGET = 3.0
"""Seconds after which no further wave sizes are tried. Each way's first size is tried in any case."""


class Candidate(NamedTuple):
    way: str
    """`grouped`, `patches`, `streams` or `plain`."""
    wave: int


PLAIN = Candidate("plain", 1)
Timer = Callable[[Candidate], float | None]
"""Seconds, or None for a candidate that cannot run."""


def may_time() -> bool:
    return os.environ.get("FEDSIM_TIMING") != "0"


def wave_sizes(largest: int, clients: int) -> list[int]:
    """The largest, and the sizes that deal these clients into about twice and four times as many waves."""
    first = -(-clients // largest)
    smaller = {-(-clients // (first * factor)) for factor in (2, 4)}
    return [largest, *sorted(smaller - {1, largest}, reverse=True)]


def ranked(candidates: Sequence[Candidate], timer: Timer, conditions: object) -> list[Candidate]:
    """Fastest first, by the times of the first run under these conditions. Ties keep the given order."""
    key = f"ways-{digest([conditions, candidates])}"
    ranking = cache.read(key)
    if ranking is None:
        # Runs that start together wait for the first, and do not time against each other.
        with cache.locked():
            ranking = cache.read(key)
            if ranking is None:
                ranking = _fastest_first(candidates, _times(candidates, timer))
                cache.write(key, ranking)
    return [Candidate(*entry) for entry in ranking]


def _times(candidates: Sequence[Candidate], timer: Timer) -> dict[Candidate, float]:
    firsts: dict[str, Candidate] = {}
    for candidate in candidates:
        firsts.setdefault(candidate.way, candidate)
    deadline = time.monotonic() + _BUDGET
    times = {candidate: timer(candidate) for candidate in firsts.values()}
    # The budget goes first to the ways that have done best.
    others = [candidate for candidate in candidates if candidate not in times]
    for candidate in sorted(others, key=lambda other: times[firsts[other.way]] or 0):
        if time.monotonic() < deadline:
            times[candidate] = timer(candidate)
    return {candidate: seconds for candidate, seconds in times.items() if seconds is not None}


def _fastest_first(candidates: Sequence[Candidate], times: dict[Candidate, float]) -> list[Candidate]:
    left = [candidate for candidate in candidates if candidate in times]
    ranking = []
    while left:
        fastest = min(times[candidate] for candidate in left)
        best = next(candidate for candidate in left if times[candidate] <= _TIE * fastest)
        left.remove(best)
        ranking.append(best)
    return ranking
