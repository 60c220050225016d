"""A module together with the way to call it."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.adapter.devices import Redirect, everything_on
from fedsim.adapter.modes import frozen_modules
from fedsim.adapter.outputs import Head, find_head
from fedsim.tasks.batch import Batch, for_clients, map_tensors, sample_losses, tensors_of
from fedsim.tasks.built_in import BuiltIn
from fedsim.tasks.classification import Classification
from fedsim.tasks.contract import checked_scores
from fedsim.tasks.task import Fields, Task
from fedsim.util.tensors import cloned

_MOST_COMPARED = 2**14
"""Of one sample's scores. A large vocabulary has too many to keep several copies of."""


class Forward:
    """Calls a module as its task says. Until `adapt`, it expects logits and no named device."""

    def __init__(self, module: nn.Module, task: Task | None = None) -> None:
        self.module = module
        self.task = task or Classification()
        self.score_names: tuple[str, ...] = ("loss", "acc")
        """What a training step adds up; see `score_columns`."""
        self.output_bytes = 0
        """Of one sample."""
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

    def predict(self, fields: Fields) -> Any:
        """The part of the module's output that the task reads, as the module gives it."""
        return self.head.select(self._call(fields))

    def finish(self, rows: Any, batch: Batch) -> Any:
        """Each client's part of what `predict` gave, in the form that the task's other methods get."""
        return self.head.logits(rows, batch.width) if isinstance(self.task, BuiltIn) else rows

    def output(self, fields: Fields) -> Any:
        """From the module's own weights, as the one client of a batch."""
        rows = map_tensors(lambda part: part[None], self.predict(cloned(fields)))
        return self.finish(rows, Batch.of(fields))

    def logits(self, fields: Fields) -> Tensor:
        """`compared`, from the module's own weights."""
        return self.compared(self.output(fields), Batch.of(fields))[0]

    def compared(self, output: Any, batch: Batch) -> Tensor:
        """[client, sample, value] what checks compare of an output: the scores, or else the losses."""
        if not isinstance(self.task, BuiltIn):
            loss = for_clients(self.task.loss, output, batch)
            return sample_losses(loss, batch.real)[..., None]
        scores = output.flatten(2)
        return scores[..., :: 1 + scores.shape[2] // _MOST_COMPARED].clone()

    @torch.enable_grad()
    def adapt(self, fields: Fields) -> None:
        """Learn from a pass in each mode how the module must be called. This may change its state."""
        self._redirects = self._needs_redirecting(fields)
        for training in (False, True):
            self.set_training(training)
            if isinstance(self.task, BuiltIn):
                output = self._call(cloned(fields))
                wanted = self.task.wanted(fields)
                self.heads[training] = find_head(
                    self.module, output, len(fields["x"]), wanted, self.heads[False]
                )
        own = map_tensors(lambda rows: rows[0], self.output(fields))
        self.output_bytes = sum(part.nbytes for part in tensors_of(own)) // len(fields["x"])
        self.score_names = checked_scores(self.task, own, fields)

    def _call(self, fields: Fields) -> Any:
        with everything_on(fields["x"].device) if self._redirects else nullcontext(), _uncompiled():
            return self.task.predict(self.module, fields)

    @torch.no_grad()
    def _needs_redirecting(self, fields: Fields) -> bool:
        """Redirecting slows every torch call down, so only the models that need it get it."""
        redirect = Redirect(fields["x"].device)
        for training in (False, True):
            self.set_training(training)
            if fields["x"].is_cpu:
                # Watched, because the model would otherwise start a GPU that this process must not use.
                with redirect, _uncompiled():
                    self.task.predict(self.module, cloned(fields))
                continue
            try:
                self._call(cloned(fields))
            except RuntimeError:
                return True
        return redirect.redirected


def _uncompiled() -> AbstractContextManager[Any]:
    """Run what `torch.compile` wraps as it is written: the compiler cannot follow swapped weights."""
    # Nothing is compiled unless the compiler is loaded, and loading it takes seconds.
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
