"""A user's folder of images."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from tqdm import tqdm

from fedsim.data.pieces import Lazy
from fedsim.data.readers import layouts, pairs, pictures
from fedsim.data.readers.arrays import Arrays, Samples, naming, note
from fedsim.data.readers.pictures import Converter
from fedsim.data.readers.spool import ArraySpool
from fedsim.data.readers.tidy import split_off_test, tidy
from fedsim.data.readers.tree import Folder
from fedsim.data.settings import CUSTOM, DataSettings
from fedsim.data.subsets import TEST_FRACTION, hold_out
from fedsim.errors import BadInput, require

# Unless --image-size says otherwise, photographs are made small enough to train on quickly.
LARGEST_KEPT = 256
LARGEST_RESIZED = 64
Size = tuple[int, int]
"""Width and height."""


def read(folder: Path, settings: DataSettings) -> Arrays:
    root = layouts.scan(folder)
    task = settings.targets
    if task == "segmentation" or (task in (None, CUSTOM) and pairs.has_masks(root)):
        return _read_pairs(root, settings)
    return _read_classes(folder, layouts.read(folder, root), settings)


def _read_classes(folder: Path, listing: layouts.Listing, settings: DataSettings) -> Arrays:
    require(
        settings.targets in (None, CUSTOM, "classification"),
        f"{folder} has a folder for each class, so it cannot be used for {settings.targets}; "
        "load the images and their targets in a function",
    )
    classes = list(listing.train)
    require(
        len(classes) > 1 or settings.scores_all,
        f"{folder} has only one class, {classes[0]}; {layouts.EXPECTED}",
    )
    files = []
    labels = []
    for name, own in (*listing.train.items(), *listing.test.items()):
        files += own
        labels += [name] * len(own)
    if listing.test:
        train, test = np.split(np.arange(len(files)), [sum(map(len, listing.train.values()))])
    elif settings.scores_all:
        train = test = np.arange(len(files))
    else:
        require(len(files) >= 2 * len(classes), f"{folder} has too few images to spare some for testing")
        train, test = hold_out(np.unique(labels, return_inverse=True)[1], TEST_FRACTION, None)
        note(f"Note: {folder} has no labelled test folder, so {len(test):,} of its images are the test set.")
    converter = Converter(settings.earlier)
    samples = Samples(read_images(files, settings.picture_size, converter)[0], np.array(labels))
    with naming(folder):
        return replace(tidy(samples.take(train), samples.take(test)), preprocessing=converter.facts)


def _read_pairs(root: Folder, settings: DataSettings) -> Arrays:
    train, test = pairs.read(root)
    converter = Converter(settings.earlier)
    images, sizes = read_images([image for image, _ in train + test], settings.picture_size, converter)
    masks = ArraySpool()
    for file, size in zip(_progress([mask for _, mask in train + test], "Reading masks"), sizes, strict=True):
        with _opened(file) as mask:
            ImageOps.exif_transpose(mask, in_place=True)
            require(
                mask.size == size,
                f"this mask is {mask.width}×{mask.height}, and its image {size[0]}×{size[1]}",
            )
            masks.append(pictures.mask_values(mask, (images.shape[3], images.shape[2])))
    samples = Samples(images, masks.stacked())
    with naming(root.path):
        if test:
            rows = np.arange(len(images))
            both = (samples.take(rows[: len(train)]), samples.take(rows[len(train) :]))
        else:
            both = split_off_test(samples, settings)
        return replace(tidy(*both, task="segmentation"), preprocessing=converter.facts)


def read_images(files: list[Path], wanted: Size | None, converter: Converter) -> tuple[Lazy, list[Size]]:
    """The images as [sample, channel, height, width], decoded when they are stored; and their own sizes."""
    sizes = _survey(files, converter)
    size = wanted or _common_size(sizes)

    def decoded(file: Path) -> np.ndarray:
        with _opened(file) as image:
            image.draft(None, (max(size), max(size)))
            return converter.pixels(image, size)

    return Lazy(np.arange(len(files)), lambda rows: np.stack([decoded(files[row]) for row in rows])), sizes


def _survey(files: list[Path], converter: Converter) -> list[Size]:
    """Show each image to the converter, and return their sizes when upright."""
    sizes = []
    animations = []
    for file in _progress(files, "Checking images"):
        with _opened(file) as image:
            sizes.append((image.height, image.width) if _lies_on_its_side(image) else image.size)
            # A camera's MPO file is one photograph, followed by its preview or depth map.
            if getattr(image, "is_animated", False) and image.format != "MPO":
                require(image.format != "TIFF", "it is a stack of several pages")
                animations.append(file)
            converter.survey(image)
    converter.explain()
    if animations:
        note(f"Note: of {len(animations):,} animations, such as {animations[0]}, the first frame is read.")
    return sizes


def _lies_on_its_side(image: Image.Image) -> bool:
    # Asking a PNG for EXIF data that it lacks would decode it.
    has_exif = image.format == "JPEG" or "exif" in image.info
    return has_exif and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)


def _common_size(sizes: list[Size]) -> Size:
    if len(set(sizes)) == 1 and max(sizes[0]) <= LARGEST_KEPT:
        return sizes[0]
    side = min(int(np.median(np.min(sizes, axis=1))), LARGEST_RESIZED)
    note(
        f"Note: the images are large or differ in size, so they are scaled and cropped to {side}×{side}. "
        "--image-size changes that."
    )
    return side, side


def _progress(files: list[Path], title: str) -> Iterable[Path]:
    return tqdm(files, title, leave=False, disable=None, delay=1)


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as image:
            yield image
    except UnidentifiedImageError as error:
        raise BadInput(
            f"cannot read the image {file} (it is damaged, or in a format that Pillow lacks); "
            "convert it to PNG or JPEG, or remove it"
        ) from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise BadInput(f"cannot read the image {file} ({error}); replace or remove it") from error
