"""The flags that choose the data and share it out."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedsim.errors import require
from fedsim.util import usercode
from fedsim.util.fields import positive
from fedsim.util.names import choose, choose_with_number, normalise_name

DATASETS = {
    "cifar10": "50,000 colour images of 32×32 in 10 classes",
    "cifar100": "50,000 colour images of 32×32 in 100 classes",
    "mnist": "60,000 handwritten digits of 28×28",
    "fashion-mnist": "60,000 grey images of clothes, 28×28, in 10 classes",
    "emnist": "112,800 handwritten characters of 28×28 in 47 balanced classes",
    "synthetic": "10,000 generated images shaped like CIFAR-10; nothing to download",
}
# Each partition's default number, if it takes one, and its summary. Its rule has the same name in schemes.py.
_PARTITIONS = {
    "iid": (None, "equal random shares"),
    "dirichlet": (0.5, "draws each class's shares over the clients; smaller is more skewed"),
    "dirichlet-capped": (0.5, "is NIID-Bench's: a client with 1/N of the data gets no more"),
    "labels": (2, "gives each client 2 classes"),
    "shards": (2, "gives each client 2 equal slices of the label-sorted data"),
    "dominant": (0.64, "takes 64% of each client's data from one class, as far as it lasts"),
    "quantity": (0.5, "draws the clients' sizes from a Dirichlet; labels are IID"),
    "natural": (None, "the data's own client ids"),
}
_DEFAULT_NUMBERS = {kind: number for kind, (number, _) in _PARTITIONS.items()}
PARTITIONS = {
    kind: f"{kind}:{number} {summary}" if number else summary
    for kind, (number, summary) in _PARTITIONS.items()
}


@dataclass(frozen=True)
class DataSettings:
    """Data"""

    dataset: str = "cifar10"
    """A name from `fedsim list`, a .npz file, an image folder, or file.py:function."""
    data_dir: str | None = None
    """A torchvision root (default: $FEDSIM_DATA, else ~/.cache/fedsim)."""
    partition: str = "iid"
    """iid, dirichlet:A, dirichlet-capped:A, labels:K, shards:K, dominant:F, quantity:A or natural."""
    val_fraction: float = 0.0
    """Hold out this fraction of the training data for validation; the same samples for every seed."""
    augment: bool | None = None
    """Pad, crop and flip the training images (default: on for CIFAR)."""
    normalize: bool = True
    """Standardise each channel of an image; without it, pixels run from 0 to 1."""
    train_samples: int | None = None
    """Use at most this many training samples, in the classes' proportions."""
    test_samples: int | None = None
    """Use at most this many test samples, in the classes' proportions."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "dataset", _spell_dataset(self.dataset))
        object.__setattr__(self, "data_dir", _absolute(self.data_dir) if self.data_dir else None)
        kind, number = parse_partition(self.partition)
        object.__setattr__(self, "partition", f"{kind}:{number:.12g}" if number else kind)
        require(
            0 <= self.val_fraction < 1,
            f"--val-fraction is a fraction from 0 to below 1, not {self.val_fraction}",
        )
        positive(self, "train_samples", "test_samples")
        require(
            kind != "natural" or self.dataset not in DATASETS,
            f"{self.dataset} has no client ids, which --partition natural needs; "
            "use another partition, or a .npz with a `client` array",
        )

    @property
    def root(self) -> Path:
        """Where the built-in data sets are kept."""
        return Path(self.data_dir or _absolute(os.environ.get("FEDSIM_DATA") or "~/.cache/fedsim"))


def parse_partition(spec: str) -> tuple[str, float]:
    """Check `kind:number` and split it. The number is 0 for a kind that takes none."""
    require(
        normalise_name(spec.partition(":")[0]) != "noniid",
        "say which non-IID partition, as in --partition dirichlet:0.5",
    )
    kind, number = choose_with_number("partition", spec, _DEFAULT_NUMBERS)
    if number is None:
        return kind, 0
    example = f"as in {kind}:{_DEFAULT_NUMBERS[kind]}"
    require(0 < number < math.inf, f"--partition {spec}: the number must be finite and above 0, {example}")
    if kind in ("labels", "shards"):
        require(number.is_integer(), f"--partition {spec}: expected a whole number, {example}")
    require(kind != "dominant" or number <= 1, f"--partition {spec}: expected a fraction up to 1, {example}")
    return kind, number


def _spell_dataset(spec: Any) -> Any:
    if callable(spec):
        return spec
    spec = os.fspath(spec)
    if usercode.is_reference(spec):
        return usercode.describe(spec)
    # A built-in's name wins over a folder of that name, which ./ selects.
    built_in = normalise_name(spec) in map(normalise_name, DATASETS)
    if not built_in and (os.sep in spec or "." in spec or os.path.exists(spec)):
        return _absolute(spec)
    return choose("data set", spec, DATASETS)


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))
