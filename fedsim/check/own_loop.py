"""A simulated run again, as a user's own loop with `fedsim.optim`: the same batches at the same rates."""

from typing import Any

import numpy as np
import torch
from torch import nn

from fedsim import optim
from fedsim.algorithm import Algorithm
from fedsim.models import catalog
from fedsim.runtime.job import Experiment
from fedsim.settings.groups import OptimizerSettings
from fedsim.training.batches import LABEL, SAMPLE, Batches


def train(experiment: Experiment, rank: int) -> dict[str, Any]:
    """Be client `rank` of a run with --tau and no sampling. Returns the global model's shared part."""
    settings = experiment.settings
    plan = experiment.plan
    dataset = experiment.dataset
    model = catalog.build(settings.model.model, dataset.input_shape, dataset.classes, settings.rounds.seed)
    optimizer = optim.wrap(
        model,
        _torch_optimizer(model, settings.optimizer),
        settings.algorithm,
        tau=int(plan.steps[rank]),
        samples=int(plan.sizes[rank]) if settings.rounds.weighting == "samples" else None,
        keep_momentum=settings.optimizer.keep_momentum,
        steps_per_epoch=plan.steps[rank] / plan.epochs_per_round,
        seed=settings.rounds.seed,
    )

    inputs = torch.tensor(dataset.train.inputs(), dtype=next(model.parameters()).dtype)
    batches = Batches(plan, experiment.members, dataset.train.labels)
    this_client = np.array([rank])
    for number in range(plan.rounds):
        draws = torch.from_numpy(batches.draws(number, this_client, int(plan.batch[rank])))[:, 0]
        rates = plan.rates(number, plan.steps[this_client])[:, 0].tolist()
        for draw, rate in zip(draws, rates, strict=True):
            optimizer.param_groups[0]["lr"] = rate
            nn.functional.cross_entropy(model(inputs[draw[:, SAMPLE]]), draw[:, LABEL]).backward()
            optimizer.step()
            optimizer.zero_grad()
            optimizer.average()

    with optimizer.global_model():
        return _shared_state(model, optimizer.algorithm)


def _torch_optimizer(model: nn.Module, local: OptimizerSettings) -> torch.optim.Optimizer:
    """The simulator's local optimizer. The loop sets its rate."""
    if local.optimizer == "adamw":
        betas = (local.momentum, 0.999)
        return torch.optim.AdamW(model.parameters(), betas=betas, weight_decay=local.weight_decay)
    nesterov = local.nesterov and local.momentum > 0
    return torch.optim.SGD(
        model.parameters(), momentum=local.momentum, nesterov=nesterov, weight_decay=local.weight_decay
    )


def _shared_state(model: nn.Module, algorithm: Algorithm) -> dict[str, Any]:
    personal = tuple(f"{name}." for name, module in model.named_modules() if algorithm.personal(module))
    return {key: value.clone() for key, value in model.state_dict().items() if not key.startswith(personal)}
