"""The flags of the stages, and which of them can go with which algorithm."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

from fedsim.algorithm import Algorithm
from fedsim.errors import require
from fedsim.needs import PRIVATE, Needs
from fedsim.orders import order_of
from fedsim.util.fields import at_least, positive
from fedsim.util.names import choose_with_number

# Each kind with the default of its number; None where it takes none.
COMPRESSORS = {"bf16": None, "quantize": 8, "topk": 0.01, "lowrank": 4}
AGGREGATORS = {"mean": None, "median": None, "trimmed": 0.2, "krum": 0.2, "geomedian": None}


@dataclass(frozen=True)
class StageSettings:
    """Compression, robustness and privacy"""

    compress: str | None = None
    """Compress uploads: bf16, quantize:BITS, topk:FRACTION or lowrank:RANK."""
    error_feedback: bool = True
    """Add what compression left out to the client's next message."""
    aggregate: str = "mean"
    """mean, median, trimmed:FRACTION (cut from each end), krum:FRACTION (assumed faulty) or geomedian."""
    faulty: float = 0.0
    """The fraction of clients that misbehave."""
    fault: Literal["signs", "labels", "noise"] = "signs"
    """What faulty clients do: flip their message's sign, train on flipped labels, or send noise."""
    fault_scale: float = 1.0
    """The size of a flipped or noisy message, relative to the honest one."""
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
        object.__setattr__(self, "aggregate", _spell("aggregation rule", self.aggregate, AGGREGATORS))
        require(0 <= parse(self.aggregate)[1] < 0.5, "--aggregate takes a fraction from 0 to below 0.5")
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
            require(find_spec("opacus"), 'privacy accounting needs Opacus: pip install ".[privacy]"')

    @property
    def robust(self) -> bool:
        return self.aggregate != "mean"

    def faulty_among(self, clients: int) -> int:
        return round(self.faulty * clients)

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
        if self.dp_clip is None:
            return
        require(not self.robust, "the privacy noise is calibrated to a mean; leave out --aggregate")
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
    kind, _, number = spec.partition(":")
    return kind, float(number or 0)


def whole_clients(fraction: float, count: int) -> int:
    """Rounded down, but 0.29 of 100 is 29."""
    return int(fraction * count + 1e-9)


def _spell(what: str, spec: str, kinds: dict[str, float | None]) -> str:
    kind, number = choose_with_number(what, spec.lower().replace("quantise", "quantize"), kinds)
    return kind if number is None else f"{kind}:{number:.12g}"
