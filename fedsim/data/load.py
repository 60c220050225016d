"""From the data settings to a data set that workers can map."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedsim.data import scaling, store, subsets
from fedsim.data.cache import cached
from fedsim.data.dataset import PAD, Dataset, digest
from fedsim.data.readers import downloads, npz, synthetic
from fedsim.data.readers.arrays import Arrays, number_owners
from fedsim.data.settings import CUSTOM, DATASETS, DataSettings
from fedsim.errors import BadInput, require
from fedsim.util import usercode

AUGMENTED = ("cifar10", "cifar100")


def prepare(settings: DataSettings, scratch: Path) -> Dataset:
    """Read, check and store the data. `scratch` is a private folder that must outlive the result."""
    try:
        scratch.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="data-", dir=scratch)).absolute()
        dataset = _prepared(settings, folder)
    except OSError as error:
        raise BadInput(
            f"cannot write the prepared data to {scratch}: {error.strerror or error}. "
            "Free some space, or set TMPDIR to another folder."
        ) from error
    except MemoryError as error:
        raise BadInput(
            f"the data set does not fit in memory ({error}); use fewer or smaller samples"
        ) from error
    augment = settings.dataset in AUGMENTED if settings.augment is None else settings.augment
    require(
        dataset.images or not augment,
        "--augment crops and flips uint8 images, and these inputs are not; use --no-augment",
    )
    require(
        not augment or dataset.task != "segmentation",
        "--augment would crop and flip the images but not their masks; use --no-augment",
    )
    require(
        not augment or min(dataset.input_shape[1:]) > PAD,
        f"--augment shifts images by up to {PAD} pixels, and these are too small for that; use --no-augment",
    )
    if not settings.normalize:
        dataset = replace(dataset, mean=(0.0,) * len(dataset.mean), std=(1.0,) * len(dataset.std))
    pixels = {"pixel_mean": list(dataset.mean), "pixel_std": list(dataset.std)} if dataset.images else {}
    classes = {"classes": dataset.class_names} if dataset.class_names else {}
    return replace(dataset, augment=augment, preprocessing=dataset.preprocessing | pixels | classes)


def _prepared(settings: DataSettings, folder: Path) -> Dataset:
    if settings.dataset in DATASETS:
        dataset = _built_in(settings, folder)
        require(
            settings.targets in (None, CUSTOM, dataset.task),
            f"{settings.dataset} is for {dataset.task}, not for {settings.targets}; drop --task",
        )
        dataset = replace(dataset, label_values=tuple(range(dataset.classes)) or None)
        return _carve(dataset, settings, folder / "carved")
    arrays = _read_own(settings)
    dataset = _carve(store.write(folder / "whole", arrays), settings, folder / "carved")
    return scaling.standardise(dataset, arrays.numbers, settings.normalize)


def _built_in(settings: DataSettings, scratch: Path) -> Dataset:
    name = settings.dataset
    if name == "synthetic":
        return cached(name, settings.root, scratch, synthetic.generate)
    require(not os.path.isfile(settings.root), f"--data-dir takes a folder, and {settings.root} is a file")
    root = downloads.find_root(name, settings.root)
    entry = downloads.cache_name(name, settings.root)
    return cached(entry, root, scratch, lambda: downloads.read(name, settings.root, scratch))


def _read_own(settings: DataSettings) -> Arrays:
    spec = settings.dataset
    # These readers import torch and Pillow, which the other sources do without.
    if usercode.is_reference(spec):
        from fedsim.data.readers import functions

        # Whoever has said how to augment, as every stored config has, expects no other augmentation.
        return functions.read(spec, settings.targets, must_repeat=settings.augment is None)
    require(os.path.exists(spec), f"no such data file or folder: {spec}")
    if os.path.isdir(spec):
        from fedsim.data.readers import folders

        return folders.read(Path(spec))
    return npz.read(Path(spec), settings.targets)


def _carve(dataset: Dataset, settings: DataSettings, folder: Path) -> Dataset:
    """Apply the limits on samples, then hold out the validation split."""
    sources = {"train": dataset.train, "test": dataset.test}
    rows = {name: np.arange(len(split)) for name, split in sources.items()}
    for name, limit in (("train", settings.train_samples), ("test", settings.test_samples)):
        if limit and limit < len(rows[name]):
            rows[name] = subsets.pick(sources[name].groups, limit, f"{name} subset")
    if settings.val_fraction:
        train = dataset.train
        kept = rows["train"]
        ids = None if train.owners is None else train.owners[kept]
        stay, held = subsets.hold_out(train.groups[kept], settings.val_fraction, ids)
        sources["val"] = train
        rows["train"] = kept[stay]
        rows["val"] = kept[held]
    if all(len(rows[name]) == len(split) for name, split in sources.items()):
        return dataset

    # A subset may lose whole clients, and the others must still be numbered without gaps.
    owners = number_owners(
        *(None if s.owners is None else s.owners[rows[name]] for name, s in sources.items())
    )
    splits = {}
    for (name, split), ids in zip(sources.items(), owners, strict=True):
        if len(rows[name]) < len(split) or ids is not None:
            samples = replace(store.read_split(split).take(rows[name]), owners=ids)
            split = store.write_split(folder, name, samples)
        splits[name] = split
    fingerprint = digest([dataset.fingerprint, *(each.tolist() for each in rows.values())])
    return replace(
        dataset, train=splits["train"], test=splits["test"], val=splits.get("val"), fingerprint=fingerprint
    )
