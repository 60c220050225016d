"""All the settings of one run, resolved from defaults, the algorithm's defaults, a config and flags."""

import typing
from collections.abc import Collection, Mapping
from dataclasses import MISSING, dataclass, fields, replace
from functools import cached_property
from typing import Any

from fedsim.algorithm import Algorithm, order_fields
from fedsim.data.settings import DataSettings, has_own_clients
from fedsim.errors import BadInput, require
from fedsim.identity.code import Code, read_code
from fedsim.models import catalog
from fedsim.models.settings import PretrainedSettings, SizeSettings
from fedsim.network.settings import NetworkSettings
from fedsim.orders import Gossip, order_of
from fedsim.orders.graph import GRAPHS
from fedsim.orders.named import NAMED, with_order
from fedsim.settings import algorithms, init, tasks
from fedsim.settings.combinations import check_combination
from fedsim.settings.files import FILES
from fedsim.settings.groups import (
    EngineSettings,
    ModelSettings,
    OptimizerSettings,
    OutputSettings,
    PlacementSettings,
    RateSettings,
    RoundSettings,
    TrackerSettings,
)
from fedsim.settings.layers import RIVALS, merge, settle_rivals, without_no
from fedsim.settings.sources import SHORT, SWITCHES, Values, key_of, read_config, spell_out
from fedsim.settings.stages import StageSettings
from fedsim.tasks.settings import LossSettings
from fedsim.util import usercode
from fedsim.util.fields import convert, flag, types_of
from fedsim.util.names import choose

DEFAULT_ALGORITHM = "localsgd"
GROUPS: dict[str, type] = {
    "rounds": RoundSettings,
    "optimizer": OptimizerSettings,
    "rate": RateSettings,
    "data": DataSettings,
    "model": ModelSettings,
    "size": SizeSettings,
    "pretrained": PretrainedSettings,
    "loss": LossSettings,
    "stages": StageSettings,
    "network": NetworkSettings,
    "placement": PlacementSettings,
    "engine": EngineSettings,
    "output": OutputSettings,
    "trackers": TrackerSettings,
}
TYPES = {name: kind for group in GROUPS.values() for name, kind in types_of(group).items()}
_DEFAULT_CLIENTS = 4
_OPTIMIZER_DEFAULTS: dict[str, Values] = {"adamw": {"lr": 1e-3}, "muon": {"lr": 0.02, "momentum": 0.95}}
_OPTIONAL = {field.name for group in GROUPS.values() for field in fields(group) if field.default is None}
# Other simulators' names, which are too unlike fedsim's for the nearest spelling to help.
_ELSEWHERE = {"algorithm": "algo", "strategy": "algo", "learning_rate": "lr", "local_steps": "tau"}
_ELSEWHERE |= dict.fromkeys(["accumulate", "grad_accum", "gradient_accumulation_steps"], "micro_batch")
_FIRST_FLAGS = """
    clients cohort client_dropout tau local_epochs epochs rounds batch_size weighting seed optimizer
    momentum nesterov weight_decay keep_momentum clip_grad lr schedule warmup_epochs scale_lr
    dataset data_dir partition val_fraction augment normalize train_samples test_samples model
    eval_every swa_start compress error_feedback aggregate faulty fault fault_scale dp_clip dp_noise
    dp_epsilon dp_delta network topology step_time speed_spread jitter device workers backend
    timeout precision engine wave deterministic out name checkpoint_every quiet tensorboard wandb
"""
"""Those of fedsim 0.1.0. An algorithm may have a flag with the name of any other, which it then hides."""
_RESERVED = {
    *_FIRST_FLAGS.split(),
    *SHORT,
    *SWITCHES,
    "algo",
    "config",
    "resume",
    "allow_changed_code",
    "help",
}


@dataclass(frozen=True)
class RunSettings:
    """One run's algorithm with its own flags, and every other setting in its group, all checked."""

    code: Code
    """Empty until `with_code`. As the first field, it is unpickled before any of the user's objects."""
    algo: Any
    """The algorithm's name, its place, or the class that was passed to `fedsim.run`."""
    algorithm_values: Values
    task_values: Values
    """The flags of a user's task."""
    explicit: tuple[str, ...]
    """The keys that the user set."""
    rounds: RoundSettings
    optimizer: OptimizerSettings
    rate: RateSettings
    data: DataSettings
    model: ModelSettings
    size: SizeSettings
    pretrained: PretrainedSettings
    loss: LossSettings
    stages: StageSettings
    network: NetworkSettings
    placement: PlacementSettings
    engine: EngineSettings
    output: OutputSettings
    trackers: TrackerSettings
    init_copy: str | None = None
    """A resumed run's own copy of the weights of --init, if those have gone or changed."""

    @property
    def algorithm(self) -> Algorithm:
        return with_order(algorithms.find(self.algo)[1], self.rounds.order)(**self.algorithm_values)

    @property
    def label(self) -> str:
        """The algorithm's short name."""
        return usercode.describe(self.algo).rpartition(":")[2].lower()

    @property
    def first_weights(self) -> str | None:
        """Where to read what --init names."""
        return self.init_copy or self.model.init

    @property
    def sources(self) -> Values:
        """Each setting that is given and may name the user's code, or a file other than data."""
        order = order_of(self.algorithm)
        named = {
            "algo": self.algo if usercode.is_reference(self.algo) else algorithms.find(self.algo)[1],
            "model": self.model.model,
            "dataset": self.data.dataset,
            "aggregate": self.stages.aggregate,
            "task": self.data.task,
            "init": self.first_weights,
            "graph": order.graph if isinstance(order, Gossip) and order.graph not in GRAPHS else None,
            "profiles": self.network.profiles,
        }
        return {key: source for key, source in named.items() if source is not None}

    def with_code(self) -> "RunSettings":
        """These settings, bound to the user's code and files as they are now."""
        sources = self.sources
        code = read_code({key: source for key, source in sources.items() if key not in FILES})
        code.digests.update({key: FILES[key](source) for key, source in sources.items() if key in FILES})
        return replace(self, code=code)

    def flat(self) -> Values:
        """What `config.toml` holds. The folder is left out, so that the file can start another run."""
        values = {"algo": self.algo, **self.algorithm_values, **self.task_values}
        for group in GROUPS:
            values |= _without(vars(getattr(self, group)), self.algorithm_values)
        return {
            key: usercode.describe(value) if callable(value) else value
            for key, value in values.items()
            if value is not None and key not in ("out", "name", "quiet")
        }

    def differences(self, stored: Values) -> set[str]:
        """The keys in which a stored run's config differs from these settings."""
        now = self._comparable
        keys = now.keys() | stored.keys()
        return {key for key in keys if now.get(key) != stored.get(key, self._implied.get(key))}

    @cached_property
    def _comparable(self) -> Values:
        return self.flat()

    @cached_property
    def _implied(self) -> Values:
        """What a config means by lacking a key: it is older than the setting, whose default then held."""
        groups = [*GROUPS.values(), type(self.algorithm)]
        rivals = {key for pair in RIVALS for key in pair}
        return {
            field.name: field.default
            for group in groups
            for field in fields(group)
            if field.name not in rivals
        }


def resolve(given: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> RunSettings:
    """Check and combine the sources of a run's settings.

    From the weakest, they are: the defaults, the algorithm's defaults, what the run of --init lends,
    the config that `given` names, and `given`.
    For a run that goes on, its `stored` config takes the place of the algorithm's defaults.
    """
    layers = _read_layers(given)
    if stored:
        layers.insert(0, dict(stored))
    algo, algorithm = algorithms.find(_take_algorithm(layers))
    label = usercode.describe(algo).rpartition(":")[2]
    order = _order_in(layers, algorithm)
    algorithm = with_order(algorithm, order)
    _check_own_flags(algorithm)
    task = None
    if not stored:
        layers.insert(0, _from_earlier_run(merge(layers), algorithm))
    if "task" not in types_of(algorithm):
        task = tasks.settle(layers, taken={*_RESERVED, *TYPES, *types_of(algorithm)})
    chosen = settle_rivals(merge(_checked(layer, algorithm, label, task) for layer in layers))
    # An algorithm's defaults may have changed since the run was stored.
    defaults = {} if stored else _defaults(algorithm, label, _without(chosen, types_of(algorithm)))
    values = settle_rivals(merge([defaults, chosen]))
    if order:
        values["order"] = order
    values["model"] = catalog.resolve(values.get("model", ModelSettings.model))

    own = {field.name: values.get(field.name, field.default) for field in fields(algorithm)}
    for key, value in own.items():
        require(value is not MISSING, f"{label} needs {flag(key)}")
    general = _without(values, own)
    groups = {
        name: group(**{field.name: general[field.name] for field in fields(group) if field.name in general})
        for name, group in GROUPS.items()
    }
    settings = RunSettings(
        code=Code(),
        algo=algo,
        algorithm_values=own,
        task_values=tasks.own_values(task, values),
        explicit=tuple(chosen),
        **groups,
    )
    check_combination(settings)
    # An order may have spelled its flags out, as it does the path of a graph's file.
    spelled = {key: value for key, value in vars(order_of(settings.algorithm)).items() if key in own}
    return replace(settings, algorithm_values=own | spelled)


def _without(values: Values, keys: Collection[str]) -> Values:
    return {key: value for key, value in values.items() if key not in keys}


def _read_layers(given: Mapping[str, Any]) -> list[Values]:
    """The config's values and the given ones, under their full names."""
    flags = spell_out(given)
    path = convert("config", str, flags.pop("config", None))
    config = spell_out(read_config(path)) if path else {}
    for key, value in (config | flags).items():
        require(
            not isinstance(value, list | dict),
            f"{flag(key)} has several values, or is a table; a run takes one value for each key, "
            "and `fedsim sweep` takes lists",
        )
    return [config, flags]


def _from_earlier_run(given: Values, algorithm: type[Algorithm]) -> Values:
    earlier = ModelSettings(init=convert("init", str, given.get("init"))).init
    chosen = {key: value for key, value in given.items() if value is not None}
    return _without(init.inherited(earlier, chosen), types_of(algorithm)) if earlier else {}


def _take_algorithm(layers: list[Values]) -> Any:
    """Take `algo` out of every layer, and return the strongest."""
    specs = [layer.pop("algo", None) for layer in layers]
    for spec in specs:
        require(spec is None or isinstance(spec, str | type), "--algo takes a name, a file or a class")
    winner = next(filter(None, reversed(specs)), DEFAULT_ALGORITHM)
    known = TYPES.keys() | _own_types(winner).keys()
    for layer, spec in zip(layers, specs, strict=True):
        # An algorithm that is replaced takes its own keys along.
        for key in layer.keys() - known:
            if spec and key in _own_types(spec):
                del layer[key]
    return winner


def _order_in(layers: list[Values], algorithm: type[Algorithm]) -> str | None:
    """The strongest --order. A plug-in may have a flag of that name."""
    order = merge(layers).get("order")
    if order is None or "order" in types_of(algorithm):
        return None
    return choose("order", convert("order", str, order), NAMED)


def _own_types(spec: Any) -> dict[str, Any]:
    return types_of(algorithms.find(spec)[1])


def _check_own_flags(algorithm: type[Algorithm]) -> None:
    for name in types_of(algorithm):
        place = f"{algorithm.__name__}.{name}"
        require(name not in _RESERVED, f"{place} has the name of fedsim's own {flag(name)}; rename it")
        require(name == name.lower(), f"{place} is a flag; spell it in lower case")


def _defaults(algorithm: type[Algorithm], label: str, chosen: Values) -> Values:
    """The defaults that depend on the algorithm, or on what the user has `chosen`."""
    try:
        layers = [_checked(spell_out(layer), algorithm, label) for layer in algorithms.defaults_of(algorithm)]
        defaults = settle_rivals(merge(_implied_by(layer) | layer for layer in layers))
    except BadInput as error:
        raise BadInput(f"{label}.defaults: {error}") from None
    usual_optimizer = defaults.get("optimizer", OptimizerSettings.optimizer)
    optimizer = chosen.get("optimizer", usual_optimizer)
    if optimizer != usual_optimizer:
        # The algorithm's rate was chosen for its own optimizer.
        defaults.pop("lr", None)
    defaults = _OPTIMIZER_DEFAULTS.get(str(optimizer), {}) | defaults | _implied_by(chosen)
    if has_own_clients(chosen):
        defaults["partition"] = "natural"
    if str((defaults | chosen).get("partition")).strip().lower() != "natural":
        defaults.setdefault("clients", _DEFAULT_CLIENTS)
    return defaults


def _implied_by(values: Values) -> Values:
    """The defaults that come with these values, whether the user or the algorithm has set them."""
    implied: Values = {}
    if values.get("select"):
        # Candidates are drawn by their size, which would otherwise count twice.
        implied["weighting"] = "uniform"
    if values.get("dp_clip"):
        implied["weighting"] = "uniform"
        # The channels' means and deviations would reach the model without any noise.
        implied["normalize"] = False
    return implied


def _checked(layer: Values, algorithm: type[Algorithm], label: str, task: Any = None) -> Values:
    """One layer's values under their fields' names and types."""
    kinds = TYPES | types_of(algorithm) | tasks.own_flags(task)
    checked = {}
    for name, given in layer.items():
        key, value = without_no(name, given, kinds)
        if key not in kinds:
            _refuse_misplaced(key, algorithm, label)
            key = key_of(choose("setting", flag(key), map(flag, kinds)))
        if key in ("model", "dataset", "task") and callable(value):
            checked[key] = value
        elif value is not None or key in _OPTIONAL:
            checked[key] = convert(key, kinds[key], value)
    return checked


def _refuse_misplaced(key: str, algorithm: type[Algorithm], label: str) -> None:
    """Refuse an unknown key for which there is better advice than the nearest spelling."""
    value = getattr(algorithm, key, None)
    if isinstance(value, int | float | str) and key not in typing.get_type_hints(algorithm):
        example = f"{key}: {type(value).__name__} = {value!r}"
        raise BadInput(f"{label}.{key} is not a flag; annotate it, as in `{example}`")
    if key in _ELSEWHERE:
        raise BadInput(f"unknown setting {flag(key)!r}. Did you mean {flag(_ELSEWHERE[key])}?")
    owners = [name for name in algorithms.shipped() if key in algorithms.flags_of(name)]
    hint = " For a Dirichlet split use --partition dirichlet:ALPHA." if key == "alpha" else ""
    orders = [name for name, order in NAMED.items() if key in {each.name for each in order_fields(order)}]
    if orders and not algorithm.overlap and not hasattr(algorithm, "order"):
        hint = f" It also comes with --order {orders[0]}."
    require(not owners, f"{flag(key)} belongs to {', '.join(owners)}, not to {label}.{hint}")
