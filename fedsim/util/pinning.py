"""Running Python files as they once were, whatever has been saved over them since.

Workers load the user's files seconds after a run has recorded their digest, and a sweep's last run
loads them hours after its first. By then the user may be writing the next version.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

_texts: dict[Path, bytes] = {}


def read(path: Path) -> bytes:
    """The pinned text of the file at this resolved path, or else what is on the disk."""
    return _texts[path] if path in _texts else path.read_bytes()


def pin(texts: Mapping[Path, bytes]) -> None:
    """From now on, `read` and `import` take these texts in place of the files at their resolved paths."""
    _texts.update(texts)
    if _texts and _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


@contextmanager
def pinned(texts: Mapping[Path, bytes]) -> Iterator[None]:
    """Pin the texts for the length of a block."""
    pin(texts)
    try:
        yield
    finally:
        for path in texts:
            _texts.pop(path, None)


class _Finder:
    """Finds a module where Python would, and loads it from the pinned text if there is one."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None) if _texts else None
        if spec and spec.origin and Path(spec.origin).resolve() in _texts:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    """Compiles a module from its pinned text."""

    def get_code(self, fullname: str) -> CodeType:
        # No cached bytecode either: Python takes it for current after a quick edit of the same length.
        return compile(read(Path(self.path).resolve()), self.path, "exec", dont_inherit=True)


_FINDER = _Finder()
