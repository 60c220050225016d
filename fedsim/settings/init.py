"""--init: the file of weights that it names, and the settings that a new run takes over from an old one."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from fedsim.data.in_memory import InMemory
from fedsim.data.settings import TABLE_SUFFIXES
from fedsim.errors import BadInput, require
from fedsim.identity import contents
from fedsim.models import catalog
from fedsim.models.settings import PretrainedSettings, SizeSettings
from fedsim.settings.sources import Values, read_config

_MODEL = ("model", *(field.name for group in (SizeSettings, PretrainedSettings) for field in fields(group)))
_DATA = (
    *("dataset", "task", "label", "client_column", "text_column", "ignore_columns", "test_file", "tokenizer"),
    *("context", "image_size", "data_dir", "val_fraction", "train_samples", "test_samples"),
)
_COPY_OF_A_RUNS = "init_model.pt"
"""The run that keeps it has taken over that run's preprocessing, and so can stand in for it."""
_COPIES = (_COPY_OF_A_RUNS, "init.pt", "init.safetensors")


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
    is_a_runs = file.name in ("model.pt", "model_swa.pt", _COPY_OF_A_RUNS) and _is_run(file.parent)
    return file.parent if is_a_runs else None


def digest(init: str) -> str:
    """Tells these weights from any others, wherever they lie."""
    return contents.of_file(weights_file(init))


def name_of_copy(init: str) -> str:
    """In the folder of a run that starts from these weights."""
    if run_of(init):
        return _COPY_OF_A_RUNS
    return "init.safetensors" if init.endswith(".safetensors") else "init.pt"


def copy_in(folder: Path) -> Path | None:
    return next((folder / name for name in _COPIES if (folder / name).is_file()), None)


def inherited(init: str, given: Values) -> Values:
    """The earlier run's model unless another is `given`, and likewise its data and what it predicts."""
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
    elif _is_table(given["dataset"]) and not given.keys() & {"label", "task"}:
        keys += ["label", "text_column", "task", *info.get("task_flags", ())]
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


def _is_table(dataset: Any) -> bool:
    if isinstance(dataset, str | Path):
        return any(suffix.lower() in TABLE_SUFFIXES for suffix in Path(dataset).suffixes)
    sets = dataset() if isinstance(dataset, InMemory) else dataset
    parts = sets if isinstance(sets, tuple) else [sets]
    return all(hasattr(part, "columns") for part in parts)


def _is_run(folder: Path) -> bool:
    return (folder / "run.json").is_file() and (folder / "config.toml").is_file()
