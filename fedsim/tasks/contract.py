"""Holding a task's methods to their contract on one batch, so that a slip is refused with its cause."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fedsim.errors import BadInput, require
from fedsim.tasks.batch import score_columns
from fedsim.tasks.task import Fields, Ratio, Task
from fedsim.util import usercode

_ONE_EACH = 'Use reduction="none", and reduce any further axes, as in `.flatten(1).mean(1)`'


def checked_scores(task: Task, output: Any, batch: Fields) -> tuple[str, ...]:
    """The names of what a training step adds up."""
    owner = type(task).__name__
    size = len(batch["x"])
    results = {}
    for method in ("loss", "measure", "record"):
        with usercode.user_errors(f"{owner}.{method} fails on a batch of {size} samples"):
            results[method] = getattr(task, method)(output, batch)
    loss = results.pop("loss")
    _require_rows(loss, size, f"{owner}.loss", one_each=True)
    taken = {"loss"}
    for method, named in results.items():
        require(isinstance(named, Mapping), f"{owner}.{method} must return a dict, not {_described(named)}")
        for name, values in named.items():
            require_name(name, f"{owner}.{method}")
            require(name not in taken, f"{owner}.{method} gives {name!r}, and that name is taken")
            taken.add(name)
            _require_rows(values, size, f"{name!r} of {owner}.{method}", one_each=method == "measure")
    return tuple(score_columns({"loss": loss, **results["measure"]}))


def require_name(name: Any, source: str) -> None:
    require(
        isinstance(name, str) and name.isidentifier(),
        f"{source} gives {name!r}, but a name may have only letters, digits and underscores",
    )


def _require_rows(values: Any, size: int, what: str, one_each: bool) -> None:
    for part in values if isinstance(values, Ratio) else [values]:
        shape = part.shape if isinstance(part, Tensor) else ()
        if one_each and shape != (size,):
            raise BadInput(
                f"{what} must be a tensor with one value for each sample, but for {size} samples "
                f"it is {_described(part)}. {_ONE_EACH}"
            )
        require(
            shape[:1] == (size,),
            f"{what} must be a tensor with a row for each sample, but for {size} it is {_described(part)}",
        )


def _described(value: Any) -> str:
    return f"of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
