"""What is being learnt: how a model is called on a batch, its loss, and its metrics."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedsim.tasks.classification import Classification
    from fedsim.tasks.language import Language
    from fedsim.tasks.multilabel import Multilabel
    from fedsim.tasks.regression import Regression
    from fedsim.tasks.segmentation import Segmentation

__all__ = ["Classification", "Language", "Multilabel", "Regression", "Segmentation"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, because they import torch and the parent process must not.
    if name in __all__:
        return getattr(importlib.import_module(f"fedsim.tasks.{name.lower()}"), name)
    raise AttributeError(f"module 'fedsim.tasks' has no attribute {name!r}")
