"""Listing the files under a folder, without the litter that systems and tools leave there."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fedsim.errors import BadInput, require

_LITTER = {
    "__macosx",
    "__pycache__",
    "@eadir",
    "$recycle.bin",
    "system volume information",
    "lost+found",
    "thumbs.db",
    "desktop.ini",
    "icon\r",
}
# Any other file is taken for a sample, so that one in an unknown format is refused and not passed over.
_DOCUMENT_SUFFIXES = ".txt .md .rst .csv .tsv .xlsx .json .jsonl .xml .xmp .yaml .yml .toml .html .log .py"
_DOCUMENT_ENDINGS = (*_DOCUMENT_SUFFIXES.split(), ".ipynb", ".sh", ".url", "readme", "license", "licence")
_IMAGE_SUFFIXES = ".avif .bmp .gif .jfif .jp2 .jpe .jpeg .jpg .pbm .pgm .png .pnm .ppm .tga .tif .tiff .webp"


@dataclass(frozen=True)
class Folder:
    """A folder and all that is under it, sorted by name."""

    path: Path
    own_samples: list[Path]
    """The files directly in it, but for documents."""
    children: list["Folder"]
    """The folders in it that have samples at some depth."""
    others: list[Path]
    """Documents, hidden images and folders without samples, at any depth."""

    @property
    def name(self) -> str:
        return self.path.name

    @cached_property
    def samples(self) -> list[Path]:
        """At any depth."""
        return self.own_samples + [file for child in self.children for file in child.samples]

    @property
    def own_images(self) -> list[Path]:
        return [file for file in self.own_samples if is_image(file)]

    @property
    def is_nested(self) -> bool:
        """Whether most of its samples are in the folders inside it."""
        return len(self.own_images) < sum(len(child.samples) for child in self.children)


def scan(path: Path, above: tuple[Path, ...] = ()) -> Folder:
    """List `path`, following links. `above` has the real places of the folders that led to it."""
    place = path.resolve()
    require(place not in above, f"{path} is a link to a folder that contains it; remove the link")
    samples = []
    children = []
    others = []
    for entry in entries(path):
        name = entry.name.lower()
        if name in _LITTER or name.endswith(":zone.identifier"):
            continue
        if name.startswith("."):
            if is_image(entry) and not name.startswith("._"):
                others.append(entry)
        elif entry.is_dir():
            child = scan(entry, (*above, place))
            if child.samples:
                children.append(child)
            others += child.others if child.samples else [entry]
        elif name.endswith(_DOCUMENT_ENDINGS):
            others.append(entry)
        else:
            require(entry.is_file(), f"{entry} is a broken link, or not a file; mend or remove it")
            samples.append(entry)
    return Folder(path, samples, children, others)


def entries(path: Path) -> list[Path]:
    try:
        return [path / name for name in sorted(os.listdir(path))]
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error


def is_about_the_data(file: Path) -> bool:
    return file.name.lower().startswith(("readme", "license", "licence"))


def is_image(file: Path) -> bool:
    return file.suffix.lower() in _IMAGE_SUFFIXES.split()
