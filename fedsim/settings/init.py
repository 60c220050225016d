"""--init: the file of weights that it names, and the settings that a new run takes over from an old one."""

import hashlib
import json
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

from fedsim.errors import BadInput, require
from fedsim.models import catalog
from fedsim.models.settings import PretrainedSettings, SizeSettings
from fedsim.settings.sources import Values, read_config

_MODEL = ("model", *(field.name for group in (SizeSettings, PretrainedSettings) for field in fields(group)))
_DATA = (
    *("dataset", "task", "label", "client_column", "text_column", "ignore_columns", "test_file", "tokenizer"),
    *("context", "image_size", "data_dir", "val_fraction", "train_samples", "test_samples"),
)


def weights_file(init: str) -> Path:
    path = Path(init)
    require(path.exists(), f"--init {path}: there is no such run or file")
    if path.is_file():
        return path
    require(_is_run(path), f"--init {path} is not a run's folder; give one, or a .pt or .safetensors file")
    require(
        (path / "model.pt").is_file(), f"--init {path} has no model.pt, which a run writes when it is done"
    )
    return path / "model.pt"


def run_of(init: str) -> Path | None:
    """The folder of the run that these weights come from, unless they are a file on its own."""
    file = weights_file(init)
    return file.parent if _is_run(file.parent) and file.name in ("model.pt", "model_swa.pt") else None


def digest(init: str) -> str:
    """Tells these weights from any others, wherever they lie."""
    file = weights_file(init)
    try:
        status = file.stat()
        return _digest(file, (status.st_ino, status.st_size, status.st_mtime_ns))
    except OSError as error:
        raise BadInput(f"cannot read {file}: {error.strerror}") from error


def inherited(init: str, given: Values) -> Values:
    """The earlier run's model unless another is `given`, and likewise its data."""
    folder = run_of(init)
    if folder is None:
        return {}
    config = read_config(folder)
    try:
        info = json.loads((folder / "run.json").read_bytes())
    except (OSError, ValueError) as error:
        raise BadInput(f"cannot read {folder / 'run.json'}: {error}") from error
    keys: list[str] = []
    if "model" not in given or catalog.resolve(given["model"]) == config["model"]:
        keys += _MODEL
    if "dataset" not in given:
        keys += [*_DATA, *info.get("task_flags", ())]
    # An algorithm may have a flag of its own under one of these names.
    values = {key: config[key] for key in keys if key in config and key not in info.get("algo_flags", ())}
    for key in ("model", "dataset", "task"):
        require(
            key in given or not is_in_memory(values.get(key)),
            f"{folder} was given its {key} in Python; pass {key}= again beside init=",
        )
    return values


def is_in_memory(spec: Any) -> bool:
    """Whether a config names an object that no other process can find."""
    return str(spec).startswith(("__main__:", "fedsim.data.in_memory:")) or str(spec).endswith((">", ")"))


def _is_run(folder: Path) -> bool:
    return (folder / "run.json").is_file() and (folder / "config.toml").is_file()


@cache
def _digest(file: Path, version: tuple[int, ...]) -> str:
    """A sweep asks for each of its runs, and the file may be large."""
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()[:16]
