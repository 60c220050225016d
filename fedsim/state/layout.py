"""Where each of a model's changing tensors lies in a client's flat rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.adapter.forward import Forward
from fedsim.adapter.frozen import base_names, round_to_bf16
from fedsim.adapter.hidden_state import usual_kind
from fedsim.adapter.snapshot import Place
from fedsim.algorithm import Algorithm
from fedsim.errors import require
from fedsim.needs import Needs
from fedsim.util.tensors import Rows

Views = dict[str, list[Tensor]]
"""For each kind, a [client, ...] view for each of its slots."""
KINDS = ("weights", "buffers", "counters")
"""Trainable weights, other floating-point values, and whole numbers. All else in a model is constant."""
STATISTICS = KINDS[1:]


def add_flat_(rows: Iterable[Tensor], changes: Tensor) -> None:
    """Add consecutive pieces of the flat `changes` to these single rows. Counters stay whole numbers."""
    start = 0
    for row in rows:
        change = changes[start : start + row.numel()]
        start += row.numel()
        row += change if row.is_floating_point() else change.round().long()


@dataclass(frozen=True)
class Slot:
    """One tensor of a model, or one Python number, and its columns in the rows."""

    names: list[str]
    """Its keys in the model's `state_dict`; a tied weight has several."""
    homes: list[tuple[Any, Any]]
    shape: torch.Size
    span: slice
    dtype: torch.dtype | None
    """The model's own, which may be narrower than the rows'. None for a Python number."""

    def view(self, rows: Tensor) -> Tensor:
        """[n, *shape]. Convolution kernels lie channels-last, as the fast kernels want them."""
        flat = rows[:, self.span]
        if len(self.shape) != 4:
            return flat.view(len(rows), *self.shape)
        out, into, height, width = self.shape
        return flat.view(len(rows), out, height, width, into).permute(0, 1, 4, 2, 3)

    def entries(self, rows: Tensor) -> Rows:
        """A copy of the first row's value on the CPU, under each of its names."""
        value = self.view(rows)[0].to("cpu", self.dtype, copy=True, memory_format=torch.contiguous_format)
        return dict.fromkeys(self.names, value)

    def get(self) -> Any:
        """What the model holds here now."""
        holder, key = self.homes[0]
        return holder[key]

    def put(self, value: object) -> None:
        for holder, key in self.homes:
            holder[key] = value


class Layout:
    """A model, and the slot of each value that changes in it.

    Within each kind, the values that clients share come first and their personal ones last.
    """

    def __init__(
        self,
        model: nn.Module | Forward,
        personal: Callable[[nn.Module], bool],
        carried: Iterable[Place] = (),
        require_unchanged: Callable[[], None] = lambda: None,
    ) -> None:
        """`carried` is what the model changes beside its weights and its usual buffers."""
        self.forward = model if isinstance(model, Forward) else Forward(model)
        self.module = model = self.forward.module
        self.frozen_modules = self.forward.frozen_modules
        """The modules that stay in evaluation mode while the others train."""
        self.require_unchanged = require_unchanged
        """Raises if the model has changed something that has no slot."""
        own = {inner for outer in model.modules() if personal(outer) for inner in outer.modules()}
        tied: dict[object, list[tuple[Place, str]]] = {}
        for place, kind in [*_usual(model), *map(_with_kind, carried)]:
            identity = id(place.get()) if isinstance(place.get(), Tensor) else place.name
            tied.setdefault(identity, []).append((place, kind))
        self.slots: dict[str, list[Slot]] = {kind: [] for kind in KINDS}
        self.size, self.shared = dict.fromkeys(KINDS, 0), dict.fromkeys(KINDS, 0)
        for found in sorted(tied.values(), key=lambda found: found[-1][0].module in own):
            place, kind = found[-1]
            value = torch.as_tensor(place.get())
            span = slice(self.size[kind], self.size[kind] + value.numel())
            names = [home.name for home, _ in found]
            homes = [(home.holder, home.key) for home, _ in found]
            dtype = value.dtype if isinstance(place.get(), Tensor) else None
            self.slots[kind].append(Slot(names, homes, value.shape, span, dtype))
            self.size[kind] = span.stop
            if place.module not in own:
                self.shared[kind] = span.stop
        first = self.slots["weights"][0].get()
        self.device: torch.device = first.device
        self.dtype: torch.dtype = torch.promote_types(first.dtype, torch.float32)
        tracked = {name for slots in self.slots.values() for slot in slots for name in slot.names}
        base = base_names(model)
        saved = {name: value for name, value in model.state_dict().items() if name not in base}
        self._constants = {name: None if name in tracked else value for name, value in saved.items()}

    @property
    def has_personal(self) -> bool:
        return self.size != self.shared

    def set_training(self, training: bool) -> None:
        """Put the model in training or evaluation mode. Use this in place of `model.train()`."""
        self.forward.set_training(training)

    def empty(self, count: int) -> Rows:
        dtypes = dict(zip(KINDS, (self.dtype, self.dtype, torch.int64), strict=True))
        return {k: torch.zeros(count, self.size[k], dtype=dtypes[k], device=self.device) for k in KINDS}

    @torch.no_grad()
    def read(self, rows: Rows | None = None, kinds: tuple[str, ...] = KINDS) -> Rows:
        """The model's own tensors as one row."""
        rows = rows or self.empty(1)
        for kind in kinds:
            for slot in self.slots[kind]:
                slot.view(rows[kind]).copy_(torch.as_tensor(slot.get()))
        return rows

    @torch.no_grad()
    def write(self, rows: Rows, kinds: tuple[str, ...] = KINDS) -> None:
        for kind in kinds:
            for slot in self.slots[kind]:
                slot.get().copy_(slot.view(rows[kind])[0])

    def drop_own_weights(self, rows: Rows) -> None:
        """Free the module's copy of the weights. Outside an engine's scope it then shows this row's."""
        for slot in self.slots["weights"]:
            slot.get().data = slot.view(rows["weights"])[0].data

    def round_frozen_weights(self) -> None:
        """Hold frozen matrices in bf16 only, for a run that computes in it. `state_dict` stays exact."""
        self._constants = {key: v.cpu() if isinstance(v, Tensor) else v for key, v in self._constants.items()}
        round_to_bf16(self.module, changing={slot.get() for slot in self.slots["buffers"]})

    def views(self, rows: Mapping[str, Tensor]) -> Views:
        return {kind: [slot.view(rows[kind]) for slot in self.slots[kind]] for kind in KINDS}

    def shared_vectors(self, model: Rows) -> tuple[Tensor, Tensor]:
        """Views of one model's [P] shared weights and [S] shared statistics, as hooks see them."""
        return model["weights"][0, : self.shared["weights"]], model["buffers"][0, : self.shared["buffers"]]

    def parts(self, rows: Mapping[str, Tensor]) -> Rows:
        """Views of the shared columns under each kind's name, and of the personal ones under `own/kind`.

        Empty ones are left out, but for the shared weights.
        """
        shared = {kind: rows[kind][:, : self.shared[kind]] for kind in KINDS}
        own = {f"own/{kind}": rows[kind][:, self.shared[kind] :] for kind in KINDS}
        return {key: part for key, part in (shared | own).items() if part.shape[1] or key == "weights"}

    def state_dict(self, rows: Rows) -> dict[str, Any]:
        """The first row as a plain `state_dict` on the CPU. It leaves out the base of an adapter."""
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
        return {name: value for name, value in state.items() if name in self._constants}


def personal_in(model: nn.Module, algorithm: Algorithm) -> Callable[[nn.Module], bool]:
    """Tells whether the algorithm keeps one of this model's modules on each client."""
    if "personal_layers" not in Needs.of(algorithm).hooks:
        return algorithm.personal
    chosen = algorithm.personal_layers(model)
    layers = [chosen] if isinstance(chosen, nn.Module) else chosen
    layers = list(layers) if isinstance(layers, Iterable) else [layers]
    modules = list(model.modules())
    # A slice of a Sequential is a new container for the model's own layers.
    inner = {each for layer in layers if isinstance(layer, nn.Module) for each in layer.modules()}
    require(
        all(isinstance(layer, nn.Module) and not {*layer.modules()}.isdisjoint(modules) for layer in layers),
        f"{type(algorithm).__name__}.personal_layers must return a list of the model's own modules",
    )
    return inner.__contains__


def _usual(model: nn.Module) -> Iterator[tuple[Place, str]]:
    for path, module in model.named_modules(remove_duplicate=False):
        for holder in (module._parameters, module._buffers):
            # A TorchScript module's holders are no dicts, and cannot be iterated.
            for key in holder.keys():  # noqa: SIM118
                kind = usual_kind(module, holder, key)
                if kind is not None:
                    yield Place(f"{path}.{key}" if path else key, holder, key, module), kind


def _with_kind(place: Place) -> tuple[Place, str]:
    return place, "buffers" if torch.as_tensor(place.get()).is_floating_point() else "counters"
