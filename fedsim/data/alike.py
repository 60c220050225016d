"""Making data fit a model that is trained already, in all that the readers have not seen to."""

import textwrap
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.data import store
from fedsim.data.dataset import IGNORED, Dataset, Split
from fedsim.data.pieces import Lazy, extremes
from fedsim.data.readers.arrays import Arrays
from fedsim.data.readers.inputs import tidy_inputs
from fedsim.data.settings import DataSettings
from fedsim.errors import require


def with_pixels(arrays: Arrays) -> Arrays:
    """For a model that was trained on bytes, images from 0 to 1, as ToTensor gives, are bytes again."""
    both = [arrays.train.inputs, arrays.test.inputs]
    if both[0].dtype.kind != "f" or both[0].ndim not in (3, 4):
        return arrays
    for lowest, highest in map(extremes, both):
        require(
            lowest >= 0 and highest <= 1,
            f"these pixels run from {lowest:.4g} to {highest:.4g}; give floats from 0 to 1 or uint8, and do "
            "not normalise them, since the trained model has a scale of its own",
        )
    train, test = tidy_inputs(
        *(Lazy(each, lambda piece: np.rint(255 * piece).astype(np.uint8)) for each in both)
    )
    return replace(arrays, train=replace(arrays.train, inputs=train), test=replace(arrays.test, inputs=test))


def conform(dataset: Dataset, settings: DataSettings, folder: Path) -> Dataset:
    """The data with the earlier run's scale of pixels, its vocabulary and its numbering of classes."""
    earlier = settings.earlier
    _require_same_inputs(dataset, earlier, settings.scores_all)
    if dataset.images:
        dataset = replace(dataset, mean=tuple(earlier["pixel_mean"]), std=tuple(earlier["pixel_std"]))
    if earlier["vocabulary"]:
        dataset = _with_vocabulary(dataset, earlier)
    if dataset.task == earlier["task"] and dataset.task in ("classification", "segmentation"):
        dataset = _with_classes(dataset, earlier, settings.scores_all, folder)
    if dataset.task == "multilabel" and set(dataset.class_names) == set(earlier.get("classes", ())):
        order = ",".join(earlier["classes"])
        require(dataset.class_names == earlier["classes"], f"give the labels in the model's order: {order}")
    require(
        not settings.scores_all or (dataset.task, dataset.outputs) == (earlier["task"], earlier["outputs"]),
        f"the model is for {earlier['task']} with {earlier['outputs']:,} outputs, and this data for "
        f"{dataset.task} with {dataset.outputs:,}",
    )
    return dataset


def _require_same_inputs(dataset: Dataset, earlier: Mapping[str, Any], same_shape: bool) -> None:
    """A model that trains on may get images of another size, or texts of another length."""
    had_images = "pixel_mean" in earlier
    kind = _kind(dataset.images, "columns" in dataset.preprocessing)
    earlier_kind = _kind(had_images, "columns" in earlier)
    require(kind == earlier_kind, f"the model was trained on {earlier_kind}, and this data is {kind}")
    shape = dataset.input_shape
    earlier_shape = tuple(earlier["fields"]["x"]["shape"])
    if same_shape and not earlier["vocabulary"]:
        fits = shape == earlier_shape
    else:
        fits = not had_images or shape[0] == earlier_shape[0]
    require(fits, f"the model was trained on samples of shape {earlier_shape}, and these have {shape}")


def _kind(is_images: bool, is_table: bool) -> str:
    if is_images:
        return "images"
    return "a table" if is_table else "arrays of numbers or tokens"


def _with_vocabulary(dataset: Dataset, earlier: Mapping[str, Any]) -> Dataset:
    """Token ids that come ready may not reach the model's highest."""
    vocabulary = earlier["vocabulary"]
    inputs = [split.fields()["x"] for split in (dataset.train, dataset.test, dataset.val) if split]
    require(inputs[0].dtype.kind in "iu", "the model was trained on tokens, and this data has none")
    found = dataset.vocabulary or 1 + max(int(ids.max()) for ids in inputs)
    require(
        found <= vocabulary, f"this data has {found:,} different tokens, and the model knows {vocabulary:,}"
    )
    outputs = vocabulary if dataset.task == "language" else dataset.outputs
    return replace(dataset, vocabulary=vocabulary, outputs=outputs)


def _with_classes(dataset: Dataset, earlier: Mapping[str, Any], must_fit: bool, folder: Path) -> Dataset:
    """Data to train on keeps its own classes, unless they are exactly the model's."""
    names = earlier["classes"]
    places = _places(dataset, earlier)
    if not must_fit and set(places) != set(range(len(names))):
        return dataset
    unknown = [name for name, place in zip(dataset.class_names, places, strict=True) if place is None]
    require(
        not unknown,
        f"the model does not know the classes {_some(unknown)}; it was trained on {_some(names)}",
    )
    if places != list(range(len(places))):
        dataset = replace(
            dataset,
            train=_renumbered(dataset.train, places, folder),
            test=_renumbered(dataset.test, places, folder),
            val=dataset.val and _renumbered(dataset.val, places, folder),
        )
    values = earlier["label_values"]
    return replace(
        dataset,
        class_names=names,
        label_values=tuple(values) if values else None,
        outputs=len(names),
        group_names=names if dataset.task == "classification" else dataset.group_names,
    )


def _places(dataset: Dataset, earlier: Mapping[str, Any]) -> list[Any]:
    """Each class's place among the model's, or None. Where one side has only numbers, those decide."""
    own: list[Any] = dataset.class_names
    known = earlier["classes"]
    has_numbers = any(all(name.isdecimal() for name in names) for names in (own, known))
    if has_numbers and dataset.label_values and earlier["label_values"]:
        own = list(dataset.label_values)
        known = earlier["label_values"]
    # A table's `Yes` and `yes` are one class, but EMNIST's `A` and `a` are two.
    by_letters = {str(name).casefold(): place for place, name in enumerate(known)}
    exactly = {name: place for place, name in enumerate(known)}
    return [exactly.get(name, by_letters.get(str(name).casefold())) for name in own]


def _renumbered(split: Split, places: list[int], folder: Path) -> Split:
    samples = store.read_split(split)
    assert samples.labels is not None
    table = np.array(places, samples.labels.dtype)
    labels = Lazy(samples.labels, lambda piece: np.where(piece == IGNORED, piece, table[piece.clip(0)]))
    return store.write_split(folder, split.name, replace(samples, labels=labels))


def _some(names: list[str]) -> str:
    return textwrap.shorten(", ".join(names), 120, placeholder=" ...")
