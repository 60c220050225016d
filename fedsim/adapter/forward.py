"""A module together with the way to call it."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.adapter.devices import Redirect, everything_on
from fedsim.adapter.modes import frozen_modules
from fedsim.adapter.outputs import Head, find_head


class Forward:
    """Calls a module and finds its scores. Until `adapt`, it expects logits and no named device."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.frozen_modules = frozen_modules(module)
        self.heads = {True: Head(), False: Head()}
        """In training mode and in evaluation mode."""
        self._redirects = False

    @property
    def head(self) -> Head:
        return self.heads[self.module.training]

    def set_training(self, training: bool) -> None:
        self.module.train(training)
        for module in self.frozen_modules:
            module.training = False

    def scores(self, inputs: Any) -> Any:
        """The main part of the module's output, as the module gives it."""
        return self.head.select(self._call(inputs))

    def logits(self, inputs: Tensor) -> Tensor:
        """[batch, classes] from the module's own weights."""
        return self.head.logits(self.scores(inputs)[None], len(inputs))[0]

    @torch.enable_grad()
    def adapt(self, inputs: Tensor, classes: int, labels: Sequence[int] | None) -> None:
        """Learn from a pass in each mode how the module must be called. This may change its state."""
        self._redirects = self._needs_redirecting(inputs)
        for training in (False, True):
            self.set_training(training)
            output = self._call(inputs.clone())
            self.heads[training] = find_head(
                self.module, output, len(inputs), classes, labels, self.heads[False]
            )

    def _call(self, inputs: Any) -> Any:
        with everything_on(inputs.device) if self._redirects else nullcontext(), _uncompiled():
            return self.module(inputs)

    @torch.no_grad()
    def _needs_redirecting(self, inputs: Tensor) -> bool:
        """Redirecting slows every torch call down, so only the models that need it get it."""
        redirect = Redirect(inputs.device)
        for training in (False, True):
            self.set_training(training)
            if inputs.is_cpu:
                # Watched, because the model would otherwise start a GPU that this process must not use.
                with redirect, _uncompiled():
                    self.module(inputs.clone())
                continue
            try:
                self._call(inputs.clone())
            except RuntimeError:
                return True
        return redirect.redirected


def _uncompiled() -> AbstractContextManager[Any]:
    """Run what `torch.compile` wraps as it is written: the compiler cannot follow swapped weights."""
    # Nothing is compiled unless the compiler is loaded, and loading it takes seconds.
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
