"""Trying an experiment out on the CPU, so that bad input is refused before any worker starts."""

import platform
from dataclasses import replace
from functools import partial

import numpy as np
import torch

import fedsim
from fedsim.adapter.frozen import frozen_bytes
from fedsim.engine import probe
from fedsim.errors import require
from fedsim.experiment.experiment import Experiment
from fedsim.experiment.placement import Placement, Share, place
from fedsim.experiment.privacy import account
from fedsim.network.devices import Devices
from fedsim.process import machine
from fedsim.process.spec import Preflight
from fedsim.startup.build import AlgorithmState, Problem, build_model, build_problem, build_state
from fedsim.startup.choice.engine_choice import refuse_early
from fedsim.startup.choice.verdicts import CachedVerdicts
from fedsim.startup.memory import Footprint
from fedsim.startup.noisy_messages import check_noisy_messages
from fedsim.util import usercode

_LARGE_BASE = 2**30
"""Bytes of frozen weights that one thread of a CPU would take minutes to try."""


def run_preflight(experiment: Experiment, share: Share, local_rank: int = 0) -> Preflight:
    settings = experiment.settings
    plan = experiment.plan
    gpus = list(range(torch.cuda.device_count())) if settings.placement.device != "cpu" else []
    gpus = gpus if gpus and torch.cuda.is_available() else []
    wanted = replace(settings.placement, workers=share.workers or settings.placement.workers)
    placement = place(wanted, plan.at_once, *share.of(gpus, machine.cores()))
    if settings.engine.deterministic:
        # A kernel's sums depend on how many threads share them.
        placement = replace(placement, threads=1)

    problem = _problem_to_try(experiment, placement, local_rank)
    state = build_state(experiment, problem.layout, problem.feed)
    if settings.stages.dp_noise or settings.stages.dp_epsilon:
        with usercode.user_errors(settings.label):
            check_noisy_messages(state.server, settings.label)
    if settings.rounds.deadline:
        _check_deadline(settings.rounds.deadline, experiment, problem, state)
    verdicts = CachedVerdicts(experiment, problem)
    samples = problem.feed.spread(probe.SAMPLES)
    with usercode.user_errors(f"the model fails on a batch of shape {[3, *experiment.dataset.input_shape]}"):
        facts = verdicts.model_facts(partial(probe.find_facts, problem.layout, samples))
    if not state.server.hook_facts.ignores_filler:
        facts = replace(facts, ignores_filler=False, mixes_only_in_batch_norm=False)
    require(
        not (settings.stages.dp_clip and facts.changes_buffers),
        "what this model changes as it runs, such as BatchNorm's running statistics, would leave each client "
        "without privacy noise; use a model without any, such as cnn-gn, resnet18-gn or cnn2",
    )
    require(
        facts.ignores_filler or not settings.optimizer.micro_batch,
        "--micro-batch would not equal the whole batch: this model's samples affect each other, as under "
        "BatchNorm, or it draws random numbers outside dropout layers; lower --batch-size instead",
    )
    Footprint(experiment, state, facts).check(placement)
    refuse_early(experiment, problem, facts, verdicts, trains_here=placement.devices[0] == "cpu")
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
    return Preflight(placement, facts, problem.layout.size["weights"], privacy, versions, hardware)


def _check_deadline(deadline: float, experiment: Experiment, problem: Problem, state: AlgorithmState) -> None:
    plan = experiment.plan
    weights = sum(weight.numel() for weight in problem.layout.module.parameters())
    devices = Devices(experiment.settings.network, plan.clients, plan.settings.seed, weights)
    quickest = devices.quickest_trip(plan.steps, *state.server.trip_bytes(state.uplink.nbytes))
    require(
        quickest <= deadline,
        f"no client can meet --deadline {deadline:g}: the quickest takes {quickest:.3g} seconds",
    )


def _problem_to_try(experiment: Experiment, placement: Placement, local_rank: int) -> Problem:
    """On the CPU, unless the model is large enough to need what the workers will have."""
    module = build_model(experiment)
    if frozen_bytes(module) < _LARGE_BASE:
        return build_problem(experiment, torch.device("cpu"), module)
    device = torch.device(placement.devices[local_rank])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:
        torch.set_num_threads(placement.threads * len(placement.devices))
    return build_problem(experiment, device, module)
