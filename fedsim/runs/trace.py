"""rounds.csv: a line for each round, holding what the clock needs to time the run on any network.

The last column holds what only some modes have: records apart by `;`, and their numbers by spaces.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import cast, get_args

import numpy as np

from fedsim.network.round import TIMED_MODES, Fragment, Groups, Mode, Round, Timing, Trip

HEADER = "round,mode,up,down,summable,clients,steps,detail\n"


def encode(round: Round) -> str:
    """Consecutive ids become `first..last`, and steps that are all equal become one number."""
    order = round.clients.argsort()
    ids = round.clients[order].tolist()
    steps = round.steps[order].tolist()
    consecutive = len(ids) > 1 and ids == list(range(ids[0], ids[0] + len(ids)))
    clients = f"{ids[0]}..{ids[-1]}" if consecutive else _joined(ids)
    counts = _joined(steps[:1] if len(set(steps)) == 1 else steps)
    detail = ";".join(map(_joined, _detail(round, order)))
    line = f"{round.number},{round.mode},{round.up},{round.down},{round.summable:d},{clients},{counts}"
    return f"{line},{detail}\n" if detail else f"{line}\n"


def lines(text: str) -> list[str]:
    """The rounds' lines, less a last one that is still being written or was torn by a crash."""
    return text.split("\n")[1:-1]


def decode(text: str) -> Iterator[Round]:
    """The rounds in order. Raises `ValueError` at a line that is damaged or out of place."""
    for expected, line in enumerate(lines(text), start=1):
        number, mode, up, down, summable, clients, steps, *detail = line.split(",")
        if int(number) != expected or mode not in get_args(Mode) or len(detail) > 1:
            raise ValueError(f"line {expected + 1} is not round {expected}")
        ids, counts = _arrays(clients, steps)
        round = Round(expected, ids, counts, int(up), int(down), cast(Mode, mode), summable == "1")
        try:
            yield _with_detail(round, "".join(detail))
        except TypeError as error:
            raise ValueError(f"line {expected + 1} is damaged") from error


def _joined(values: Iterable[object]) -> str:
    return " ".join(map(str, values))


def _detail(round: Round, order: np.ndarray) -> Iterable[Iterable[object]]:
    if round.edges is not None:
        return _by_offset(round.edges, len(round.clients))
    if round.groups:
        return [round.groups[1:], round.groups.of[order].tolist()]
    if round.timing:
        end, downloads, used, late = round.timing
        # A trip's times are only for pictures.
        trips = [
            (trip.client, *(f"{time:.8g}" for time in trip[1:5]), trip.staleness) for trip in used + late
        ]
        return [(end, downloads), *trips]
    return [[round.polled]] if round.polled else round.fragments


def _with_detail(round: Round, detail: str) -> Round:
    if round.mode == "gossip":
        return replace(round, edges=_edges(detail, len(round.clients)))
    records = [record.split() for record in detail.split(";")] if detail else []
    if round.mode == "groups":
        sizes, of = records
        return replace(round, groups=Groups(np.array(of, int), *map(int, sizes)))
    if round.mode == "streaming":
        return replace(round, fragments=tuple(Fragment(*map(int, record)) for record in records))
    if round.mode in TIMED_MODES:
        (end, downloads), *rest = records
        trips = tuple(map(_trip, rest))
        used = len(round.clients)
        return replace(round, timing=Timing(float(end), int(downloads), trips[:used], trips[used:]))
    return replace(round, polled=int(detail)) if detail else round


def _trip(record: list[str]) -> Trip:
    client, asked, start, finish, arrived, staleness = record
    return Trip(int(client), float(asked), float(start), float(finish), float(arrived), int(staleness))


def _by_offset(edges: np.ndarray, clients: int) -> Iterator[list[int]]:
    """How far round the circle messages go, and then who sends them, unless all do. A ring is two numbers."""
    senders, receivers = edges.T
    offsets = (receivers - senders) % clients
    for offset, count in zip(*np.unique(offsets, return_counts=True), strict=True):
        yield [int(offset)] if count == clients else [int(offset), *senders[offsets == offset].tolist()]


@lru_cache(maxsize=32)
def _edges(detail: str, clients: int) -> np.ndarray:
    edges = [np.zeros((0, 2), int)]
    for record in filter(None, detail.split(";")):
        offset, *listed = map(int, record.split())
        senders = np.array(listed) if listed else np.arange(clients)
        edges.append(np.stack([senders, (senders + offset) % clients], axis=1))
    return np.concatenate(edges)


@lru_cache(maxsize=1)
def _arrays(clients: str, steps: str) -> tuple[np.ndarray, np.ndarray]:
    first, dots, last = clients.partition("..")
    ids = np.arange(int(first), int(last) + 1) if dots else np.array(clients.split(), dtype=int)
    return ids, np.broadcast_to(np.array(steps.split(), dtype=int), ids.shape)
