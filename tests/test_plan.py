"""Cohorts, lengths and rates, against values worked out by hand."""

import numpy as np
import pytest

from fedsim.settings.groups import RateSettings, RoundSettings
from fedsim.training.optimizer import unit_steps
from fedsim.training.plan import Plan


def plan(sizes, rate=None, **rounds):
    return Plan(RoundSettings(clients=len(sizes), **rounds), RateSettings(**rate or {}), np.array(sizes))


def all_rates(plan):
    return np.concatenate([plan.rates(number, plan.steps)[:, 0] for number in range(plan.rounds)])


def test_cohorts_are_distinct_clients_drawn_evenly_whatever_their_size():
    sampled = plan([1, 1000, *[10] * 8], cohort=3)
    cohorts = np.array([sampled.cohort(number) for number in range(2000)])
    assert (np.diff(cohorts) > 0).all() and cohorts.shape == (2000, 3)
    assert np.bincount(cohorts.ravel()) == pytest.approx([600] * 10, abs=80)
    assert len(np.unique(cohorts, axis=0)) == 120


def test_cohorts_follow_the_seed_and_not_the_local_work():
    def cohorts(**rounds):
        return [plan([10] * 20, cohort=5, **rounds).cohort(number).tolist() for number in range(5)]

    assert cohorts(tau=1) == cohorts(tau=7, weighting="samples") != cohorts(tau=1, seed=1)


def test_dropouts_thin_the_cohort():
    thinned = plan([10] * 20, cohort=10, client_dropout=0.3)
    assert np.mean([len(thinned.cohort(number)) for number in range(500)]) == pytest.approx(7, abs=0.25)


@pytest.mark.parametrize(
    ("rounds", "expected"),
    [
        ({"tau": 5, "batch_size": 10, "epochs": 3}, 6),
        ({"tau": 5, "batch_size": 10, "epochs": 3, "cohort": 1}, 24),
        ({"tau": 3, "batch_size": 10, "epochs": 1}, 4),
        ({"tau": None, "local_epochs": 2, "epochs": 6, "cohort": 2}, 6),
        ({"epochs": None, "rounds": 7}, 7),
    ],
)
def test_an_epoch_is_the_training_sets_size_in_samples(rounds, expected):
    assert plan([100] * 4, **rounds).rounds == expected


def test_the_overlap_papers_schedule():
    rate = {"lr": 0.1, "schedule": "150 0.1 250 0.1", "warmup_epochs": 5, "scale_lr": True}
    found = all_rates(plan([1280] * 16, rate, tau=2, batch_size=128, epochs=300))
    assert found == pytest.approx([*np.linspace(0.1, 1.6, 51), *[1.6] * 1449, *[0.16] * 1000, *[0.016] * 500])


def test_reach_counts_momentum():
    assert unit_steps(np.arange(20), 0.9, nesterov=False).sum() == pytest.approx(120.9419, abs=1e-4)
    assert unit_steps(np.arange(20), 0.0, nesterov=False).sum() == 20
