"""What a model must know of the data."""

from dataclasses import dataclass

from fedsim.data.dataset import Dataset

_MOST_TOKENS = 2**20


@dataclass(frozen=True)
class Samples:
    """The inputs that a model is built for, and what it gives for them."""

    shape: tuple[int, ...]
    outputs: int
    """Classes, targets, or tokens of the vocabulary."""
    task: str = "classification"
    vocabulary: int | None = None
    """Where the inputs are token ids, how many there are."""
    pad_id: int | None = None
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    """Where the inputs are pixels, the model gets (pixel / 255 - mean) / std."""

    @classmethod
    def of(cls, dataset: Dataset, wants_tokens: bool) -> "Samples":
        """For a model that `wants_tokens`, rows of whole numbers from 0 up count as token ids."""
        return cls(
            dataset.input_shape,
            dataset.outputs,
            dataset.task,
            dataset.vocabulary or (_count_ids(dataset) if wants_tokens else None),
            dataset.preprocessing.get("pad_id"),
            dataset.mean if dataset.images else (),
            dataset.std if dataset.images else (),
        )

    @property
    def is_language(self) -> bool:
        return self.task == "language"


def _count_ids(dataset: Dataset) -> int | None:
    inputs = [
        split.fields()["x"] for split in (dataset.train, dataset.val, dataset.test) if split is not None
    ]
    if inputs[0].ndim != 2 or inputs[0].dtype.kind not in "iu" or min(rows.min() for rows in inputs) < 0:
        return None
    count = int(max(rows.max() for rows in inputs)) + 1
    return count if count <= _MOST_TOKENS else None
