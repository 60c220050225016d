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
from torch.nn import functional as F

from fedsim.util.tensors import tree_flatten, tree_map_only, tree_unflatten

Rule = Callable[..., Any]
RULES: dict[Rule, Rule] = {}
"""A rule takes the call's own arguments. It may return None to leave the call to `vmap`."""
_AUTOCAST = (F.conv2d, F.linear)
"""Calls of the form (input, weight, bias, ...) that may use a weight's `rounded` copy."""
_IN_PLACE = {"__iadd__", "__isub__", "__imul__", "__itruediv__"}
_OPERATORS = """add radd sub rsub mul rmul truediv rtruediv floordiv mod pow rpow neg abs matmul rmatmul
    and rand or ror xor invert eq ne lt le gt ge getitem bool int float""".split()  # noqa: SIM905
_ALIKE_FOR_ALL = """dtype device layout is_cpu is_cuda is_meta is_nested is_sparse requires_grad
    is_floating_point is_complex""".split()  # noqa: SIM905


def _modes() -> tuple[bool, bool]:
    """Whether gradients and the CPU's autocast are on."""
    return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")


class Pending:
    """A convolution on a CPU that has not run yet, since it is faster joined to a max-pool if one follows.

    `alone` computes the convolution. `pooled` computes it with a 2 x 2 max-pool, and is given the first as
    a way to fall back on.
    """

    def __init__(self, alone: Callable[[], Tensor], pooled: Callable[[Callable[[], Tensor]], Tensor]) -> None:
        self._alone = alone
        self._pooled = pooled
        self._modes = _modes()
        self._value: Tensor | None = None

    @property
    def in_its_modes(self) -> bool:
        """False once the model has entered or left a `no_grad` or `autocast` block."""
        return self._modes == _modes()

    def alone(self) -> Tensor:
        """The convolution's result, computed once, and in the modes in which the model called it."""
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
    """Looks to a model like one client's tensor, and holds [client, ...] `rows` with every client's.

    An in-place call writes to no memory: it computes new rows, which replace the old ones. So a view of the
    tensor misses the change, where in PyTorch it would see it. Writes are therefore counted, and a view
    that has missed one raises an error when it is read. Such a model runs on the plain engine.
    """

    __slots__ = ("__weakref__", "_cast", "_seen", "_value", "_writes", "factors", "owes_relu", "rounded")

    def __init__(self, rows: Tensor | Pending, owes_relu: bool = False, factors: Any = None) -> None:
        self._value = rows
        self._writes = [0]
        """How often the tensor has been changed in place. All of its views share this list."""
        self._seen = 0
        """How many of those changes these rows include."""
        self._cast: tuple[Tensor, Tensor] | None = None
        """The rows that `rows_in` last cast, and its result."""
        self.factors = factors
        """For a trainable weight, the list in which dense layers leave the factors of its gradient."""
        self.rounded: Stacked | None = None
        """For a trainable weight, a copy in bf16 that saves autocast its own cast."""
        self.owes_relu = owes_relu
        """Whether a ReLU has yet to be applied. If a max-pool comes first, it is a quarter of the work."""

    def twin(self) -> "Stacked":
        """An independent tensor of the same value. No copy is needed, since rows are never written to."""
        return Stacked(self.current()._value, self.owes_relu)

    def view_of(self, rows: Tensor) -> "Stacked":
        """Wrap rows that in PyTorch would be a view of this tensor."""
        view = Stacked(rows)
        view._writes = self._writes
        view._seen = self._seen
        return view

    def written(self) -> "Stacked":
        """Count an in-place change, which leaves this tensor's views out of date."""
        if self.factors is not None:
            raise NotImplementedError("its forward pass changes a weight in place")
        self.current()
        self._seen += 1
        self._writes[0] = self._seen
        return self

    @property
    def was_written(self) -> bool:
        """Whether it has been changed in place, by itself or through a view."""
        return self._writes[0] > 0

    def current(self) -> "Stacked":
        """This tensor, unless it has missed a change that was made through another view."""
        if self._seen != self._writes[0]:
            raise NotImplementedError("it changes a tensor in place through a view, and then reads it")
        return self

    def __setitem__(self, index: Any, value: Any) -> None:
        # `x[index] += y` changes a view and then stores it here, so that change is not missed.
        if isinstance(value, Stacked) and value._writes is self._writes and value._seen == self._seen + 1:
            self._seen += 1
        call(Tensor.__setitem__, self, index, value)

    @property
    def pending(self) -> Pending | None:
        """The convolution that has yet to give this value, if a max-pool may still be joined to it."""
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
                self._value = self.raw.relu()
            self.owes_relu = False
        return self.raw

    def rows_in(self, dtype: torch.dtype) -> Tensor:
        """The rows in this dtype. Layers that read one input, as attention's do, share one cast."""
        rows = self.rows
        if rows.dtype == dtype or not torch.is_grad_enabled():
            return rows.to(dtype)
        if self._cast is None or self._cast[0] is not rows or self._cast[1].dtype != dtype:
            self._cast = rows, rows.to(dtype)
        return self._cast[1]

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
        if name in _ALIKE_FOR_ALL:
            return getattr(self.raw, name)
        member = getattr(Tensor, name)
        if callable(member):
            return partial(call, member, self)
        return call(lambda tensor: getattr(tensor, name), self)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call(function, *args, **(kwargs or {}))


class Counter(Stacked):
    """A buffer of whole numbers that puts off additions until it is read.

    Most, like BatchNorm's count of batches, are never read. The engine then adds to all of them at once.
    """

    __slots__ = ("owed",)

    def __init__(self, rows: Tensor) -> None:
        super().__init__(rows)
        self.owed = 0
        """What has yet to be added."""

    def only_counts_on(self, rows: Tensor) -> bool:
        """Whether its value is what lies in these rows, plus what is owed."""
        super().current()
        return isinstance(self._value, Tensor) and is_same_view(self._value, rows)

    def count(self, amount: int) -> "Counter":
        """`self += amount`."""
        owed = self.owed + amount
        self.owed = 0
        self.written()
        self.owed = owed
        return self

    def current(self) -> Stacked:
        if self.owed:
            amount = self.owed
            self.owed = 0
            self._value = self.raw + amount
        return super().current()


Operand = Stacked | Tensor


def rule(*functions: Rule) -> Callable[[Rule], Rule]:
    """A decorator that makes a function the rule for these torch functions."""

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
    """The inverse of `grouped`, as a view."""
    return images.unflatten(1, (clients, -1)).transpose(0, 1)


def rows_of(value: Operand, clients: int) -> Tensor:
    """[client, ...] rows, also of an ordinary tensor that all clients share, such as a frozen weight."""
    return value.rows if isinstance(value, Stacked) else value.expand(clients, *value.shape)


def shared(value: Operand) -> Tensor | None:
    """The one value that all clients have, or None if each has its own.

    That is an ordinary tensor, such as a frozen weight, or one row that was expanded and needs no gradient.
    """
    if not isinstance(value, Stacked):
        return value
    rows = value.raw
    is_expanded = len(rows) > 1 and rows.stride(0) == 0
    return value.rows[0] if is_expanded and not rows.requires_grad else None


def aligned(value: Operand, ndim: int) -> Tensor:
    """A value that broadcasts against [client, ...] rows as it would against one client's `ndim` axes."""
    if not isinstance(value, Stacked):
        return value
    rows = value.rows
    missing = ndim + 1 - rows.ndim
    return rows[(slice(None), *[None] * missing)] if missing else rows


def clients_of(*values: Any) -> int:
    """At least one of the values must be `Stacked`."""
    return next(len(value.raw) for value in values if isinstance(value, Stacked))


def product_dtype(value: Operand) -> torch.dtype:
    """What autocast would make of this operand of a matrix product."""
    device = value.device.type
    if torch.is_autocast_enabled(device) and value.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return value.dtype


def shares_memory(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage() is other.untyped_storage()


def is_same_view(one: Tensor, other: Tensor) -> bool:
    places = [(view.storage_offset(), view.shape, view.stride()) for view in (one, other)]
    return shares_memory(one, other) and places[0] == places[1]


def is_batch(value: Operand, ndim: int) -> bool:
    """Whether each client has a value of its own, with so many dimensions."""
    return isinstance(value, Stacked) and value.ndim == ndim


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a torch function for every client: by its rule if it has one, and otherwise through `vmap`."""
    if function in _AUTOCAST and len(args) >= 2:
        args = _autocast(*args)
    rule = RULES.get(function)
    result = rule(*args, **kwargs) if rule else None
    return _mapped(function, args, kwargs) if result is None else result


def _autocast(input: Operand, weight: Operand, *others: Any) -> tuple[Any, ...]:
    """A layer's arguments as autocast would make them, if its weight has been rounded ahead."""
    if not isinstance(input, Stacked) or not isinstance(weight, Stacked) or weight.rounded is None:
        return input, weight, *others
    device = weight.device.type
    if not torch.is_autocast_enabled(device) or torch.get_autocast_dtype(device) != weight.rounded.dtype:
        return input, weight, *others
    if input.dtype != weight.rounded.dtype:
        input = Stacked(input.rows.to(weight.rounded.dtype))
    return input, weight.rounded, *map(_rounded, others)


def _rounded(value: Any) -> Any:
    return value.rounded if isinstance(value, Stacked) and value.rounded is not None else value


def _mapped(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a call through `vmap`. An in-place one works on a copy, which then replaces its first argument."""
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
        for place in places:
            if shares_memory(leaves[place].raw, result):
                return leaves[place].view_of(result)
        return Stacked(result)

    return tree_map_only(Tensor, wrap, rows)


def _operator(name: str) -> Callable[..., Any]:
    function = getattr(Tensor, name)
    return lambda *args: call(function, *args)


for _name in [*_IN_PLACE, *(f"__{operator}__" for operator in _OPERATORS)]:
    setattr(Stacked, _name, _operator(_name))
