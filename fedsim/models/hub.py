"""Naming pretrained models and finding their files. Only JSON and safetensors are ever fetched."""

import os
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from fedsim.errors import BadInput, require
from fedsim.util.extras import require_extra

HF = "hf:"
TIMM = "timm:"
_FILES = ["config.json", "preprocessor_config.json", "model*.safetensors", "model.safetensors.index.json"]


def is_pretrained(spec: Any) -> bool:
    return isinstance(spec, str) and spec.startswith((HF, TIMM))


def resolve(spec: str) -> str:
    """A name on the hub as it is, and a folder by its whole path."""
    library, _, name = spec.partition(":")
    require(name, f"--model {spec} lacks a name, as in hf:distilbert/distilgpt2 or timm:resnet18")
    require_extra("transformers" if spec.startswith(HF) else "timm", f"--model {library}:NAME")
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return f"{library}:{os.path.abspath(path)}"
    require(not os.path.exists(path), f"--model {spec} is a file; give the folder that has config.json")
    require(not name.startswith(("/", ".", "~")), f"--model {spec}: there is no such folder")
    return spec


def local_files(spec: Any) -> list[Path]:
    """Those that the model is built from, if it is a folder of the user's."""
    if not is_pretrained(spec) or not os.path.isabs(spec.partition(":")[2]):
        return []
    folder = Path(spec.partition(":")[2])
    return sorted(file for pattern in _FILES for file in folder.glob(pattern))


def prefetch(spec: Any, quiet: bool) -> None:
    """Download without torch, where the user sees the progress and no timeout applies."""
    if is_pretrained(spec) and not _lacks_tag(spec):
        folder_of(spec, shows_progress=sys.stderr.isatty() and not quiet)


def folder_of(spec: str, shows_progress: bool = False) -> Path:
    """The folder with the model's files, which are downloaded if the hub's cache lacks them."""
    name = spec.partition(":")[2]
    folder = Path(name) if os.path.isabs(name) else _download(spec, shows_progress)
    require((folder / "config.json").is_file(), f"--model {spec} has no config.json")
    require(
        any(folder.glob("model*.safetensors")),
        f"--model {spec} has no weights in safetensors format. Other formats can run code as they load, "
        "so convert them first",
    )
    return folder


def _download(spec: str, shows_progress: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    repository = _repository(spec)
    try:
        with nullcontext() if shows_progress else disable_progress_bars():
            return Path(snapshot_download(repository, allow_patterns=_FILES))
    except Exception as error:  # The hub's client raises many kinds, some of its HTTP library's.
        cause = " ".join(str(error).split())
        raise BadInput(f"--model {spec} is no folder here, and cannot be downloaded: {cause}") from error


def _repository(spec: str) -> str:
    name = spec.partition(":")[2]
    if _lacks_tag(spec):
        import timm

        default = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
        if default is None or not default.hf_hub_id:
            raise BadInput(f"timm has no pretrained model called {name}")
        return default.hf_hub_id
    return f"timm/{name}" if spec.startswith(TIMM) and "/" not in name else name


def _lacks_tag(spec: str) -> bool:
    """As in timm:resnet18, where only timm knows which weights are the default."""
    return spec.startswith(TIMM) and "." not in spec and "/" not in spec
