"""A data set as a folder of .npy files, with a manifest that tells whether they are whole."""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from fedsim.data.dataset import Dataset, Split, digest
from fedsim.data.pieces import Rows, pieces
from fedsim.data.readers.arrays import Arrays, Samples
from fedsim.util.files import replacing

MANIFEST = "manifest.json"


def write(folder: Path, arrays: Arrays) -> Dataset:
    """Save the arrays. Each file is replaced whole, so runs that have the old ones mapped go on."""
    splits = [write_split(folder, "train", arrays.train), write_split(folder, "test", arrays.test)]
    files = [split.file(array) for split in splits for array in _named(arrays.train)]
    inputs = splits[0].mapped("inputs")
    images = inputs.dtype == np.uint8
    mean, std = _channel_statistics(inputs) if images else ([0.0], [1.0])
    facts = {
        "class_names": arrays.class_names,
        "label_values": arrays.label_values,
        "task": arrays.task,
        "outputs": arrays.outputs,
        "group_names": arrays.group_names,
        "vocabulary": arrays.vocabulary,
        "preprocessing": arrays.preprocessing,
        "extras": sorted(arrays.train.extras),
        "input_shape": inputs.shape[1:],
        "images": images,
        "mean": mean,
        "std": std,
        "files": {file.name: checksum(file) for file in files if file.exists()},
    }
    with replacing(folder / MANIFEST) as partial:
        partial.write_text(json.dumps({"facts": facts, "digest": digest(facts)}, indent=1))
    return _dataset(folder, facts)


def read(folder: Path) -> Dataset | None:
    """The data set in the folder; None if any of it is missing or damaged."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        facts = manifest["facts"]
        whole = manifest["digest"] == digest(facts) and all(
            checksum(folder / name) == expected for name, expected in facts["files"].items()
        )
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return _dataset(folder, facts) if whole else None


def write_split(folder: Path, name: str, samples: Samples) -> Split:
    folder.mkdir(parents=True, exist_ok=True)
    split = Split(folder, name, tuple(sorted(samples.extras)))
    for key, array in _named(samples).items():
        if array is not None:
            write_array(split.file(key), array)
    return split


def read_split(split: Split) -> Samples:
    """The samples that `write_split` was given, mapped from disk."""
    fields = split.fields()
    groups = split.groups if split.file("groups").exists() else None
    return Samples(fields.pop("x"), fields.pop("y", None), split.owners, dict(fields), groups)


def write_array(path: Path, array: Rows) -> None:
    header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    with replacing(path) as partial, partial.open("wb") as file:
        # np.save would report a full disk as a count of bytes, without the cause.
        np.lib.format.write_array_header_1_0(file, header)
        with tqdm(
            desc="Preparing the data", total=len(array), leave=False, disable=None, delay=1
        ) as progress:
            for piece in pieces(array):
                file.write(np.ascontiguousarray(piece, array.dtype).data)
                progress.update(len(piece))


def _named(samples: Samples) -> dict[str, Rows | None]:
    """Each array under the name of its file. A field's own name may not be fit for one."""
    named = {"inputs": samples.inputs, "labels": samples.labels, "owners": samples.owners}
    extras = {f"field{place}": samples.extras[name] for place, name in enumerate(sorted(samples.extras))}
    return named | {"groups": samples.groups} | extras


def checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        for block in iter(lambda: file.read(1 << 18), b""):
            total = zlib.crc32(block, total)
    return total


def _channel_statistics(images: np.ndarray) -> tuple[list[float], list[float]]:
    """From sums of integers, which are exact, so that every machine arrives at the same values."""
    sums = np.einsum("nchw->c", images, dtype=np.int64).tolist()
    squares = np.einsum("nchw,nchw->c", images, images, dtype=np.int64).tolist()
    count = images[:, 0].size
    spreads = [(count * square - total**2) ** 0.5 for total, square in zip(sums, squares, strict=True)]
    means = [total / count / 255 for total in sums]
    # A constant channel, such as an opaque alpha, is left unscaled.
    deviations = [spread / count / 255 if spread else 1.0 for spread in spreads]
    return means, deviations


def _dataset(folder: Path, facts: dict[str, Any]) -> Dataset:
    label_values = facts.get("label_values")
    extras = tuple(facts.get("extras", ()))
    return Dataset(
        train=Split(folder, "train", extras),
        test=Split(folder, "test", extras),
        val=None,
        class_names=facts["class_names"],
        input_shape=tuple(facts["input_shape"]),
        images=facts["images"],
        mean=tuple(facts["mean"]),
        std=tuple(facts["std"]),
        augment=False,
        fingerprint=digest([facts["files"], extras] if extras else facts["files"]),
        label_values=None if label_values is None else tuple(label_values),
        task=facts.get("task", "classification"),
        outputs=facts.get("outputs") or len(facts["class_names"]),
        group_names=facts.get("group_names") or facts["class_names"],
        vocabulary=facts.get("vocabulary"),
        preprocessing=facts.get("preprocessing", {}),
    )
