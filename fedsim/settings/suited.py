"""The model, optimizer and rate that suit the data, wherever the user has not chosen them."""

import math
from dataclasses import replace

from fedsim.data.dataset import Dataset
from fedsim.models import catalog, hub
from fedsim.needs import Needs
from fedsim.settings import algorithms
from fedsim.settings.run import RunSettings

# The peak rate under each optimizer. The first optimizer is the default.
_RATES = {
    "lora": {"adamw": 5e-4, "sgd": 1e-2, "muon": 5e-3},
    "pretrained": {"adamw": 5e-5, "sgd": 1e-3, "muon": 1e-3},
    "lstm": {"adamw": 3e-3},
    "transformer": {"adamw": 1e-3},
    "regression": {"sgd": 0.1},
}
_CLIP = 1.0
"""For all of those. Without it, a squared error diverges at the usual rate where features are correlated."""


def for_data(settings: RunSettings, dataset: Dataset) -> RunSettings:
    """A resumed run has stored all of these, and so keeps them."""
    if "model" not in settings.explicit and "model" not in algorithms.merged_defaults(
        type(settings.algorithm)
    ):
        settings = replace(settings, model=replace(settings.model, model=_model_for(dataset)))
    catalog.check_size(settings.model.model, settings.size, settings.pretrained)
    kind = _kind_of_training(settings, dataset)
    return _with_rates(settings, _RATES[kind]) if kind else settings


def _model_for(dataset: Dataset) -> str:
    if dataset.task == "language":
        return "gpt"
    if dataset.task == "segmentation":
        return "unet"
    if dataset.vocabulary:
        return "lstm"
    return "mlp" if len(dataset.input_shape) == 1 else "cnn"


def _kind_of_training(settings: RunSettings, dataset: Dataset) -> str | None:
    """None where the usual defaults serve, which are those of a small convolutional classifier."""
    model = settings.model.model
    if settings.pretrained.lora:
        return "lora"
    if hub.is_pretrained(model):
        return "pretrained"
    if model == "lstm":
        return "lstm"
    if model in ("gpt", "vit") or dataset.vocabulary:
        return "transformer"
    return "regression" if dataset.task == "regression" else None


def _with_rates(settings: RunSettings, rates: dict[str, float]) -> RunSettings:
    algorithm = settings.algorithm
    local = settings.optimizer
    algorithms_own = algorithms.merged_defaults(type(algorithm))
    if "optimizer" not in (*settings.explicit, *algorithms_own) and not Needs.of(algorithm).sgd:
        local = replace(local, optimizer=next(iter(rates)))  # type: ignore[arg-type]
    if local.clip_grad is None:
        local = replace(local, clip_grad=_CLIP)
    rate = settings.rate
    if "lr" not in settings.explicit and local.optimizer in rates:
        # An algorithm lowers the rate where its server takes longer steps.
        highest = rate.lr if "lr" in algorithms_own else math.inf
        rate = replace(rate, lr=min(rates[local.optimizer], highest))
    return replace(settings, optimizer=local, rate=rate)
