"""The flags of the built-in tasks' losses. Which task a run has may be known only once its data is read."""

import math
import re
from dataclasses import dataclass

from fedsim.errors import BadInput, require

BALANCED = "balanced"
TASKS = {
    "classification": "one class for each sample; accuracy, balanced accuracy, F1 and AUC",
    "multilabel": "any number of labels for each sample; F1, AUC and mean average precision",
    "regression": "one or more numbers for each sample; RMSE, MAE and R2",
    "language": "the next token at each place in a text; loss, perplexity and accuracy",
    "segmentation": "a class for each pixel; mIoU and accuracy",
}


@dataclass(frozen=True)
class LossSettings:
    """Loss"""

    class_weights: str | None = None
    """Scale each class's training loss: balanced, or a number for each class, as in 1:5."""
    label_smoothing: float | None = None
    """In training, spread this part of each target evenly over all classes."""

    def __post_init__(self) -> None:
        if self.class_weights is not None:
            weights = parse_weights(self.class_weights)
            spelled = ":".join(f"{weight:.12g}" for weight in weights) if weights else BALANCED
            object.__setattr__(self, "class_weights", spelled)
        require(
            0 <= (self.label_smoothing or 0) < 1,
            f"--label-smoothing is a fraction from 0 to below 1, not {self.label_smoothing}",
        )


def parse_weights(spec: str) -> list[float] | None:
    """None for `balanced`."""
    if spec.strip().lower() == BALANCED:
        return None
    problem = f"--class-weights takes balanced, or a weight for each class as in 1:5, not {spec!r}"
    try:
        weights = [float(part) for part in re.split("[:,]", spec)]
    except ValueError:
        raise BadInput(problem) from None
    require(all(0 <= weight < math.inf for weight in weights) and any(weights), problem)
    return weights
