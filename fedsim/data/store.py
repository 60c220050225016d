"""A data set as a folder of .npy files, with a manifest that tells whether they are whole."""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.data.dataset import Dataset, Split, digest
from fedsim.data.readers.arrays import Arrays, Samples
from fedsim.util.files import replacing

MANIFEST = "manifest.json"


def write(folder: Path, arrays: Arrays) -> Dataset:
    """Save the arrays. Each file is replaced whole, so runs that have the old ones mapped go on."""
    splits = [write_split(folder, "train", arrays.train), write_split(folder, "test", arrays.test)]
    files = [split.file(array) for split in splits for array in ("inputs", "labels", "owners")]
    inputs = arrays.train.inputs
    images = inputs.dtype == np.uint8
    mean, std = _channel_statistics(inputs) if images else ([0.0], [1.0])
    facts = {
        "class_names": arrays.class_names,
        "label_values": arrays.label_values,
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
    split = Split(folder, name)
    for key, array in vars(samples).items():
        if array is not None:
            array = np.ascontiguousarray(array)
            with replacing(split.file(key)) as partial, partial.open("wb") as file:
                # np.save would report a full disk as a count of bytes, without the cause.
                np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
                file.write(array.data)
    return split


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
    return Dataset(
        train=Split(folder, "train"),
        test=Split(folder, "test"),
        val=None,
        class_names=facts["class_names"],
        input_shape=tuple(facts["input_shape"]),
        images=facts["images"],
        mean=tuple(facts["mean"]),
        std=tuple(facts["std"]),
        augment=False,
        fingerprint=digest(facts["files"]),
        label_values=None if label_values is None else tuple(label_values),
    )
