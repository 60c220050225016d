"""Telling which folders of an image set are its splits, and which its classes."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fedsim.data.readers import tree
from fedsim.data.readers.arrays import note
from fedsim.data.readers.tree import Folder
from fedsim.errors import BadInput, require

Classes = dict[str, list[Path]]
"""Each class's files."""

EXPECTED = "expected train/CLASS/*.png and test/CLASS/*.png, or CLASS/*.png"
# In order of preference, within each split and between test and validation.
_SPLIT_WORDS = {
    "train": ("train", "training"),
    "test": ("test", "testing"),
    "validation": ("val", "valid", "validation", "dev", "eval", "evaluation"),
}
_NOT_CLASSES = (
    "test testing val validation images imgs img jpegimages unlabeled unlabelled unsorted annotations "
    "pred predict prediction predictions single_prediction"
)
# A cover or a chart may lie beside the class folders. More images than this are samples without a class.
_MOST_STRAY = 2


@dataclass(frozen=True)
class Listing:
    train: Classes
    test: Classes
    """Empty if the folder has no labelled test set."""


def read(path: Path, root: Folder) -> Listing:
    """Find the classes' files in what `scan` gave for `path`, and name whatever else it holds."""
    if not any(map(tree.is_image, root.samples)):
        found = f" ({root.samples[0].name} is not named like one)" if root.samples else ""
        require(
            root.samples or not any(other.is_dir() and any(other.rglob("*.txt")) for other in root.others),
            f"{path} has folders of text files. If those are classes, put the texts in a table and give "
            "--text-column and --label, or load them in a function; else give the folder that has the files",
        )
        raise BadInput(
            f"{path} has no class folders with images{found}; {EXPECTED}. "
            "A torchvision root goes in --data-dir."
        )
    listing = _interpret(_unwrap(root))
    used = {file for classes in (listing.train, listing.test) for files in classes.values() for file in files}
    unused = _unused(root, used) + [str(other.relative_to(root.path)) for other in root.others]
    if unused:
        note(f"Note: not read from {root.path}: {_some(unused)}.")
    untested = [name for name in listing.train if name not in listing.test]
    if listing.test and untested:
        note(f"Note: the test set has no images of {_some(untested)}.")
    return listing


def scan(path: Path) -> Folder:
    """A training folder stands for its parent too, if that has the matching test folder."""
    if split_of(path.name) == "train":
        siblings = [
            each
            for each in tree.entries(path.parent)
            if split_of(each.name) in ("test", "validation") and _stem(each.name) == _stem(path.name)
        ]
        folders = [tree.scan(each) for each in (path, *siblings) if each.is_dir()]
        if len(folders) > 1:
            others = [other for folder in folders for other in folder.others]
            return Folder(path.parent, [], [folder for folder in folders if folder.samples], others)
        return folders[0]
    return tree.scan(path)


def _unwrap(folder: Folder, classes: Iterable[str] = ()) -> Folder:
    """Go down through folders that only hold another, as unzipping leaves them."""
    while folder.is_nested and len(folder.children) == 1:
        child = folder.children[0]
        if not child.is_nested or child.name in classes:
            break
        folder = child
    return folder


def _interpret(root: Folder) -> Listing:
    # A folder called train that has no folders is a class, as in CIFAR-100.
    train = _find("train", [child for child in root.children if child.is_nested])
    if train:
        return _splits_of_classes(root, train)
    splits = [child.name for child in root.children if split_of(child.name)]
    require(
        len({split_of(name) for name in splits}) < 2 or 2 * len(splits) < len(root.children),
        f"{root.path} has {_some(splits)}, but no training folder with a folder for each class; {EXPECTED}. "
        "If the labels are in a table or in the files' names, load the images in a function.",
    )
    if root.children and all(_holds_flat_splits(child) for child in root.children):
        return _classes_of_splits(root)
    return Listing(_classes(root), {})


def _splits_of_classes(root: Folder, train: Folder) -> Listing:
    """train/CLASS/* and test/CLASS/*."""
    classes = _classes(_unwrap(train))
    for split in ("test", "validation"):
        found = _find(split, root.children)
        if not found:
            continue
        test = _unwrap(found, classes)
        if _is_labelled(test, classes):
            if split == "validation":
                note(f"Note: {found.path} is the test set; to tune without it, use --val-fraction.")
            return Listing(classes, _classes(test))
        names = [child.name for child in test.children]
        require(
            len(names) < 2,
            f"{test.path} has the folders {_some(names)}, but the classes are {_some(list(classes))}; "
            "name them alike, or move it away",
        )
        note(f"Note: {found.path} has no class folders, so it cannot be the test set.")
    unknown = [child.name for child in root.children if child.is_nested and not split_of(child.name)]
    require(
        not unknown,
        f"cannot tell whether {_some(unknown)} in {root.path} is a test set or a class beside {train.name}; "
        f"name the test set test, or give --dataset {train.path}",
    )
    return Listing(classes, {})


def _holds_flat_splits(folder: Folder) -> bool:
    only_splits = all(split_of(child.name) and not child.is_nested for child in folder.children)
    return folder.is_nested and only_splits and _find("train", folder.children) is not None


def _classes_of_splits(root: Folder) -> Listing:
    """CLASS/train/* and CLASS/test/*."""
    _refuse_strays(root)
    splits: dict[str, Classes] = {split: {} for split in _SPLIT_WORDS}
    for folder in root.children:
        for split, classes in splits.items():
            found = _find(split, folder.children)
            if found:
                classes[folder.name] = found.samples
    return Listing(splits["train"], splits["test"] or splits["validation"])


def _is_labelled(test: Folder, classes: Classes) -> bool:
    """ImageFolder needs a folder even for unlabelled images, so these are often in test/images."""
    known = {name.casefold() for name in classes}
    return any(child.name.casefold() in known for child in test.children)


def _classes(parent: Folder) -> Classes:
    """Take the folders in `parent` for classes, unless something shows that they are not."""
    require(parent.children, f"{parent.path} has no class folders with images; {EXPECTED}")
    _refuse_strays(parent)
    names = {child.name for child in parent.children}
    nested = [child for child in parent.children if child.is_nested]
    inner = Counter(grandchild.name for child in nested for grandchild in child.children)
    for child in parent.children:
        require(
            child.name.lower() not in _NOT_CLASSES.split(),
            f"{child.path} would be taken for a class; {EXPECTED}. Move it away, or rename it if it is one.",
        )
    for child in nested:
        inside = [each.name for each in child.children]
        repeats_classes = (names - {child.name}).intersection(inside)
        repeats_folders = len(inner) > 1 and any(inner[name] > 1 for name in inside)
        if repeats_classes or repeats_folders or any(split_of(name) == "train" for name in inside):
            raise BadInput(
                f"cannot tell whether the classes in {parent.path} are {_some(sorted(names))} or the "
                f"folders inside, such as {_some(inside)} in {child.name}; {EXPECTED}. Give --dataset the "
                "folder that is meant, or load the images in a function, which can also name their clients."
            )
    if len(inner) > 1:
        note(f"Note: the classes are {_some(sorted(names))}, and not the folders inside them.")
    return {child.name: child.samples for child in parent.children}


def _refuse_strays(parent: Folder) -> None:
    strays = [file.name for file in parent.own_images]
    require(
        len(strays) <= _MOST_STRAY,
        f"{len(strays):,} images in {parent.path} are in no class folder ({_some(strays)}); "
        "move them into one, or away",
    )


def _find(split: str, folders: list[Folder]) -> Folder | None:
    """The folder of this split. A bare name, such as test, wins over test_2."""
    found = [folder for folder in folders if split_of(folder.name) == split]
    for word in _SPLIT_WORDS[split]:
        exact = [folder for folder in found if folder.name.lower() == word]
        if exact:
            found = exact
            break
    if len(found) > 1:
        raise BadInput(
            f"cannot tell which of {_some([folder.name for folder in found])} in {found[0].path.parent} is "
            f"the {split} set; merge them, or name one {_SPLIT_WORDS[split][0]}"
        )
    return found[0] if found else None


def split_of(name: str) -> str | None:
    """The one split that a name like Training, seg_test or valSet speaks of."""
    words = _words(name)
    splits = [split for split, known in _SPLIT_WORDS.items() if words.intersection(known)]
    return splits[0] if len(splits) == 1 else None


def _stem(name: str) -> set[str]:
    return _words(name).difference(*_SPLIT_WORDS.values())


def _words(name: str) -> set[str]:
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return {re.sub("(dataset|set|data|images|imgs)$", "", word.lower()) for word in words} - {""}


def _unused(folder: Folder, used: set[Path], prefix: str = "") -> list[str]:
    """The samples that are not read. A folder stands for all that is in it."""
    names = [prefix + file.name for file in folder.own_samples if file not in used]
    for child in folder.children:
        if used.isdisjoint(child.samples):
            names.append(f"{prefix}{child.name} ({len(child.samples):,} files)")
        else:
            names += _unused(child, used, f"{prefix}{child.name}/")
    return names


def _some(names: list[str], most: int = 5) -> str:
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
