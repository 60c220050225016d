"""A user's folder of images."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from tqdm import tqdm

from fedsim.data.readers import layouts
from fedsim.data.readers.arrays import Arrays, Samples, note
from fedsim.data.readers.pictures import Converter
from fedsim.data.readers.tidy import tidy
from fedsim.data.subsets import TEST_FRACTION, hold_out
from fedsim.errors import BadInput, require

# The whole set is held in memory, so photographs cannot stay at their own size.
LARGEST_KEPT = 256
LARGEST_RESIZED = 64
Size = tuple[int, int]
"""Width and height."""


def read(folder: Path) -> Arrays:
    listing = layouts.read(folder)
    classes = list(listing.train)
    require(len(classes) > 1, f"{folder} has only one class, {classes[0]}; {layouts.EXPECTED}")
    files = []
    labels = []
    for name, own in (*listing.train.items(), *listing.test.items()):
        files += own
        labels += [name] * len(own)
    if listing.test:
        train, test = np.split(np.arange(len(files)), [sum(map(len, listing.train.values()))])
    else:
        require(len(files) >= 2 * len(classes), f"{folder} has too few images to spare some for testing")
        train, test = hold_out(np.unique(labels, return_inverse=True)[1], TEST_FRACTION, None)
        note(f"Note: {folder} has no labelled test folder, so {len(test):,} of its images are the test set.")
    samples = Samples(_decode(files), np.array(labels))
    try:
        return tidy(samples.take(train), samples.take(test))
    except BadInput as error:
        raise BadInput(f"{folder}: {error}") from None


def _decode(files: list[Path]) -> np.ndarray:
    """The images as [sample, channel, height, width]."""
    converter = Converter()
    size = _common_size(_survey(files, converter))
    width, height = size
    images = np.empty((len(files), 1 if converter.grey else 3, height, width), np.uint8)
    for row, file in enumerate(_progress(files, "Reading images")):
        with _opened(file) as image:
            image.draft(None, (max(size), max(size)))
            upright = converter.convert(ImageOps.exif_transpose(image))
            fitted = upright if upright.size == size else ImageOps.fit(upright, size)
            images[row] = np.atleast_3d(np.asarray(fitted)).transpose(2, 0, 1)
    return images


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
    note(f"Note: the images are large or differ in size, so they are scaled and cropped to {side}×{side}.")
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
