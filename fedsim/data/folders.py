"""A user's folder of images: train/CLASS/* and test/CLASS/*, or CLASS/* alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps
from tqdm import tqdm

from fedsim.data.arrays import Arrays, Samples, note, tidy
from fedsim.data.subsets import hold_out
from fedsim.errors import BadInput, require

SUFFIXES = (
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
)
TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")
TEST_FRACTION = 0.2
# The whole set is held in memory, so photographs cannot stay at their own size.
LARGEST_KEPT, LARGEST_RESIZED = 256, 64
_LAYOUT = "expected train/CLASS/*.png and test/CLASS/*.png, or CLASS/*.png"


def read(folder: Path) -> Arrays:
    train_folder, test_folder = _locate(folder)
    files, labels = _listing(train_folder)
    if test_folder:
        if not test_folder.name.lower().startswith("test"):
            note(f"Note: {test_folder} is the test set; to tune without it, use --val-fraction.")
        test_files, test_labels = _listing(test_folder)
        train, test = np.split(np.arange(len(files) + len(test_files)), [len(files)])
        files, labels = files + test_files, labels + test_labels
    else:
        require(len(set(labels)) > 1, f"{folder} has only one class, {labels[0]}; {_LAYOUT}")
        require(len(files) >= 2 * len(set(labels)), f"{folder} has too few images to spare some for testing")
        train, test = hold_out(np.unique(labels, return_inverse=True)[1], TEST_FRACTION, None)
        note(f"Note: {folder} has no test folder, so {len(test):,} of its images are the test set.")
    samples = Samples(_decode(files), np.array(labels))
    try:
        return tidy(samples.take(train), samples.take(test))
    except BadInput as error:
        raise BadInput(f"{folder}: {error}") from None


def pixels(image: Image.Image) -> np.ndarray:
    """uint8 pixels: (height, width) if the image is grey, else (height, width, 3)."""
    if image.mode.startswith("I;16"):  # Pillow's own conversion would clip these to white
        return (np.asarray(image) >> 8).astype(np.uint8)
    require(image.mode not in ("I", "F"), "32-bit images have no fixed range; pass them as floats in a .npz")
    return np.asarray(image.convert("L" if _is_grey(image) else "RGB"))


def _locate(folder: Path) -> tuple[Path, Path | None]:
    if folder.name.lower() in TRAIN_NAMES and _child(folder.parent, TEST_NAMES):
        folder = folder.parent
    train = _child(folder, TRAIN_NAMES)
    # Without folders of its own it is a class of that name, as CIFAR-100 has.
    if train and _children(train):
        return train, _child(folder, TEST_NAMES)
    children = _children(folder)
    # Unzipping often wraps the data in one more folder.
    return _locate(children[0]) if len(children) == 1 and _children(children[0]) else (folder, None)


def _child(folder: Path, names: tuple[str, ...]) -> Path | None:
    children = {child.name.lower(): child for child in _children(folder)}
    return next((children[name] for name in names if name in children), None)


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(child for child in folder.iterdir() if _is_visible(child.name) and child.is_dir())
    except OSError as error:
        raise BadInput(f"cannot read {folder}: {error.strerror}") from error


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__"))


def _listing(folder: Path) -> tuple[list[Path], list[str]]:
    files, labels = [], []
    for child in _children(folder):
        for parent, folders, names in os.walk(child, onerror=_refuse_unreadable, followlinks=True):
            folders[:] = sorted(filter(_is_visible, folders))
            for name in sorted(names):
                if not name.startswith(".") and Path(name).suffix.lower() in SUFFIXES:
                    files.append(Path(parent, name))
                    labels.append(child.name)
    require(
        files, f"{folder} has no class folders with images; {_LAYOUT}. A torchvision root goes in --data-dir."
    )
    return files, labels


def _refuse_unreadable(error: OSError) -> None:
    raise BadInput(f"cannot read {error.filename}: {error.strerror}")


def _decode(files: list[Path]) -> np.ndarray:
    sizes, grey = [], True
    for file in files:
        with _opened(file) as image:
            turned = image.format == "JPEG" and image.getexif().get(ExifTags.Base.Orientation, 1) > 4
            sizes.append(image.size[::-1] if turned else image.size)
            grey = grey and _is_grey(image)
    size = sizes[0]
    if len(set(sizes)) > 1 or max(size) > LARGEST_KEPT:
        side = min(int(np.median(np.min(sizes, axis=1))), LARGEST_RESIZED)
        size = (side, side)
        note(
            f"Note: the images are large or differ in size, so they are scaled and cropped to {side}×{side}."
        )
    images = np.empty((len(files), 1 if grey else 3, size[1], size[0]), np.uint8)
    for row, file in enumerate(tqdm(files, "Reading images", leave=False, disable=None, delay=1)):
        with _opened(file) as image:
            image.draft(None, (max(size), max(size)))
            upright = Image.fromarray(pixels(ImageOps.exif_transpose(image)))
            fitted = upright if upright.size == size else ImageOps.fit(upright, size)
            images[row] = np.atleast_3d(np.asarray(fitted)).transpose(2, 0, 1)
    return images


def _is_grey(image: Image.Image) -> bool:
    return image.mode != "P" and Image.getmodebase(image.mode) == "L"


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise BadInput(f"cannot read the image {file} ({error}); replace or remove it") from error
