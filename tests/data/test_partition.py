from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsim.data import partition, subsets
from fedsim.data.settings import DataSettings
from fedsim.errors import BadInput

SPECS = [
    "iid",
    "dirichlet:0.5",
    "dirichlet-capped:0.5",
    "labels:2",
    "shards:2",
    "dominant:0.64",
    "quantity:0.5",
]
CIFAR_LIKE = np.arange(50_000) // 5_000
seeded = settings(max_examples=300)


@dataclass
class Train:
    labels: np.ndarray
    owners: np.ndarray | None = None

    @property
    def groups(self):
        return self.labels

    def __len__(self):
        return len(self.labels)


def split(spec, labels, clients, seed=0):
    return partition.split(spec, Train(labels), int(labels.max()) + 1, clients, seed)


def counts(spec, labels=CIFAR_LIKE, clients=10, seed=0):
    parts = split(spec, labels, clients, seed)
    return np.array([np.bincount(labels[part], minlength=labels.max() + 1) for part in parts])


def assert_is_partition(parts, samples, clients):
    assert len(parts) == clients
    assert min(map(len, parts)) > 0
    assert np.array_equal(np.sort(np.concatenate(parts)), np.arange(samples))


@st.composite
def problems(draw):
    """Unbalanced classes, some of them absent, with any number of clients and any valid setting."""
    sizes = draw(
        st.lists(st.integers(0, 40), min_size=2, max_size=12).filter(lambda s: np.count_nonzero(s) > 1)
    )
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    clients, present = draw(st.integers(1, len(labels))), np.count_nonzero(sizes)
    alpha = st.sampled_from([1e-300, 1e-6, 0.01, 0.5, 10, 1e6, 1e300])
    numbers = {
        "iid": st.just(""),
        "dirichlet": alpha,
        "dirichlet-capped": alpha,
        "quantity": alpha,
        "labels": st.integers(-(-present // clients), present),
        "shards": st.integers(1, len(labels) // clients),
        "dominant": st.floats(0.001, 1),
    }
    kind = draw(st.sampled_from(sorted(numbers)))
    return f"{kind}:{draw(numbers[kind])}", labels, clients, draw(st.integers(0, 2**32 - 1))


@seeded
@given(problems())
def test_parts_are_disjoint_complete_and_never_empty(problem):
    _, labels, clients, _ = problem
    assert_is_partition(split(*problem), len(labels), clients)


@pytest.mark.parametrize("spec", [*SPECS, "dirichlet:0.0001", "quantity:0.0001", "dominant:1"])
def test_ten_thousand_clients(spec):
    """A rule that redraws until no client is empty would never return from these."""
    assert_is_partition(split(spec, CIFAR_LIKE, 10_000), 50_000, 10_000)


@pytest.mark.parametrize("spec", SPECS)
def test_the_seed_alone_decides(spec):
    first, again, other = (np.concatenate(split(spec, CIFAR_LIKE[::50], 10, seed)) for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_iid_mixes_data_that_is_sorted_by_class():
    table = counts("iid", clients=7)
    assert np.ptp(table.sum(1)) == 1
    assert np.abs(table / table.sum(1, keepdims=True) - 0.1).max() < 0.02


@pytest.mark.parametrize("alpha", [0.1, 0.5, 5])
def test_dirichlet_shares_have_the_variance_of_the_distribution(alpha):
    shares = counts(f"dirichlet:{alpha}", np.arange(200_000) % 400, 10) / 500
    assert shares.var() == pytest.approx(0.1 * 0.9 / (10 * alpha + 1), rel=0.1)
    assert np.abs(shares.mean(1) - 0.1).max() < 0.04


def test_a_capped_client_gets_nothing_once_it_has_its_share():
    table = counts("dirichlet-capped:0.1")
    was_full = table.cumsum(1) - table >= 5_000
    assert was_full.any()
    assert not table[was_full].any()


def test_quantity_skews_the_sizes_and_not_the_labels():
    sizes = counts("quantity:0.5", clients=1000).sum(1)
    assert (sizes / 50_000).var() == pytest.approx(0.001 * 0.999 / 501, rel=0.3)
    largest = max(counts("quantity:0.5"), key=sum)
    assert np.abs(largest / largest.sum() - 0.1).max() < 0.02


@pytest.mark.parametrize(("each", "clients"), [(1, 10), (2, 5), (3, 4), (3, 100), (7, 33), (10, 3)])
def test_labels_gives_each_client_that_many_classes(each, clients):
    table = counts(f"labels:{each}", clients=clients)
    assert (np.count_nonzero(table, axis=1) == each).all()
    assert all(np.ptp(column[column > 0]) <= 1 for column in table.T)


def test_shards_are_equal_slices_of_the_sorted_set():
    table = counts("shards:2", clients=100)
    assert set(table.flat) == {0, 250, 500}
    assert (table.sum(1) == 500).all()


def test_dominant_takes_the_fraction_from_one_class():
    table = counts("dominant:0.64")
    assert (table.sum(1) == 5_000).all()
    assert (table.max(1) == 3_200).all()
    assert len(set(table.argmax(1))) == 10


def test_a_dominant_class_that_runs_out_goes_whole_to_its_client():
    table = counts("dominant:0.64", clients=4)
    assert (table.sum(1) == 12_500).all()
    assert (table.max(1) == 5_000).all()


def test_natural_follows_the_owners():
    train = Train(np.array([0, 1, 0, 1, 0]), np.array([1, 0, 2, 1, 0]))
    parts = partition.split("natural", train, 2, None, 0)
    assert [part.tolist() for part in parts] == [[1, 4], [0, 3], [2]]
    assert partition.class_counts(parts, train.labels, 2).tolist() == [[1, 1], [1, 1], [1, 0]]
    with pytest.raises(BadInput, match="3 clients of its own, not 4"):
        partition.split("natural", train, 2, 4, 0)


@pytest.mark.parametrize(
    ("spec", "clients", "cause"),
    [
        ("iid", 101, "101 clients cannot share 100"),
        ("labels:11", 4, "more classes than the 10"),
        ("labels:2", 4, "use labels:3 or --clients 5"),
        ("shards:30", 4, "120 shards"),
        ("natural", None, "`client` array"),
        ("dirichelt:0.5", 4, "Did you mean dirichlet"),
        ("non-IID", 4, "dirichlet:0.5"),
        ("iid:3", 4, "takes no number"),
        ("dirichlet:0,5", 4, "expected a number"),
        ("dirichlet:0", 4, "above 0"),
        ("dirichlet:nan", 4, "finite"),
        ("quantity:inf", 4, "finite"),
        ("labels:2.5", 4, "whole number"),
        ("dominant:64", 4, "fraction up to 1"),
    ],
)
def test_refusals(spec, clients, cause):
    with pytest.raises(BadInput, match=cause):
        split(spec, np.arange(100) % 10, clients)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("IID", "iid"),
        ("Dirichlet: .50", "dirichlet:0.5"),
        ("dirichlet_capped", "dirichlet-capped:0.5"),
        ("labels:2.0", "labels:2"),
    ],
)
def test_spellings(typed, meant):
    assert DataSettings(partition=typed).partition == meant


@seeded
@given(st.lists(st.integers(4, 60), min_size=2, max_size=8), st.floats(0.01, 0.7))
def test_a_held_out_part_keeps_the_proportions(sizes, fraction):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    stay, held = subsets.hold_out(labels, fraction, None)
    assert_is_partition([stay, held], len(labels), 2)
    assert len(held) == max(1, round(fraction * len(labels)))
    assert np.bincount(labels[stay], minlength=len(sizes)).all()
    gaps = np.bincount(labels[held], minlength=len(sizes)) - fraction * np.array(sizes)
    assert (np.abs(gaps) <= 1 + len(sizes) * np.array(sizes) / (2 * len(labels))).all()
