"""Cohorts, lengths and rates, against values worked out by hand, properties and torch's schedulers."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedsim.engine.optimizer import RowOptimizer
from fedsim.experiment.plan import Plan
from fedsim.settings.groups import OptimizerSettings, RateSettings, RoundSettings


def planned(sizes, rate=None, **rounds):
    return Plan(RoundSettings(clients=len(sizes), **rounds), RateSettings(**rate or {}), np.array(sizes))


@st.composite
def plans(draw, schedules=("constant", "cosine", "0.5 0.1 2 0.5"), warmups=(None, 0, 0.3, 50)):
    sizes = np.array(draw(st.lists(st.integers(1, 60), min_size=1, max_size=6)))
    by_steps, by_rounds = draw(st.booleans()), draw(st.booleans())
    rounds = RoundSettings(
        clients=len(sizes),
        cohort=draw(st.integers(1, len(sizes))),
        tau=draw(st.integers(1, 5)) if by_steps else None,
        local_epochs=None if by_steps else draw(st.integers(1, 2)),
        rounds=draw(st.integers(1, 12)) if by_rounds else None,
        epochs=None if by_rounds else draw(st.floats(0.01, 3)),
        batch_size=draw(st.integers(4, 40)),
        seed=draw(st.integers(0, 9)),
    )
    rate = RateSettings(0.1, draw(st.sampled_from(schedules)), draw(st.sampled_from(warmups)))
    return Plan(rounds, rate, sizes)


def rates_of(plan, client):
    steps = plan.steps[client : client + 1]
    return np.concatenate([plan.rates(number, steps)[:, 0] for number in range(plan.rounds)])


def even(rate, rounds=6):
    """Two clients, five steps a round, and ten steps an epoch."""
    return Plan(
        RoundSettings(2, tau=5, epochs=None, rounds=rounds, batch_size=32), rate, np.array([320, 320])
    )


def test_cohorts_are_distinct_clients_drawn_evenly_whatever_their_size():
    sampled = planned([1, 1000, *[10] * 8], cohort=3)
    cohorts = np.array([sampled.cohort(number) for number in range(2000)])
    assert (np.diff(cohorts) > 0).all() and cohorts.shape == (2000, 3)
    assert np.bincount(cohorts.ravel()) == pytest.approx([600] * 10, abs=80)
    assert len(np.unique(cohorts, axis=0)) == 120


def test_cohorts_follow_the_seed_and_not_the_local_work():
    def cohorts(**rounds):
        return [planned([10] * 20, cohort=5, **rounds).cohort(number).tolist() for number in range(5)]

    assert cohorts(tau=1) == cohorts(tau=7, weighting="samples") != cohorts(tau=1, seed=1)


def test_dropouts_thin_the_cohort():
    thinned = planned([10] * 20, cohort=10, client_dropout=0.3)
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
    assert planned([100] * 4, **rounds).rounds == expected


def test_the_overlap_papers_schedule():
    rate = {"lr": 0.1, "schedule": "150 0.1 250 0.1", "warmup_epochs": 5, "scale_lr": True}
    found = rates_of(planned([1280] * 16, rate, tau=2, batch_size=128, epochs=300), 0)
    assert found == pytest.approx([*np.linspace(0.1, 1.6, 51), *[1.6] * 1449, *[0.16] * 1000, *[0.016] * 500])


def test_reach_counts_momentum():
    def reach(momentum):
        return RowOptimizer(OptimizerSettings(momentum=momentum, nesterov=False)).reach(np.ones((20, 1)))[0]

    assert reach(0.9) == pytest.approx(120.9419, abs=1e-4)
    assert reach(0.0) == 20


@given(plans())
def test_rates_are_above_zero_and_never_above_the_peak(plan):
    rates = rates_of(plan, 0)
    assert (rates > 0).all() and (rates <= 0.1).all()


@given(plans(schedules=["cosine"]))
def test_a_cosine_rises_and_then_falls(plan):
    rates = rates_of(plan, 0)
    top = rates.argmax()
    assert (np.diff(rates[: top + 1]) >= -1e-15).all() and (np.diff(rates[top:]) <= 1e-15).all()


@given(plans())
def test_a_clients_rates_do_not_depend_on_who_trains_beside_it(plan):
    together = plan.rates(plan.rounds - 1, plan.steps)
    for client, steps in enumerate(plan.steps):
        assert together[:steps, client].tolist() == rates_of(plan, client)[-steps:].tolist()
        assert not together[steps:, client].any()


@given(plans())
def test_a_run_has_the_fewest_rounds_that_cover_its_epochs(plan):
    wanted, sizes = plan.settings, plan.sizes.tolist()
    each = [wanted.tau * min(n, wanted.batch_size) if wanted.tau else wanted.local_epochs * n for n in sizes]
    epochs = sum(each) * wanted.cohort / len(sizes) / sum(sizes)
    if wanted.rounds:
        assert plan.rounds == wanted.rounds
    else:
        assert (plan.rounds - 1) * epochs < wanted.epochs <= plan.rounds * epochs + 1e-8


@given(plans(), st.integers(0, 10**6))
def test_a_cohort_is_distinct_clients_chosen_by_seed_and_round_alone(plan, number):
    cohort = plan.cohort(number).tolist()
    assert len(set(cohort)) == plan.settings.cohort and set(cohort) <= set(range(plan.clients))
    assert Plan(plan.settings, RateSettings(), plan.sizes + 7).cohort(number).tolist() == cohort


@pytest.mark.parametrize(
    ("schedule", "scheduler", "arguments"),
    [("cosine", "CosineAnnealingLR", [30]), ("1 0.1 2.5 0.1", "MultiStepLR", [[10, 25], 0.1])],
)
def test_rates_equal_those_of_torchs_schedulers(schedule, scheduler, arguments):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
    stepper, expected = getattr(torch.optim.lr_scheduler, scheduler)(optimizer, *arguments), []
    for _ in range(30):
        expected += stepper.get_last_lr()
        optimizer.step()
        stepper.step()
    assert rates_of(even(RateSettings(0.1, schedule, 0)), 0) == pytest.approx(expected)


def test_warm_up_is_linear_and_scaling_starts_from_the_plain_rate():
    plain = rates_of(even(RateSettings(0.1, "constant", 1)), 0)
    assert plain == pytest.approx([0.01 * min(step, 10) for step in range(1, 31)])
    scaled = rates_of(even(RateSettings(0.1, "constant", 1, scale_lr=True)), 0)
    assert scaled == pytest.approx([0.1 + (0.1 * 64 / 128 - 0.1) * min(step / 10, 1) for step in range(30)])
