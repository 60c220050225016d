"""A simulated run again, as a user's own loop with `fedsim.optim`: the same batches at the same rates."""

from typing import Any

import numpy as np
import torch
from torch import nn

from fedsim import optim
from fedsim.algorithm import Algorithm
from fedsim.experiment.batches import Batches
from fedsim.experiment.experiment import Experiment
from fedsim.models import catalog
from fedsim.optim.abilities import SimulatorOnly, require_own_loop_can_run
from fedsim.settings.groups import OptimizerSettings
from fedsim.state.layout import personal_in


def train(experiment: Experiment, rank: int) -> dict[str, Any] | str:
    """The global model's shared part, or why the algorithm is only for the simulator."""
    try:
        require_own_loop_can_run(experiment.settings.algorithm)
        return _train(experiment, rank)
    except SimulatorOnly as error:
        return str(error)


def _train(experiment: Experiment, rank: int) -> dict[str, Any]:
    """Be client `rank` of a run with --tau and no sampling."""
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
    labels = torch.tensor(dataset.train.labels)
    batches = Batches(plan, experiment.members)
    this_client = np.array([rank])
    for round_index in range(plan.rounds):
        draws = batches.draws(round_index, this_client, int(plan.batch[rank]))
        rates = plan.rates(round_index, plan.steps[this_client])[:, 0].tolist()
        for samples, rate in zip(torch.from_numpy(draws.sample[:, 0]), rates, strict=True):
            optimizer.param_groups[0]["lr"] = rate
            nn.functional.cross_entropy(model(inputs[samples]), labels[samples]).backward()
            optimizer.step()
            optimizer.zero_grad()
            optimizer.average()

    with optimizer.global_model():
        return _shared_state(model, optimizer.algorithm)


def _torch_optimizer(model: nn.Module, local: OptimizerSettings) -> torch.optim.Optimizer:
    """The simulator's local optimizer. The loop sets its rate."""
    if local.optimizer == "adamw":
        betas = (local.momentum, local.beta2)
        return torch.optim.AdamW(model.parameters(), betas=betas, weight_decay=local.weight_decay)
    nesterov = local.nesterov and local.momentum > 0
    return torch.optim.SGD(
        model.parameters(), momentum=local.momentum, nesterov=nesterov, weight_decay=local.weight_decay
    )


def _shared_state(model: nn.Module, algorithm: Algorithm) -> dict[str, Any]:
    is_personal = personal_in(model, algorithm)
    personal = tuple(f"{name}." for name, module in model.named_modules() if is_personal(module))
    return {key: value.clone() for key, value in model.state_dict().items() if not key.startswith(personal)}
