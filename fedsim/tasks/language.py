"""The next token at each place in a text."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor

from fedsim.tasks.batch import each_sample
from fedsim.tasks.built_in import Wanted
from fedsim.tasks.cross_entropy import CrossEntropy, over_targets
from fedsim.tasks.task import Fields, Ratio, Samples


@dataclass(frozen=True)
class Language(CrossEntropy):
    """Cross-entropy on [sample, place, token] logits. Its mean is over the places that have a target."""

    targets: ClassVar[str] = "language"

    def wanted(self, batch: Fields) -> Wanted:
        return Wanted("class", self.data.outputs, before=tuple(batch["y"].shape[1:]))

    @each_sample
    def loss(self, output: Tensor, batch: Fields) -> Ratio:
        y = batch["y"]
        return over_targets(self.cross_entropy(output.flatten(0, 1), y.flatten()).view_as(y), y)

    @each_sample
    def measure(self, output: Tensor, batch: Fields) -> dict[str, Ratio]:
        return {"acc": over_targets(100.0 * (output.argmax(2) == batch["y"]), batch["y"])}

    def summarise(self, samples: Samples) -> dict[str, float]:
        return {"perplexity": np.exp(samples["loss"].mean())}
