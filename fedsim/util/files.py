"""Writing a file so that no reader sees half of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path, temporary: Path | None = None) -> Iterator[Path]:
    """Yield a path to write, which becomes `path` if the block ends well and is removed if it does not.

    The default, NAME.part, needs one writer at a time. In return, killed runs pile up no litter.
    """
    temporary = temporary or path.with_name(f"{path.name}.part")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
