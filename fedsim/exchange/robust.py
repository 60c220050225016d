"""Aggregation rules that bound what a few clients can do. Each worker serves a share of the columns."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from fedsim.settings.stages import parse, whole_clients

_CPU_COLUMNS = 8192
"""Columns that are worked on together stay in the cache."""


def combine(rule: str, rows: list[Tensor], shares: np.ndarray, total: Callable[[Tensor], Tensor]) -> Tensor:
    """The rule's answer for the cohort's rows. `total` sums a tensor over the workers."""
    kind, fraction = parse(rule)
    count = len(rows)
    cut = whole_clients(fraction, len(rows))
    if kind == "median":
        # Unweighted, since a client that claims half of the samples would otherwise be the median.
        return torch.cat([_trimmed(block, (count - 1) // 2, np.ones(count)) for block in _blocks(rows)])
    if kind == "trimmed":
        return torch.cat([_trimmed(block, cut, shares) for block in _blocks(rows)])
    # Both remaining rules mix the rows by their inner products. In float32 one huge message would
    # overflow those, and the distances between close messages would cancel to rounding.
    products = rows[0].new_zeros(count, count, dtype=torch.float64)
    for block in map(Tensor.double, _blocks(rows)):
        products.addmm_(block, block.T)
    gram = total(products).cpu().numpy()
    if kind == "krum":
        return rows[_krum(gram, cut)]
    median = torch.zeros_like(rows[0])
    for row, weight in zip(rows, _geometric_median(gram).tolist(), strict=True):
        median.add_(row, alpha=weight)
    return median


def _blocks(rows: list[Tensor]) -> Iterator[Tensor]:
    """[cohort, columns] copies, one at a time."""
    columns = _CPU_COLUMNS if rows[0].is_cpu else 2**20
    return map(torch.stack, zip(*(row.split(columns) for row in rows), strict=True))


def _trimmed(block: Tensor, cut: int, shares: np.ndarray) -> Tensor:
    """Drop the `cut` highest and lowest in each column, and take the weighted mean of the rest."""
    middle = slice(cut, len(block) - cut)
    if np.ptp(shares) == 0:
        return _sorted_columns(block)[middle].contiguous().mean(0)
    order = torch.from_numpy(np.argsort(block.numpy(), 0)) if block.is_cpu else block.argsort(dim=0)
    weights = torch.as_tensor(shares).to(block).take(order[middle])
    return torch.linalg.vecdot(block.gather(0, order[middle]), weights, dim=0) / weights.sum(0)


def _sorted_columns(block: Tensor) -> Tensor:
    if not block.is_cpu:
        return block.sort(0).values
    # NumPy sorts contiguous rows with vector instructions, in a tenth of torch's time.
    return torch.from_numpy(np.sort(block.T.contiguous().numpy())).T


def _krum(gram: np.ndarray, faulty: int) -> int:
    """Blanchard et al. (2017): the one row that is nearest to its n - faulty - 2 neighbours."""
    lengths = gram.diagonal()
    distances = np.sort(lengths[:, None] + lengths - 2 * gram)
    neighbours = max(1, len(gram) - faulty - 2)
    return int(distances[:, 1 : neighbours + 1].sum(1).argmin())


def _geometric_median(gram: np.ndarray) -> np.ndarray:
    """Weiszfeld's iteration, unweighted, and smoothed as by Pillutla et al. (2022)."""
    lengths = gram.diagonal()
    floor = 1e-12 * np.median(lengths) + 1e-300
    mixture = np.full(len(gram), 1 / len(gram))
    for _ in range(1000):
        squared = lengths - 2 * gram @ mixture + mixture @ gram @ mixture
        pull = np.maximum(squared, floor) ** -0.5
        previous = mixture
        mixture = pull / pull.sum()
        # Relative, since even a tiny share of a huge message is too much.
        if np.allclose(mixture, previous, rtol=1e-8, atol=0):
            break
    return mixture
