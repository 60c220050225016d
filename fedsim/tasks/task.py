"""The interface that every task is written against.

Nothing here imports torch at run time, so that checking a run's settings is instant.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

from fedsim.flags import check_bounds, collect_fields

if TYPE_CHECKING:
    import numpy as np
    import torch
    from torch import Tensor, nn

    from fedsim.data.dataset import Dataset

Fields: TypeAlias = "dict[str, Tensor]"
"""One client's batch: "x", "y" and any other fields of the data, each [sample, ...]."""
Samples: TypeAlias = "dict[str, Any]"
"""A NumPy array, or a `Ratio` of two, under each name. Each has a row for every sample."""

METHODS = ("predict", "loss", "measure", "record", "summarise", "mislabel")
"""The methods of a `Task` that fedsim calls."""


class Ratio(NamedTuple):
    """Each sample's part in a mean over tokens or pixels, of which samples may have different numbers."""

    total: Any
    """[sample] the sum over each sample's items."""
    items: Any
    """[sample] how many those are."""

    def mean(self) -> Any:
        """Over all the items of all the samples."""
        return self.total.sum() / self.items.sum()


@dataclass(frozen=True)
class Task:
    """What is learnt. Subclass it and write `loss`, as for one client; fields become flags.

    Every result has a row for each sample, so that fedsim can cut, fill up and join batches as it needs.
    """

    goal: ClassVar[str] = "loss"
    """The figure that the summary leads with, and that `--pick` and `--target` go by."""
    better: ClassVar[Mapping[str, Literal["higher", "lower"]]] = {}
    """Which way each of the task's own metrics is better."""
    percent: ClassVar[tuple[str, ...]] = ()
    """The metrics that run from 0 to 100, and are shown with a % sign."""
    targets: ClassVar[str | None] = None
    """The built-in task for which the data's targets are prepared. With None they come as they are."""

    if TYPE_CHECKING:
        data: ClassVar[Dataset]
        """The run's data set. fedsim sets it, and `device`, before it calls any method."""
        device: ClassVar[torch.device]

    def __new__(cls, *values: object, **named_values: object) -> Self:
        collect_fields(cls, Task)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        check_bounds(self)

    def predict(self, model: nn.Module, batch: Fields) -> Any:
        """Call the model. It may return a tensor, or any tuple, list, dict or dataclass of them.

        By default it gets "x", and each further field but "y" that its `forward` has a parameter for.
        """
        names = _keywords(model)
        if not names:
            return model(batch["x"])
        further = {name: value for name, value in batch.items() if name in names and name not in ("x", "y")}
        # A Hugging Face model would keep every layer's keys and values, for generating text.
        options = {"use_cache": False} if "use_cache" in names else {}
        return model(batch["x"], **further, **options)

    def loss(self, output: Any, batch: Fields) -> Tensor | Ratio:
        """[sample] losses. A client descends on their mean over its batch."""
        raise NotImplementedError

    def measure(self, output: Any, batch: Fields) -> Mapping[str, Tensor | Ratio]:
        """[sample] values under any names. Their means are logged as `train_NAME`, `test_NAME` and so on."""
        return {}

    def record(self, output: Any, batch: Fields) -> Mapping[str, Tensor | Ratio]:
        """[sample, ...] values that an evaluation keeps for `summarise`."""
        return {}

    def summarise(self, samples: Samples) -> Mapping[str, float]:
        """Figures that are no means, such as AUC, from all that `loss`, `measure` and `record` gave."""
        return {}

    def mislabel(self, targets: np.ndarray) -> np.ndarray:
        """What clients with `--fault labels` have in place of these targets: by default, each other's."""
        from fedsim.util.seeding import stream

        return stream(0, "mislabel").permutation(targets)

    def attach(self, data: Dataset, device: torch.device) -> Self:
        """Tell the task where it runs."""
        vars(self).update(data=data, device=device)
        return self


@lru_cache(maxsize=2)
def _keywords(model: nn.Module) -> frozenset[str]:
    """The names by which the model takes more than its first argument."""
    try:
        parameters = list(inspect.signature(model.forward).parameters.values())
    except ValueError:  # TorchScript shows no signature.
        return frozenset()
    names = {parameter.name for parameter in parameters[1:]}
    # Wrappers hand everything on, and a model that is not told of padding reads it as text.
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        names.add("attention_mask")
    return frozenset(names)
