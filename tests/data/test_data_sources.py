"""A user's image folder or function."""

import numpy as np
import pandas as pd
import pytest
import torch
from data_samples import blobs, load, pictures
from PIL import Image
from torch.utils import data
from torchvision.datasets import ImageFolder

from fedsim.data.dataset import is_same_data
from fedsim.errors import BadInput

IMAGES = pictures(10, 6, 8, 3)
PLAIN = blobs()
TRAIN, TEST = (
    data.TensorDataset(torch.tensor(PLAIN[f"x_{name}"]), torch.tensor(PLAIN[f"y_{name}"]))
    for name in ("train", "test")
)


def put(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def fill(folder, images=IMAGES, classes=("cat", "dog")):
    """The first half of the images is of the first class."""
    for row, pixels in enumerate(images):
        put(folder / classes[2 * row // len(images)] / f"{row}.PNG", pixels)
    return folder


@pytest.mark.parametrize(
    ("train", "test", "given"),
    [
        ("train", "test", ""),
        ("Training", "val", ""),
        ("train", "test", "train"),
        ("pets/train", "pets/test", ""),
    ],
)
def test_folder_layouts(tmp_path, train, test, given):
    root = tmp_path / "my pets"
    fill(root / train, IMAGES[:6])
    fill(root / test, IMAGES[6:])
    for litter in (
        "cat/.DS_Store",
        "cat/._0.PNG",
        "cat/Thumbs.db",
        ".ipynb_checkpoints/a.png",
        "__MACOSX/a.png",
    ):
        (root / train / litter).parent.mkdir(exist_ok=True)
        (root / train / litter).write_text("not an image")
    dataset = load(tmp_path, root / given)
    assert dataset.class_names == ["cat", "dog"]
    assert np.array_equal(dataset.train.inputs(), IMAGES[:6].transpose(0, 3, 1, 2))
    assert np.array_equal(dataset.test.inputs(), IMAGES[6:].transpose(0, 3, 1, 2))
    assert (dataset.train.labels.tolist(), dataset.test.labels.tolist()) == ([0, 0, 0, 1, 1, 1], [0, 0, 1, 1])


def test_class_folders_alone_give_a_fifth_to_the_test_set(tmp_path, capsys):
    dataset = load(tmp_path, fill(tmp_path / "vehicles", classes=("bus", "train")))
    assert (dataset.class_names, dataset.test.labels.tolist()) == (["bus", "train"], [0, 1])
    found = [image.tobytes() for split in (dataset.train, dataset.test) for image in split.inputs()]
    assert sorted(found) == sorted(image.tobytes() for image in IMAGES.transpose(0, 3, 1, 2))
    assert "2 of its images are the test set" in capsys.readouterr().err


def test_images_of_mixed_modes_and_sizes(tmp_path, capsys):
    forms = {
        "colour.jpg": np.full((40, 30, 3), 100, np.uint8),
        "alpha.png": np.full((16, 16, 4), (100, 100, 100, 255), np.uint8),
        "grey.bmp": np.full((16, 20), 100, np.uint8),
        "deep.png": np.full((16, 16), 100 * 257, np.uint16),
        "palette.gif": np.full((16, 16, 3), 100, np.uint8),
    }
    for name, pixels in forms.items():
        for label in "ab":
            put(tmp_path / "set" / label / name, pixels)
    dataset = load(tmp_path, tmp_path / "set")
    assert dataset.input_shape == (3, 16, 16)
    assert (dataset.train.inputs() == 100).all()
    assert "16×16" in capsys.readouterr().err


def test_grey_photographs_stay_grey_and_are_turned_upright(tmp_path):
    sideways, exif = np.zeros((8, 16), np.uint8), Image.Exif()
    sideways[:, :8], exif[0x0112] = 200, 6
    for name in ("a/1.jpg", "a/2.jpg", "b/1.jpg", "b/2.jpg"):
        put(tmp_path / "set" / name, sideways, exif=exif, quality=100)
    assert np.array_equal(load(tmp_path, tmp_path / "set").train.inputs()[0], np.rot90(sideways, -1)[None])


def test_folder_refusals(tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(BadInput, match=r"no class folders with images.*--data-dir"):
        load(tmp_path, tmp_path / "empty")
    with pytest.raises(BadInput, match="only one class, cat"):
        load(tmp_path, fill(tmp_path / "cats", classes=("cat", "cat")))
    fill(tmp_path / "set/train")
    fill(tmp_path / "set/test", classes=("cat", "Dog"))
    with pytest.raises(BadInput, match="such as 'Dog'"):
        load(tmp_path, tmp_path / "set")
    (tmp_path / "set/test/Dog").rename(tmp_path / "set/test/dog")
    cut = tmp_path / "set/train/cat/1.PNG"
    cut.write_bytes(cut.read_bytes()[:80])
    with pytest.raises(BadInput, match=r"cannot read the image .*cat/1\.PNG"):
        load(tmp_path, tmp_path / "set")


class Stream(data.IterableDataset):
    """Fills one buffer for every sample."""

    def __init__(self, source):
        self.source = source

    def __iter__(self):
        buffer = torch.empty(5)
        return ((buffer.copy_(inputs), int(label)) for inputs, label in self.source)


@pytest.mark.parametrize(
    "form",
    [
        lambda set_: set_,
        list,
        Stream,
        lambda set_: data.Subset(set_, range(len(set_))),
        lambda set_: data.DataLoader(set_, 7, shuffle=True, drop_last=True),
        lambda set_: set_.tensors,
        lambda set_: [tensor.numpy() for tensor in set_.tensors],
        lambda set_: tuple(tensor.tolist() for tensor in set_.tensors),
        lambda set_: tuple(zip(*set_, strict=True)),
        lambda set_: (
            pd.DataFrame(set_.tensors[0].numpy()),
            pd.Series(set_.tensors[1].numpy(), dtype="Int64"),
        ),
        lambda set_: (pd.Series(list(set_.tensors[0].numpy())), pd.get_dummies(set_.tensors[1].numpy())),
        lambda set_: (set_.tensors[0], pd.Categorical(np.array(["a", "b", "c"])[set_.tensors[1]])),
        lambda set_: {"y": set_.tensors[1], "X": set_.tensors[0]},
        lambda set_: [{"label": label, "features": inputs} for inputs, label in set_],
        lambda set_: data.DataLoader(Stream(set_), 4),
        lambda set_: data.DataLoader(set_, None),
    ],
)
def test_functions_return_data_sets_in_any_form(tmp_path, form):
    dataset = load(tmp_path, lambda: (form(TRAIN), form(TEST)))
    for name, split in (("train", dataset.train), ("test", dataset.test)):
        assert np.array_equal(split.inputs(), PLAIN[f"x_{name}"])
        assert np.array_equal(split.labels, PLAIN[f"y_{name}"])


@pytest.mark.parametrize("returned", [PLAIN, {"Train": TRAIN, "validation": TEST}])
def test_functions_return_dicts(tmp_path, returned):
    assert load(tmp_path, lambda: returned).fingerprint == load(tmp_path, PLAIN).fingerprint


FRAME = pd.DataFrame({"age": [30.0, 40, 50, 60], "smokes": [True, False, True, False]})
ILL = pd.Series(["no", "yes", "no", "yes"])


def test_tables_are_read_by_their_columns_names(tmp_path):
    sites = pd.Series(["south", "north"] * 2).values
    dataset = load(tmp_path, lambda: ((FRAME, ILL, sites), (FRAME[["smokes", "age"]], ILL.to_frame())))
    for split in (dataset.train, dataset.test):
        assert split.inputs().tolist() == [[30, 1], [40, 0], [50, 1], [60, 0]]
        assert split.labels.tolist() == [0, 1, 0, 1]
    assert dataset.train.owners.tolist() == [1, 0, 1, 0]


def test_image_folders_that_number_their_classes_differently_are_refused(tmp_path):
    train = ImageFolder(fill(tmp_path / "train", classes=("cat", "dog")))
    test = ImageFolder(fill(tmp_path / "test", classes=("dog", "dog")))
    with pytest.raises(BadInput, match="label 0 is 'cat' in the training set but 'dog'"):
        load(tmp_path, lambda: (data.Subset(train, range(10)), test))
    with pytest.raises(BadInput, match="'cat' in the training set but 'dog' in another part"):
        load(tmp_path, lambda: (data.ConcatDataset([train, test]), train))


def test_pillow_images_with_text_labels_and_clients(tmp_path):
    samples = [
        (Image.fromarray(pixels), ("no", "yes")[row % 2], f"site {row // 4}")
        for row, pixels in enumerate(IMAGES)
    ]
    dataset = load(tmp_path, lambda: {"train": samples, "test": samples[:2]})
    assert np.array_equal(dataset.train.inputs(), IMAGES.transpose(0, 3, 1, 2))
    assert dataset.class_names == ["no", "yes"]
    assert np.bincount(dataset.train.owners).tolist() == [4, 4, 2]


def test_a_random_split_is_the_same_in_every_run_and_disturbs_no_generator(tmp_path):
    prints = set()
    for seed in (1, 2):
        state = torch.manual_seed(seed).get_state()
        prints.add(load(tmp_path, lambda: data.random_split(TRAIN, [40, 20])).fingerprint)
        assert torch.equal(torch.get_rng_state(), state)
    assert len(prints) == 1


class Augmented(data.TensorDataset):
    """Flips one input in twenty, anew at each reading."""

    def __getitem__(self, row):
        inputs, label = super().__getitem__(row)
        return inputs.flip(0) if torch.rand(()) < 0.05 else inputs, label


def test_random_transforms_of_the_training_set_are_refused_and_the_way_out_works(tmp_path):
    augmented = Augmented(*TRAIN.tensors)
    with pytest.raises(BadInput, match=r"training set has random transforms.*--augment.*--no-augment"):
        load(tmp_path, lambda: (augmented, TEST))
    assert len(load(tmp_path, lambda: (augmented, TEST), augment=False).train) == len(TRAIN)


def test_a_single_draw_is_the_one_that_stored_runs_began_on(tmp_path, capsys):
    class Noisy(data.TensorDataset):
        def __getitem__(self, row):
            return torch.rand(4), row % 2

    noisy = Noisy(torch.arange(20))
    assert load(tmp_path, lambda: (noisy, noisy), augment=False).fingerprint == "806962f7"
    assert "the test set has random transforms" in capsys.readouterr().err


def test_the_labels_own_values_are_part_of_the_identity(tmp_path):
    inputs, labels = TRAIN.tensors
    plain = load(tmp_path, lambda: ((inputs, labels),) * 2).identity
    spaced = load(tmp_path, lambda: ((inputs, 2 * labels),) * 2).identity
    assert is_same_data(spaced, spaced)
    assert not is_same_data(spaced, plain)
    assert not is_same_data(plain, spaced)
    assert is_same_data(spaced, {"data": plain["data"]}), "as a run of format 1 recorded it"


@pytest.mark.parametrize(
    ("returned", "cause"),
    [
        (TRAIN, "returned a TensorDataset"),
        ((TRAIN, TEST, TEST), "returned 3 things"),
        (([], TEST), "training set is empty"),
        ((TRAIN, [{"image": 1}]), r"must be \(input, label\)"),
        (([(np.zeros(5), 0), (np.zeros(4), 1)], TEST), "sample 1 has shapes"),
        ((data.DataLoader(TRAIN, sampler=data.SubsetRandomSampler(range(9))), TEST), "picks its own samples"),
        ((TRAIN, data.DataLoader(TRAIN, batch_sampler=[[0, 1]])), "picks its own samples"),
        ((data.DataLoader(TRAIN, sampler=data.RandomSampler(range(9))), TEST), "picks its own samples"),
        ((data.DataLoader(TRAIN, collate_fn=list), TEST), "its own collate_fn"),
        (([TRAIN, TRAIN], TEST), "several data sets"),
        (TRAIN.tensors, "training set is a single Tensor"),
        ((FRAME, FRAME), "training set is a single DataFrame"),
        (((FRAME, ILL), (FRAME[["age"]], ILL)), r"different columns \(smokes\)"),
        (((FRAME.assign(town="Ely"), ILL),) * 2, "column 'town' of the training inputs is not numeric"),
        (((FRAME[::-1], ILL), (FRAME, ILL)), "same index in different orders"),
        (((FRAME, ["no", "yes", None, "no"]), (FRAME, ILL)), "training labels lack a value in sample 2"),
        (((FRAME, ILL.where(ILL == "no")), (FRAME, ILL)), "y_train has no value for sample 1"),
        ((([[1, 2], [1], [2], [3]], ILL), (FRAME, ILL)), "sample 1 has shapes"),
    ],
)
def test_function_refusals(tmp_path, returned, cause):
    with pytest.raises(BadInput, match=cause):
        load(tmp_path, lambda: returned)


def test_an_error_in_a_data_set_shows_the_users_line(tmp_path):
    file = tmp_path / "own data.py"
    file.write_text(
        "def sets():\n    samples = ((open('absent.bin'), 0) for _ in 'ab')\n    return samples, samples\n"
    )
    with pytest.raises(BadInput, match=r"FileNotFoundError.*\n.*own data.py, line 2: samples = "):
        load(tmp_path, f"{file}:sets")
