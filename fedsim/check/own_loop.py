"""A simulated run again, as a user's own loop with `fedsim.optim`: the same batches at the same rates."""

from typing import Any

import numpy as np
import torch
from torch import nn

from fedsim import optim
from fedsim.models import catalog
from fedsim.runtime.job import Experiment
from fedsim.training.batches import LABEL, SAMPLE, Batches


def train(experiment: Experiment, rank: int) -> dict[str, Any]:
    """Be client `rank` of a run with --tau and no sampling. Returns the global model's shared part."""
    settings, plan, dataset = experiment.settings, experiment.plan, experiment.dataset
    rounds, local, me = settings.rounds, settings.optimizer, np.array([rank])
    model = catalog.build(settings.model.model, dataset.input_shape, dataset.classes, rounds.seed)
    shared: dict[str, Any] = {"params": model.parameters(), "weight_decay": local.weight_decay}
    inner = (
        torch.optim.AdamW(**shared, betas=(local.momentum, 0.999))
        if local.optimizer == "adamw"
        else torch.optim.SGD(
            **shared, momentum=local.momentum, nesterov=local.nesterov and local.momentum > 0
        )
    )
    optimizer = optim.wrap(
        model,
        inner,
        algorithm := settings.algorithm,
        int(plan.steps[rank]),
        samples=int(plan.sizes[rank]) if rounds.weighting == "samples" else None,
        keep_momentum=local.keep_momentum,
        steps_per_epoch=plan.steps[rank] / plan.epochs_per_round,
        seed=rounds.seed,
    )
    inputs = torch.tensor(dataset.train.inputs(), dtype=next(model.parameters()).dtype)
    batches = Batches(plan, experiment.members, dataset.train.labels)
    for number in range(plan.rounds):
        draws = torch.from_numpy(batches.draws(number, me, int(plan.batch[rank])))[:, 0]
        for draw, rate in zip(draws, plan.rates(number, plan.steps[me])[:, 0].tolist(), strict=True):
            optimizer.param_groups[0]["lr"] = rate
            nn.functional.cross_entropy(model(inputs[draw[:, SAMPLE]]), draw[:, LABEL]).backward()
            optimizer.step()
            optimizer.zero_grad()
            optimizer.average()
    personal = tuple(f"{name}." for name, module in model.named_modules() if algorithm.personal(module))
    with optimizer.global_model():
        return {
            key: value.clone() for key, value in model.state_dict().items() if not key.startswith(personal)
        }
