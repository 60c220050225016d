"""Who trains in which round, for how many steps and at what rate. Placement plays no part in it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedsim.settings.groups import RateSettings, RoundSettings
from fedsim.util.seeding import secret_stream, stream


@dataclass(frozen=True)
class Plan:
    """A pure function of the settings and the clients' sizes. A `round_index` counts from 0."""

    settings: RoundSettings
    rate: RateSettings
    sizes: np.ndarray
    """Each client's number of samples."""
    poisson: bool = False
    """Sample each client independently, as the privacy accountant assumes."""
    arrivals: int | None = None
    """Under an asynchronous order, the messages in a round."""
    concurrency: int | None = None
    """Under an asynchronous order, the clients at work at any moment."""
    mixes_versions: bool = False
    """Under an asynchronous order, clients of several rounds train together."""
    first_come: bool = False
    """Rounds are synchronous, but the simulated clock decides who is in them."""
    extra_local_epochs: int = 0
    """Those of the `settings`' local epochs, or of the multiples of tau, that the algorithm has added."""

    def with_extra_local_epochs(self, count: int) -> "Plan":
        settings = self.settings
        if settings.local_epochs:
            settings = replace(settings, local_epochs=settings.local_epochs + count)
        else:
            settings = replace(settings, tau=(settings.tau or 1) * (1 + count))
        return replace(self, settings=settings, extra_local_epochs=count)

    def pooled(self) -> "Plan":
        """One client that has all samples, and sees as many in each round as the cohort would."""
        total = self.sizes.sum(keepdims=True)
        steps = self.participation * self.samples.sum() / min(self.settings.batch_size, total[0])
        one = {"clients": 1, "cohort": None, "client_dropout": 0.0, "epochs": None, "rounds": self.rounds}
        is_whole_passes = self.settings.local_epochs and self.participation == 1
        work = {} if is_whole_passes else {"tau": max(1, round(steps)), "local_epochs": None}
        return Plan(replace(self.settings, **one, **work), self.rate, total)  # type: ignore[arg-type]

    @property
    def clients(self) -> int:
        return len(self.sizes)

    @property
    def cohort_size(self) -> int:
        return self.arrivals or self.settings.cohort or self.clients

    @property
    def at_once(self) -> int:
        """How many clients there usually are to train together."""
        if not self.concurrency:
            return self.cohort_size
        return self.concurrency if self.mixes_versions else min(self.cohort_size, self.concurrency)

    @property
    def is_everyone(self) -> bool:
        """Whether each client trains once in every round."""
        return self.participation == 1 and not self.concurrency and not self.first_come

    @property
    def participation(self) -> float:
        """The chance that a given client trains in a given round."""
        return self.cohort_size / self.clients * (1 - self.settings.client_dropout)

    @property
    def expected_cohort(self) -> float:
        return self.participation * self.clients

    @cached_property
    def batch(self) -> np.ndarray:
        """Each client's full batch."""
        return np.minimum(self.sizes, self.settings.batch_size)

    @cached_property
    def samples(self) -> np.ndarray:
        """The samples that each client sees in a round."""
        if self.settings.local_epochs:
            return self.settings.local_epochs * self.sizes
        return (self.settings.tau or 1) * self.batch

    @cached_property
    def steps(self) -> np.ndarray:
        """The steps that each client takes in a round."""
        if self.settings.local_epochs:
            return self.settings.local_epochs * -(-self.sizes // self.batch)
        return np.full(self.clients, self.settings.tau)

    @cached_property
    def extra_steps(self) -> np.ndarray:
        """Those of each client's steps that the algorithm has added."""
        passes = self.settings.local_epochs or 1 + self.extra_local_epochs
        return self.steps * self.extra_local_epochs // passes

    @cached_property
    def epochs_per_round(self) -> float:
        """In expectation, so that the schedule does not depend on which clients were drawn."""
        return float(self.participation * self.samples.sum() / self.sizes.sum())

    @cached_property
    def rounds(self) -> int:
        return self.settings.rounds or max(1, self.rounds_in(self.settings.epochs or 0))

    def rounds_in(self, epochs: float) -> int:
        return math.ceil(epochs / self.epochs_per_round - 1e-9)

    @cached_property
    def warmup_epochs(self) -> float:
        if self.rate.warmup_epochs is not None:
            return self.rate.warmup_epochs
        wanted = self.rate.schedule == "cosine" or self.rate.scale_lr
        return round(min(5.0, 0.15 * self.rounds * self.epochs_per_round), 6) if wanted else 0.0

    def cohort(self, round_index: int, secret: str = "") -> np.ndarray:
        """The clients that train in this round, in rising order. A private run draws them by its `secret`."""
        if self.participation == 1:
            return np.arange(self.clients)
        if self.poisson:
            draws = secret_stream(secret, "cohort", round_index).random(self.clients)
            return np.flatnonzero(draws < self.participation)
        random = stream(self.settings.seed, "cohort", round_index)
        drawn = np.sort(random.choice(self.clients, self.cohort_size, replace=False))
        return drawn[random.random(len(drawn)) >= self.settings.client_dropout]

    def shares(self, cohort: np.ndarray) -> np.ndarray:
        """Each of these clients' weight in their mean."""
        return self.weights[cohort] / (self.weights[cohort].sum() or 1)

    def fraction(self, cohort: np.ndarray) -> float:
        """These clients' part of all clients' weight."""
        return float(self.weights[cohort].sum() / self.weights.sum())

    @cached_property
    def weights(self) -> np.ndarray:
        """Each client's weight, which `shares` scale to add up to 1."""
        return self.sizes if self.settings.weighting == "samples" else np.ones(self.clients)

    def rates(self, round_index: int | np.ndarray, steps: np.ndarray) -> np.ndarray:
        """[step, client] rates in this round, 0 past a client's last step.

        Every client crosses the same stretch of the schedule, however many steps it takes.
        """
        step = np.arange(steps.max())[:, None]
        epoch = (round_index + step / steps) * self.epochs_per_round
        warmup = self.warmup_epochs
        peak = self.rate.lr
        if self.rate.scale_lr:
            peak *= self.settings.batch_size * self.cohort_size / 128
        rates = np.full(epoch.shape, peak)
        if warmup and self.rate.scale_lr:
            rates = self.rate.lr + (peak - self.rate.lr) * np.minimum(epoch / warmup, 1)
        elif warmup:
            # The step's end counts, so that the first rate is above 0.
            rates *= np.minimum((epoch + self.epochs_per_round / steps) / warmup, 1)
        decay = self.rounds * self.epochs_per_round - warmup
        if self.rate.schedule == "cosine" and decay > 0:
            left = np.cos(np.pi / 2 * np.maximum(epoch - warmup, 0) / decay) ** 2
            rates = rates * left + (self.rate.min_lr or 0) * (1 - left)
        for start, factor in self.rate.milestones():
            rates = np.where(epoch >= start - 1e-9, rates * factor, rates)
        return np.where(step < steps, rates, 0)

    def mean_rate(self, round_index: int) -> float:
        """Over the round's steps. A round's progress is proportional to it."""
        rates = self.rates(round_index, self.steps.max(keepdims=True))[:, 0]
        # In this form a constant rate is its own mean, to the last bit.
        return float(rates[0] + (rates - rates[0]).mean())

    def last_rate(self, round_index: int) -> float:
        return float(self.rates(round_index, self.steps.max(keepdims=True))[-1, 0])

    def evaluation_gap(self, scored: int) -> int:
        """The rounds between evaluations of so many samples: about an epoch, or a tenth of a shorter run.

        A short run still trains on half as many samples as it scores, so that most of its time is training.
        """
        epoch = max(1, round(1 / self.epochs_per_round))
        tenth = math.ceil(self.rounds / 10)
        affordable = math.ceil(scored / 2 / (self.epochs_per_round * self.sizes.sum()))
        return min(epoch, max(tenth, affordable))
