"""Small things that much of the worker's code does with tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Torch has no public name for these yet, so everything else imports them from here.
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

__all__ = ["tree_flatten", "tree_leaves", "tree_map_only", "tree_unflatten"]

Rows = dict[str, Tensor]
"""Named tensors, each with one row for each of some clients."""


def cloned(rows: Mapping[str, Tensor]) -> Rows:
    return {key: row.clone() for key, row in rows.items()}


def copy_rows(rows: Mapping[str, Tensor], into: Mapping[str, Tensor]) -> None:
    """Copy each entry of `rows`. A single row goes to every client."""
    for key, row in rows.items():
        into[key].copy_(row)


def shapes_of(tree: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tuple(tensor.shape), tree)


def upload(array: np.ndarray, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy to the device without making the host wait for the work that is queued there."""
    tensor = torch.as_tensor(array, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
