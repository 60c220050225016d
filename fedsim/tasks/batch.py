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
        return self.fields["x"].shape[0]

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
    # These three are met in every step, where torch's walk would cost more than the work.
    if isinstance(tree, kinds):
        return function(tree)
    if type(tree) is Ratio:
        return Ratio(*(map_tensors(function, part, kinds) for part in tree))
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


class Outputs:
    """Some clients' output and their batch, on which to run a task's methods."""

    def __init__(self, output: Any, batch: Batch) -> None:
        self._output = output
        self._batch = batch
        self._flat: tuple[Any, Fields] | None = None
        """All the samples as one client's, made once for the loss and the metrics."""

    def run(self, method: Callable[[Any, Fields], Any]) -> Any:
        """Each tensor of the result has the clients as its first axis."""
        if hasattr(method, "each_sample"):
            return self._all_at_once(method)
        given = [self._output, self._batch.fields]

        def for_one_client(*tensors: Tensor) -> Any:
            remaining = iter(tensors)
            return method(*(map_tensors(lambda _: next(remaining), tree) for tree in given))

        rows = [tensor for tree in given for tensor in tensors_of(tree)]
        if self._batch.clients == 1:
            result = for_one_client(*(tensor.squeeze(0) for tensor in rows))
            return map_tensors(lambda values: values[None], result)
        # vmap refuses a result without tensors, such as no metrics.
        mapped = torch.vmap(lambda *own: (for_one_client(*own), torch.empty(0)), randomness="different")
        return mapped(*rows)[0]

    def _all_at_once(self, method: Callable[[Any, Fields], Any]) -> Any:
        """Such a method takes a built-in task's scores, and gives one value for each sample."""
        if self._flat is None:
            fields = {name: values.flatten(0, 1) for name, values in self._batch.fields.items()}
            self._flat = self._output.flatten(0, 1), fields
        clients, width = self._batch.fields["x"].shape[:2]
        return map_tensors(lambda values: values.view(clients, width), method(*self._flat))


def for_clients(method: Callable[[Any, Fields], Any], output: Any, batch: Batch) -> Any:
    """A task's method on every client's output and fields."""
    return Outputs(output, batch).run(method)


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
