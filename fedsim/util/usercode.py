"""Loading `file.py:name` and `package.module:name`, and pointing at the user's line when it fails."""

import importlib
import re
import sys
import sysconfig
import threading
import traceback
import types
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fedsim.errors import BadInput, require
from fedsim.util import pinning
from fedsim.util.names import choose

_PACKAGE = Path(__file__).parent.parent
_NOT_THE_USERS = (f"{sysconfig.get_path('stdlib')}/", f"{_PACKAGE}/", "<")
_LOADED = "fedsim_user_"


class _Neighbour(NamedTuple):
    """A module that a user's file has imported from its own folder."""

    folder: Path
    path: Path
    text: bytes


_neighbours: dict[str, _Neighbour] = {}
# A sweep loads files from several threads, and none may get a module that is half run.
_LOADING = threading.RLock()


def is_reference(spec: object) -> bool:
    """Whether `spec` is an object or names one, as opposed to a built-in's name or a data path."""
    if not isinstance(spec, str):
        return True
    if spec.startswith(("hf:", "timm:")):
        return False
    return spec.endswith(".py") or (":" in spec and spec.rpartition(":")[2].isidentifier())


def describe(spec: Any) -> str:
    """The text that finds `spec` again from any folder; it is what `config.toml` stores."""
    if isinstance(spec, partial):
        # The arguments tell runs apart. An object's text may hold its address, which would never recur.
        given = [*map(repr, spec.args), *(f"{key}={value!r}" for key, value in spec.keywords.items())]
        return f"{describe(spec.func)}({re.sub(' at 0x[0-9a-f]+', '', ', '.join(given))})"
    if not isinstance(spec, str):
        named = spec if hasattr(spec, "__name__") else type(spec)
        return f"{named.__module__}:{named.__name__}"
    source, _, name = spec.rpartition(":")
    return f"{Path(source).expanduser().resolve()}:{name}" if is_file(source) else spec


def load(spec: Any) -> Any:
    """Return the object that `spec` names. An object, as `fedsim.run` accepts, is returned as it is."""
    if not isinstance(spec, str):
        return spec
    require(not spec.endswith(".py"), f"name what to use from that file, as in {spec}:name")
    source, _, name = spec.rpartition(":")
    with user_errors(f"cannot load {source}"):
        module = load_file(Path(source)) if is_file(source) else importlib.import_module(source)
    if not hasattr(module, name):
        defined = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        require(defined, f"{source} does not define {name}, or any other function or class")
        name = choose(f"name in {source}:", name, defined)
    return getattr(module, name)


def is_file(source: str) -> bool:
    """Whether the part of a reference before its colon is a path, as opposed to a module's name."""
    return source.lower().endswith(".py") or "/" in source


def read_file(path: Path) -> bytes:
    """The text of the Python file at this resolved path."""
    try:
        return pinning.read(path)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise BadInput(f"no such file: {path}") from None


def load_file(path: Path) -> types.ModuleType:
    """Run a Python file as a module, once for each version of its text and of its neighbours'."""
    path = path.expanduser().resolve()
    text = read_file(path)
    name = f"{_LOADED}{zlib.crc32(bytes(path) + text):08x}"
    with _LOADING:
        _forget_edited_neighbours()
        return sys.modules.get(name) or _run_file(name, path, text)


def _run_file(name: str, path: Path, text: bytes) -> types.ModuleType:
    # The file's neighbours come first, as when it runs as a script: datasets.py may be its own.
    folder = str(path.parent)
    sys.path[:] = [folder, *(entry for entry in sys.path if entry != folder)]
    _forget_namesakes(path.parent)
    module = types.ModuleType(name)
    module.__file__ = str(path)
    sys.modules[name] = module
    before = set(sys.modules)
    try:
        exec(compile(text, str(path), "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        _note_neighbours(set(sys.modules) - before, path.parent)
    return module


def _note_neighbours(imported: set[str], folder: Path) -> None:
    for name in imported:
        top = name.partition(".")[0]
        file = vars(sys.modules[name]).get("__file__") if top != "fedsim" and _holds(folder, top) else None
        if file and file.endswith(".py") and is_users(file):
            path = Path(file).resolve()
            _neighbours[name] = _Neighbour(folder, path, pinning.read(path))


def _forget_edited_neighbours() -> None:
    """Python imports a module once, which in a notebook would leave a class with its parent's old fields."""
    with suppress(OSError):
        if all(pinning.read(each.path) == each.text for each in _neighbours.values()):
            return
    for name in [*_neighbours, *(name for name in list(sys.modules) if name.startswith(_LOADED))]:
        sys.modules.pop(name, None)
    _neighbours.clear()


def _forget_namesakes(folder: Path) -> None:
    """Two projects may each have a utils.py, and each must get its own."""
    for name, neighbour in list(_neighbours.items()):
        if neighbour.folder != folder and _holds(folder, name.partition(".")[0]):
            sys.modules.pop(name, None)


def _holds(folder: Path, module: str) -> bool:
    return (folder / f"{module}.py").is_file() or (folder / module).is_dir()


def explain(error: BaseException) -> str:
    """The error in a line, followed by the last line of the user's own code that it passed through."""
    summary = f"{type(error).__name__}: {error}"
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    if not own or isinstance(error, SyntaxError):
        return summary
    return f"{summary}\n  {own[-1].filename}, line {own[-1].lineno}: {own[-1].line}"


def is_users(filename: str) -> bool:
    """Whether a file is the user's own, and not Python's, fedsim's or an installed package's."""
    if filename.startswith(f"{_PACKAGE / 'algorithms'}/"):  # where a user may drop a file
        return True
    installed = {"site-packages", "dist-packages"} & set(Path(filename).parts)
    return not installed and not filename.startswith(_NOT_THE_USERS)


@contextmanager
def user_errors(what: str) -> Iterator[None]:
    """Turn an exception from a user's code into `BadInput` that shows their line."""
    try:
        yield
    except BadInput:
        raise
    except SystemExit as error:
        advice = 'Put what should run only as a script under `if __name__ == "__main__":`.'
        raise BadInput(f"{what}: {explain(error)}\n{advice}") from error
    except Exception as error:
        raise BadInput(f"{what}: {explain(error)}") from error
