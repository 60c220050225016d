"""Choosing the reader for a user's data."""

import os
from pathlib import Path

from fedsim.data.readers import corpus, files, leaf, npz, tree
from fedsim.data.readers.arrays import Arrays
from fedsim.data.settings import COLUMN_FLAGS, HUB, TABLE_SUFFIXES, DataSettings
from fedsim.errors import require
from fedsim.util import usercode


def read(settings: DataSettings) -> Arrays:
    """The readers that need torch, Pillow or pandas are imported only when they are chosen."""
    spec = settings.dataset
    if usercode.is_reference(spec):
        from fedsim.data.readers import functions

        settings.refuse("a function", "test_file")
        return functions.read(settings)
    if spec.startswith(HUB):
        from fedsim.data.readers import hub

        settings.refuse(spec, "test_file")
        return hub.read(settings)
    require(os.path.exists(spec), f"no such data file or folder: {spec}")
    if os.path.isdir(spec):
        settings.refuse("a folder", "test_file")
        return _read_folder(Path(spec), settings)
    return _read_file(Path(spec), settings)


def _read_file(path: Path, settings: DataSettings) -> Arrays:
    suffix = files.suffix_of(path)
    if suffix == ".json":
        settings.refuse("LEAF's JSON", *COLUMN_FLAGS)
        return leaf.read(path, settings)
    has_columns = any(getattr(settings, name) for name in COLUMN_FLAGS)
    if suffix in TABLE_SUFFIXES or (has_columns and suffix != ".npz"):
        from fedsim.data.readers import table

        return table.read(path, settings)
    if suffix in corpus.SUFFIXES:
        return corpus.read(path, settings)
    settings.refuse("a .npz file", *COLUMN_FLAGS, "test_file")
    return npz.read(path, settings)


def _read_folder(folder: Path, settings: DataSettings) -> Arrays:
    inside = _visible(folder)
    if {"dataset_dict.json", "state.json"} & {path.name for path in inside}:
        from fedsim.data.readers import hub

        return hub.read(settings)
    settings.refuse("a folder, unless it is given as hf:FOLDER", *COLUMN_FLAGS)
    if _with_suffix(inside, ".npy") and not _holds_images(inside):
        return npz.read_folder(folder, _with_suffix(inside, ".npy"), settings)
    if files.by_split(_with_suffix(inside, ".bin"))[0]:
        return corpus.read_ids(folder, _with_suffix(inside, ".bin"), settings)
    # LEAF's scripts write data/train and data/test.
    for place in (inside, _visible(folder / "data")):
        trains, tests = (_leaf_files(paths) for paths in files.by_split(place))
        if trains and not _holds_images(place):
            return leaf.read_files(folder, trains, tests, settings)
    texts = [path for path in _with_suffix(inside, *corpus.SUFFIXES) if not tree.is_about_the_data(path)]
    if texts and not any(path.is_dir() or tree.is_image(path) for path in inside):
        return corpus.read_folder(folder, texts, settings)
    from fedsim.data.readers import folders

    return folders.read(folder, settings)


def _visible(folder: Path) -> list[Path]:
    entries = tree.entries(folder) if folder.is_dir() else []
    return [path for path in entries if not path.name.startswith((".", "__"))]


def _with_suffix(paths: list[Path], *suffixes: str) -> list[Path]:
    return [path for path in paths if files.suffix_of(path) in suffixes and path.is_file()]


def _leaf_files(paths: list[Path]) -> list[Path]:
    return [file for path in paths for file in _with_suffix([path, *_visible(path)], ".json")]


def _holds_images(paths: list[Path]) -> bool:
    """Arrays or JSON beside folders of images are only their annotations."""
    folders = [path for path in paths if path.is_dir() and path.name != "raw_data"]
    return any(tree.is_image(file) for folder in folders for file in folder.rglob("*"))
