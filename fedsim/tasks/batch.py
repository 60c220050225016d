"""Several clients' batches, and running a task's methods, which are written for one client, on them."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fedsim.tasks.task import Fields, Ratio
from fedsim.util.tensors import cloned, tree_map_only

Method = TypeVar("Method", bound=Callable[..., Any])


class Batch(NamedTuple):
    """One step's samples."""

    fields: Fields
    """Each is [client, sample, ...]."""
    real: Tensor | None = None
    """[client, sample] False for the filler that evens out a short batch. None where there is no filler."""

    @classmethod
    def of(cls, *clients: Fields) -> "Batch":
        """A copy of these clients' fields, so that a model may change its input in place."""
        return cls({name: torch.stack([fields[name] for fields in clients]) for name in clients[0]})

    @property
    def clients(self) -> int:
        return len(self.fields["x"])

    @property
    def width(self) -> int:
        """The samples of each client, filler included."""
        return self.fields["x"].shape[1]

    def clone(self) -> "Batch":
        return Batch(cloned(self.fields), self.real)


def take(fields: Fields, samples: Any) -> Fields:
    """Some of one client's samples."""
    return {name: values[samples] for name, values in fields.items()}


def map_tensors(function: Callable[[Any], Any], tree: Any, kinds: Any = Tensor) -> Any:
    """The same tree with `function` applied to each tensor. It may be anything that a model returns."""
    # These two are met in every step, where torch's walk would cost more than the work.
    if isinstance(tree, kinds):
        return function(tree)
    if type(tree) is dict:
        return {key: map_tensors(function, value, kinds) for key, value in tree.items()}

    def map_leaf(leaf: Any) -> Any:
        if isinstance(leaf, kinds):
            return function(leaf)
        if not isinstance(leaf, SimpleNamespace) and not (is_dataclass(leaf) and hasattr(leaf, "__dict__")):
            return leaf
        mapped = copy.copy(leaf)
        vars(mapped).update(map_tensors(function, dict(vars(leaf)), kinds))
        return mapped

    return tree_map_only(object, map_leaf, tree)


def tensors_of(tree: Any, kinds: Any = Tensor) -> list[Any]:
    found = []

    def note(tensor: Any) -> Any:
        found.append(tensor)
        return tensor

    map_tensors(note, tree, kinds)
    return found


def joined(trees: Sequence[Any]) -> Any:
    """Trees of one form as one, with their tensors' rows one after another."""
    parts = zip(*map(tensors_of, trees), strict=True)
    return map_tensors(lambda _: torch.cat(next(parts)), trees[0])


def each_sample(method: Method) -> Method:
    """Marks a task's method in which no sample affects another. One call then serves all the clients."""
    vars(method)["each_sample"] = True
    return method


def for_clients(method: Callable[[Any, Fields], Any], output: Any, batch: Batch) -> Any:
    """A task's method on every client's output and fields. Each result has the clients as its first axis."""
    given = {"output": output, "fields": batch.fields}
    if getattr(method, "each_sample", False):
        flat = map_tensors(lambda rows: rows.flatten(0, 1), given)
        shape = batch.clients, batch.width
        return map_tensors(lambda values: values.unflatten(0, shape), method(*flat.values()))

    def for_one_client(*tensors: Tensor) -> Any:
        remaining = iter(tensors)
        return method(*map_tensors(lambda _: next(remaining), given).values())

    if batch.clients == 1:
        result = for_one_client(*(rows.squeeze(0) for rows in tensors_of(given)))
        return map_tensors(lambda values: values[None], result)
    # vmap refuses a result without tensors, such as no metrics.
    mapped = torch.vmap(lambda *tensors: (for_one_client(*tensors), torch.empty(0)), randomness="different")
    return mapped(*tensors_of(given))[0]


def sample_losses(loss: Tensor | Ratio, real: Tensor | None) -> Tensor:
    """[client, sample] values whose mean over a client's real samples is its loss."""
    if not isinstance(loss, Ratio):
        return loss
    items = loss.items.to(loss.total.dtype)
    if real is None:
        per_sample = items.mean(1, keepdim=True)
    else:
        per_sample = (items * real).sum(1, keepdim=True) / real.sum(1, keepdim=True)
    # A batch may have nothing to predict, and a client that has finished has only filler.
    return loss.total / per_sample.where(per_sample > 0, 1)


def score_columns(scores: Mapping[str, Tensor | Ratio]) -> dict[str, Tensor]:
    """The values that are summed in training. A `Ratio` has two, the second under `NAME/items`."""
    columns = {}
    for name, values in scores.items():
        if isinstance(values, Ratio):
            columns[name] = values.total
            columns[f"{name}/items"] = values.items
        else:
            columns[name] = values
    return columns
