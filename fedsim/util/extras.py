"""The packages that only some runs need."""

from importlib.util import find_spec

from fedsim.errors import require

_TOGETHER = dict.fromkeys(("transformers", "tokenizers", "peft"), "transformers peft")
"""Whoever lacks one of these would soon miss the others."""


def require_extra(package: str, wanted: str) -> None:
    """Refuse what is `wanted`, such as a flag, if its package is missing. This imports nothing."""
    spec = find_spec(package)
    # An extra of fedsim's can be installed only from its clone or its wheel, and a package from anywhere.
    command = f"pip install -U {_TOGETHER.get(package, package)}"
    # A plain folder called wandb/ or datasets/ is found too, as a package with no file.
    require(spec and spec.origin, f"{wanted} needs {package}, which is not installed: {command}")
