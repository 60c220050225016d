"""From the data settings to a data set that workers can map."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedsim.data import alike, scaling, store, subsets
from fedsim.data.cache import cached
from fedsim.data.dataset import PAD, Dataset, digest
from fedsim.data.pieces import extremes
from fedsim.data.readers import downloads, sources, synthetic, tff
from fedsim.data.readers.arrays import Arrays, number_owners
from fedsim.data.settings import COLUMN_FLAGS, CUSTOM, DATASETS, DataSettings
from fedsim.errors import BadInput, require
from fedsim.util import usercode

AUGMENTED = ("cifar10", "cifar100")


def prepare(settings: DataSettings, scratch: Path) -> Dataset:
    """Read, check and store the data. `scratch` is a private folder that must outlive the result."""
    try:
        scratch.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="data-", dir=scratch)).absolute()
        dataset = _prepared(settings, folder)
        if not settings.normalize:
            dataset = replace(dataset, mean=(0.0,) * len(dataset.mean), std=(1.0,) * len(dataset.std))
        if settings.earlier:
            dataset = alike.conform(dataset, settings, folder / "renumbered")
    except OSError as error:
        raise BadInput(
            f"cannot write the prepared data to {scratch}: {error.strerror or error}. "
            "Free some space, or set TMPDIR to another folder."
        ) from error
    except MemoryError as error:
        raise BadInput(
            f"the data set does not fit in memory ({error}); use fewer or smaller samples"
        ) from error
    _check_used(settings, dataset)
    augment = settings.dataset in AUGMENTED if settings.augment is None else settings.augment
    require(
        dataset.images or not augment,
        "--augment crops and flips uint8 images, and these inputs are not; use --no-augment",
    )
    require(
        not augment or min(dataset.input_shape[1:]) > PAD,
        f"--augment shifts images by up to {PAD} pixels, and these are too small for that; use --no-augment",
    )
    pixels = {"pixel_mean": list(dataset.mean), "pixel_std": list(dataset.std)} if dataset.images else {}
    classes = {"classes": dataset.class_names} if dataset.class_names else {}
    return replace(dataset, augment=augment, preprocessing=dataset.preprocessing | pixels | classes)


def _check_used(settings: DataSettings, dataset: Dataset) -> None:
    """Refuse the flags that this data has no use for."""
    shape = dataset.input_shape
    require(
        settings.context is None or shape == (settings.context,),
        f"--context cuts text into samples, and these have the shape {shape} already; drop it",
    )
    require(
        settings.image_size is None or shape[-2:] == (settings.image_size,) * 2,
        f"--image-size scales image files and Pillow images, and these are arrays of shape {shape}; drop it",
    )
    # A Hugging Face model lends its tokenizer whatever the data is.
    require(
        settings.tokenizer not in ("characters", "words") or "tokenizer" in dataset.preprocessing,
        "--tokenizer is for text, and this data is not; drop it",
    )


def _prepared(settings: DataSettings, folder: Path) -> Dataset:
    if settings.dataset not in DATASETS:
        arrays = sources.read(settings)
        if "pixel_mean" in settings.earlier:
            arrays = alike.with_pixels(arrays)
        if arrays.task == "classification" and not settings.scores_all:
            _require_two_classes(arrays, settings)
        whole = replace(store.write(folder / "whole", arrays), client_names=arrays.client_names)
        dataset = _carve(whole, settings, folder / "carved", arrays.people)
        return scaling.standardise(dataset, arrays.numbers, settings)
    task = "language" if settings.dataset == "shakespeare" else "classification"
    require(
        settings.targets in (None, CUSTOM, task),
        f"{settings.dataset} is for {task}, not for {settings.targets}; drop --task",
    )
    settings.refuse(settings.dataset, *COLUMN_FLAGS, "test_file")
    dataset = _built_in(settings, folder)
    dataset = replace(dataset, label_values=tuple(range(dataset.classes)) or None)
    return _carve(dataset, settings, folder / "carved")


def _require_two_classes(arrays: Arrays, settings: DataSettings) -> None:
    assert arrays.train.labels is not None
    lowest, highest = extremes(arrays.train.labels)
    source = usercode.describe(settings.dataset) + (f", --label {settings.label}" if settings.label else "")
    require(
        lowest < highest,
        f"{source}: every training sample has the label {arrays.class_names[lowest]}; two classes are needed",
    )


def _built_in(settings: DataSettings, scratch: Path) -> Dataset:
    name = settings.dataset
    if name == "synthetic":
        return cached(name, settings.root, scratch, synthetic.generate)
    require(not os.path.isfile(settings.root), f"--data-dir takes a folder, and {settings.root} is a file")
    if name == "shakespeare":  # it is small, and its samples depend on --context and --tokenizer
        return store.write(scratch / "whole", tff.shakespeare(settings, scratch))
    if name == "femnist":
        entry = tff.cache_name(name, settings.root)
        return cached(entry, settings.root, scratch, lambda: tff.femnist(settings.root, scratch))
    root = downloads.find_root(name, settings.root)
    entry = downloads.cache_name(name, settings.root)
    return cached(entry, root, scratch, lambda: downloads.read(name, settings.root, scratch))


def _carve(
    dataset: Dataset, settings: DataSettings, folder: Path, people: np.ndarray | None = None
) -> Dataset:
    """Apply the limits on samples, then hold out the validation split."""
    whole = {"train": dataset.train, "test": dataset.test}
    rows = {name: np.arange(len(split)) for name, split in whole.items()}
    for name, limit in (("train", settings.train_samples), ("test", settings.test_samples)):
        if limit and limit < len(rows[name]):
            rows[name] = subsets.pick(whole[name].groups, limit, f"{name} subset")
    if settings.val_fraction:
        train = dataset.train
        kept = rows["train"]
        ids = None if train.owners is None else train.owners[kept]
        if people is None:
            stay, held = subsets.hold_out(train.groups[kept], settings.val_fraction, ids)
        else:
            stay, held = subsets.hold_out_people(train.groups[kept], settings.val_fraction, ids, people[kept])
        whole["val"] = train
        rows["train"] = kept[stay]
        rows["val"] = kept[held]
    if all(len(rows[name]) == len(split) for name, split in whole.items()):
        return dataset

    # A subset may lose whole clients, and the others must still be numbered without gaps.
    owners = number_owners(*(None if s.owners is None else s.owners[rows[name]] for name, s in whole.items()))
    if dataset.client_names and dataset.train.owners is not None:
        remaining = np.unique(dataset.train.owners[rows["train"]])
        dataset = replace(dataset, client_names=tuple(dataset.client_names[each] for each in remaining))
    splits = {}
    for (name, split), ids in zip(whole.items(), owners, strict=True):
        if len(rows[name]) < len(split) or ids is not None:
            samples = replace(store.read_split(split).take(rows[name]), owners=ids)
            split = store.write_split(folder, name, samples)
        splits[name] = split
    fingerprint = digest([dataset.fingerprint, *(each.tolist() for each in rows.values())])
    return replace(
        dataset, train=splits["train"], test=splits["test"], val=splits.get("val"), fingerprint=fingerprint
    )
