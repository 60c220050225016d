"""Each client's batches, which the reference algorithms take on trust."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsim.experiment.batches import Batches
from fedsim.experiment.plan import Plan
from fedsim.settings.groups import RateSettings, RoundSettings

quick = settings(max_examples=30)
sizes = st.lists(st.integers(1, 40) | st.integers(500, 700), min_size=1, max_size=4)


def make(sizes, **rounds):
    """The batches, and each client's samples."""
    members = np.random.default_rng(0).permutation(sum(sizes))
    plan = Plan(RoundSettings(clients=len(sizes), **rounds), RateSettings(), np.array(sizes))
    return Batches(plan, members), np.split(members, np.cumsum(sizes)[:-1])


def steps_of(draws, column):
    steps = zip(draws.sample[:, column], draws.real[:, column], strict=True)
    return [samples[real] for samples, real in steps if real.any()]


@quick
@given(sizes, st.integers(1, 64), st.integers(1, 9))
def test_steps_are_full_batches_from_endless_passes(sizes, batch, tau):
    batches, owned = make(sizes, batch_size=batch, tau=tau)
    rounds = [batches.draws(number, np.arange(len(sizes)), batch) for number in range(5)]
    for client, own in enumerate(owned):
        steps = [step for draws in rounds for step in steps_of(draws, client)]
        assert [len(step) for step in steps] == [min(batch, len(own))] * (5 * tau)
        series = np.concatenate(steps).tolist()
        for start in range(0, len(series), len(own)):
            one_pass = series[start : start + len(own)]
            assert len(set(one_pass)) == len(one_pass) and set(one_pass) <= set(own)


@quick
@given(sizes, st.integers(4, 64), st.integers(1, 3), st.integers(0, 50))
def test_a_local_epoch_sees_each_sample_once_and_ends_short(sizes, batch, epochs, number):
    batches, owned = make(sizes, batch_size=batch, tau=None, local_epochs=epochs)
    draws = batches.draws(number, np.arange(len(sizes)), batch)
    for client, own in enumerate(owned):
        steps = steps_of(draws, client)
        assert [len(s) for s in steps] == [
            len(own[i : i + batch]) for i in range(0, len(own), batch)
        ] * epochs
        assert (np.sort(np.concatenate(steps).reshape(epochs, -1)) == np.sort(own)).all()
        assert np.isin(draws.sample[:, client], own).all(), "filler is the client's own too"


def test_draws_depend_on_the_seed_and_not_on_company_or_history():
    def fresh(seed=0):
        return make([30, 50, 700], batch_size=16, tau=4, seed=seed)[0]

    used = fresh()
    together = [used.draws(number, np.array([2, 0, 1]), 16) for number in range(20)][-1]
    alone = fresh().draws(19, np.array([1]), 16)
    reseeded = fresh(1).draws(19, np.array([1]), 16)
    assert (alone.sample[:, 0] == together.sample[:, 2]).all()
    assert (alone.variant[:, 0] == together.variant[:, 2]).all()
    assert (reseeded.sample[:, 0] != together.sample[:, 2]).any()
    assert (reseeded.variant[:, 0] != together.variant[:, 2]).any()


def test_every_pass_is_shuffled_afresh_and_every_crop_occurs():
    batches, _ = make([50], batch_size=50, tau=100)
    draws = batches.draws(0, np.array([0]), 50)
    assert len(np.unique(draws.sample, axis=0)) == 100
    assert np.unique(draws.variant).tolist() == list(range(9 * 9 * 2))


@quick
@given(st.integers(3, 40), st.integers(1, 4), st.integers(1, 3))
def test_a_lone_last_sample_shares_out_the_last_two_batches(batch, full, epochs):
    size = full * batch + 1
    rounds = RoundSettings(clients=1, batch_size=batch, tau=None, local_epochs=epochs)
    plan = Plan(rounds, RateSettings(), np.array([size]))
    batches = Batches(plan, np.arange(size), no_lone=True)
    steps = steps_of(batches.draws(0, np.array([0]), batch), 0)
    one_pass = [batch] * (full - 1) + [(batch + 2) // 2, (batch + 1) // 2]
    assert [len(step) for step in steps] == one_pass * epochs
    assert (np.sort(np.concatenate(steps).reshape(epochs, -1)) == np.arange(size)).all()
