"""Writing a table or a figure to the file that a user has named."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from fedsim.errors import BadInput, require
from fedsim.runs.folder import atomic

Place: TypeAlias = str | os.PathLike[str]


def check_report_name(path: Place) -> None:
    require(
        Path(path).suffix.lower() in (".html", ".htm"),
        f"--report {path}: name the file to write, ending in .html, and give the runs before it",
    )


@contextmanager
def writing(place: Place) -> Iterator[Path]:
    """Like `atomic`, for a path that a user typed."""
    path = Path(place).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as temporary:
            yield temporary
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from error


def write(text: str, path: Place | None) -> str:
    """Return `text`, having written it if a file is named."""
    if path is not None:
        with writing(path) as temporary:
            temporary.write_text(text, encoding="utf-8", errors="replace")
    return text
