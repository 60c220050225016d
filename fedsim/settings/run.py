"""All the settings of one run, resolved from defaults, the algorithm's defaults, a config and flags."""

import typing
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any

from fedsim import usercode
from fedsim.algorithm import Algorithm
from fedsim.data.settings import DataSettings
from fedsim.errors import BadInput, require
from fedsim.fields import convert, flag, types_of
from fedsim.identity.code import Code, read_code
from fedsim.models import catalog
from fedsim.names import choose
from fedsim.network.settings import NetworkSettings
from fedsim.settings import algorithms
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
from fedsim.settings.sources import SHORT, SWITCHES, Values, read_config, spell_out
from fedsim.settings.stages import StageSettings

DEFAULT_ALGORITHM = "localsgd"
GROUPS: dict[str, type] = {
    "rounds": RoundSettings,
    "optimizer": OptimizerSettings,
    "rate": RateSettings,
    "data": DataSettings,
    "model": ModelSettings,
    "stages": StageSettings,
    "network": NetworkSettings,
    "placement": PlacementSettings,
    "engine": EngineSettings,
    "output": OutputSettings,
    "trackers": TrackerSettings,
}
TYPES = {name: kind for group in GROUPS.values() for name, kind in types_of(group).items()}
# Giving one of a pair displaces the other's value from any weaker source.
RIVALS = (("tau", "local_epochs"), ("epochs", "rounds"), ("dp_noise", "dp_epsilon"))
_OPTIONAL = {field.name for group in GROUPS.values() for field in fields(group) if field.default is None}
# Other simulators' names, which are too unlike fedsim's for the nearest spelling to help.
_ELSEWHERE = {"algorithm": "algo", "strategy": "algo", "learning_rate": "lr", "local_steps": "tau"}
_RESERVED = {*TYPES, *SHORT, *SWITCHES, "algo", "config", "resume", "help"}


@dataclass(frozen=True)
class RunSettings:
    """Each component is handed its own group of these, never the whole."""

    code: Code
    """Empty until `with_code`. As the first field, it is unpickled before any of the user's objects."""
    algo: Any
    """The algorithm's name, its place, or the class that was passed to `fedsim.run`."""
    algorithm_values: Values
    explicit: tuple[str, ...]
    """The keys that the user set."""
    rounds: RoundSettings
    optimizer: OptimizerSettings
    rate: RateSettings
    data: DataSettings
    model: ModelSettings
    stages: StageSettings
    network: NetworkSettings
    placement: PlacementSettings
    engine: EngineSettings
    output: OutputSettings
    trackers: TrackerSettings

    @property
    def algorithm(self) -> Algorithm:
        return algorithms.find(self.algo)[1](**self.algorithm_values)

    @property
    def label(self) -> str:
        """The algorithm's short name."""
        return usercode.describe(self.algo).rpartition(":")[2].lower()

    def with_code(self) -> "RunSettings":
        """These settings, bound to the user's code as it is now."""
        algo = self.algo if usercode.is_reference(self.algo) else type(self.algorithm)
        specs = {"algo": algo, "model": self.model.model, "dataset": self.data.dataset}
        return replace(self, code=read_code(specs))

    def flat(self) -> Values:
        """What `config.toml` holds. The folder is left out, so that the file can start another run."""
        values = {"algo": self.algo, **self.algorithm_values}
        for group in GROUPS:
            values |= vars(getattr(self, group))
        return {
            key: usercode.describe(value) if callable(value) else value
            for key, value in values.items()
            if value is not None and key not in ("out", "name", "quiet")
        }


def resolve(given: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> RunSettings:
    """Check and combine what the user gave, the `config` that it names, and a run's `stored` one."""
    top = spell_out(given)
    config = convert("config", str, top.pop("config", None))
    base = spell_out(read_config(config)) if config else {}
    for key, value in (base | top).items():
        require(
            not isinstance(value, list | dict),
            f"{flag(key)} has several values, or is a table; a run takes one value for each key, "
            "and `fedsim sweep` takes lists",
        )
    if stored:
        top, base = _merge([base, top]), dict(stored)
    algo, algorithm = algorithms.find(_choose_algorithm(top, base))
    own = types_of(algorithm)
    for name in own.keys() & _RESERVED:
        raise BadInput(f"{algorithm.__name__}.{name} has the name of fedsim's own {flag(name)}; rename it")
    for name in own:
        require(name == name.lower(), f"{algorithm.__name__}.{name} is a flag; spell it in lower case")

    label = usercode.describe(algo).rpartition(":")[2]
    for key in (base | top).keys() - {*TYPES, *own, *typing.get_type_hints(algorithm)}:
        require(
            not isinstance(value := getattr(algorithm, key, None), int | float | str),
            f"{label}.{key} is not a flag; annotate it, as in `{key}: {type(value).__name__} = {value!r}`",
        )
    chosen = _merge([_check(layer, own, label) for layer in (base, top)])
    defaults = _defaults(algorithm, label)
    if chosen.get("optimizer") not in (None, defaults.get("optimizer", OptimizerSettings.optimizer)):
        # The algorithm's rate was chosen for its own optimizer.
        defaults.pop("lr", None)
    if (defaults | chosen).get("optimizer") == "adamw":
        defaults.setdefault("lr", 1e-3)
    if chosen.get("dp_clip"):
        defaults["weighting"] = "uniform"
    natural = str(chosen.get("partition", "")).strip().lower() == "natural"
    values = _merge([{"clients": None if natural else 4}, defaults, chosen])
    values["model"] = catalog.resolve(values.get("model", ModelSettings.model))

    for field in fields(algorithm):
        values.setdefault(field.name, field.default)
        require(values[field.name] is not MISSING, f"{label} needs {flag(field.name)}")
    groups = {
        name: group(**{key: values[key] for key in types_of(group) if key in values})
        for name, group in GROUPS.items()
    }
    settings = RunSettings(Code(), algo, {key: values[key] for key in own}, tuple(chosen), **groups)
    check_combination(settings)
    return settings


def check_combination(settings: RunSettings) -> None:
    """Refuse settings that are each fine but cannot go together."""
    name, rounds, optimizer = settings.label, settings.rounds, settings.optimizer
    with usercode.blamed(name):
        algorithm = settings.algorithm
        if rounds.clients:
            algorithm.validate(rounds.clients)
    if rounds.clients:
        settings.stages.check_sizes(rounds.clients, rounds.cohort or rounds.clients)
    sampled = bool(rounds.client_dropout or (rounds.cohort and rounds.cohort < (rounds.clients or 0)))
    if algorithm.overlap:
        require(not sampled, f"{name} needs every client in every round; drop --cohort and --client-dropout")
    if algorithm.overrides("lockstep"):
        require(
            not algorithm.overlap and not algorithm.overrides("personal"),
            f"{name}: clients in lockstep share one model, so they cannot overlap or keep personal layers",
        )
        require(
            not settings.stages.dp_clip or rounds.tau == 1,
            f"{name} sends at every step, and privacy is accounted once a round; use --tau 1",
        )
    if algorithm.needs_reach:
        require(optimizer.optimizer == "sgd", f"{name} is only right for local SGD; use --optimizer sgd")
        require(
            not (optimizer.keep_momentum and optimizer.momentum),
            f"{name} is only right when momentum is reset each round; use --no-keep-momentum",
        )
    settings.stages.check_against(algorithm, name, rounds.weighting)


def _choose_algorithm(top: Values, base: Values) -> Any:
    """Take `algo` out of both sources. A config's algorithm that is replaced takes its own keys along."""
    replaced, spec = base.pop("algo", None), top.pop("algo", None)
    for value in (replaced, spec):
        require(value is None or isinstance(value, str | type), "--algo takes a name, a file or a class")
    if replaced and spec:
        for key in list(base):
            foreign = key not in TYPES and key not in types_of(algorithms.find(spec)[1])
            if foreign and key in types_of(algorithms.find(replaced)[1]):
                del base[key]
    return spec or replaced or DEFAULT_ALGORITHM


def _defaults(algorithm: type[Algorithm], label: str) -> Values:
    own, layers = types_of(algorithm), algorithms.defaults_of(algorithm)
    try:
        return _merge([_check(spell_out(layer), own, label) for layer in layers])
    except BadInput as error:
        raise BadInput(f"{label}.defaults: {error}") from None


def _check(layer: Values, own: dict[str, Any], label: str) -> Values:
    """One source's values under their fields' names and types."""
    kinds = TYPES | own
    checked = {}
    for key, value in layer.items():
        if key not in kinds and kinds.get(key.removeprefix("no_")) is bool:
            key, value = key.removeprefix("no_"), not convert(key, bool, value)
        if key not in kinds:
            _refuse_foreign(key, label)
            key = choose("setting", flag(key), map(flag, kinds))[2:].replace("-", "_")
        if value is None and key not in _OPTIONAL:
            continue
        is_function = key in ("model", "dataset") and callable(value)
        checked[key] = value if is_function else convert(key, kinds[key], value)
    return checked


def _refuse_foreign(key: str, label: str) -> None:
    if key in _ELSEWHERE:
        raise BadInput(f"unknown setting {flag(key)!r}. Did you mean {flag(_ELSEWHERE[key])}?")
    owners = [name for name in algorithms.shipped() if key in algorithms.flags_of(name)]
    hint = " For a Dirichlet split use --partition dirichlet:ALPHA." if key == "alpha" else ""
    require(not owners, f"{flag(key)} belongs to {', '.join(owners)}, not to {label}.{hint}")


def _merge(layers: list[Values]) -> Values:
    merged: Values = {}
    for layer in layers:
        merged |= layer
        for pair in RIVALS:
            given = [key for key in pair if layer.get(key) is not None]
            require(len(given) < 2, f"give {flag(pair[0])} or {flag(pair[1])}, not both")
            if given:
                merged |= {key: None for key in pair if key not in given}
            elif all(merged.get(key) is None for key in pair):
                merged = {key: value for key, value in merged.items() if key not in pair}
    return merged
