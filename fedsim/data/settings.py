"""The flags that choose the data and share it out."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from fedsim.errors import require
from fedsim.util import usercode
from fedsim.util.fields import flag, positive
from fedsim.util.names import choose, choose_with_number, normalise_name

DATASETS = {
    "cifar10": "50,000 colour images of 32×32 in 10 classes",
    "cifar100": "50,000 colour images of 32×32 in 100 classes",
    "mnist": "60,000 handwritten digits of 28×28",
    "fashion-mnist": "60,000 grey images of clothes, 28×28, in 10 classes",
    "emnist": "112,800 handwritten characters of 28×28 in 47 balanced classes",
    "femnist": "671,585 handwritten characters of 28×28 in 62 classes, by 3,400 writers",
    "shakespeare": "the lines of 715 roles in Shakespeare's plays, for next-character prediction",
    "synthetic": "10,000 generated images shaped like CIFAR-10; nothing to download",
}
WITH_CLIENTS = ("femnist", "shakespeare")
TASKS = ("classification", "multilabel", "regression", "language", "segmentation")
CUSTOM = "custom"
"""Stands for a user's task that extends no built-in one, and so gets its targets as they are."""
HUB = "hf:"
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".pq")
COLUMN_FLAGS = ("label", "client_column", "text_column", "ignore_columns")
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
    """A name from `fedsim list`, a table, text or .npz file, a folder, hf:NAME, or file.py:function."""
    task: str | None = None
    """classification, multilabel, regression, language, segmentation or file.py:Class
    (default: what the data says)."""
    label: str | None = None
    """The column to predict, or several with commas between them."""
    client_column: str | None = None
    """The column that names each row's client."""
    text_column: str | None = None
    """The column of text that is the model's input."""
    ignore_columns: str | None = None
    """Columns of a table that are no inputs, with commas between them."""
    test_file: str | None = None
    """The test set of a table or a text file (default: a fixed part of --dataset)."""
    tokenizer: str | None = None
    """characters, words or hf:NAME
    (default: an hf: model's own; else characters, or words for labelled text)."""
    context: int | None = None
    """Tokens in a sample of text (default: 64, or for labelled text the longest, up to 128)."""
    image_size: int | None = None
    """Scale and crop image files to squares of this side."""
    data_dir: str | None = None
    """A torchvision root (default: $FEDSIM_DATA, else ~/.cache/fedsim)."""
    partition: str = "iid"
    """iid, dirichlet:A, dirichlet-capped:A, labels:K, shards:K, dominant:F, quantity:A or natural."""
    val_fraction: float = 0.0
    """Hold out this fraction of the training data for validation; the same samples for every seed."""
    augment: bool | None = None
    """Pad, crop and flip the training images (default: on for CIFAR)."""
    normalize: bool = True
    """Standardise an image's channels, a table's numbers and regression targets by the training set."""
    train_samples: int | None = None
    """Use at most this many training samples, in the classes' proportions."""
    test_samples: int | None = None
    """Use at most this many test samples, in the classes' proportions."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "dataset", _spell_dataset(self.dataset))
        object.__setattr__(self, "data_dir", _absolute(self.data_dir) if self.data_dir else None)
        object.__setattr__(self, "test_file", _absolute(self.test_file) if self.test_file else None)
        object.__setattr__(self, "task", _spell_task(self.task))
        object.__setattr__(self, "tokenizer", _spell_tokenizer(self.tokenizer))
        kind, number = parse_partition(self.partition)
        object.__setattr__(self, "partition", f"{kind}:{number:.12g}" if number else kind)
        require(
            0 <= self.val_fraction < 1,
            f"--val-fraction is a fraction from 0 to below 1, not {self.val_fraction}",
        )
        positive(self, "train_samples", "test_samples", "context", "image_size")
        require(
            kind != "natural" or self.dataset not in DATASETS or self.dataset in WITH_CLIENTS,
            f"{self.dataset} has no client ids, which --partition natural needs; "
            "use another partition, or a .npz with a `client` array",
        )

    @property
    def targets(self) -> str | None:
        """The built-in task whose targets --task needs, or `CUSTOM`. None leaves it to the data."""
        if self.task is None or self.task in TASKS:
            return self.task
        return getattr(usercode.load(self.task), "targets", None) or CUSTOM

    @property
    def has_own_task(self) -> bool:
        return self.task is not None and self.task not in TASKS

    @property
    def may_lack_targets(self) -> bool:
        return self.targets in ("language", CUSTOM)

    @property
    def earlier(self) -> Mapping[str, Any]:
        """How a trained model's data was prepared, where this data is for that model. See `ForTrained`."""
        return {}

    @property
    def scores_all(self) -> bool:
        """Whether nothing is trained, so that a source without a test set is all test set."""
        return False

    @property
    def picture_size(self) -> tuple[int, int] | None:
        """The width and height to which pictures are scaled and cropped, if that is settled."""
        if self.image_size:
            return self.image_size, self.image_size
        if "pixel_mean" in self.earlier:
            _, height, width = self.earlier["fields"]["x"]["shape"]
            return width, height
        return None

    def keeps(self, name: str) -> bool:
        """Whether a field beside the input and the target is read. Built-in tasks have a use for few."""
        return self.has_own_task or (name == "attention_mask" and bool(self.task or self.tokenizer))

    def refuse(self, source: str, *names: str) -> None:
        """Refuse any of these flags that is given, because `source` has no use for it."""
        for name in names:
            require(getattr(self, name) is None, f"{flag(name)} does not apply to {source}; drop it")

    def for_model(self, model: Any) -> "DataSettings":
        """These settings with a Hugging Face model's own tokenizer, unless one was chosen."""
        if self.tokenizer is None and isinstance(model, str) and model.startswith(HUB):
            return replace(self, tokenizer=model)
        return self

    @property
    def root(self) -> Path:
        """Where the built-in data sets are kept."""
        return Path(self.data_dir or _absolute(os.environ.get("FEDSIM_DATA") or "~/.cache/fedsim"))


@dataclass(frozen=True)
class ForTrained(DataSettings):
    """The settings of data for a model that is trained already, and needs inputs like those it had."""

    description: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The preprocessing.json of that model's run."""
    purpose: Literal["training", "own test", "other test"] = "training"

    @property
    def earlier(self) -> Mapping[str, Any]:
        return self.description

    @property
    def scores_all(self) -> bool:
        return self.purpose == "other test"

    @property
    def targets(self) -> str | None:
        return super().targets or (self.description["task"] if self.scores_all else None)

    def keeps(self, name: str) -> bool:
        return super().keeps(name) or name in self.description["fields"]


def has_own_clients(values: Mapping[str, Any]) -> bool:
    """Whether these flags choose data whose partition is `natural` by default."""
    return bool(values.get("client_column")) or normalise_name(str(values.get("dataset"))) in WITH_CLIENTS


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
    if spec.startswith(HUB):
        return _spell_hub_name(spec)
    if usercode.is_reference(spec):
        return usercode.describe(spec)
    # A built-in's name wins over a folder of that name, which ./ selects.
    built_in = normalise_name(spec) in map(normalise_name, DATASETS)
    if not built_in and (os.sep in spec or "." in spec or os.path.exists(spec)):
        return _absolute(spec)
    return choose("data set", spec, DATASETS)


def _spell_task(spec: Any) -> Any:
    if not isinstance(spec, str):
        return spec
    return usercode.describe(spec) if usercode.is_reference(spec) else choose("task", spec, TASKS)


def _spell_tokenizer(spec: str | None) -> str | None:
    if spec is None:
        return None
    if spec.startswith(HUB):
        return _spell_hub_name(spec)
    return choose("tokenizer", spec, ("characters", "words", f"{HUB}NAME"))


def _spell_hub_name(spec: str) -> str:
    """A name on the hub as it is, and a local folder by its whole path."""
    name = spec.removeprefix(HUB)
    require(name, f"{spec} lacks a name, as in hf:NAME")
    return HUB + _absolute(name) if os.path.exists(os.path.expanduser(name)) else spec


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))
