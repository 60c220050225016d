"""A class for each pixel."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fedsim.data.dataset import IGNORED
from fedsim.tasks import metrics
from fedsim.tasks.batch import each_sample
from fedsim.tasks.built_in import Wanted
from fedsim.tasks.cross_entropy import CrossEntropy, over_targets
from fedsim.tasks.task import Fields, Ratio, Samples


@dataclass(frozen=True)
class Segmentation(CrossEntropy):
    """Cross-entropy on [sample, class, height, width] logits. Its mean is over the pixels with a class."""

    targets: ClassVar[str] = "segmentation"
    goal: ClassVar[str] = "miou"

    def wanted(self, batch: Fields) -> Wanted:
        sides = tuple(batch["y"].shape[1:])
        return Wanted("class", self.data.outputs, after=sides, labels=self.data.label_values)

    @each_sample
    def loss(self, output: Tensor, batch: Fields) -> Ratio:
        return over_targets(self.cross_entropy(output, batch["y"]), batch["y"])

    @each_sample
    def measure(self, output: Tensor, batch: Fields) -> dict[str, Ratio]:
        return {"acc": over_targets(100.0 * (output.argmax(1) == batch["y"]), batch["y"])}

    def record(self, output: Tensor, batch: Fields) -> dict[str, Tensor]:
        y = batch["y"].flatten(1)
        predicted = output.argmax(1).flatten(1)
        counted = y != IGNORED

        def by_class(classes: Tensor, where: Tensor) -> Tensor:
            counts = torch.zeros(output.shape[:2], dtype=torch.int64, device=output.device)
            return counts.scatter_add_(1, classes.clamp(min=0), where.long())[:, : self.data.outputs]

        overlap = by_class(y, y == predicted)
        return {"overlap": overlap, "union": by_class(y, counted) + by_class(predicted, counted) - overlap}

    def summarise(self, samples: Samples) -> dict[str, float]:
        return {"miou": metrics.mean_ratio(samples["overlap"].sum(0), samples["union"].sum(0))}
