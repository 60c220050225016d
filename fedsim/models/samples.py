"""What a model must know of the data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Samples:
    """The inputs that a model is built for, and what it gives for them."""

    shape: tuple[int, ...]
    outputs: int
    """Classes, targets, or tokens of the vocabulary."""
    task: str = "classification"
    vocabulary: int | None = None
    """Where the inputs are token ids, how many there are."""

    @property
    def is_language(self) -> bool:
        return self.task == "language"
