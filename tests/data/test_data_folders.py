"""Image folders as people lay them out, and images as they save them."""

import numpy as np
import pytest
from data_samples import load, pictures
from PIL import Image

from fedsim.errors import BadInput

EACH = 5


def lay_out(root, folders):
    """Fill the folders, where * stands for cat and for dog. An image's grey level is its folder's number."""
    paths = [each.replace("*", name) for each in folders.split() for name in ("cat", "dog")]
    levels = {path: level for level, path in enumerate(dict.fromkeys(paths))}
    for path, level in levels.items():
        (root / path).mkdir(parents=True, exist_ok=True)
        for number in range(EACH):
            Image.new("L", (2, 2), level).save(root / path / f"{number}.png")
    return list(levels)


def origins(dataset, split, folders):
    """The folders that a split's images came from, with the class that they were given."""
    pairs = zip(split.inputs()[:, 0, 0, 0], split.labels, strict=True)
    return {(folders[level], dataset.class_names[label]) for level, label in pairs}


@pytest.mark.parametrize(
    ("train", "test", "others", "told"),
    [
        ("training_set/*", "test_set/*", "", ""),
        ("TRAIN/*", "Valid/*", "", "Valid is the test set"),
        ("a/trainSet/*", "a/testSet/*", "__MACOSX/a/trainSet/*", ""),
        ("seg_train/seg_train/*", "seg_test/seg_test/*", "seg_pred/seg_pred", "seg_pred (5 files)"),
        ("train/*", "test/*", "val/* copy/train/*", "copy (10 files), val (10 files)"),
        ("train/*", "test/*", "test_2/* train_masks/*", "test_2 (10 files), train_masks (10 files)"),
        ("train/*", "val/*", "test/images", "test has no class folders"),
        ("train/*", "val/*", "test", "test has no class folders"),
        ("train/*/images", "test/*", "", ""),
        ("*/train", "*/test", "*/val", "cat/val (5 files)"),
        ("train/*", "train/*", "test/test", "2 of its images are the test set"),
        ("data/PetImages/*", "data/PetImages/*", "", "2 of its images are the test set"),
    ],
)
def test_splits_and_classes_are_told_apart(tmp_path, capsys, train, test, others, told):
    folders = lay_out(tmp_path / "set", f"{train} {test} {others}")
    dataset = load(tmp_path, tmp_path / "set")
    for split, pattern in ((dataset.train, train), (dataset.test, test)):
        assert origins(dataset, split, folders) == {(pattern.replace("*", c), c) for c in ("cat", "dog")}
    assert len(dataset.train) + len(dataset.test) == 2 * EACH * len({train, test})
    notes = capsys.readouterr().err
    assert told in notes if told else not notes


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        ("site1/* site2/*", "are site1, site2 or the folders inside, such as cat, dog"),
        ("site1/cat site2/*", "are site1, site2 or the folders inside"),
        ("train/site1/* train/site2/*", "are site1, site2 or the folders inside"),
        ("site1/train/* site1/test/* site2/train/*", "are site1, site2 or the folders inside"),
        ("pets/train/* pets/test/* figures", "such as test, train in pets"),
        ("* copy/*", "such as cat, dog in copy"),
        ("train test", "no training folder with a folder for each class"),
        ("train test/*", "no training folder with a folder for each class"),
        ("images extra", "images would be taken for a class"),
        ("* pred", "pred would be taken for a class"),
        ("* test", "test would be taken for a class"),
        ("train/* holdout/*", "whether holdout .* is a test set"),
        ("train_a/* train_b/* test/*", "which of train_a, train_b"),
        ("train/* test/0 test/1", "has the folders 0, 1, but the classes are cat, dog"),
        ("train/* train test/*", "5 images in .*train are in no class folder"),
    ],
)
def test_doubtful_layouts_are_refused(tmp_path, folders, cause):
    lay_out(tmp_path / "set", folders)
    with pytest.raises(BadInput, match=cause):
        load(tmp_path, tmp_path / "set")


@pytest.mark.parametrize("names", ["2 10", "__background__ train", "invalid valid", "bullet_train cat"])
def test_unusual_names_of_classes(tmp_path, names):
    lay_out(tmp_path / "set", names)
    assert load(tmp_path, tmp_path / "set").class_names == names.split()


def test_a_training_folder_finds_only_its_own_test_folder(tmp_path):
    lay_out(tmp_path, "pets_train/* cars_test/*")
    assert len(load(tmp_path, tmp_path / "pets_train").test) == 2
    lay_out(tmp_path, "pets_test/*")
    assert len(load(tmp_path, tmp_path / "pets_train").test) == 2 * EACH


def test_every_file_is_read_or_named(tmp_path, capsys):
    root = tmp_path / "set"
    lay_out(root, "train/* train/fox test/*")
    (root / "train/owl").mkdir()
    (root / "train/cat/notes.txt").write_text("cats")
    for name in ("cat/no ending", "cat/odd.jpg_large", "cover.png"):
        Image.new("L", (2, 2)).save(root / "train" / name, "PNG")
    assert np.bincount(load(tmp_path, root).train.labels).tolist() == [EACH + 2, EACH, EACH]
    notes = capsys.readouterr().err
    assert "train/cover.png, train/cat/notes.txt, train/owl." in notes
    assert "no images of fox" in notes
    (root / "train/dog/phone.heic").write_bytes(bytes(99))
    with pytest.raises(BadInput, match=r"phone\.heic.*format that Pillow lacks"):
        load(tmp_path, root)


def test_links_are_followed_unless_they_lead_nowhere(tmp_path):
    lay_out(tmp_path, "set/cat elsewhere")
    (tmp_path / "set/dog").symlink_to(tmp_path / "elsewhere")
    assert load(tmp_path, tmp_path / "set").class_names == ["cat", "dog"]
    for target, cause in (("set", "a folder that contains it"), ("gone", "broken link")):
        (tmp_path / "set/fox").symlink_to(tmp_path / target)
        with pytest.raises(BadInput, match=cause):
            load(tmp_path, tmp_path / "set")
        (tmp_path / "set/fox").unlink()


def through_folder(tmp_path, images, suffix="png", **options):
    for split in ("train", "test"):
        for label, image in enumerate(images):
            (tmp_path / "set" / split / str(label)).mkdir(parents=True)
            image.save(tmp_path / "set" / split / str(label) / f"0.{suffix}", **options)
    return load(tmp_path, tmp_path / "set").train.inputs()


def through_function(tmp_path, images):
    samples = [(image, label) for label, image in enumerate(images)]
    return load(tmp_path, lambda: (samples, samples)).train.inputs()


def stroke(ink, mode):
    """Stripes of ink. The pixels between them are transparent, and hide the same colour."""
    if mode == "P":
        image = Image.frombytes("P", (6, 6), b"\0\1" * 18)
        image.putpalette([ink] * 6)
        image.info["transparency"] = 1
        return image
    return Image.fromarray(np.tile(np.uint8([[ink, 255], [ink, 0]]), (6, 3, 1))).convert(mode)


@pytest.mark.parametrize("through", [through_folder, through_function])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("inks", "background"), [((0, 128), 255), ((255, 128), 0), ((0, 255), 128)])
def test_strokes_show_on_what_was_transparent(tmp_path, through, mode, inks, background):
    pixels = through(tmp_path, [stroke(ink, mode) for ink in inks])
    assert pixels[:, 0, 0, :2].tolist() == [[ink, background] for ink in inks]


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
@pytest.mark.parametrize(("low", "high"), [(0, 65535), (0, 4080), (32000, 32255)])
def test_16_bit_images_keep_their_grey_levels(tmp_path, suffix, low, high):
    step = (high - low) // 255
    rows = [[low, low + 10 * step], [low + 200 * step, high]]
    pixels = through_folder(tmp_path, [Image.fromarray(np.array([row], np.uint16)) for row in rows], suffix)
    assert pixels.ravel().tolist() == [0, 10, 200, 255]


@pytest.mark.parametrize("suffix", ["png", "webp", "tif"])
def test_any_format_is_turned_upright_without_a_crop(tmp_path, suffix):
    sideways = pictures(4, 6, 3)
    exif = Image.Exif()
    exif[0x0112] = 6
    pixels = through_folder(tmp_path, [Image.fromarray(sideways)] * 2, suffix, exif=exif, lossless=True)
    assert np.array_equal(pixels[0].transpose(1, 2, 0), np.rot90(sideways, -1))


def test_a_stack_of_pages_is_not_cut_to_its_first(tmp_path):
    page = Image.new("L", (2, 2))
    with pytest.raises(BadInput, match="stack of several pages"):
        through_folder(tmp_path, [page, page], "tif", save_all=True, append_images=[page.copy()])
