"""rounds.csv: a line for each round, holding what the clock needs to time the run on any network."""

from collections.abc import Iterator
from functools import lru_cache
from typing import cast, get_args

import numpy as np

from fedsim.network.clock import Mode, Round

HEADER = "round,mode,up,down,summable,clients,steps\n"


def encode(round: Round) -> str:
    """Consecutive ids become `first..last`, and steps that are all equal become one number."""
    order = round.clients.argsort()
    ids = round.clients[order].tolist()
    steps = round.steps[order].tolist()
    consecutive = len(ids) > 1 and ids[-1] - ids[0] == len(ids) - 1
    clients = f"{ids[0]}..{ids[-1]}" if consecutive else " ".join(map(str, ids))
    counts = " ".join(map(str, steps[:1] if len(set(steps)) == 1 else steps))
    return f"{round.number},{round.mode},{round.up},{round.down},{round.summable:d},{clients},{counts}\n"


def lines(text: str) -> list[str]:
    """The rounds' lines, less a last one that is still being written or was torn by a crash."""
    return text.split("\n")[1:-1]


def decode(text: str) -> Iterator[Round]:
    """The rounds in order. Raises `ValueError` at a line that is damaged or out of place."""
    for expected, line in enumerate(lines(text), start=1):
        number, mode, up, down, summable, clients, steps = line.split(",")
        if int(number) != expected or mode not in get_args(Mode):
            raise ValueError(f"line {expected + 1} is not round {expected}")
        ids, counts = _arrays(clients, steps)
        yield Round(expected, ids, counts, int(up), int(down), cast(Mode, mode), summable == "1")


@lru_cache(maxsize=1)
def _arrays(clients: str, steps: str) -> tuple[np.ndarray, np.ndarray]:
    first, dots, last = clients.partition("..")
    ids = np.arange(int(first), int(last) + 1) if dots else np.array(clients.split(), dtype=int)
    return ids, np.broadcast_to(np.array(steps.split(), dtype=int), ids.shape)
