"""Aggregation rules that bound what a few clients can do. Each worker serves a share of the columns."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from fedsim.settings.stages import most_faulty_for_bulyan, parse, whole_clients

_CPU_COLUMNS = 8192
"""Columns that are worked on together stay in the cache."""
Total = Callable[[Tensor], Tensor]
"""Sums a tensor over the workers."""


def combine(rule: str, rows: list[Tensor], shares: np.ndarray, total: Total) -> Tensor:
    """The rule's answer for the cohort's rows."""
    kind, fraction = parse(rule)
    count = len(rows)
    faulty = whole_clients(fraction, count)
    if kind == "mean":
        return weighted_sum(rows, torch.as_tensor(shares))
    if kind == "median":
        # Unweighted, since a client that claims half of the samples would otherwise be the median.
        return torch.cat([_median(block) for block in blocks(rows)])
    if kind == "trimmed":
        return torch.cat([_trimmed(block, faulty, shares) for block in blocks(rows)])
    gram = total(inner_products(rows)).cpu().numpy()
    # Two messages that are each other's nearest can tie, and rounding must not be what decides.
    gram = (gram + gram.T) / 2
    if kind == "krum":
        return rows[_krum_scores(gram, faulty).argmin()]
    if kind == "multikrum":
        best = _krum_scores(gram, faulty).argsort(kind="stable")[: count - faulty]
        return torch.cat([block.mean(0) for block in blocks([rows[place] for place in best])])
    if kind == "bulyan":
        return _bulyan(rows, gram, faulty)
    median = torch.zeros_like(rows[0])
    for row, weight in zip(rows, _geometric_median(gram).tolist(), strict=True):
        median.add_(row, alpha=weight)
    return median


def centered_clip(rows: list[Tensor], center: Tensor, radius: float, widen: bool, total: Total) -> Tensor:
    """Karimireddy, He and Jaggi (2021): the mean, with each row first drawn to within `radius` of `center`.

    With `widen` the radius is at least the median distance.
    """
    squares = torch.stack([(row.double() - center).square_().sum() for row in rows])
    distances = total(squares).sqrt()
    limit = distances.median().clamp(min=radius) if widen else radius
    pulls = torch.where(distances > limit, limit / distances, 1) / len(rows)
    return weighted_sum(rows, pulls).add_(center * (1 - pulls.sum()).to(center.dtype))


def inner_products(rows: list[Tensor]) -> Tensor:
    """In float32 one huge message would overflow them, and distances between close ones would cancel."""
    products = rows[0].new_zeros(len(rows), len(rows), dtype=torch.float64)
    for block in map(Tensor.double, blocks(rows)):
        products.addmm_(block, block.T)
    return products


def weighted_sum(rows: list[Tensor], weights: Tensor) -> Tensor:
    """With [n] weights one row, and with [k, n] weights k rows."""
    weights = weights.to(rows[0])
    return torch.cat([weights @ block for block in blocks(rows)], -1)


def blocks(rows: list[Tensor]) -> Iterator[Tensor]:
    """[cohort, columns] copies, one at a time."""
    columns = _CPU_COLUMNS if rows[0].is_cpu else 2**20
    return map(torch.stack, zip(*(row.split(columns) for row in rows), strict=True))


def _median(block: Tensor) -> Tensor:
    return _trimmed(block, (len(block) - 1) // 2, np.ones(len(block)))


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


def _krum_scores(gram: np.ndarray, faulty: int) -> np.ndarray:
    """Blanchard et al. (2017): each row's squared distance to its n - faulty - 2 nearest neighbours."""
    lengths = gram.diagonal()
    distances = np.sort(lengths[:, None] + lengths - 2 * gram)
    neighbours = max(1, len(gram) - faulty - 2)
    return distances[:, 1 : neighbours + 1].sum(1)


def _bulyan(rows: list[Tensor], gram: np.ndarray, faulty: int) -> Tensor:
    """El Mhamdi, Guerraoui and Rouault (2018): n - 2f winners of Krum, trimmed around their median."""
    # Dropouts may have left too few clients for the assumed number.
    faulty = min(faulty, most_faulty_for_bulyan(len(rows)))
    left = list(range(len(rows)))
    winners = []
    while len(left) > 2 * faulty:
        scores = _krum_scores(gram[np.ix_(left, left)], faulty)
        winners.append(rows[left.pop(scores.argmin())])
    return torch.cat([_mean_near_median(block, len(rows) - 4 * faulty) for block in blocks(winners)])


def _mean_near_median(block: Tensor, count: int) -> Tensor:
    """In each column, the mean of the `count` values nearest to its median. Sorted, they are consecutive."""
    ordered = _sorted_columns(block).contiguous()
    median = (ordered[(len(block) - 1) // 2] + ordered[len(block) // 2]) / 2
    # The window moves up past each value that is further off than the one that would replace it.
    first = (median - ordered[: len(block) - count] > ordered[count:] - median).sum(0)
    return ordered.gather(0, first + torch.arange(count, device=block.device)[:, None]).mean(0)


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
