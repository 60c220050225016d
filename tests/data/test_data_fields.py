"""Samples with any fields, folders with masks, Hugging Face data sets, and data on disk."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from data_samples import blobs, load, pictures
from PIL import Image

from fedsim.data import pieces
from fedsim.data.in_memory import InMemory
from fedsim.data.load import prepare
from fedsim.data.readers import npz, spool
from fedsim.errors import BadInput
from fedsim.settings.run import resolve

PLAIN = blobs()
MASKS = np.random.default_rng(0).integers(0, 3, (10, 4, 6), np.uint8)


class Own:
    pass


def both(samples):
    return lambda: (samples, samples)


def test_a_users_task_gets_every_field(tmp_path, capsys):
    samples = [{"image": torch.ones(2) * n, "label": n % 2, "a/b": n / 2, "file": "a.png"} for n in range(6)]
    dataset = load(tmp_path, both(samples), task=Own, val_fraction=0.3)
    for split in (dataset.train, dataset.val):
        fields = split.fields()
        assert list(fields) == ["x", "y", "a/b"]
        np.testing.assert_array_equal(fields["a/b"], fields["x"][:, 0] / 2, strict=True)
    assert "only ['image', 'label', 'a/b'] are used" in capsys.readouterr().err
    assert list(load(tmp_path, both(samples)).train.fields()) == ["x", "y"]


def test_fields_with_no_usual_name_keep_their_own(tmp_path):
    samples = [{"user": n, "item": 9 - n, "rating": n / 2} for n in range(6)]
    fields = load(tmp_path, both(samples), task=Own).train.fields()
    assert sorted(fields) == ["item", "rating", "user", "x"]
    assert fields["item"].tolist() == [9, 8, 7, 6, 5, 4]


def test_further_arrays_of_a_npz(tmp_path):
    weights = {"weight_train": np.arange(60.0), "test_weight": np.arange(30.0)}
    dataset = load(tmp_path, PLAIN | weights, task=Own)
    assert dataset.test.fields()["weight"].tolist() == list(range(30))
    assert (
        load(tmp_path, PLAIN | weights).fingerprint
        == load(tmp_path, PLAIN).fingerprint
        != dataset.fingerprint
    )
    with pytest.raises(BadInput, match="only one of the training and test sets has weight"):
        load(tmp_path, PLAIN | {"weight_train": np.arange(60.0)}, task=Own)


def test_padding_is_no_target(tmp_path):
    samples = [{"input_ids": [5, 6, 7, 0], "attention_mask": [1, 1, 1, 0]}] * 4
    assert load(tmp_path, both(samples), task="language").train.labels[0].tolist() == [6, 7, -100, -100]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"label": "y"}, "--label does not apply"),
        ({"image_size": 8}, "are arrays"),
        ({"context": 8}, "--context"),
    ],
)
def test_flags_without_a_use_are_refused(tmp_path, flags, cause):
    with pytest.raises(BadInput, match=cause):
        load(tmp_path, PLAIN, **flags)


def test_data_frames_with_a_label_are_a_table(tmp_path):
    frame = pd.DataFrame({"age": np.arange(20.0) % 7, "ill": ["no", "yes"] * 10})
    assert len(load(tmp_path, lambda: frame, label="ill").test) == 4
    assert load(tmp_path, both(frame), label="ill").class_names == ["no", "yes"]
    with pytest.raises(BadInput, match="fields have no names"):
        load(tmp_path, both((frame[["age"]], frame["ill"])), label="ill")


def with_palette(mask):
    image = Image.fromarray(mask).convert("P")
    image.putpalette([9, 9, 9, 200, 0, 0, 0, 0, 90])
    return image


def lay_out(root, image, mask, draw=Image.fromarray, splits=("train", "test")):
    """An image's shade is 100 times its mask, so that a wrong pairing shows."""
    for number, values in enumerate(MASKS):
        for pattern, picture in ((image, Image.fromarray(100 * values)), (mask, draw(values))):
            path = root / pattern.format(
                split=splits[number >= 7], n=number % 7 if "split" in image else number
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            picture.save(path)
    return root


@pytest.mark.parametrize(
    ("image", "mask", "tested"),
    [
        ("images/{n}.png", "masks/{n}.png", 2),
        ("Image/img_{n}.bmp", "Mask/mask_{n}.png", 2),
        ("{split}/images/{n}.png", "{split}/masks/{n}_mask.png", 3),
        ("set/images/{split}/{n}.png", "set/annotations/{split}/{n}.png", 3),
        ("{split}/{n}.png", "{split}_labels/{n}_L.png", 3),
    ],
)
def test_each_image_gets_its_mask(tmp_path, image, mask, tested):
    dataset = load(tmp_path, lay_out(tmp_path / "set", image, mask))
    assert (dataset.task, len(dataset.train), len(dataset.test)) == ("segmentation", 10 - tested, tested)
    for split in (dataset.train, dataset.test):
        np.testing.assert_array_equal(split.inputs()[:, 0] // 100, split.labels)


@pytest.mark.parametrize(
    ("draw", "names"),
    [
        (with_palette, "0 1 2"),
        (
            lambda mask: Image.fromarray(np.uint8([[0, 0, 0], [0, 0, 255], [255, 0, 0]])[mask]),
            "0 #0000ff #ff0000",
        ),
    ],
)
def test_masks_with_a_palette_or_colours(tmp_path, draw, names):
    dataset = load(
        tmp_path, lay_out(tmp_path / "set", "{split}/images/{n}.png", "{split}/masks/{n}.png", draw)
    )
    np.testing.assert_array_equal(dataset.train.labels, MASKS[:7])
    assert dataset.class_names == names.split()
    samples = [(Image.fromarray(mask), draw(mask)) for mask in MASKS]
    np.testing.assert_array_equal(load(tmp_path, both(samples)).train.labels, MASKS)


def test_a_mask_is_cropped_as_its_image_and_never_blended(tmp_path):
    root = lay_out(
        tmp_path / "set",
        "{split}/images/{n}.png",
        "{split}/masks/{n}.png",
        lambda mask: Image.fromarray(9 * mask),
    )
    dataset = load(tmp_path, root, image_size=8)
    assert (dataset.input_shape, dataset.class_names) == ((1, 8, 8), ["0", "9", "18"])
    np.testing.assert_array_equal(dataset.train.labels, MASKS[:7, :, 1:5].repeat(2, 1).repeat(2, 2))


def test_a_class_may_be_called_mask(tmp_path):
    root = lay_out(tmp_path / "set", "no_mask/{n}.png", "mask/{n}.png")
    assert load(tmp_path, root, image_size=3).class_names == ["mask", "no_mask"]
    (root / "no_mask").rename(root / "scans")
    with pytest.raises(BadInput, match="--task classification or --task segmentation"):
        load(tmp_path, root)
    assert load(tmp_path, root, task="classification").class_names == ["mask", "scans"]
    assert load(tmp_path, root, task="segmentation").outputs == 3


def test_masks_that_fit_no_image_are_refused(tmp_path):
    root = lay_out(tmp_path / "set", "images/{n}.png", "masks/{n}.png")
    Image.new("L", (5, 5)).save(root / "masks/3.png")
    with pytest.raises(BadInput, match=r"masks/3\.png.*5×5, and its image 6×4"):
        load(tmp_path, root)
    (root / "images/3.png").unlink()
    with pytest.raises(BadInput, match=r"masks/3\.png has no image"):
        load(tmp_path, root)


def test_spooled_samples_take_the_widest_type(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_VALUES", 4)
    rows = [np.array([n, n]) for n in range(7)] + [np.array([0.5, 1])] + [np.array([True, False])] * 3
    column = spool.ArraySpool()
    for row in rows:
        column.append(row)
    np.testing.assert_array_equal(column.stacked(), np.stack(rows), strict=True)


@pytest.mark.parametrize("form", ["npz", "npy", "samples"])
def test_the_data_is_never_in_memory_as_a_whole(tmp_path, monkeypatch, form):
    monkeypatch.setattr(pieces, "PIECE_VALUES", 1 << 13)
    monkeypatch.setattr(npz, "LARGEST_IN_MEMORY", 1 << 16)
    x = pictures(600, 4000).astype(np.float64)
    arrays = {"x_train": x[:500], "y_train": x[:500, 0] / 7, "x_test": x[500:], "y_test": x[500:, 0] / 7}
    np.savez(tmp_path / "data.npz", **arrays)
    (tmp_path / "npy").mkdir()
    for name, array in arrays.items():
        np.save(tmp_path / "npy" / name, array)
    samples = list(zip(x, x[:, 0] / 7, strict=True))
    sources = {
        "npz": tmp_path / "data.npz",
        "npy": tmp_path / "npy",
        "samples": lambda: (samples[:500], samples[500:]),
    }
    load(tmp_path, both([(0.0, 0), (1.0, 1)] * 2))  # so that imports are not counted
    tracemalloc.start()
    try:
        dataset = load(tmp_path, sources[form], val_fraction=0.1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 5
    np.testing.assert_array_equal(dataset.test.inputs(), x[500:])


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    module = pytest.importorskip("datasets")
    monkeypatch.setattr(module.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(module.config, "HF_HUB_OFFLINE", True)
    return module


def reviews(datasets, labels):
    columns = {
        "sentence": ["good fun", "bad"] * 10,
        "label": labels * 10,
        "idx": range(20),
        "site": list("ab") * 10,
    }
    return datasets.Dataset.from_dict(columns).cast_column("label", datasets.ClassLabel(names=["neg", "pos"]))


def test_a_hugging_face_set_in_each_form(tmp_path, datasets, capsys):
    splits = {
        "train": reviews(datasets, [1, 0]),
        "validation": reviews(datasets, [0, 1]),
        "test": reviews(datasets, [-1, -1]),
    }
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    for name, split in splits.items():
        split.to_parquet(tmp_path / f"files/data/{name}-00000-of-00001.parquet")
    for source in (lambda: splits, tmp_path / "saved", f"hf:{tmp_path / 'files'}"):
        dataset = load(tmp_path, source, client_column="site")
        assert (dataset.class_names, dataset.test.labels[:2].tolist()) == (["neg", "pos"], [0, 1])
        assert dataset.train.owners[:2].tolist() == [0, 1]
        assert dataset.train.fields()["attention_mask"][:2].tolist() == [[1, 1], [1, 0]]
        assert "the validation split is the test set" in capsys.readouterr().err
    assert load(tmp_path, lambda: splits, task="language").vocabulary == len(set("good fun\nbad"))


def test_hugging_face_images_with_a_writer_and_no_test_split(tmp_path, datasets):
    images = [Image.new("L", (4 + n % 2, 4), n) for n in range(20)]
    columns = {"image": images, "writer_id": ["w1"] * 10 + ["w2"] * 10, "character": [0, 2] * 10}
    data = datasets.Dataset.from_dict(columns).cast_column(
        "character", datasets.ClassLabel(names=list("abc"))
    )
    with pytest.raises(BadInput, match="--image-size"):
        load(tmp_path, lambda: data)
    dataset = load(tmp_path, lambda: data, client_column="Writer_ID", image_size=4)
    assert (dataset.class_names, np.bincount(dataset.test.owners).tolist()) == (["a", "c"], [2, 2])
    shades = dataset.train.inputs()[:, 0, 0, 0]
    assert (dataset.train.owners.tolist(), dataset.train.labels.tolist()) == (
        list(shades // 10),
        list(shades % 2),
    )


def test_hugging_face_tables_and_lists_of_classes(tmp_path, datasets):
    rng = np.random.default_rng(0)
    table = datasets.Dataset.from_dict(
        {"area": rng.random(50), "town": list("ab") * 25, "price": rng.random(50)}
    )
    assert load(tmp_path, lambda: table, label="price").task == "regression"
    moods = datasets.Dataset.from_dict({"text": ["a", "b"] * 5, "labels": [[0, 2], []] * 5})
    moods = moods.cast_column("labels", datasets.List(datasets.ClassLabel(names=["joy", "fear", "awe"])))
    dataset = load(tmp_path, lambda: (moods, moods))
    assert (dataset.class_names, dataset.train.labels[:2].tolist()) == (
        ["joy", "fear", "awe"],
        [[1, 0, 1], [0, 0, 0]],
    )


def test_a_stray_word_among_numbers_is_no_class(tmp_path, datasets):
    (tmp_path / "set").mkdir()
    rows = [f'{{"text": "a", "label": {label}}}\n' for label in [0, 1] * 5 + ['"n/a"']]
    (tmp_path / "set/train.jsonl").write_text("".join(rows))
    with pytest.raises(BadInput, match=r"label mixes values|cannot load it"):
        load(tmp_path, f"hf:{tmp_path / 'set'}")


@pytest.mark.filterwarnings("ignore:The Pandas builder")
def test_a_hugging_face_script_is_not_run(tmp_path, datasets, monkeypatch):
    # A builder that is named without files searches the whole current folder for some.
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.pkl").touch()
    (tmp_path / "own").mkdir()
    (tmp_path / "own/own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(BadInput, match="own: cannot load it"):
        load(tmp_path, f"hf:{tmp_path / 'own'}")
    assert not (tmp_path / "ran").exists()
    with pytest.raises(BadInput, match="not safe"):
        load(tmp_path, "hf:pandas")


def test_sets_in_memory_are_read_and_not_sent_to_workers(tmp_path):
    settings = resolve({"dataset": InMemory(blobs(6000))}).with_code()
    assert len(prepare(settings.data, tmp_path).train) == 6000
    assert len(pickle.dumps(settings)) < 20_000
    with pytest.raises(BadInput, match="was in memory"):
        load(tmp_path, settings.flat()["dataset"])
