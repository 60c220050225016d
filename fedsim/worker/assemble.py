"""Putting a worker's parts together."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from fedsim.engine.engines import Engine
from fedsim.engine.optimizer import RowOptimizer
from fedsim.engine.streamed import StreamedFeed
from fedsim.engine.trainer import Trainer
from fedsim.errors import require
from fedsim.evaluation.evaluator import Evaluator
from fedsim.evaluation.finetune import FineTuner
from fedsim.evaluation.own_models import OwnModels
from fedsim.evaluation.samples import scoring_of
from fedsim.exchange.exchange import Exchange, Reducer
from fedsim.exchange.faults import faulty_clients
from fedsim.exchange.uplink import Uplink
from fedsim.experiment.batches import Batches
from fedsim.experiment.experiment import Experiment
from fedsim.experiment.placement import assign_workers, count_waves
from fedsim.experiment.privacy import new_secret
from fedsim.needs import helpers_of
from fedsim.network.devices import Devices
from fedsim.orders import order_of
from fedsim.process.spec import WorkerSpec
from fedsim.startup import tuning
from fedsim.startup.build import AlgorithmState, Problem, build_problem, build_state, local_work, score_names
from fedsim.startup.choice.way_choice import Choice, choose_way
from fedsim.startup.memory import Footprint, evaluation_batch, gpu_room
from fedsim.startup.replaying import make_graphs
from fedsim.state.store import ClientStore, ResidentStore
from fedsim.state.wave import WaveShape
from fedsim.worker import replicas
from fedsim.worker.clients import HostedClients
from fedsim.worker.control import Control
from fedsim.worker.federation import Federation
from fedsim.worker.kinds import worker_for
from fedsim.worker.lockstep import LockstepWorker
from fedsim.worker.metrics import TrainMetrics
from fedsim.worker.selection import Selector

# Each resident wave has graphs of its own.
_MOST_RESIDENT_WAVES = 8

Checkpoint = dict[str, Any]


class Assembled(NamedTuple):
    federation: Federation
    evaluator: Evaluator
    engine: Engine
    identity: Checkpoint
    """What each checkpoint records, so that a resume is assembled in the same way."""
    facts: dict[str, Any]
    """For run.json."""


def assemble(
    spec: WorkerSpec, device: torch.device, control: Control, earlier: Checkpoint, note: Callable[[str], None]
) -> Assembled:
    """`earlier` is the checkpoint of a run that is being resumed, and is otherwise empty."""
    experiment = spec.experiment
    settings = experiment.settings
    group = control.group
    problem = build_problem(experiment, device)
    layout = problem.layout
    replicas.start_alike(replicas.module_tensors(layout.module), group)
    state = build_state(experiment, layout, problem.feed)
    server = state.server
    tuning.configure_kernels()
    replicas.start_alike(server.tensors() | state.schema.algorithm, group)
    constants = replicas.fingerprint(layout)
    require(
        np.isclose(earlier.get("constants", constants), constants, rtol=1e-6, atol=0),
        "the model's frozen weights are not those that this run began with; "
        "put back the file that they come from, or seed the generator that draws them",
    )

    if problem.fresh_layers and not earlier:
        note(f"--init has another number of outputs, so {', '.join(problem.fresh_layers)} starts afresh")
    algorithm: type = type(server.hooks.algorithm)
    for name in sorted(helpers_of(algorithm)):
        note(f"{server.hooks.name} calls `{name}` itself, so that is a helper, and not the hook of that name")
    if state.schema.trains_alone:
        note(f"{server.hooks.name}'s hooks need a single server, so its clients train one at a time")
    graphs = make_graphs(settings, layout, state, note)
    choice = choose_way(spec, problem, state, graphs, group, earlier, note)
    engine = choice.engine
    weights = sum(weight.numel() for weight in layout.module.parameters())
    layout.drop_own_weights(server.model)
    if engine.bf16:
        layout.round_frozen_weights()
    _mislabel_faulty_clients(experiment, problem)
    store = _make_store(spec, problem, state, choice, control)
    facts = spec.preflight.model_facts
    optimizer = RowOptimizer(settings.optimizer, layout, engine.bf16)
    local = local_work(experiment, problem, server, engine, facts)
    clients = HostedClients(
        experiment.plan,
        Batches(experiment.plan, experiment.members, no_lone=facts.smallest_batch > 1),
        store,
        Trainer(engine, facts, optimizer, server.hooks, problem.feed, graphs, choice.low_rank_slots, local),
        TrainMetrics(score_names(problem, state), device, earlier["history"]["round"] if earlier else 0),
        graphs,
        control,
        Devices(settings.network, experiment.plan.clients, settings.rounds.seed, weights),
    )

    reducer = Reducer(group, server.hooks.server.x, exact=settings.engine.deterministic)
    # A run of format 1 had no secret, and goes on with a fresh one.
    secret = earlier.get("secret") or group.all_gather(new_secret(settings.stages))[0]

    def exchange_for(uplink: Uplink) -> Exchange:
        hook = server.hooks.aggregate if uplink.is_inspected else None
        return Exchange(reducer, uplink, _noise_on_the_mean(spec), secret, hook)

    plan = experiment.plan
    order = order_of(server.hooks.algorithm)
    rounds = worker_for(order, plan)(
        order, plan, server, clients, exchange_for(state.uplink), graphs, control
    )
    lockstep = None
    if state.gradient_uplink:
        exchange = exchange_for(state.gradient_uplink)
        lockstep = LockstepWorker(plan, server, clients, exchange, optimizer, facts.unused, control)
    federation = Federation(plan, layout, server, clients, rounds, lockstep, reducer, graphs, control, secret)
    if settings.rounds.select or "select" in server.hooks.defined:
        federation.selector = Selector(plan, server, local.data, group)

    batch = evaluation_batch(facts, layout.forward.output_bytes, gpu_room(spec.preflight.placement, device))
    fine_tuner = None
    if settings.model.finetune:
        fine_tuner = FineTuner(experiment, engine, problem.feed, facts, choice.wave)
    own_models = OwnModels(experiment, local, store, fine_tuner, control.heartbeat)
    evaluator = Evaluator(experiment, local, problem.feed, facts, batch, own_models, group, control.heartbeat)
    identity = {"constants": constants} | choice.identity(group.size)
    found = choice.facts | scoring_of(problem.task).as_info()
    found |= {"weights": weights, "streamed": isinstance(problem.feed, StreamedFeed)}
    # For those who use the model later.
    found |= {"constants": constants, "classifies": "classify" in server.hooks.defined}
    return Assembled(federation, evaluator, engine, identity, found)


def _make_store(
    spec: WorkerSpec, problem: Problem, state: AlgorithmState, choice: Choice, control: Control
) -> ClientStore:
    experiment = spec.experiment
    plan = experiment.plan
    group = control.group
    layout = problem.layout
    facts = spec.preflight.model_facts
    footprint = Footprint(experiment, state, facts)
    room = gpu_room(spec.preflight.placement, layout.device)
    wave = choice.wave
    width = max(footprint.batch, facts.smallest_batch)
    shape = WaveShape(wave, int(plan.steps.max()), width, len(score_names(problem, state)))

    fits = room is None or footprint.store_fits(group.size, choice.way, wave, room)
    hosted = int((assign_workers(plan.samples, group.size) == group.rank).sum())
    waves = count_waves(hosted, wave)
    same_waves_always = plan.is_everyone and state.schema.kept
    if same_waves_always and (waves == 1 or (fits and waves <= _MOST_RESIDENT_WAVES)):
        return ResidentStore(layout, state.schema, shape, waves)
    return ClientStore(layout, state.schema, shape, layout.device if fits else torch.device("cpu"))


def _mislabel_faulty_clients(experiment: Experiment, problem: Problem) -> None:
    """No two clients share a sample, so a faulty client's wrong targets can replace the true ones."""
    stages = experiment.settings.stages
    if stages.faulty and stages.fault == "labels":
        plan = experiment.plan
        is_faulty = faulty_clients(stages, plan.clients, plan.settings.seed)
        samples = experiment.members[is_faulty.repeat(plan.sizes)]
        problem.feed.mislabel(samples, problem.task.mislabel)


def _noise_on_the_mean(spec: WorkerSpec) -> float:
    privacy = spec.preflight.privacy
    clip = spec.experiment.settings.stages.dp_clip
    return privacy.noise * clip / spec.experiment.plan.expected_cohort if privacy and clip else 0.0
