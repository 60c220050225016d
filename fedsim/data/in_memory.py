"""Data that is passed to `fedsim.run` as it is."""

from collections.abc import Mapping
from typing import Any


class InMemory:
    """A data function that returns these sets. Workers map the prepared copy, so they are not sent them."""

    def __init__(self, sets: Any = None) -> None:
        self._sets = sets

    @staticmethod
    def fits(value: Any) -> bool:
        """Whether this is a pair of sets, a dict of them, a Hugging Face data set or a DataFrame."""
        return (
            isinstance(value, tuple | Mapping) or hasattr(value, "column_names") or hasattr(value, "columns")
        )

    def __call__(self) -> Any:
        return self._sets

    def __reduce__(self) -> tuple[Any, ...]:
        return InMemory, ()
