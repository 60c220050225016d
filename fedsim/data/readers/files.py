"""Reading a file of text, and finding the files of a training and a test set."""

import bz2
import gzip
import lzma
import zlib
from pathlib import Path
from typing import Any

from fedsim.data.readers.layouts import split_of
from fedsim.errors import BadInput, require

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_PIECE = 1 << 20


def suffix_of(path: Path) -> str:
    """The suffix in lower case, from under that of any compression."""
    return (path.with_suffix("") if path.suffix.lower() in _OPENERS else path).suffix.lower()


def read_text(path: Path, most_characters: int, advice: str) -> str:
    """The whole file, which may be compressed. `advice` says what to do with one that is too long."""
    too_long = f"{path} has more than {most_characters:,} characters; {advice}"
    pieces = []
    try:
        # UTF-8 needs at most four bytes for a character.
        require(path.stat().st_size <= 4 * most_characters, too_long)
        with _OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig") as file:
            for piece in iter(lambda: file.read(_PIECE), ""):
                require("\0" not in piece, f"{path} has NUL bytes, so it is not UTF-8 text; save it as UTF-8")
                pieces.append(piece)
                require((len(pieces) - 1) * _PIECE + len(piece) <= most_characters, too_long)
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise BadInput(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    return "".join(pieces)


def by_split(paths: list[Path]) -> tuple[list[Path], list[Path]]:
    """Those that are named as a training set, and those named as a test or else a validation set."""
    named = {
        split: [path for path in paths if split_of(path.name) == split]
        for split in ("train", "test", "validation")
    }
    return named["train"], named["test"] or named["validation"]
