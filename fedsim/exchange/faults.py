"""What faulty clients send in place of their messages."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fedsim.exchange.robust import blocks
from fedsim.settings.stages import StageSettings
from fedsim.util.seeding import stream
from fedsim.util.tensors import upload


def faulty_clients(settings: StageSettings, clients: int, seed: int) -> np.ndarray:
    """Whether each client misbehaves."""
    return stream(seed, "faulty").permutation(clients) < settings.faulty_among(clients)


def flip_signs(values: Tensor, faulty: np.ndarray, scale: float) -> Tensor:
    return values * upload(np.where(faulty, -scale, 1)[:, None], values.device, values.dtype)


def replace_with_noise(values: Tensor, faulty: np.ndarray, scale: float, seeds: Iterator[int]) -> Tensor:
    values = values.clone()
    for row, is_faulty, seed in zip(values, faulty, seeds, strict=True):
        if is_faulty:
            size = row.norm() * scale / len(row) ** 0.5
            row.normal_(generator=torch.Generator(row.device).manual_seed(seed)).mul_(size)
    return values


def collude_(rows: list[Tensor], faulty: np.ndarray, fault: str, scale: float) -> None:
    """Overwrite the faulty rows with one message, which is forged from the honest ones."""
    honest = [row for row, is_faulty in zip(rows, faulty, strict=True) if not is_faulty]
    # With no honest message to go by, there is no direction to work against.
    honest = honest or [torch.zeros_like(rows[0])]
    forged = torch.cat([_forged(block, fault, scale) for block in blocks(honest)])
    for place in np.flatnonzero(faulty):
        rows[place].copy_(forged)


def _forged(honest: Tensor, fault: str, scale: float) -> Tensor:
    mean = honest.mean(0)
    if fault == "ipm":
        # Xie, Koyejo and Gupta, "Fall of empires" (2019).
        return -scale * mean
    # Baruch, Baruch and Goldberg, "A little is enough" (2019).
    variance = (honest - mean).square_().sum(0) / max(len(honest) - 1, 1)
    return mean + scale * variance.sqrt_()
