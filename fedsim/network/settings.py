"""The flags of the simulated clock."""

import os
import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fedsim.errors import BadInput, require
from fedsim.util.fields import at_least, flag, positive
from fedsim.util.names import choose

PRESETS = {"datacentre": "10Gbps,0.1ms", "wan": "100Mbps,20ms", "mobile": "10Mbps,50ms"}
MAX_SPREAD = 10

_NUMBER = r"(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)"
_BANDWIDTH = re.compile(rf"{_NUMBER}([kmgt]?)(bps|bits?/s|b/s)", re.IGNORECASE)
_LATENCY = re.compile(rf"{_NUMBER}(s|ms|us|μs)", re.IGNORECASE)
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
    step_weights: int | None = None
    """Make a step's time follow the model's size: it is --step-time for a model of so many weights."""
    uplink: str | None = None
    """The bandwidth of uploads, as in 5Mbps (default: that of --network)."""
    link_spread: float | None = None
    """How unequal the links are: the standard deviation of the logarithm of their bandwidths."""
    server_bandwidth: str | None = None
    """What all clients share at the server in each direction, as in 1Gbps (default: no limit)."""
    group_network: str | None = None
    """The link between a client and its group in a hierarchy, as for --network (default: datacentre)."""
    availability: float | None = None
    """The part of each period for which a client is online (default: all of it)."""
    availability_period: float | None = None
    """Simulated seconds after which clients come and go again (default: 600, or the end of --profiles)."""
    profiles: str | None = None
    """A CSV file of the clients' speeds, links and times online; see docs/network.md."""

    def __post_init__(self) -> None:
        for name in ("network", "group_network"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, _spelled(getattr(self, name)))
                _link(name, getattr(self, name))
        for name in ("uplink", "server_bandwidth"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, "".join(getattr(self, name).split()))
                self.bandwidth(name)
        if self.profiles is not None:
            # A resume may start in another folder.
            object.__setattr__(self, "profiles", os.path.abspath(os.path.expanduser(self.profiles)))
            require(os.path.isfile(self.profiles), f"--profiles: no such file: {self.profiles}")
        positive(self, "step_time", "step_weights", "availability", "availability_period")
        at_least(self, 0, "speed_spread", "jitter", "link_spread")
        for name in ("speed_spread", "jitter", "link_spread"):
            require(
                (getattr(self, name) or 0) <= MAX_SPREAD,
                f"{flag(name)} is a ratio such as 0.3, not a percentage, and is limited to {MAX_SPREAD}",
            )
        require((self.availability or 0) <= 1, "--availability is a fraction such as 0.6, not a percentage")

    @property
    def link(self) -> Link:
        return _link("network", self.network)

    @property
    def group_link(self) -> Link:
        return _link("group_network", self.group_network or "datacentre")

    def bandwidth(self, name: str) -> float | None:
        """In bytes a second, if the field of this name is set."""
        spec = getattr(self, name)
        if spec is None:
            return None
        match = _BANDWIDTH.fullmatch(spec)
        if not match:
            raise BadInput(f"{flag(name)} {spec} must be a bandwidth with its unit, as in 100Mbps")
        return _bytes_per_second(match, f"{flag(name)} {spec}")


def _spelled(network: str) -> str:
    spec = "".join(network.split())
    if spec[:1].isalpha():
        return choose("network", spec.lower().replace("center", "centre"), PRESETS)
    return spec


def _link(name: str, spec: str) -> Link:
    first, _, second = PRESETS.get(spec, spec).partition(",")
    bandwidth = _BANDWIDTH.fullmatch(first)
    latency = _LATENCY.fullmatch(second)
    if not (bandwidth and latency):
        raise BadInput(
            f"{flag(name)} {spec} must be a bandwidth and a latency with units, "
            f"as in 100Mbps,20ms, or one of {', '.join(PRESETS)}"
        )
    seconds = float(latency[1]) / _PER_SECOND[latency[2].casefold()]
    return Link(_bytes_per_second(bandwidth, f"{flag(name)} {spec}"), seconds)


def _bytes_per_second(bandwidth: re.Match[str], typed: str) -> float:
    rate, prefix, unit = bandwidth.groups()
    # MB/s and mb/s differ eightfold, and people type either for both.
    require(
        unit.lower().startswith("bit") or unit == "bps" or unit == "b/s",
        f"{typed}: give the bandwidth in bits, with a small b, as in 100Mbps",
    )
    require(float(rate) > 0, f"{typed} needs a bandwidth above 0")
    return float(rate) * _PREFIXES[prefix.lower()] / 8
