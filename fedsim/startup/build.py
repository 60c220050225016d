"""An experiment's model and state on one device. The preflight and each worker build the same ones."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from fedsim.adapter import frozen
from fedsim.adapter.devices import Redirect, move_other_tensors
from fedsim.adapter.forward import Forward
from fedsim.adapter.hidden_state import HiddenState
from fedsim.adapter.last_layer import require_head_runs_last
from fedsim.algorithm import head
from fedsim.engine import phases, probe
from fedsim.engine.client_data import ClientData
from fedsim.engine.engines import Engine
from fedsim.engine.facts import ModelFacts
from fedsim.engine.feed import Feed
from fedsim.engine.local_work import LocalWork
from fedsim.engine.optimizer import RowOptimizer
from fedsim.engine.passes import Passes
from fedsim.errors import require
from fedsim.exchange.gossip import first_server
from fedsim.exchange.message import MessageLayout
from fedsim.exchange.uplink import Uplink
from fedsim.experiment.experiment import Experiment
from fedsim.models import catalog, weights
from fedsim.models.samples import Samples
from fedsim.needs import Needs
from fedsim.orders import Asynchronous, Streaming, order_of
from fedsim.settings import init, tasks
from fedsim.startup.feeds import training_feed
from fedsim.startup.made_up import MadeUp
from fedsim.startup.stale_messages import check_stale_messages
from fedsim.startup.step_checks import check_steps
from fedsim.startup.task import adapt, build_task
from fedsim.state.fragments import split
from fedsim.state.layout import Layout, personal_in
from fedsim.state.received import read_by_clients, takes_rows
from fedsim.state.schema import ClientSchema
from fedsim.state.server import ServerState
from fedsim.tasks.task import Task
from fedsim.util import usercode
from fedsim.util.seeding import derive, reseeded
from fedsim.util.tensors import Rows


@dataclass(frozen=True)
class Problem:
    """What is trained, on what, and to what end. It is the same under every algorithm."""

    layout: Layout
    feed: Feed
    """The training set."""
    is_users_model: bool
    """Or a library's. Such a model is studied and checked before it is trusted."""
    fresh_layers: tuple[str, ...] = ()
    """Those that --init has no weights for, since it had another number of outputs."""

    @property
    def task(self) -> Task:
        return self.layout.forward.task

    @property
    def scores(self) -> tuple[str, ...]:
        """The names of what a training step adds up."""
        return self.layout.forward.score_names


@dataclass(frozen=True)
class AlgorithmState:
    """What the algorithm and the stages hold on the server and on each client."""

    server: ServerState
    schema: ClientSchema
    uplink: Uplink
    gradient_uplink: Uplink | None
    """For an algorithm that has rounds in lockstep."""


def build_model(experiment: Experiment, seed: int | None = None) -> nn.Module:
    """From the run's seed, or from another."""
    settings = experiment.settings
    spec = settings.model.model
    seed = settings.rounds.seed if seed is None else seed
    samples = Samples.of(experiment.dataset, catalog.wants_tokens(spec))
    # On the CPU whatever it says, so that every worker on any device draws the same weights.
    with Redirect(torch.device("cpu")):
        return catalog.build_for(spec, samples, seed, settings.size, settings.pretrained)


def build_problem(experiment: Experiment, device: torch.device, module: nn.Module | None = None) -> Problem:
    """`module` is what `build_model` gave, if it has been called already."""
    settings = experiment.settings
    dataset = experiment.dataset
    module = build_model(experiment) if module is None else module
    has_doubles = any(weight.dtype == torch.float64 for weight in module.parameters())
    dtype = torch.float64 if has_doubles else torch.float32
    feed = training_feed(experiment, device, dtype)
    is_users = settings.model.model not in list(catalog.MODELS) or bool(settings.pretrained.lora)
    # A user's task may call even a built-in model in any way.
    is_users |= tasks.is_users(settings.data.task)
    task = build_task(experiment, device)
    with usercode.user_errors("cannot use the model"):
        frozen.move(module, device, dtype)
        fresh_layers = _load_first_weights(experiment, module)
        forward = Forward(module, task)
        # Built-in models are known to give a classifier's logits.
        if not is_users and dataset.task != "classification":
            adapt(forward, feed.spread(probe.SAMPLES))
        layout = (
            _study(forward, feed, experiment)
            if is_users
            else Layout(forward, personal_in(module, settings.algorithm))
        )
    needs = Needs.of(settings.algorithm)
    # With `personal_layers` it is a choice. With `personal`, a test that every module passes is a slip.
    require(
        layout.shared["weights"] or "personal_layers" in needs.hooks,
        f"{settings.label} keeps all of this model's weights personal",
    )
    if is_users and "personal_layers" in needs.hooks and layout.shared["weights"]:
        is_personal = personal_in(module, settings.algorithm)
        if is_personal(head(module)):
            require_head_runs_last(forward, feed.spread(3))
    return Problem(layout, feed, is_users, fresh_layers)


def _load_first_weights(experiment: Experiment, module: nn.Module) -> tuple[str, ...]:
    """Those of --init. Returns the layers that keep their random ones."""
    if not experiment.settings.first_weights:
        return ()
    file = init.weights_file(experiment.settings.first_weights)
    dataset = experiment.dataset
    # With another vocabulary, every token would mean something else.
    outputs = None if dataset.task == "language" else dataset.outputs
    return tuple(weights.load(module, weights.read(file), file, outputs))


def _study(forward: Forward, feed: Feed, experiment: Experiment) -> Layout:
    """Find out how a user's model must be called, and what its clients must keep."""
    dataset = experiment.dataset
    samples = feed.spread(probe.SAMPLES)
    module = forward.module
    move_other_tensors(module, samples["x"].device)
    # Its own `train` may freeze weights.
    forward.set_training(True)
    with usercode.user_errors(f"the model fails on a batch of shape {[3, *dataset.input_shape]}"):
        adapt(forward, samples)
        hidden = HiddenState(forward, samples)
    forward.set_training(True)
    return Layout(
        forward, personal_in(module, experiment.settings.algorithm), hidden.carried, hidden.require_unchanged
    )


def build_state(experiment: Experiment, layout: Layout, feed: Feed | None = None) -> AlgorithmState:
    """Without the `feed`, hooks that use their clients' data are refused."""
    settings = experiment.settings
    algorithm = settings.algorithm
    seed = settings.rounds.seed
    clients = experiment.plan.clients
    order = order_of(algorithm)
    keeps_model = order.keeps_model
    # Under privacy a model has only constant statistics.
    averages_statistics = not keeps_model and not settings.stages.dp_clip
    torch.manual_seed(derive(seed, "start"))
    with usercode.user_errors(settings.label):
        made_up = MadeUp(layout, feed, experiment.dataset.classes) if feed else None
        server = ServerState(
            layout,
            algorithm,
            clients,
            seed,
            averages_statistics,
            made_up,
            partial(_redrawn, experiment, layout),
        )
        if made_up and ("loss" in server.hooks.defined or server.hook_facts.takes_passes):
            server.hook_facts = replace(server.hook_facts, ignores_filler=check_steps(server.hooks, made_up))
        if isinstance(order, Asynchronous):
            check_stale_messages(order, server, settings.label)

    def uplink_for(name: str, shapes: dict[str, torch.Size]) -> Uplink:
        message = MessageLayout(shapes, server.statistics)
        cohort = experiment.plan.cohort_size
        is_inspected = "aggregate" in Needs.of(algorithm).hooks
        made = Uplink(name, message, settings.stages, layout, clients, seed, cohort, is_inspected)
        server.stages |= made.server_state
        return made

    uplink = uplink_for("round", server.hook_facts.shapes)
    gradient_uplink = None
    optimizer_state = RowOptimizer(settings.optimizer, layout).initial_state(server.model["weights"])
    if "trains" in server.hooks.defined:
        optimizer_state = phases.initial_state(optimizer_state)
    if algorithm.overrides("lockstep"):
        gradient_uplink = uplink_for("lockstep", {"grad": server.hooks.server.x.shape})
        server.optimizer = {key: zeros.clone() for key, zeros in optimizer_state.items()}
        if settings.optimizer.keep_momentum:
            optimizer_state = server.optimizer
    schema = ClientSchema(
        model=server.shared,
        personal=server.personal,
        algorithm={f"state/{name}": row for name, row in server.hooks.initial.items()},
        optimizer=optimizer_state,
        compressors=_compressors(server, uplink),
        gradient_compressors=gradient_uplink.state if gradient_uplink else {},
        keeps_model=keeps_model,
        keeps_optimizer=settings.optimizer.keep_momentum,
        own_server=first_server(server),
    )
    return AlgorithmState(server, _with_own_starts(schema, server), uplink, gradient_uplink)


def _redrawn(experiment: Experiment, layout: Layout, number: int) -> Tensor:
    require(
        not experiment.settings.model.init,
        "this algorithm starts from several models, and --init gives one; no client would choose the others",
    )
    seed = derive(experiment.settings.rounds.seed, "another model", number) % 2**32
    with reseeded(seed):
        drawn = build_model(experiment, seed).state_dict()
    first = layout.read(kinds=("weights",))["weights"]
    row = first.clone()
    for slot in layout.slots["weights"]:
        slot.view(row).copy_(drawn[slot.names[0]])
    require(
        not torch.equal(row, first),
        "this algorithm starts from several models, and the model's function gives the same weights "
        "each time; let it draw some of them, without setting a seed",
    )
    return row[0, : layout.shared["weights"]]


def local_work(
    experiment: Experiment, problem: Problem, server: ServerState, engine: Engine, facts: ModelFacts
) -> LocalWork:
    settings = experiment.settings
    passes = Passes(engine)
    data = ClientData(experiment, problem.feed, passes, facts)
    keeps_model = order_of(server.hooks.algorithm).keeps_model
    return LocalWork(
        server.hooks, server.hook_facts, passes, data, RowOptimizer(settings.optimizer), keeps_model
    )


def score_names(problem: Problem, state: AlgorithmState) -> tuple[str, ...]:
    """Of all that a training step adds up: the task's scores, and then what the algorithm logs."""
    logged = state.server.hook_facts.step_logs
    for name in logged:
        require(name not in problem.scores, f"clients.log({name!r}): the task has a score of that name")
    return *problem.scores, *logged


def _compressors(server: ServerState, uplink: Uplink) -> Rows:
    order = order_of(server.hooks.algorithm)
    if not isinstance(order, Streaming):
        return uplink.state
    fragments = split(uplink.model, server, order.fragments)
    return {key: row for fragment in fragments for key, row in uplink.of_fragment(fragment).state.items()}


def _with_own_starts(schema: ClientSchema, server: ServerState) -> ClientSchema:
    """Make room for what each client has received, under an order whose clients start unlike."""
    order = order_of(server.hooks.algorithm)
    if not order.starts_differ:
        return schema
    if takes_rows(server):
        return replace(schema, received=read_by_clients(server))
    if order.can_group_starts:
        return schema
    return replace(schema, received=read_by_clients(server), trains_alone=True)
