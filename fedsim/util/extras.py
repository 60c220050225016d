"""The packages that only some runs need."""

from importlib.util import find_spec

from fedsim.errors import require

_EXTRAS = {
    "transformers": "hf",
    "tokenizers": "hf",
    "peft": "hf",
    "datasets": "datasets",
    "timm": "timm",
    "h5py": "leaf",
    "opacus": "privacy",
    "tensorboard": "tensorboard",
    "wandb": "wandb",
}
"""Each package's extra in pyproject.toml."""


def require_extra(package: str, wanted: str) -> None:
    """Refuse what is `wanted`, such as a flag, if its package is missing. This imports nothing."""
    spec = find_spec(package)
    # A plain folder called wandb/ or datasets/ is found too, as a package with no file.
    require(spec and spec.origin, f'{wanted} needs an extra: pip install ".[{_EXTRAS[package]}]"')
