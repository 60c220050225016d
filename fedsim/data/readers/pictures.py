"""Turning images of any mode into uint8 pixels, in the same way throughout a data set."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from fedsim.data.readers.arrays import note
from fedsim.data.readers.masks import COLOUR
from fedsim.errors import require

WHITE = 255
BLACK = 0
GREY = 128
# Strokes that are nearer than this to the background are lost on it.
LEAST_CONTRAST = 32
DEEPEST = 2**16 - 1
_MOST_BLURRED = 0.02
_WITH_ALPHA = ("RGBA", "RGBa", "LA", "La", "PA")


class Converter:
    """Is shown every image of a data set with `survey`, and can then `convert` each.

    The whole set decides whether pixels are grey or in colour, what lies behind transparent parts, and how
    16-bit values are scaled. Deciding image by image would make like images differ.
    """

    def __init__(self, earlier: Mapping[str, Any]) -> None:
        """What `earlier`, a run's preprocessing.json, has decided holds for these images too."""
        self._earlier = earlier
        self._are_grey = True
        self._contrasts: dict[int, float] = {}
        """For each background, the contrast of the transparent image that shows worst on it."""
        self._has_8_bits = False
        self._lowest = DEEPEST
        self._highest = 0

    def survey(self, image: Image.Image) -> None:
        require(image.mode != "F", "an image of floats has no fixed range; pass such images as arrays")
        self._are_grey = self._are_grey and _is_grey(image)
        if _is_deep(image):
            self._survey_range(np.asarray(image))
            return
        self._has_8_bits = True
        if _has_alpha(image):
            self._survey_contrast(np.asarray(image.convert("RGBA")))

    def explain(self) -> None:
        """Tell the user what the survey led to."""
        if self._contrasts and "background" not in self._earlier:
            colour = {WHITE: "white", BLACK: "black", GREY: "grey"}[self._background]
            note(f"Note: the transparent parts of the images are filled with {colour}.")
        if self._range and "pixel_mean" not in self._earlier:
            note(f"Note: the 16-bit values from {self._lowest} to {self._highest} are scaled to 0 to 255.")

    @property
    def facts(self) -> dict[str, Any]:
        """The decisions that the pixels' shape does not show, for preprocessing.json."""
        background = {"background": self._background} if self._contrasts else {}
        return background | ({"deep_range": self._range} if self._range else {})

    def convert(self, image: Image.Image) -> Image.Image:
        """The image in mode L if the whole set is grey, else in RGB."""
        if _is_deep(image):
            image = Image.fromarray(self._to_8_bits(np.asarray(image)))
        elif _has_alpha(image) and self._contrasts:
            canvas = Image.new("RGBA", image.size, (self._background,) * 3)
            image = Image.alpha_composite(canvas, image.convert("RGBA"))
        return image.convert("L" if self._is_grey else "RGB")

    def pixels(self, image: Image.Image, size: tuple[int, int]) -> np.ndarray:
        """[channel, height, width] the image upright, converted, and scaled and cropped to this size."""
        upright = self.convert(ImageOps.exif_transpose(image))
        fitted = upright if upright.size == size else ImageOps.fit(upright, size)
        return np.atleast_3d(np.asarray(fitted)).transpose(2, 0, 1)

    def _survey_range(self, values: np.ndarray) -> None:
        self._lowest = min(self._lowest, int(values.min()))
        self._highest = max(self._highest, int(values.max()))
        require(
            self._lowest >= 0 and self._highest <= DEEPEST,
            "an image of signed or 32-bit values has no fixed range; pass such images as arrays of floats",
        )

    def _survey_contrast(self, pixels: np.ndarray) -> None:
        alpha = pixels[..., 3]
        if alpha.min() == 255 or alpha.max() == 0:
            return
        colours = pixels[..., :3].astype(np.int16)
        for background in (WHITE, BLACK, GREY):
            contrast = float(np.average(np.abs(colours - background).max(axis=-1), weights=alpha))
            self._contrasts[background] = min(contrast, self._contrasts.get(background, contrast))

    @property
    def _is_grey(self) -> bool:
        return len(self._earlier["pixel_mean"]) == 1 if "pixel_mean" in self._earlier else self._are_grey

    @property
    def _background(self) -> int:
        """White as in a viewer, unless some image would vanish on it."""
        if "background" in self._earlier:
            return self._earlier["background"]
        return max(self._contrasts, key=lambda colour: min(self._contrasts[colour], LEAST_CONTRAST))

    @property
    def _range(self) -> list[int] | None:
        """The 16-bit values that become 0 and 255, where a camera has filled only 10 to 14 bits."""
        if "pixel_mean" in self._earlier:
            return self._earlier.get("deep_range")
        is_narrow = not self._has_8_bits and 0 < self._highest - self._lowest <= DEEPEST // 4
        return [self._lowest, self._highest] if is_narrow else None

    def _to_8_bits(self, values: np.ndarray) -> np.ndarray:
        if self._range:
            lowest, highest = self._range
            scale = 255 / (highest - lowest)
            return np.rint((values.clip(lowest, highest) - lowest) * scale).astype(np.uint8)
        return (values >> 8).astype(np.uint8)


def mask_values(mask: Image.Image, size: tuple[int, int] | None) -> np.ndarray:
    """Each pixel's palette index, shade or colour as one number, at the size that its image gets."""
    is_lossy = mask.format == "JPEG"
    if size and size != mask.size:
        mask = ImageOps.fit(mask, size, Image.Resampling.NEAREST)
    if is_lossy:
        shades = np.asarray(mask.convert("L"))
        require(
            np.mean((shades > GREY // 2) & (shades < WHITE - GREY // 2)) < _MOST_BLURRED,
            "JPEG blurs the classes of a mask that is not black and white; save it as PNG",
        )
        return np.where(shades < GREY, BLACK, WHITE).astype(np.int32)
    if mask.mode in ("P", "L") or _is_deep(mask):
        return np.asarray(mask).astype(np.int32)
    red, green, blue = np.moveaxis(np.asarray(mask.convert("RGB")).astype(np.int32), -1, 0)
    return np.where((red == green) & (green == blue), red, COLOUR | red << 16 | green << 8 | blue)


def _is_grey(image: Image.Image) -> bool:
    return image.mode != "P" and Image.getmodebase(image.mode) == "L"


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I")


def _has_alpha(image: Image.Image) -> bool:
    return image.mode in _WITH_ALPHA or "transparency" in image.info
