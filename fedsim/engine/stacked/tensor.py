"""A stand-in for a tensor that holds one value for each of several clients.

A model's own `forward` runs on these unchanged. Each torch call that it makes goes to a rule in
`RULES`, which serves all the clients with one kernel, or else through `torch.vmap`.

Images lie in memory as [batch, height, width, client, channel]. That is one channels-last batch in
which each client is a group of channels, so convolution, pooling and normalisation take one call each.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedsim.util.tensors import tree_flatten, tree_map_only, tree_unflatten

Rule = Callable[..., Any]
RULES: dict[Rule, Rule] = {}
"""A rule takes the call's own arguments. It may return None to leave the call to `vmap`."""
_IN_PLACE = {"__iadd__", "__isub__", "__imul__", "__itruediv__"}
_OPERATORS = """add radd sub rsub mul rmul truediv rtruediv floordiv mod pow rpow neg abs matmul rmatmul
    and or invert eq ne lt le gt ge getitem bool int float""".split()  # noqa: SIM905


def _modes() -> tuple[bool, bool]:
    return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")


class Pending:
    """A convolution that is put off, because it is faster together with a 2 x 2 max-pool if one follows."""

    def __init__(self, alone: Callable[[], Tensor], pooled: Callable[[Callable[[], Tensor]], Tensor]) -> None:
        self._alone, self._pooled, self._modes = alone, pooled, _modes()
        self._value: Tensor | None = None

    @property
    def in_its_modes(self) -> bool:
        """False once the model has entered or left a `no_grad` or `autocast` block."""
        return self._modes == _modes()

    def alone(self) -> Tensor:
        if self._value is None and self.in_its_modes:
            self._value = self._alone()
        elif self._value is None:
            grad, autocast = self._modes
            with torch.set_grad_enabled(grad), torch.autocast("cpu", enabled=autocast, cache_enabled=False):
                self._value = self._alone()
        return self._value

    def pooled(self) -> Tensor:
        return self._pooled(self.alone)


class Stacked:
    """Its shape is one client's. In-place calls replace its rows, so they never reach another's.

    A view of it would have changed too, so from then on that view refuses to be read.
    """

    __slots__ = ("__weakref__", "_seen", "_value", "_writes", "factors", "owes_relu")

    def __init__(self, rows: Tensor | Pending, owes_relu: bool = False, factors: Any = None) -> None:
        self._value = rows
        # All views of one tensor count their writes in one list.
        self._writes, self._seen = [0], 0
        self.factors = factors
        """Of a trainable weight: where dense layers leave its gradient, not yet multiplied out."""
        self.owes_relu = owes_relu
        """A ReLU is put off until the value is needed: after a max-pool it is a quarter of the work."""

    def twin(self) -> "Stacked":
        return Stacked(self.current()._value, self.owes_relu)

    def view_of(self, rows: Tensor) -> "Stacked":
        """These rows, as what in plain PyTorch shares this tensor's memory."""
        view = Stacked(rows)
        view._writes, view._seen = self._writes, self._seen
        return view

    def written(self) -> "Stacked":
        """Every in-place call must say so here."""
        if self.factors is not None:
            raise NotImplementedError("its forward pass changes a weight in place")
        self._writes[0] = self._seen = self.current()._seen + 1
        return self

    def current(self) -> "Stacked":
        if self._seen != self._writes[0]:
            raise NotImplementedError("it changes a tensor in place through a view, and then reads it")
        return self

    def __setitem__(self, index: Any, value: Any) -> None:
        # `x[index] += y` changes a view, and then stores it.
        if isinstance(value, Stacked) and value._writes is self._writes and value._seen == self._seen + 1:
            self._seen += 1
        call(Tensor.__setitem__, self, index, value)

    @property
    def pending(self) -> Pending | None:
        """Only in the modes that it was put off in, which whatever is joined to it would take."""
        value = self._value
        return value if isinstance(value, Pending) and value.in_its_modes else None

    @property
    def raw(self) -> Tensor:
        """The rows before any ReLU that is owed."""
        value = self.current()._value
        if isinstance(value, Pending):
            value = self._value = value.alone()
        return value

    @raw.setter
    def raw(self, rows: Tensor) -> None:
        self.written()._value = rows

    @property
    def rows(self) -> Tensor:
        """[clients, *shape], in any memory order."""
        if self.owes_relu:
            with torch.enable_grad():
                self._value, self.owes_relu = self.raw.relu(), False
        return self.raw

    @property
    def shape(self) -> torch.Size:
        return self.raw.shape[1:]

    @property
    def ndim(self) -> int:
        return self.raw.ndim - 1

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return self.shape.numel()

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "device", "is_cuda", "is_nested", "requires_grad", "is_floating_point"):
            return getattr(self.raw, name)
        member = getattr(Tensor, name)
        return partial(call, member, self) if callable(member) else call(lambda t: getattr(t, name), self)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call(function, *args, **(kwargs or {}))


Operand = Stacked | Tensor


def rule(*functions: Rule) -> Callable[[Rule], Rule]:
    def register(serve: Rule) -> Rule:
        RULES.update(dict.fromkeys(functions, serve))
        return serve

    return register


def grouped(rows: Tensor) -> Tensor:
    """[client, batch, channel, ...] as [batch, client * channel, ...]."""
    if rows.ndim != 5:
        return rows.transpose(0, 1).flatten(1, 2)
    return rows.permute(1, 3, 4, 0, 2).flatten(3).contiguous().permute(0, 3, 1, 2)


def ungrouped(images: Tensor, clients: int) -> Tensor:
    return images.unflatten(1, (clients, -1)).transpose(0, 1)


def rows_of(value: Operand, clients: int) -> Tensor:
    """A frozen weight is one tensor for all clients."""
    return value.rows if isinstance(value, Stacked) else value.expand(clients, *value.shape)


def shares_memory(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage() is other.untyped_storage()


def is_batch(value: Operand, ndim: int) -> bool:
    return isinstance(value, Stacked) and value.ndim == ndim


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    rule = RULES.get(function)
    result = rule(*args, **kwargs) if rule else None
    return _mapped(function, args, kwargs) if result is None else result


def _mapped(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    underscored = name.endswith("_") and name[-2:] != "__"
    in_place = underscored or name in _IN_PLACE or name == "__setitem__" or kwargs.get("inplace")
    leaves, structure = tree_flatten((args, kwargs))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Stacked)]
    if in_place and not isinstance(args[0], Stacked):
        raise NotImplementedError(f"{name} writes each client's values into a tensor that they share")

    def for_one_client(*values: Tensor) -> Any:
        filled = dict(enumerate(leaves)) | dict(zip(places, values, strict=True))
        if in_place:
            filled[0] = filled[0].clone()
        one_args, one_kwargs = tree_unflatten(list(filled.values()), structure)
        result = function(*one_args, **one_kwargs)
        return filled[0] if in_place else result

    rows = torch.vmap(for_one_client, randomness="different")(*(leaves[place].rows for place in places))
    if in_place:
        args[0].raw = rows
        return args[0]

    def wrap(result: Tensor) -> Stacked:
        source = next((leaves[place] for place in places if shares_memory(leaves[place].raw, result)), None)
        return Stacked(result) if source is None else source.view_of(result)

    return tree_map_only(Tensor, wrap, rows)


def _operator(name: str) -> Callable[..., Any]:
    function = getattr(Tensor, name)
    return lambda *args: call(function, *args)


for _name in [*_IN_PLACE, *(f"__{operator}__" for operator in _OPERATORS)]:
    setattr(Stacked, _name, _operator(_name))
