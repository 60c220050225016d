"""Settings that are each fine, but cannot go together."""

from typing import Protocol

from fedsim.algorithm import Algorithm
from fedsim.errors import require
from fedsim.needs import AVERAGING, Needs
from fedsim.orders import Asynchronous, Blocking, order_of
from fedsim.settings.groups import ModelSettings, OptimizerSettings, RoundSettings
from fedsim.settings.stages import StageSettings
from fedsim.settings.timing import check_timing, is_first_come
from fedsim.util import usercode


class Settings(Protocol):
    """What these checks read of a run's `RunSettings`."""

    @property
    def algorithm(self) -> Algorithm: ...
    @property
    def label(self) -> str: ...
    @property
    def rounds(self) -> RoundSettings: ...
    @property
    def optimizer(self) -> OptimizerSettings: ...
    @property
    def model(self) -> ModelSettings: ...
    @property
    def stages(self) -> StageSettings: ...


def check_combination(settings: Settings) -> None:
    name = settings.label
    rounds = settings.rounds
    optimizer = settings.optimizer
    with usercode.user_errors(name):
        algorithm = settings.algorithm
        if rounds.clients:
            algorithm.validate(rounds.clients)
    order = order_of(algorithm)
    order.check(settings)
    check_timing(settings)
    if rounds.clients:
        cohort = order.arrivals if isinstance(order, Asynchronous) else rounds.cohort or rounds.clients
        settings.stages.check_sizes(rounds.clients, cohort)
    sampled = bool(rounds.client_dropout or (rounds.cohort and rounds.cohort < (rounds.clients or 0)))
    if order.keeps_model:
        require(not sampled, f"{name} needs every client in every round; drop --cohort and --client-dropout")
    needs = Needs.of(algorithm)
    check_lockstep(algorithm, name)
    require(
        not (needs.lockstep and settings.stages.dp_clip) or rounds.tau == 1,
        f"{name} sends at every step, and privacy is accounted once a round; use --tau 1",
    )
    require(
        not (optimizer.micro_batch and ("loss" in needs.hooks or needs.passes & {"batch", "second_batch"})),
        f"{name}'s own loss or passes take the whole batch at once; leave out --micro-batch",
    )
    if needs.sgd:
        require(optimizer.optimizer == "sgd", f"{name} is only right for local SGD; use --optimizer sgd")
    if needs.reach:
        require(
            not (optimizer.keep_momentum and optimizer.momentum),
            f"{name} is only right when momentum is reset each round; use --no-keep-momentum",
        )
    if algorithm.pools_data:
        _check_pooling(settings)
    if rounds.select or "select" in needs.hooks:
        _check_selection(settings, needs)
    settings.stages.check_against(algorithm, name, rounds.weighting)


def check_lockstep(algorithm: Algorithm, name: str) -> None:
    needs = Needs.of(algorithm)
    if needs.lockstep:
        require(
            not order_of(algorithm).keeps_model and not needs.personal_layers,
            f"{name}: clients in lockstep share one model, so they cannot overlap or keep personal layers",
        )
        needs.refuse_all_but({*AVERAGING, "lockstep", "loss"}, name, "has no place in a round in lockstep")


def _check_pooling(settings: Settings) -> None:
    stages = settings.stages
    has_stages = stages.compress or stages.robust or stages.faulty or stages.dp_clip
    require(
        not has_stages and not settings.rounds.select,
        f"{settings.label} has no clients to choose and no messages; leave out --select and the stages",
    )
    has_plain_rounds = type(order_of(settings.algorithm)) is Blocking and not is_first_come(settings)
    require(
        has_plain_rounds and not settings.model.finetune,
        f"{settings.label} has no clients to wait for or to fine-tune",
    )


def _check_selection(settings: Settings, needs: Needs) -> None:
    rounds = settings.rounds
    chooser = "--select" if rounds.select else f"{settings.label}'s `select`"
    require(
        not (rounds.select and "select" in needs.hooks),
        f"{settings.label} chooses its own cohort; leave out --select",
    )
    require(
        rounds.cohort and rounds.cohort != rounds.clients,
        f"{chooser} chooses some of the clients for each round; give a --cohort below --clients",
    )
    require(
        type(order_of(settings.algorithm)) is Blocking,
        f"{chooser} needs rounds in which the server waits for all of a cohort that it has chosen",
    )
    require(
        not settings.stages.dp_clip,
        f"privacy rests on a random cohort, and {chooser} chooses one by the clients' data",
    )
    if rounds.select:
        require(
            not needs.personal_layers and "local_model" not in needs.hooks,
            f"--select ranks clients by the global model's loss, and {settings.label}'s have their own",
        )
