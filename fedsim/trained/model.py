"""A trained model together with its run's preprocessing."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.adapter.forward import Forward
from fedsim.errors import require
from fedsim.tasks.batch import map_tensors, take
from fedsim.tasks.built_in import BuiltIn
from fedsim.tasks.task import Fields
from fedsim.trained.inputs import Inputs

_MOST_AT_ONCE = 128
_OUTPUT_BYTES = 2**27
"""Of one batch. Over a large vocabulary, the scores dwarf all else."""


class TrainedModel(nn.Module):
    """A run's model, which takes samples as they were before the run prepared them.

    | Trained on | Takes a batch of |
    |---|---|
    | Images | uint8 from 0 to 255 or floats from 0 to 1, channels first or last; Pillow images; paths |
    | A table | Rows of a DataFrame with the original columns |
    | Text | Strings, or a DataFrame with their column |
    | Arrays | Rows of an array or a tensor |

    It gives a logit for each of `classes`, or of the tokens; for regression, values in the data's own units;
    and under a task of your own, what that task's `predict` gives.
    """

    def __init__(self, forward: Forward, preprocessing: Mapping[str, Any]) -> None:
        super().__init__()
        self.module = forward.module
        """The model itself, which takes what `prepare` gives."""
        self.preprocessing = preprocessing
        """What the run's preprocessing.json holds."""
        self._forward = forward
        self._inputs = Inputs(preprocessing)

    @property
    def classes(self) -> list[Any]:
        """What each logit stands for: a name, or a number where the labels were numbers."""
        names = self.preprocessing.get("classes", [])
        are_numbers = all(name.removeprefix("-").isdecimal() for name in names)
        return [int(name) for name in names] if are_numbers else names

    @property
    def batch_size(self) -> int:
        """How many samples `predict` takes at a time."""
        return int(np.clip(_OUTPUT_BYTES // max(1, self._forward.output_bytes), 1, _MOST_AT_ONCE))

    def prepare(self, samples: Any, **fields: Any) -> Fields:
        """The tensors that `module` takes: "x", and any further fields, such as an attention mask."""
        return self._on_device(self._inputs.prepare(samples, fields))

    def forward(self, samples: Any, **fields: Any) -> Any:
        return self._in_units(self.output(self.prepare(samples, **fields)))

    @torch.no_grad()
    def predict(self, samples: Any, **fields: Any) -> np.ndarray:
        """Each sample's or pixel's class, its labels as 0 and 1, its values, or the next token at each place.

        It works in batches, so there may be any number of samples.
        """
        require(
            isinstance(self._forward.task, BuiltIn), "only your task knows what to predict; call the model"
        )
        prepared = self._inputs.prepare(samples, fields)
        parts = []
        for start in range(0, len(prepared["x"]), self.batch_size):
            batch = self._on_device(take(prepared, slice(start, start + self.batch_size)))
            parts.append(self._decided(self._in_units(self.output(batch))))
        return np.concatenate(parts)

    def output(self, fields: Fields) -> Any:
        """For prepared fields, what the task's loss gets."""
        forward = self._forward
        head = forward.head
        rows = map_tensors(lambda part: part[None], forward.predict(fields))
        if head.wanted is None:
            return map_tensors(lambda part: part[0], rows)
        if head.wanted.before:
            # A text may be shorter than those of the run.
            head = replace(head, wanted=head.wanted._replace(before=tuple(fields["x"].shape[1:])))
        if head.columns is not None:
            head = replace(head, columns=head.columns.to(rows.device))
        return head.logits(rows, len(fields["x"]))[0]

    def train(self, mode: bool = True) -> "TrainedModel":
        """The parts that were frozen in the run stay in evaluation mode."""
        self.training = mode
        self._forward.set_training(mode)
        return self

    def _on_device(self, fields: Fields) -> Fields:
        weight = next(weight for weight in self.module.parameters())
        dtype = torch.promote_types(weight.dtype, torch.float32)
        return {
            name: values.to(weight.device, dtype if values.is_floating_point() else values.dtype)
            for name, values in fields.items()
        }

    def _in_units(self, output: Any) -> Any:
        if "target_mean" not in self.preprocessing or not isinstance(self._forward.task, BuiltIn):
            return output
        mean = output.new_tensor(self.preprocessing["target_mean"])
        return output * output.new_tensor(self.preprocessing["target_std"]) + mean

    def _decided(self, output: Tensor) -> np.ndarray:
        task = self.preprocessing["task"]
        if task == "regression":
            return output.squeeze(1).cpu().numpy()
        if task == "multilabel":
            return (output > 0).long().cpu().numpy()
        if task == "language":
            return output.argmax(2).cpu().numpy()
        # A head may have scores for labels that the data lacked.
        return np.array(self.classes)[output[:, : len(self.classes)].argmax(1).cpu().numpy()]
