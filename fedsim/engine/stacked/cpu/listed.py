"""The inner loop of every sparse product: a weighted sum of listed rows, kept in registers."""

import numpy as np

from fedsim.engine.stacked.cpu.lanes import filled, load, store
from fedsim.engine.stacked.cpu.loops import Array, part

PIECE = 16
"""A row is read as pieces of so many numbers."""
GROUP = 5
"""So many pieces are read at a time."""
PieceOffsets = tuple[int, ...]
"""Where each piece of a group lies within a row."""
SIDE_BY_SIDE = tuple(range(0, GROUP * PIECE, PIECE))


@part
def group_of(pieces: Array, first: int) -> PieceOffsets:
    return pieces[first], pieces[first + 1], pieces[first + 2], pieces[first + 3], pieces[first + 4]


@part
def add_listed(
    target: Array,
    at: int,
    into: PieceOffsets,
    source: Array,
    start: int,
    out_of: PieceOffsets,
    offsets: Array,
    factors: Array,
    low: int,
    high: int,
) -> None:
    """Add entries `low` to `high` of the list, each a row at its offset times its factor, to `target`."""
    a = b = c = d = e = filled(0, PIECE)
    for entry in range(np.uint64(low), np.uint64(high)):
        where = start + offsets[entry]
        factor = factors[entry]
        a += load(source, where + out_of[0], PIECE) * factor
        b += load(source, where + out_of[1], PIECE) * factor
        c += load(source, where + out_of[2], PIECE) * factor
        d += load(source, where + out_of[3], PIECE) * factor
        e += load(source, where + out_of[4], PIECE) * factor
    for piece, total in enumerate((a, b, c, d, e)):
        store(target, at + into[piece], load(target, at + into[piece], PIECE) + total)
