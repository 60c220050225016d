"""The flags of the stages, and which of them can go with which algorithm."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Literal

from fedsim.algorithm import Algorithm
from fedsim.errors import require
from fedsim.needs import PRIVATE, Needs
from fedsim.orders import order_of
from fedsim.util import usercode
from fedsim.util.extras import require_extra
from fedsim.util.fields import at_least, positive
from fedsim.util.names import choose_with_number, normalise_name

# Each kind with the default of its number; None where it takes none.
COMPRESSORS = {"bf16": None, "quantize": 8, "topk": 0.01, "lowrank": 4}
AGGREGATORS = {
    "mean": None,
    "median": None,
    "trimmed": 0.2,
    "krum": 0.2,
    "multikrum": 0.2,
    "bulyan": 0.2,
    "geomedian": None,
    "clip": 0,
}
_COLLUDING = ("alie", "ipm")
_IPM_SCALE = 0.1


@dataclass(frozen=True)
class StageSettings:
    """Compression, robustness and privacy"""

    compress: str | None = None
    """Compress uploads: bf16, quantize:BITS, topk:FRACTION or lowrank:RANK."""
    error_feedback: bool = True
    """Add what compression left out to the client's next message."""
    aggregate: str = "mean"
    """mean, median, trimmed:FRACTION (cut from each end), krum:, multikrum: or bulyan:FRACTION (assumed
    faulty), geomedian, clip:RADIUS, or your own file.py."""
    faulty: float = 0.0
    """The fraction of clients that misbehave."""
    fault: Literal["signs", "labels", "noise", "alie", "ipm"] = "signs"
    """What faulty clients do: flip their message's sign, train on flipped labels, send noise, or collude."""
    fault_scale: float | None = None
    """A flipped or noisy message's size over the honest one's (1), ipm's factor (0.1), or alie's z."""
    dp_clip: float | None = None
    """Turn on client-level differential privacy, clipping each client's upload to this L2 norm."""
    dp_noise: float | None = None
    """The noise multiplier: the noise's standard deviation over --dp-clip."""
    dp_epsilon: float | None = None
    """Choose the noise so that the whole run spends this epsilon."""
    dp_delta: float = 1e-5
    """The delta at which epsilon is stated."""
    dp_seed: int | None = None
    """Makes the noise and the cohorts repeat, for anyone who knows it (default: a fresh secret)."""

    def __post_init__(self) -> None:
        if self.compress and self.compress.lower() == "none":
            object.__setattr__(self, "compress", None)
        if self.compress:
            object.__setattr__(self, "compress", _spell("compressor", self.compress, COMPRESSORS))
            kind, size = parse(self.compress)
            require(kind != "quantize" or size in range(1, 17), "quantize:BITS takes 1 to 16 bits")
            require(kind != "topk" or 0 < size <= 1, "topk:FRACTION takes a fraction above 0, up to 1")
            require(kind != "lowrank" or (size >= 1 and size % 1 == 0), "lowrank:RANK takes 1, 2, 3, ...")
        object.__setattr__(self, "aggregate", _spell_rule(self.aggregate))
        if self.fault_scale is None and self.fault != "alie":
            object.__setattr__(self, "fault_scale", _IPM_SCALE if self.fault == "ipm" else 1.0)
        require(0 <= self.faulty <= 1, f"--faulty is a fraction from 0 to 1, not {self.faulty}")
        positive(self, "fault_scale", "dp_clip", "dp_epsilon", "dp_delta")
        at_least(self, 0, "dp_noise", "dp_seed")
        require(self.dp_seed is None or self.dp_clip, "--dp-seed is for privacy noise, and needs --dp-clip")
        require(self.dp_delta < 1, "--dp-delta must be below 1")
        require(
            (self.dp_clip is None) == (self.dp_noise is None and self.dp_epsilon is None),
            "differential privacy needs --dp-clip together with --dp-noise or --dp-epsilon",
        )
        if self.dp_noise or self.dp_epsilon:
            require_extra("opacus", "privacy accounting")

    @property
    def robust(self) -> bool:
        return self.aggregate != "mean"

    @property
    def clips_around_center(self) -> bool:
        return parse(self.aggregate)[0] == "clip"

    @property
    def colluding(self) -> bool:
        """Whether faulty clients forge their message from the honest ones."""
        return bool(self.faulty) and self.fault in _COLLUDING

    def faulty_among(self, clients: int) -> int:
        return round(self.faulty * clients)

    def scale_of_fault(self, cohort: int) -> float:
        """--fault-scale, or else the z at which alie's message hides behind a majority of the cohort."""
        if self.fault_scale is not None:
            return self.fault_scale
        faulty = self.faulty_among(cohort)
        honest = cohort - faulty
        supporters = cohort // 2 + 1 - faulty
        require(
            0 < 2 * supporters < honest,
            f"--fault alie has no z of its own for {faulty} faulty clients among {cohort}; "
            "give one, as in --fault-scale 1.5",
        )
        return NormalDist().inv_cdf((honest - supporters) / honest)

    def check_sizes(self, clients: int, cohort: int) -> None:
        """Refuse a fraction that comes to no client, and so would silently do nothing."""
        require(
            not self.faulty or self.faulty_among(clients),
            f"--faulty {self.faulty} of {clients} clients is none of them; raise it or --clients",
        )
        kind, fraction = parse(self.aggregate)
        require(
            kind != "trimmed" or not fraction or whole_clients(fraction, cohort),
            f"--aggregate {self.aggregate} trims none of a round's {cohort} clients; "
            "raise the fraction, or use more clients",
        )
        assumed = whole_clients(fraction, cohort)
        require(
            kind != "bulyan" or assumed <= most_faulty_for_bulyan(cohort),
            f"--aggregate {self.aggregate} assumes {assumed} faulty clients, which takes {4 * assumed + 3} "
            f"in a round, not {cohort}; lower the fraction, or use more clients",
        )
        require(
            kind not in ("multikrum", "bulyan") or not fraction or assumed,
            f"--aggregate {self.aggregate} assumes that none of a round's {cohort} clients is faulty; "
            "raise the fraction, or use more clients",
        )
        if self.faulty:
            self.scale_of_fault(cohort)

    def check_against(self, algorithm: Algorithm, name: str, weighting: str) -> None:
        """Refuse the combinations that would run but not mean what they claim."""
        needs = Needs.of(algorithm)
        require(
            not (needs.mean and self.robust and self.aggregate != "trimmed:0"),
            f"{name}'s server tracks the sum of its clients' states, which --aggregate {self.aggregate} "
            "would corrupt; use the mean or another algorithm",
        )
        require(
            not (needs.mean and self.compress and not self.error_feedback),
            f"{name}'s server tracks the sum of its clients' states, where the errors of --compress would "
            "pile up; leave out --no-error-feedback",
        )
        require(
            needs.changes or self.compress in (None, "bf16"),
            f"{name} sends whole values and not changes, which --compress {self.compress} would destroy; "
            "use bf16, or leave it out",
        )
        require(
            needs.changes or not self.faulty or self.fault == "labels",
            f"--fault {self.fault} corrupts a change, and {name} sends whole values; use --fault labels",
        )
        require(
            not (self.robust and "aggregate" in needs.hooks),
            f"{name} has an aggregation rule of its own; leave out --aggregate",
        )
        if self.dp_clip is None:
            return
        require(not self.robust, "the privacy noise is calibrated to a mean; leave out --aggregate")
        require(
            not self.colluding,
            f"--fault {self.fault} passes on what other clients send, which the privacy bound does not allow",
        )
        require(weighting == "uniform", "privacy bounds every client's weight alike; use --weighting uniform")
        require(
            not order_of(algorithm).keeps_model and not needs.personal_layers,
            f"{name}'s global model is built from weights that stay on the clients, which no noise covers; "
            "use an algorithm whose global model is the server's, such as fedavg",
        )
        require(
            not needs.mean,
            f"{name}'s server tracks the sum of its clients' states, which the clipping and the noise of "
            "privacy would corrupt; use another algorithm, such as fedavg",
        )
        needs.refuse_all_but(PRIVATE, name, "the privacy accounting does not cover; use another algorithm")


def parse(spec: str) -> tuple[str, float]:
    """Split a checked `kind:number`."""
    if is_users_rule(spec):
        return spec, 0.0
    kind, _, number = spec.partition(":")
    return kind, float(number or 0)


def whole_clients(fraction: float, count: int) -> int:
    """Rounded down, but 0.29 of 100 is 29."""
    return int(fraction * count + 1e-9)


def most_faulty_for_bulyan(cohort: int) -> int:
    return max(cohort - 3, 0) // 4


def is_users_rule(spec: str) -> bool:
    """`trimmed:inf` has the form of `module:name`, and is a bad number."""
    kind = normalise_name(spec.partition(":")[0])
    return usercode.is_reference(spec) and kind not in AGGREGATORS | COMPRESSORS


def load_rule(spec: str) -> Callable[..., Any]:
    """The user's function for --aggregate."""
    rule: Callable[..., Any] = usercode.load(spec)
    require(inspect.isfunction(rule), f"--aggregate {spec} is not a function of (messages, weights)")
    require(len(inspect.signature(rule).parameters) >= 2, f"--aggregate {spec} must take (messages, weights)")
    return rule


def _spell_rule(spec: str) -> str:
    if spec.endswith(".py"):
        spec = f"{spec}:aggregate"
    if is_users_rule(spec):
        load_rule(spec)
        return usercode.describe(spec)
    if normalise_name(spec) == "clip":
        return "clip"
    kind, number = choose_with_number("aggregation rule", spec.lower(), AGGREGATORS)
    if number is None:
        return kind
    if kind == "clip":
        require(0 < number < math.inf, "--aggregate clip:RADIUS takes a radius above 0")
    else:
        require(0 <= number < 0.5, "--aggregate takes a fraction from 0 to below 0.5")
    return f"{kind}:{number:.12g}"


def _spell(what: str, spec: str, kinds: dict[str, float | None]) -> str:
    kind, number = choose_with_number(what, spec.lower().replace("quantise", "quantize"), kinds)
    return kind if number is None else f"{kind}:{number:.12g}"
