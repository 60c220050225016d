"""Where each of a model's changing tensors lies in a client's flat rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fedsim.training.modes import frozen_modules, set_training

Rows = dict[str, Tensor]
KINDS = ("weights", "buffers", "counters")
"""Trainable weights, floating-point buffers and integer buffers. All else in a model is constant."""
STATISTICS = KINDS[1:]


def cloned(rows: Mapping[str, Tensor]) -> Rows:
    return {key: row.clone() for key, row in rows.items()}


def shapes_of(tree: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tuple(tensor.shape), tree)


def shift(rows: Iterable[Tensor], changes: Tensor) -> None:
    """Add consecutive pieces of the flat `changes` to these single rows. Counters stay whole numbers."""
    start = 0
    for row in rows:
        change = changes[start : (start := start + row.numel())]
        row += change if row.is_floating_point() else change.round().long()


@dataclass(frozen=True)
class Slot:
    names: list[str]
    """Its keys in the model's `state_dict`; a tied weight has several."""
    homes: list[tuple[dict[str, Any], str]]
    shape: torch.Size
    span: slice

    def view(self, rows: Tensor) -> Tensor:
        """[n, *shape]. Convolution kernels lie channels-last, as the fast kernels want them."""
        flat = rows[:, self.span]
        if len(self.shape) != 4:
            return flat.view(len(rows), *self.shape)
        out, into, height, width = self.shape
        return flat.view(len(rows), out, height, width, into).permute(0, 1, 4, 2, 3)

    def entries(self, rows: Tensor) -> Rows:
        """A copy of the first row's value on the CPU, under each of its names."""
        value = self.view(rows)[0].to("cpu", copy=True, memory_format=torch.contiguous_format)
        return dict.fromkeys(self.names, value)

    def get(self) -> Any:
        """What the model holds here now."""
        holder, key = self.homes[0]
        return holder[key]

    def put(self, value: object) -> None:
        for holder, key in self.homes:
            holder[key] = value


class Layout:
    """Within each kind, the tensors that clients share come first and their personal ones last."""

    def __init__(self, model: nn.Module, personal: Callable[[nn.Module], bool]) -> None:
        self.model = model
        self.frozen_modules = frozen_modules(model)
        """The modules that stay in evaluation mode while the others train."""
        found: dict[int, list[tuple[str, dict[str, Any], str]]] = {}
        own = {id(inner) for outer in model.modules() if personal(outer) for inner in outer.modules()}
        order: dict[int, tuple[str, bool]] = {}
        for name, module, holder, key, kind in _changing(model):
            found.setdefault(id(holder[key]), []).append((name, holder, key))
            order[id(holder[key])] = kind, id(module) in own
        self.slots: dict[str, list[Slot]] = {kind: [] for kind in KINDS}
        self.size, self.shared = dict.fromkeys(KINDS, 0), dict.fromkeys(KINDS, 0)
        for identity, (kind, is_own) in sorted(order.items(), key=lambda item: item[1][1]):
            homes = [(holder, key) for _, holder, key in found[identity]]
            tensor = homes[0][0][homes[0][1]]
            span = slice(self.size[kind], self.size[kind] + tensor.numel())
            self.slots[kind].append(Slot([name for name, _, _ in found[identity]], homes, tensor.shape, span))
            self.size[kind] = span.stop
            self.shared[kind] += 0 if is_own else tensor.numel()
        first = self.slots["weights"][0].get()
        self.device: torch.device = first.device
        self.dtype: torch.dtype = torch.promote_types(first.dtype, torch.float32)
        tracked = {name for slots in self.slots.values() for slot in slots for name in slot.names}
        self._constants = {k: None if k in tracked else v for k, v in model.state_dict().items()}

    @property
    def has_personal(self) -> bool:
        return self.size != self.shared

    def set_training(self, training: bool) -> None:
        """Put the model in training or evaluation mode. Use this in place of `model.train()`."""
        set_training(self.model, self.frozen_modules, training)

    def empty(self, count: int) -> Rows:
        dtypes = dict(zip(KINDS, (self.dtype, self.dtype, torch.int64), strict=True))
        return {k: torch.zeros(count, self.size[k], dtype=dtypes[k], device=self.device) for k in KINDS}

    @torch.no_grad()
    def read(self, rows: Rows | None = None, kinds: tuple[str, ...] = KINDS) -> Rows:
        """The model's own tensors as one row."""
        rows = rows or self.empty(1)
        for kind in kinds:
            for slot in self.slots[kind]:
                slot.view(rows[kind]).copy_(slot.get())
        return rows

    @torch.no_grad()
    def write(self, rows: Rows, kinds: tuple[str, ...] = KINDS) -> None:
        for kind in kinds:
            for slot in self.slots[kind]:
                slot.get().copy_(slot.view(rows[kind])[0])

    def views(self, rows: Mapping[str, Tensor]) -> dict[str, list[Tensor]]:
        return {kind: [slot.view(rows[kind]) for slot in self.slots[kind]] for kind in KINDS}

    def parts(self, rows: Mapping[str, Tensor]) -> Rows:
        """Views of the shared columns under each kind's name, and of the personal ones under `own/kind`."""
        shared = {kind: rows[kind][:, : self.shared[kind]] for kind in KINDS}
        own = {f"own/{kind}": rows[kind][:, self.shared[kind] :] for kind in KINDS}
        return {key: part for key, part in (shared | own).items() if part.shape[1]}

    def state_dict(self, rows: Rows) -> dict[str, Any]:
        """The first row as a plain `state_dict` on the CPU."""
        state = {key: v.cpu() if isinstance(v, Tensor) else v for key, v in self._constants.items()}
        for kind in KINDS:
            for slot in self.slots[kind]:
                state |= {name: value for name, value in slot.entries(rows[kind]).items() if name in state}
        return state

    def personal_state(self, own: Rows) -> Rows:
        """One client's `own/kind` vectors as the personal entries of a `state_dict`."""
        state: Rows = {}
        for kind, start in self.shared.items():
            for slot in self.slots[kind]:
                if slot.span.start >= start:
                    moved = replace(slot, span=slice(slot.span.start - start, slot.span.stop - start))
                    state |= moved.entries(own[f"own/{kind}"][None])
        return state


def _changing(model: nn.Module) -> Iterator[tuple[str, nn.Module, dict[str, Any], str, str]]:
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        for key, weight in module._parameters.items():
            if weight is not None and weight.requires_grad:
                yield prefix + key, module, module._parameters, key, "weights"
        for key, buffer in module._buffers.items():
            # Masks hold booleans or infinities, and have no mean.
            if buffer is None or key in module._non_persistent_buffers_set or buffer.dtype == torch.bool:
                continue
            if buffer.dtype == torch.int64:
                yield prefix + key, module, module._buffers, key, "counters"
            elif buffer.is_floating_point() and buffer.isfinite().all():
                yield prefix + key, module, module._buffers, key, "buffers"
