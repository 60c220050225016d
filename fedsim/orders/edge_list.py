"""Reading a graph from a text file with one edge on each line."""

import re
from pathlib import Path

from fedsim.errors import BadInput, require

Edge = tuple[int, int]
"""The sender, and then the receiver."""

_ARROW = "->"
_SEPARATORS = re.compile(r"[\s,;|\"']+|--")
# A spreadsheet's #N/A or #REF! is no comment: it stands where a client should.
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]).*")
_FORM = "Write two clients on each line: `0 1` for an edge both ways, or `0 -> 1` for one way"


def read_edges(path: Path, clients: int) -> set[Edge]:
    """All edges, with a two-way edge once in each direction. A client's edge to itself is left out."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BadInput(f"cannot read --graph {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadInput(f"--graph {path} is not UTF-8 text; save it as that") from None

    edges: set[Edge] = set()
    for number, line in enumerate(text.splitlines(), start=1):
        # NetworkX ends each line with the edge's attributes.
        content = _COMMENT.sub("", line).strip().removesuffix("{}")
        words = [word for word in _SEPARATORS.split(content.replace(_ARROW, " ")) if word]
        is_heading = not edges and not any(map(_is_number, words))
        if not words or is_heading:
            continue
        place = f"--graph {path}, line {number}"
        is_pair = len(words) == 2 and all(map(_is_number, words))
        require(
            is_pair,
            f"{place}: {line.strip()!r} is not an edge. {_FORM}. Edges take no weights or other columns",
        )
        sender, receiver = (_client(word, clients, place) for word in words)
        edges.add((sender, receiver))
        if _ARROW not in content:
            edges.add((receiver, sender))
    require(edges, f"--graph {path} has no edges. {_FORM}. Clients are numbered from 0")
    return {(sender, receiver) for sender, receiver in edges if sender != receiver}


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True


def _client(word: str, clients: int, place: str) -> int:
    # NumPy's `savetxt` writes whole numbers as 1.000e+00.
    value = float(word)
    require(
        value.is_integer() and 0 <= value < clients,
        f"{place}: there is no client {word}. The {clients} clients are numbered 0 to {clients - 1}",
    )
    return int(value)
