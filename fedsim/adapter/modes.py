"""The parts of a model that its author has left in `eval()`."""

from torch import nn


def frozen_modules(model: nn.Module) -> set[nn.Module]:
    """The modules of a newly built model that must stay in evaluation mode.

    Loaders such as `from_pretrained` call `eval()` on the whole model, which says nothing about what
    should train. In such a model only the parts whose weights are all frozen count.
    """
    in_evaluation = {module for module in model.modules() if not module.training}
    if model.training:
        return in_evaluation
    parts = [module for module in in_evaluation if _has_only_frozen_weights(module)]
    return {module for part in parts for module in part.modules()} & in_evaluation


def _has_only_frozen_weights(module: nn.Module) -> bool:
    weights = list(module.parameters())
    return bool(weights) and not any(weight.requires_grad for weight in weights)
