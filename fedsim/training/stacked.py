"""A stand-in for a tensor that holds one value for each of several clients.

A model's own `forward` runs on these unchanged. Each torch call that it makes goes to a rule in
`RULES`, which serves all the clients with one kernel, or else through `torch.vmap`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

RULES: dict[Callable[..., Any], Callable[..., Any]] = {}
"""A rule takes the call's own arguments. It may return None to leave the call to `vmap`."""
_IN_PLACE = {"__iadd__", "__isub__", "__imul__", "__itruediv__", "__setitem__"}
_OPERATORS = """add radd sub rsub mul rmul truediv rtruediv floordiv mod pow rpow neg abs matmul rmatmul
    and or invert eq ne lt le gt ge getitem bool int float""".split()  # noqa: SIM905


class Stacked:
    """Its shape is one client's. In-place calls replace its rows, so they never reach another's."""

    __slots__ = ("__weakref__", "owes_relu", "raw")

    def __init__(self, rows: Tensor, owes_relu: bool = False) -> None:
        self.raw = rows
        self.owes_relu = owes_relu
        """A ReLU is put off until the value is needed: after a max-pool it is a quarter of the work."""

    @property
    def rows(self) -> Tensor:
        """[clients, *shape], in any memory order."""
        if self.owes_relu:
            self.raw, self.owes_relu = self.raw.relu(), False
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


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    rule = RULES.get(function)
    result = rule(*args, **kwargs) if rule else None
    return _mapped(function, args, kwargs) if result is None else result


def _mapped(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    in_place = name in _IN_PLACE or (name.endswith("_") and name[-2:] != "__") or kwargs.get("inplace")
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
    return tree_map_only(Tensor, Stacked, rows)


def _operator(name: str) -> Callable[..., Any]:
    function = getattr(Tensor, name)
    return lambda *args: call(function, *args)


for _name in [*_IN_PLACE, *(f"__{operator}__" for operator in _OPERATORS)]:
    setattr(Stacked, _name, _operator(_name))
