"""Noticing what a script does to its model after the optimizer was made."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fedsim.errors import require
from fedsim.optim.rates import Groups
from fedsim.state.layout import Layout, Slot

_WEIGHTS = ("weights",)
# Loading or initialising a tensor changes nearly all of its values, and by much. Clamping or masking changes
# only some, and normalising it again changes them by little.
_NEARLY_ALL = 0.9
_MUCH = 0.01


class Watch:
    """Compares the model's weights with those that the optimizer last left in it.

    An algorithm takes any change in the weights for the progress of local steps. It would magnify a
    loaded checkpoint by its momentum, or pull it back towards the weights from before.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        slots = layout.slots["weights"]
        self._weights: dict[str, Tensor] = {slot.names[0]: slot.get() for slot in slots}
        self._forms = {name: _form(weight) for name, weight in self._weights.items()}
        # An embedding with `max_norm` rescales its rows in every forward pass.
        rescaled = [module for module in layout.module.modules() if getattr(module, "max_norm", None)]
        ignored = {id(weight) for module in rescaled for weight in module.parameters(recurse=False)}
        shared = [slot for slot in slots if slot.span.start < layout.shared["weights"]]
        self._compared: list[Slot] = [slot for slot in shared if id(slot.get()) not in ignored]
        self._frozen: set[str] | None = None
        """The weights that were frozen at every step of this round."""
        self._seen = layout.empty(1)
        self._present = layout.empty(1)
        self.remember()

    def remember(self) -> None:
        self._layout.read(self._seen, _WEIGHTS)

    def replaced(self, trained: bool) -> bool:
        """Whether weights were loaded or initialised since `remember`. Before training, any change counts."""
        # Only the values can tell: an edit of `weight.data` leaves no other trace.
        seen = self._seen["weights"]
        present = self._layout.read(self._present, _WEIGHTS)["weights"]
        if torch.equal(seen, present):
            return False
        pairs = [(slot.view(seen), slot.view(present)) for slot in self._compared]
        if trained:
            return any(_is_replaced(old, new) for old, new in pairs)
        return any(not torch.equal(old, new) for old, new in pairs)

    def check_structure(self, groups: Groups) -> None:
        """Refuse a model or an optimizer whose weights are no longer those that are averaged."""
        present = dict(self._layout.module.named_parameters(remove_duplicate=False))
        for name, weight in self._weights.items():
            require(
                present.get(name) is weight,
                f"{name} was removed or replaced after the optimizer was made. Make the optimizer afterwards",
            )
            require(
                _form(weight) == self._forms[name],
                f"{name} changed its device, dtype or shape after the optimizer was made. "
                "Call model.to(...) first, and make the optimizer afterwards",
            )
        averaged = {id(weight) for weight in self._weights.values()}
        trained = {id(weight) for group in groups for weight in group["params"] if weight.requires_grad}
        require(
            trained <= averaged,
            "the optimizer trains weights that would never be averaged: they are outside the model, or were "
            "frozen or absent when it was wrapped. Put them in the model, and wrap again",
        )

    def record_step(self) -> None:
        candidates = self._weights if self._frozen is None else self._frozen
        self._frozen = {name for name in candidates if not self._weights[name].requires_grad}

    @contextmanager
    def ending_round(self, has_memory: bool) -> Iterator[None]:
        """Refuse a round's end that moves frozen weights, if the algorithm remembers earlier rounds.

        Without such memory they move only because other ranks train them, as the user intends.
        """
        frozen = sorted(self._frozen or ()) if has_memory else []
        self._frozen = None
        before = {name: self._weights[name].clone() for name in frozen}
        yield
        for name, value in before.items():
            require(
                torch.equal(value, self._weights[name]),
                f"{name} was frozen during training, but the algorithm's momentum or anchor still moves it. "
                "Make a new optimizer after freezing it",
            )


def _form(weight: Tensor) -> tuple[torch.device, torch.dtype, torch.Size]:
    return weight.device, weight.dtype, weight.shape


def _is_replaced(old: Tensor, new: Tensor) -> bool:
    changed = (old != new).float().mean()
    return bool(changed > _NEARLY_ALL and (new - old).norm() > _MUCH * old.norm())
