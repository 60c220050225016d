"""Trying an experiment out on the CPU, so that bad input is refused before any worker starts."""

import platform
from dataclasses import replace

import numpy as np
import torch

import fedsim
from fedsim import usercode
from fedsim.errors import require
from fedsim.runtime import machine
from fedsim.runtime.engine_choice import refuse_early
from fedsim.runtime.job import Experiment, Findings
from fedsim.runtime.kit import Kit
from fedsim.runtime.memory import Footprint
from fedsim.runtime.placement import Share, place
from fedsim.stages.privacy import account
from fedsim.training import probe


def try_out(experiment: Experiment, share: Share) -> Findings:
    settings, plan, classes = experiment.settings, experiment.plan, experiment.dataset.classes
    gpus = list(range(torch.cuda.device_count())) if settings.placement.device != "cpu" else []
    gpus = gpus if gpus and torch.cuda.is_available() else []
    wanted = replace(settings.placement, workers=share.workers or settings.placement.workers)
    placement = place(wanted, plan.cohort_size, *share.of(gpus, machine.cores()))
    if settings.engine.deterministic:
        # A kernel's sums depend on how many threads share them.
        placement = replace(placement, threads=1)

    kit = Kit(experiment, torch.device("cpu"))
    with usercode.blamed(f"the model fails on a batch of shape {[3, *experiment.dataset.input_shape]}"):
        traits = probe.find_traits(kit.layout, kit.model, kit.samples, classes)
    require(
        not (settings.stages.dp_clip and traits.changes_buffers),
        "what this model changes as it runs, such as BatchNorm's running statistics, would leave each client "
        "without privacy noise; use a model without any, such as cnn-gn, resnet18-gn or cnn2",
    )
    Footprint(experiment, kit, traits).check(placement)
    refuse_early(experiment, kit, traits, trains_here=placement.devices[0] == "cpu")
    privacy = None
    if settings.stages.dp_clip:
        logged = [number for number in range(1, plan.rounds + 1) if experiment.is_logged(number)]
        privacy = account(settings.stages, plan.participation, logged)

    versions = {"fedsim": fedsim.__version__, "python": platform.python_version(), "numpy": np.__version__}
    hardware: dict[str, object] = {
        "cpu": machine.processor(),
        "cores": machine.cores(),
        "memory_gib": round(machine.memory() / 2**30, 1),
        "gpus": [torch.cuda.get_device_name(gpu) for gpu in gpus],
    }
    versions["torch"] = str(torch.__version__)
    return Findings(placement, traits, kit.layout.size["weights"], privacy, versions, hardware)
