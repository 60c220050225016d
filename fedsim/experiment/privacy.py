"""Privacy accounting, by Opacus's Rényi accountant for the Poisson-sampled Gaussian mechanism."""

import secrets
import warnings
from dataclasses import dataclass

import numpy as np

from fedsim.errors import BadInput
from fedsim.settings.stages import StageSettings


@dataclass(frozen=True)
class Budget:
    noise: float
    """The noise multiplier."""
    epsilon: dict[int, float]
    """Spent after each of the rounds that were asked for."""


def new_secret(settings: StageSettings) -> str:
    """What a private run's noise and cohorts come from. Only its checkpoint may hold it."""
    if settings.dp_clip is None:
        return ""
    return secrets.token_hex(32) if settings.dp_seed is None else str(settings.dp_seed)


def account(settings: StageSettings, participation: float, rounds: list[int]) -> Budget:
    """`rounds` are those to report; the last is the length of the run."""
    if not settings.dp_noise and not settings.dp_epsilon:
        return Budget(0.0, dict.fromkeys(rounds, np.inf))
    from opacus.accountants import RDPAccountant
    from opacus.accountants.analysis import rdp
    from opacus.accountants.utils import get_noise_multiplier

    # Opacus warns when the best order is at an end of its range; the bound that it gives still holds.
    with warnings.catch_warnings(action="ignore"):
        try:
            noise = settings.dp_noise or get_noise_multiplier(
                target_epsilon=settings.dp_epsilon,
                target_delta=settings.dp_delta,
                sample_rate=participation,
                steps=rounds[-1],
                accountant="rdp",
            )
        except ValueError:
            raise BadInput(f"no noise reaches --dp-epsilon {settings.dp_epsilon}; allow more") from None
        orders = RDPAccountant.DEFAULT_ALPHAS
        each = rdp.compute_rdp(q=participation, noise_multiplier=noise, steps=1, orders=orders)
        spent = [rdp.get_privacy_spent(orders=orders, rdp=each * n, delta=settings.dp_delta) for n in rounds]
    return Budget(float(noise), {n: float(epsilon) for n, (epsilon, _) in zip(rounds, spent, strict=True)})
