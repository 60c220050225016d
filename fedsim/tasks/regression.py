"""One or more numbers for each sample."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor

from fedsim.tasks import metrics
from fedsim.tasks.batch import each_sample
from fedsim.tasks.built_in import BuiltIn, Wanted
from fedsim.tasks.task import Fields, Samples


@dataclass(frozen=True)
class Regression(BuiltIn):
    """The mean squared error of [sample, target] predictions.

    The model and the loss see standardised targets. RMSE and MAE are in the data's own units, and with
    several targets each figure is the mean of theirs.
    """

    targets: ClassVar[str] = "regression"
    goal: ClassVar[str] = "rmse"

    def wanted(self, batch: Fields) -> Wanted:
        return Wanted("target", self.data.outputs)

    @each_sample
    def loss(self, output: Tensor, batch: Fields) -> Tensor:
        return (output - batch["y"]).square().mean(1)

    def record(self, output: Tensor, batch: Fields) -> dict[str, Tensor]:
        return {"y": batch["y"], "predicted": output}

    def summarise(self, samples: Samples) -> dict[str, float]:
        y = samples["y"].astype(np.float64)
        errors = samples["predicted"] - y
        squared = np.square(errors).mean(0)
        unit = np.array(self.data.target_std or 1.0)
        return {
            "rmse": (np.sqrt(squared) * unit).mean(),
            "mae": (np.abs(errors).mean(0) * unit).mean(),
            "r2": 1 - metrics.mean_ratio(squared, y.var(0)),
        }

    def mislabel(self, targets: np.ndarray) -> np.ndarray:
        return -targets
