"""A user's arrays: the forms that must just work, the refusals, and the subsets."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from data_samples import blobs, load, pictures, save

from fedsim.data.settings import DataSettings
from fedsim.errors import BadInput

PLAIN = blobs()


def changed(prefix, change, arrays=PLAIN):
    return {key: change(array) if key.startswith(prefix) else array for key, array in arrays.items()}


def spoilt(key, value, dtype):
    array = PLAIN[key].astype(dtype)
    array[7] = value
    return PLAIN | {key: array}


def with_images(images):
    return PLAIN | {"x_train": images[:60], "x_test": images[60:]}


def assert_is_plain(dataset):
    for name, split in (("train", dataset.train), ("test", dataset.test)):
        np.testing.assert_array_equal(split.inputs(), PLAIN[f"x_{name}"], strict=True)
        np.testing.assert_array_equal(split.labels, PLAIN[f"y_{name}"], strict=True)


@pytest.mark.parametrize(
    ("change", "names"),
    [
        (lambda y: y + 1, "1 2 3"),
        (lambda y: np.array([-1, 7, 100])[y], "-1 7 100"),
        (lambda y: y.astype(np.float64), "0 1 2"),
        (lambda y: y.astype(np.uint8)[:, None], "0 1 2"),
        (lambda y: np.eye(3)[y], "0 1 2"),
        (lambda y: np.array(["ant", "bee ", "çat"])[y], "ant bee çat"),
        (lambda y: np.array([b"ant", b"bee", b"cat"])[y], "ant bee cat"),
        (lambda y: np.array(["2", "007", "10"])[y], "2 007 10"),
    ],
)
def test_labels_in_any_coding(tmp_path, change, names):
    dataset = load(tmp_path, changed("y", change))
    assert_is_plain(dataset)
    assert dataset.class_names == names.split()


@pytest.mark.parametrize(
    ("change", "values"),
    [
        (lambda y: np.array([-1.0, 7, 100])[y], (-1, 7, 100)),
        (lambda y: np.eye(6)[2 * y], (0, 2, 4)),
        (lambda y: np.array(["ant", "bee", "cat"])[y], None),
    ],
)
def test_whole_number_labels_are_remembered(tmp_path, change, values):
    assert load(tmp_path, changed("y", change), val_fraction=0.1).label_values == values


@pytest.mark.parametrize(
    "arrays",
    [
        changed("x", lambda x: x.astype(np.float64)),
        changed("x", lambda x: x.astype(">f4")),
        changed("x", np.asfortranarray),
        {key.upper(): array for key, array in PLAIN.items()},
        dict(zip(("train_images", "train_labels", "test-x", "testY"), PLAIN.values(), strict=True)),
        PLAIN | {"notes": np.array([{}, None])},
    ],
)
def test_floats_are_used_as_they_are(tmp_path, arrays):
    dataset = load(tmp_path, arrays)
    assert_is_plain(dataset)
    assert (dataset.images, dataset.augment, dataset.input_shape) == (False, False, (5,))


def test_paths_with_spaces_and_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    np.savez_compressed(tmp_path / "my data.npz", **PLAIN)
    assert_is_plain(load(tmp_path, "~/my data.npz"))
    assert_is_plain(load(tmp_path, Path("~/my data.npz")))


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_images_with_channels_first_or_last(tmp_path, channels, axes):
    images = pictures(90, channels, 6, 8)
    dataset = load(tmp_path, with_images(images.transpose(axes)))
    np.testing.assert_array_equal(dataset.train.inputs(), images[:60], strict=True)
    assert dataset.images
    assert dataset.mean == pytest.approx(images[:60].mean((0, 2, 3)) / 255)
    assert dataset.std == pytest.approx(images[:60].std((0, 2, 3)) / 255)


@pytest.mark.parametrize(
    ("inputs", "shape", "dtype"),
    [
        (pictures(90, 6, 8), (1, 6, 8), np.uint8),
        (pictures(90, 6, 8, 3).astype(np.int64), (3, 6, 8), np.uint8),
        (pictures(90, 3, 6, 8).astype(np.uint16) * 200, (3, 6, 8), np.float32),
        (pictures(90, 7).astype(np.int32) * 100, (7,), np.int64),
        (pictures(90, 7) // 4, (7,), np.int64),
        (pictures(90, 7) > 99, (7,), np.float32),
        (np.arange(90.0), (1,), np.float32),
    ],
)
def test_what_counts_as_pixels_tokens_and_features(tmp_path, inputs, shape, dtype):
    dataset = load(tmp_path, with_images(inputs))
    stored = dataset.test.inputs()
    assert (dataset.input_shape, stored.dtype, dataset.images) == (shape, dtype, dtype == np.uint8)
    assert stored.sum(dtype=float) == inputs[60:].sum()


def test_without_normalising_pixels_are_only_scaled(tmp_path):
    dataset = load(tmp_path, with_images(pictures(90, 3, 6, 8)), normalize=False)
    assert (dataset.mean, dataset.std) == ((0, 0, 0), (1, 1, 1))


MANY = blobs(200, 100, classes=100)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        (spoilt("x_train", np.nan, float), "x_train has NaN .* in 1 of its samples, first in sample 7"),
        (spoilt("x_test", 1e300, float), "x_test has NaN or infinite"),
        (spoilt("y_train", np.nan, float), "y_train holds nan at sample 7"),
        (spoilt("y_train", 0.5, float), "y_train holds 0.5 at sample 7"),
        (spoilt("y_test", "", str), "y_test has no value for sample 7"),
        (changed("y_train", lambda y: y[1:]), r"60 samples but y_train has shape \(59,\)"),
        (PLAIN | {"client": np.arange(4)}, r"client has shape \(4,\)"),
        (changed("x_test", lambda x: x[:, :4]), r"\(5,\) in x_train but \(4,\) in x_test"),
        (changed("x_test", lambda x: x[:0]), "x_test holds no samples"),
        (changed("x", lambda x: x.astype(str)), "real numbers"),
        (changed("x", lambda x: x.astype(object)), "Python objects"),
        (
            PLAIN | {"y_train": np.eye(3)[PLAIN["y_train"]], "y_test": np.eye(2)[[0, 1] * 15]},
            "3 one-hot columns",
        ),
        (spoilt("y_train", -1, int), "only y_train has the label -1"),
        (spoilt("y_test", -100, int), "y_test holds -100"),
        (spoilt("y_train", 1e30, float), "y_train holds 1e.30"),
        (PLAIN | {"y_train": np.arange(60) * 7, "y_test": np.arange(30) * 11}, "classes, not quantities"),
        (PLAIN | {"client_test": np.arange(30)}, "only the test samples have client ids"),
        (changed("x_test", lambda x: x / 255, with_images(pictures(90, 64))), "x_test runs from 0 to 1"),
        (changed("y", np.zeros_like), "two classes are needed"),
        (changed("y_test", lambda y: y + 1), "label that no training sample has, such as 3"),
        (changed("y_test", lambda y: y + 1, MANY), "label both sets in the same way"),
        (changed("y_train", lambda y: y + 1, MANY), "label both sets in the same way"),
        (changed("x_test", lambda x: x / 255, with_images(pictures(90, 6, 8))), "only one would be scaled"),
        (
            {"x_train": PLAIN["x_train"], "y": PLAIN["y_train"]},
            r"lacks y_train, x_test, y_test \(it holds x_train, y\)",
        ),
    ],
)
def test_refusals_name_the_file_and_the_cause(tmp_path, arrays, cause):
    with pytest.raises(BadInput, match=f"data.npz.*{cause}"):
        load(tmp_path, arrays)


def test_no_array_is_passed_over_in_silence(tmp_path, capsys):
    assert_is_plain(load(tmp_path, PLAIN | {"x_val": PLAIN["x_test"], "train_images": PLAIN["x_test"]}))
    assert "data.npz: x_val, train_images" in capsys.readouterr().err
    with pytest.raises(BadInput, match="has both clients and client_id"):
        load(tmp_path, PLAIN | {"clients": np.arange(60), "client_id": np.arange(60) // 2})


def test_a_rare_class_may_miss_the_training_set(tmp_path, capsys):
    assert load(tmp_path, spoilt("y_test", 9, int)).class_names == ["0", "1", "2", "9"]
    assert "1 of 30 test samples" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-200], "cut short"),
        (lambda data: data[:500] + bytes(50) + data[550:], "x_train is damaged"),
        (lambda data: b"a,b\n1,2\n", "not a .npz"),
        (lambda data: b"", "not a .npz"),
        (lambda data: data.replace(b".npy", b".png"), "unzip it and give the folder"),
    ],
)
def test_a_damaged_file(tmp_path, damage, cause):
    path = Path(save(tmp_path, PLAIN))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(BadInput, match=cause):
        load(tmp_path, path)


@pytest.mark.parametrize(
    ("dataset", "settings", "cause"),
    [
        ("cifar-1o", {}, "Did you mean cifar10"),
        ("missing.npz", {}, "no such data file"),
        ("synthetic", {"partition": "natural"}, "no client ids"),
        (PLAIN, {"augment": True}, "--no-augment"),
        (with_images(pictures(90, 4, 4)), {"augment": True}, "too small"),
        (PLAIN, {"val_fraction": 1}, "--val-fraction"),
        (PLAIN, {"val_fraction": 0.99}, "smaller --val-fraction"),
        (PLAIN, {"train_samples": 0}, "--train-samples must be above 0"),
    ],
)
def test_impossible_settings(tmp_path, dataset, settings, cause):
    with pytest.raises(BadInput, match=cause):
        load(tmp_path, dataset, **settings)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("CIFAR-10", "cifar10"), ("cifar_100", "cifar100"), ("FashionMNIST", "fashion-mnist")],
)
def test_names_in_any_spelling(typed, meant):
    assert DataSettings(typed).dataset == meant


def test_client_ids_mean_the_same_in_both_sets(tmp_path):
    ids = {"client": np.repeat(["zoe", "007", "ann"], 20), "client_test": np.repeat(["007", "001"], 15)}
    dataset = load(tmp_path, PLAIN | ids)
    assert dataset.train.owners[::20].tolist() == [2, 0, 1]
    assert dataset.test.owners[::15].tolist() == [0, 3]


def numbered(**extra):
    """Each sample's input is its row."""
    return with_images(np.arange(90.0)) | extra


def rows(split):
    return split.inputs()[:, 0].astype(int).tolist()


def test_validation_is_carved_from_the_training_set_once(tmp_path):
    dataset, again = (load(tmp_path, numbered(), val_fraction=0.2) for _ in range(2))
    assert sorted(rows(dataset.train) + rows(dataset.val)) == list(range(60))
    assert rows(dataset.test) == list(range(60, 90))
    assert dataset.val.labels.tolist() == [row % 3 for row in rows(dataset.val)]
    assert np.bincount(dataset.val.labels).tolist() == [4, 4, 4]
    assert (rows(again.val), again.fingerprint) == (rows(dataset.val), dataset.fingerprint)


def test_validation_leaves_every_natural_client_a_sample(tmp_path):
    dataset = load(tmp_path, numbered(client=np.arange(60) // 2), val_fraction=0.4)
    assert set(dataset.train.owners) == set(range(30))
    for split in (dataset.train, dataset.val):
        assert split.owners.tolist() == [row // 2 for row in rows(split)]


def test_limits_keep_the_proportions_and_renumber_the_clients(tmp_path):
    dataset = load(tmp_path, numbered(client=np.arange(60)), train_samples=12, test_samples=6)
    assert np.bincount(dataset.train.labels).tolist() == [4, 4, 4]
    assert np.bincount(dataset.test.labels).tolist() == [2, 2, 2]
    assert dataset.train.owners.tolist() == list(range(12))


def test_the_fingerprint_follows_the_samples(tmp_path):
    others = [PLAIN, spoilt("x_train", 0, float), spoilt("y_test", 0, int)]
    others += [spoilt("x_test", 0, float), spoilt("y_train", 0, int), PLAIN | {"client": np.arange(60) % 2}]
    others += [
        PLAIN | {"client": np.arange(60) % 3, "client_test": np.arange(30) % count} for count in (2, 3)
    ]
    prints = [load(tmp_path, arrays).fingerprint for arrays in others]
    assert len({*prints, load(tmp_path, PLAIN, val_fraction=0.1).fingerprint}) == len(others) + 1
    assert load(tmp_path, changed("x", np.float64)).fingerprint == prints[0]


def test_workers_are_sent_the_place_of_the_samples_and_no_copy(tmp_path):
    dataset = load(tmp_path, blobs(6000))
    assert len(dataset.train) == 6000
    assert len(pickle.dumps(dataset)) < 2000
