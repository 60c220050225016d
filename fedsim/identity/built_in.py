"""Telling fedsim's algorithms from the user's, who may edit them or add files beside them in a clone.

After a change to a built-in algorithm, record it with `python -m fedsim.identity.built_in`.
"""

import json
from contextlib import suppress
from functools import cache
from pathlib import Path

from fedsim.identity import syntax

FOLDER = (Path(__file__).parent.parent / "algorithms").resolve()
_RECORD = Path(__file__).with_suffix(".json")


def is_unedited(path: Path, text: bytes) -> bool:
    """Whether the file at this resolved path is a built-in algorithm as fedsim ships it."""
    with suppress(SyntaxError, ValueError):
        return path.parent == FOLDER and recorded().get(path.name) == _digest(text)
    return False


@cache
def recorded() -> dict[str, str]:
    return json.loads(_RECORD.read_bytes())


def current() -> dict[str, str]:
    return {path.name: _digest(path.read_bytes()) for path in sorted(FOLDER.glob("*.py"))}


def _digest(text: bytes) -> str:
    return syntax.digest(syntax.outline(syntax.statements(text)))


if __name__ == "__main__":
    _RECORD.write_text(json.dumps(current(), indent=1) + "\n")
