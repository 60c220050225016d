"""The flags of the simulated clock."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fedsim.errors import BadInput, require
from fedsim.util.fields import at_least, flag, positive
from fedsim.util.names import choose

PRESETS = {"datacentre": "10Gbps,0.1ms", "wan": "100Mbps,20ms", "mobile": "10Mbps,50ms"}
MAX_SPREAD = 10

_NUMBER = r"(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)"
_LINK = re.compile(rf"{_NUMBER}([kmgt]?)(bps|bits?/s|b/s),{_NUMBER}(s|ms|us|μs)", re.IGNORECASE)
_PREFIXES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "μs": 1e6}


class Link(NamedTuple):
    """One client's connection."""

    bytes_per_second: float
    latency: float
    """Seconds, one way."""


@dataclass(frozen=True)
class NetworkSettings:
    """The simulated clock (sim_s)"""

    network: str = "datacentre"
    """Each client's bandwidth and one-way latency, as in 100Mbps,20ms, or datacentre, wan or mobile."""
    topology: Literal["ring", "server"] = "ring"
    """Ring all-reduce, or a parameter server (the FedAvg family's default)."""
    step_time: float = 0.01
    """Simulated seconds of one local step on the median client."""
    speed_spread: float = 0.0
    """How unequal the clients are: the standard deviation of the logarithm of their step times."""
    jitter: float = 0.0
    """How much one client's steps vary: their standard deviation over their mean."""

    def __post_init__(self) -> None:
        spec = "".join(self.network.split())
        if spec[:1].isalpha():
            spec = choose("network", spec.lower().replace("center", "centre"), PRESETS)
        object.__setattr__(self, "network", spec)
        require(self.link.bytes_per_second > 0, f"--network {spec} needs a bandwidth above 0")
        positive(self, "step_time")
        at_least(self, 0, "speed_spread", "jitter")
        for name in ("speed_spread", "jitter"):
            require(
                getattr(self, name) <= MAX_SPREAD,
                f"{flag(name)} is a ratio such as 0.3, not a percentage, and is limited to {MAX_SPREAD}",
            )

    @property
    def link(self) -> Link:
        match = _LINK.fullmatch(PRESETS.get(self.network, self.network))
        if not match:
            raise BadInput(
                f"--network {self.network} must be a bandwidth and a latency with units, "
                f"as in 100Mbps,20ms, or one of {', '.join(PRESETS)}"
            )
        rate, prefix, unit, latency, time_unit = match.groups()
        # MB/s and mb/s differ eightfold, and people type either for both.
        require(
            unit.lower().startswith("bit") or unit == "bps" or unit == "b/s",
            f"--network {self.network}: give the bandwidth in bits, with a small b, as in 100Mbps,20ms",
        )
        bits = float(rate) * _PREFIXES[prefix.lower()]
        return Link(bits / 8, float(latency) / _PER_SECOND[time_unit.casefold()])
