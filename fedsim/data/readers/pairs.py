"""Finding the images of a segmentation set, each with its mask."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fedsim.data.readers import tree
from fedsim.data.readers.arrays import note
from fedsim.data.readers.layouts import split_of
from fedsim.errors import BadInput, require

EXPECTED = "expected images/NAME.jpg and masks/NAME.png, also in train and test folders"
_MASK_WORD = re.compile("(mask|annotation|annot|label|gt|groundtruth|truth|segmentation|trimap|target)s?")
_IMAGE_WORD = re.compile("(image|img|photo|input|frame|rgb|original)s?")
# What the names of an image and of its mask may differ by. CamVid's masks end in _L.
_ROLE_WORD = re.compile(f"{_MASK_WORD.pattern}|{_IMAGE_WORD.pattern}|seg|l")
Pairs = list[tuple[Path, Path]]


@dataclass(frozen=True)
class _File:
    path: Path
    folders: tuple[str, ...]
    """From the data set's folder down to the file."""

    @property
    def is_mask(self) -> bool:
        return any(map(_names_masks, self.folders))

    @property
    def split(self) -> str:
        return next(filter(None, map(_split, reversed(self.folders))), "train")

    @property
    def name(self) -> tuple[str, ...]:
        return tuple(word for word in _words(self.path.stem) if not _ROLE_WORD.fullmatch(word))

    @property
    def place(self) -> tuple[str, ...]:
        """The folders that say nothing of the file's role or split, such as a hospital's."""
        return tuple(folder for folder in self.folders if not _names_role(folder))


def has_masks(root: tree.Folder) -> bool:
    """Whether some folders hold the masks of others. A class may be called mask too."""
    files = _files(root)
    masks = [file for file in files if file.is_mask]
    images = [file for file in files if not file.is_mask]
    if not masks or not images:
        return False
    if {file.place for file in images} <= {file.place for file in masks}:
        # Images in a folder for each class are classified, whatever masks come with them.
        return all(not file.folders or _names_role(file.folders[-1]) for file in images)
    names = {file.name for file in images}
    are_named_alike = 2 * sum(file.name in names for file in masks) > len(masks)
    # Where the files of every class are numbered from 1, many images have each name.
    require(
        not are_named_alike or 2 * len({(file.split, file.name) for file in images}) <= len(images),
        f"cannot tell whether {masks[0].path.parent} holds a class, or the masks of the other images; "
        "give --task classification or --task segmentation",
    )
    return False


def read(root: tree.Folder) -> tuple[Pairs, Pairs]:
    """The training and the test pairs. The second is empty if there is no test set with masks."""
    files = _files(root)
    images: dict[tuple[str, tuple[str, ...]], list[_File]] = defaultdict(list)
    for file in files:
        if not file.is_mask:
            images[file.split, file.name].append(file)
    splits: dict[str, dict[Path, Path]] = defaultdict(dict)
    for mask in (file for file in files if file.is_mask):
        found = images[mask.split, mask.name]
        found = [image for image in found if image.place == mask.place] or found
        require(found, f"the mask {mask.path} has no image of the same name")
        if len(found) > 1:
            raise BadInput(
                f"the mask {mask.path} fits both {found[0].path} and {found[1].path}; move one away"
            )
        other = splits[mask.split].setdefault(found[0].path, mask.path)
        require(other == mask.path, f"{found[0].path} has two masks, {other} and {mask.path}; move one away")
    require(splits["train"], f"{root.path} has no training images with masks; {EXPECTED}")
    test = splits["test"] or splits["validation"]
    used = {path for pairs in (splits["train"], test) for pair in pairs.items() for path in pair}
    unused = [path for path in root.samples if path not in used]
    if unused:
        note(
            f"Note: {len(unused):,} files have no mask or are in no split that is used, such as {unused[0]}."
        )
    return sorted(splits["train"].items()), sorted(test.items())


def _files(root: tree.Folder) -> list[_File]:
    return [
        _File(path, path.relative_to(root.path).parts[:-1]) for path in root.samples if tree.is_image(path)
    ]


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]", name)]


@cache
def _split(folder: str) -> str | None:
    return split_of(folder.removesuffix("annot"))


@cache
def _names_masks(folder: str) -> bool:
    return folder.endswith("annot") or any(map(_MASK_WORD.fullmatch, _words(folder)))


@cache
def _names_role(folder: str) -> bool:
    return bool(_split(folder)) or _names_masks(folder) or any(map(_IMAGE_WORD.fullmatch, _words(folder)))
