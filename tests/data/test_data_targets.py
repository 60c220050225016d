"""The targets decide the task, and take that task's form."""

import json

import numpy as np
import pytest
from data_samples import load, pictures

from fedsim.data import partition, pieces, subsets
from fedsim.errors import BadInput

RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(90, 5))
PRICES = 300_000 + 50_000 * FEATURES[:, 0]
FLAGS = (RNG.random((90, 3)) < [0.8, 0.5, 0.1]).astype(int)
STREAM = RNG.integers(0, 11, (90, 9))
IMAGES = pictures(90, 6, 8, 3)
MASKS = RNG.integers(0, 3, (90, 6, 8))
EVERY_TASK = {
    "regression": (FEATURES, PRICES),
    "multilabel": (FEATURES, FLAGS),
    "language": (STREAM[:, :-1], STREAM[:, 1:]),
    "segmentation": (IMAGES, MASKS),
}


class Bare:
    pass


class Robust:
    targets = "regression"


def arrays(x, y=None, **fields):
    named = {"x": x, **({} if y is None else {"y": y}), **fields}
    train = {f"{name}_train": array[:60] for name, array in named.items()}
    return train | {f"{name}_test": array[60:] for name, array in named.items()}


def targets(dataset):
    return np.concatenate([dataset.train.fields()["y"], dataset.test.fields()["y"]])


@pytest.mark.parametrize(
    ("task", "outputs", "shape", "kind"),
    [
        ("regression", 1, (1,), "f"),
        ("multilabel", 3, (3,), "f"),
        ("language", 11, (8,), "i"),
        ("segmentation", 3, (6, 8), "i"),
    ],
)
def test_the_targets_decide_the_task(tmp_path, task, outputs, shape, kind):
    dataset = load(tmp_path, arrays(*EVERY_TASK[task]))
    assert (dataset.task, dataset.outputs) == (task, outputs)
    assert (targets(dataset).shape[1:], targets(dataset).dtype.kind) == (shape, kind)
    assert json.loads(json.dumps(dataset.preprocessing)) == dataset.preprocessing
    if task != "regression":
        np.testing.assert_array_equal(targets(dataset), EVERY_TASK[task][1])


@pytest.mark.parametrize(
    ("y", "cause"),
    [
        (RNG.integers(1, 10, 90) / 2, "only 9 different values.*--task regression"),
        (RNG.integers(0, 9, (90, 2)), "2 whole numbers for each sample"),
        (RNG.dirichlet([1, 1, 1], 90), "soft labels"),
        (RNG.normal(size=(90, 4, 4)), "cannot tell the task"),
        (np.rint(PRICES), "--task regression"),
    ],
)
def test_ambiguous_targets_are_refused(tmp_path, y, cause):
    with pytest.raises(BadInput, match=cause):
        load(tmp_path, arrays(FEATURES, y))


@pytest.mark.parametrize(
    ("task", "x", "y", "cause"),
    [
        ("classification", FEATURES, FLAGS, "not one-hot"),
        ("classification", IMAGES, MASKS, "--task segmentation"),
        ("multilabel", FEATURES, FLAGS * 2, "other values than 0 and 1"),
        ("regression", FEATURES, PRICES.astype(str), "holds text"),
        ("regression", FEATURES, np.where(np.arange(90) == 7, np.nan, PRICES), "first in sample 7"),
        ("language", FEATURES, FLAGS, "token ids"),
        ("language", STREAM, -STREAM, "negative token id"),
        ("segmentation", IMAGES, MASKS[:, :3], "each image's height and width"),
        ("segmentation", IMAGES, MASKS / 255, "ToTensor"),
    ],
)
def test_targets_that_do_not_fit_the_task_are_refused(tmp_path, task, x, y, cause):
    with pytest.raises(BadInput, match=f"data.npz.*{cause}"):
        load(tmp_path, arrays(x, y), task=task)


@pytest.mark.parametrize("task", [None, Robust])
def test_regression_is_standardised_by_the_rows_that_are_trained_on(tmp_path, task):
    # So large an offset leaves float32 no digits for the differences.
    prices = np.stack([PRICES, 1e9 + FEATURES[:, 1]], axis=1)
    dataset = load(tmp_path, arrays(np.arange(90.0), prices), val_fraction=0.25, task=task)
    rows = dataset.train.inputs()[:, 0].astype(int)
    assert len(rows) == 45
    np.testing.assert_allclose(dataset.target_mean, prices[rows].mean(axis=0), rtol=1e-12)
    np.testing.assert_allclose(dataset.target_std, prices[rows].std(axis=0), rtol=1e-6)
    for split in (dataset.train, dataset.val, dataset.test):
        expected = (prices[split.inputs()[:, 0].astype(int)] - dataset.target_mean) / dataset.target_std
        np.testing.assert_array_equal(split.labels, expected.astype(np.float32), strict=True)


def test_labels_that_copy_the_tokens_are_shifted(tmp_path):
    dataset = load(tmp_path, arrays(STREAM, STREAM))
    np.testing.assert_array_equal(targets(dataset)[:, :-1], STREAM[:, 1:])
    assert set(targets(dataset)[:, -1]) == {-100}


@pytest.mark.parametrize(
    ("values", "classes"),
    [
        ([0, 255, 255], [0, 1, 1]),
        ([0, 128, 255], [0, 1, 2]),
        ([0, 15, 255], [0, 1, -100]),
        ([-1, 1, 2], [-100, 0, 1]),
    ],
)
def test_masks_in_any_coding(tmp_path, values, classes):
    dataset = load(tmp_path, arrays(IMAGES, np.array(values)[MASKS][..., None]))
    np.testing.assert_array_equal(targets(dataset), np.array(classes)[MASKS])
    assert dataset.outputs == max(classes) + 1


@pytest.mark.parametrize(
    "y", [PRICES.astype(np.float32), STREAM[:, 0] * 3, np.eye(11, dtype=int)[STREAM[:, 0]]]
)
def test_a_task_of_ones_own_gets_its_targets_as_they_are(tmp_path, y):
    dataset = load(tmp_path, arrays(FEATURES, y), task=Bare)
    assert dataset.task == "custom"
    np.testing.assert_array_equal(targets(dataset), y, strict=True)


@pytest.mark.parametrize("task", EVERY_TASK)
def test_pieces_of_any_size_give_the_same_data(tmp_path, monkeypatch, task):
    flags = {"val_fraction": 0.2, "test_samples": 20}
    whole = load(tmp_path, arrays(*EVERY_TASK[task]), **flags)
    monkeypatch.setattr(pieces, "PIECE_VALUES", 7)
    cut = load(tmp_path, arrays(*EVERY_TASK[task]), **flags)
    assert (cut.fingerprint, len(cut.train), len(cut.val), len(cut.test)) == (whole.fingerprint, 48, 12, 20)
    np.testing.assert_allclose(cut.val.labels, whole.val.labels, rtol=1e-6)


def test_skewed_splits_go_by_the_size_of_a_target(tmp_path):
    dataset = load(tmp_path, arrays(FEATURES, PRICES))
    assert np.bincount(dataset.train.groups).tolist() == [6] * 10
    for rows in partition.split("labels:1", dataset.train, 10, 10, 0):
        assert np.ptp(np.argsort(np.argsort(PRICES[:60]))[rows]) == 5


def test_several_labels_are_grouped_by_the_rarest(tmp_path):
    dataset = load(tmp_path, arrays(FEATURES, FLAGS))
    assert dataset.train.groups.tolist() == [max(np.flatnonzero(row), default=3) for row in FLAGS[:60]]
    assert dataset.group_names == ["0", "1", "2", "none"]


def test_a_split_by_class_says_when_there_is_nothing_like_one(tmp_path):
    dataset = load(tmp_path, arrays(*EVERY_TASK["language"]))
    with pytest.raises(BadInput, match="nothing like a class"):
        partition.split("dirichlet:0.5", dataset.train, len(dataset.group_names), 4, 0)


def test_a_fifth_of_each_client_and_class_is_held_out():
    rng = np.random.default_rng(1)
    owners = np.append(rng.integers(6, size=500), np.arange(6, 16))
    groups = rng.integers(3, size=510)
    train, test = subsets.test_rows(groups, owners)
    assert sorted([*train, *test]) == list(range(510))
    assert set(owners[train]) == set(range(16))
    cells = owners * 3 + groups
    assert np.abs(np.bincount(cells[test], minlength=48) - np.bincount(cells, minlength=48) / 5).max() < 1
