"""What earlier runs on this machine have found out at their start. Losing any of it costs only time."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from filelock import FileLock

from fedsim.identity.syntax import digest
from fedsim.util.files import replacing

# Well within the time that workers have to start, should the lock's holder be suspended.
_PATIENCE = 60


def folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return Path(os.environ.get("FEDSIM_STARTUP_CACHE") or home / "fedsim" / "startup")


def read(key: str) -> Any:
    """None if the entry is missing or damaged."""
    with suppress(OSError, ValueError, TypeError):
        value, checksum = json.loads((folder() / f"{key}.json").read_bytes())
        if checksum == _checksum(key, value):
            return value
    return None


def write(key: str, value: Any) -> None:
    """`value` is anything that JSON holds. A folder that cannot be written is passed over."""
    path = folder() / f"{key}.json"
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, path.with_name(f"{uuid4().hex}.part")) as temporary:
            temporary.write_text(json.dumps([value, _checksum(key, value)]))


@contextmanager
def locked() -> Iterator[None]:
    """One run at a time. A run that cannot get the lock goes on without it."""
    with ExitStack() as stack:
        # A timeout is an `OSError` too.
        with suppress(OSError, NotImplementedError):
            folder().mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder() / "lock", timeout=_PATIENCE))
        yield


def _checksum(key: str, value: Any) -> str:
    return digest([key, json.dumps(value)])
