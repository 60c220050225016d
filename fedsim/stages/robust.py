"""Aggregation rules that bound what a few clients can do. Each worker serves a share of the columns."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fedsim.stages.settings import parse

_CPU_COLUMNS = 4096
"""Columns that are worked on together stay in the cache."""


def combine(spec: str, rows: Tensor, shares: np.ndarray, total: Callable[[Tensor], Tensor]) -> Tensor:
    """The rule's answer for these [cohort, columns]. `total` sums a tensor over the workers."""
    kind, fraction = parse(spec)
    count, cut = len(rows), int(fraction * len(rows) + 1e-9)
    blocks = rows.split(_CPU_COLUMNS if rows.is_cpu else 2**20, 1)
    if kind == "median":
        # Unweighted, since a client that claims half of the samples would otherwise be the median.
        return torch.cat([_trimmed(block, (count - 1) // 2, np.ones(count)) for block in blocks])
    if kind == "trimmed":
        return torch.cat([_trimmed(block, cut, shares) for block in blocks])
    # Both remaining rules return a mixture of the rows, which their inner products decide.
    products = total(torch.stack([block @ block.T for block in blocks]).sum(0, dtype=torch.float64))
    gram = products.cpu().numpy()
    mixture = _krum(gram, cut) if kind == "krum" else _geometric_median(gram)
    return torch.as_tensor(mixture).to(rows) @ rows


def _trimmed(block: Tensor, cut: int, shares: np.ndarray) -> Tensor:
    """Drop the `cut` highest and lowest in each column, and take the weighted mean of the rest."""
    middle = slice(cut, len(block) - cut)
    columns = block.T.contiguous()
    if np.ptp(shares) == 0:
        # NumPy sorts short rows with vector instructions, and torch does not.
        ordered = torch.from_numpy(np.sort(columns.numpy())) if block.is_cpu else columns.sort().values
        return ordered[:, middle].mean(1)
    order = torch.from_numpy(np.argsort(columns.numpy())) if block.is_cpu else columns.argsort()
    weights = torch.as_tensor(shares).to(block)[order[:, middle]]
    return torch.linalg.vecdot(columns.gather(1, order[:, middle]), weights) / weights.sum(1)


def _krum(gram: np.ndarray, faulty: int) -> np.ndarray:
    """Blanchard et al. (2017): the one row that is nearest to its n - faulty - 2 neighbours."""
    lengths = gram.diagonal()
    distances = np.sort(lengths[:, None] + lengths - 2 * gram)
    neighbours = max(1, len(gram) - faulty - 2)
    return np.eye(len(gram))[distances[:, 1 : neighbours + 1].sum(1).argmin()]


def _geometric_median(gram: np.ndarray) -> np.ndarray:
    """Weiszfeld's iteration, unweighted, and smoothed as by Pillutla et al. (2022)."""
    lengths = gram.diagonal()
    floor = 1e-12 * np.median(lengths) + 1e-300
    mixture = np.full(len(gram), 1 / len(gram))
    for _ in range(200):
        squared = lengths - 2 * gram @ mixture + mixture @ gram @ mixture
        pull = np.maximum(squared, floor) ** -0.5
        previous, mixture = mixture, pull / pull.sum()
        if np.abs(mixture - previous).max() < 1e-9:
            break
    return mixture
