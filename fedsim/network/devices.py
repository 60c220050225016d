"""The simulated clients: how fast each computes, what its link is, and when it is online."""

import math
from functools import cached_property

import numpy as np

from fedsim.errors import require
from fedsim.network.availability import Availability
from fedsim.network.links import Links, Queue
from fedsim.network.profiles import Profiles, read_profiles
from fedsim.network.round import Trip
from fedsim.network.settings import Link, NetworkSettings
from fedsim.util.seeding import stream

_PERIOD = 600.0


def come_and_go(settings: NetworkSettings) -> bool:
    """Whether any client is ever offline."""
    has_windows = bool(settings.profiles and read_profiles(settings.profiles).has_windows)
    require(
        not (has_windows and settings.availability),
        f"{settings.profiles} says when clients are online; leave out --availability",
    )
    require(
        has_windows or settings.availability or not settings.availability_period,
        "--availability-period needs --availability, or --profiles with times online",
    )
    return has_windows or (settings.availability or 1) < 1


class Devices:
    """A function of the flags and the seed, so two algorithms with one seed meet the same clients."""

    def __init__(self, settings: NetworkSettings, clients: int, seed: int, weights: int = 0) -> None:
        """`weights` is the model's size, which only --step-weights needs."""
        self.settings = settings
        self.count = clients
        self.seed = seed
        self.profiles = read_profiles(settings.profiles) if settings.profiles else Profiles()
        self.profiles.check_clients(clients)
        self.step_times = self.profiles.column("step_time", clients, settings.step_time)
        self.step_times /= self.profiles.column("speed", clients, 1.0)
        if settings.speed_spread:
            self.step_times *= stream(seed, "speeds").lognormal(0, settings.speed_spread, clients)
        if settings.step_weights:
            require(weights, "--step-weights needs the size of the model, which is not recorded")
            self.step_times *= weights / settings.step_weights
        self.availability = self._availability() if come_and_go(settings) else None

    @cached_property
    def links(self) -> Links:
        """From each client to the server, or to its peers."""
        return self._own(self.to_server(self.count))

    @cached_property
    def group_links(self) -> Links:
        """From each client to its group."""
        return self._own(self._alike(self.count, self.settings.group_link, None, None))

    def to_server(self, count: int) -> Links:
        """So many links just as the flags describe them."""
        settings = self.settings
        uplink = settings.bandwidth("uplink")
        return self._alike(count, settings.link, uplink, settings.bandwidth("server_bandwidth"))

    def _alike(self, count: int, link: Link, uplink: float | None, server: float | None) -> Links:
        return Links(
            up=np.full(count, uplink or link.bytes_per_second),
            down=np.full(count, link.bytes_per_second),
            latency=np.full(count, link.latency),
            is_ring=self.settings.topology == "ring",
            server=server or math.inf,
        )

    def _own(self, usual: Links) -> Links:
        factors = stream(self.seed, "links").lognormal(0, self.settings.link_spread or 0, self.count)
        return Links(
            up=factors * self.profiles.column("up", self.count, usual.up[0]),
            down=factors * self.profiles.column("down", self.count, usual.down[0]),
            latency=self.profiles.column("latency", self.count, usual.latency[0]),
            is_ring=usual.is_ring,
            server=usual.server,
        )

    def _availability(self) -> Availability:
        settings = self.settings
        if settings.availability is None:
            return self.profiles.availability(self.count, settings.availability_period)
        period = settings.availability_period or _PERIOD
        starts = stream(self.seed, "availability").uniform(0, period, self.count)
        lengths = np.full(self.count, settings.availability * period)
        return Availability(np.arange(self.count), starts, lengths, period)

    def jitter(self, number: int) -> np.random.Generator | None:
        """What varies the steps that begin in the round of this number."""
        return stream(self.seed, "jitter", number) if self.settings.jitter else None

    def busy(self, clients: np.ndarray, steps: np.ndarray, jitter: np.random.Generator | None) -> np.ndarray:
        """The seconds of work in [..., client] steps."""
        if jitter:
            # Each step's time is gamma-distributed, so one draw gives the sum of any number of them.
            variance = self.settings.jitter**2
            steps = jitter.gamma(steps / variance, variance)
        return steps * self.step_times[clients]

    def finish(self, clients: np.ndarray, start: np.ndarray, busy: np.ndarray) -> np.ndarray:
        """When each client's work is done."""
        if self.availability is None:
            return start + busy
        return np.array(list(map(self.availability.finish, clients, start, busy)))

    def waits(self, now: float) -> np.ndarray:
        """For each client, the seconds until it is online."""
        return self.availability.waits(now) if self.availability else np.zeros(self.count)

    def quickest_trip(self, steps: np.ndarray, up: int, down: int) -> float:
        """The fewest seconds in which any client can download, take its steps and upload."""
        links = self.links
        busy = 0 if self.settings.jitter else steps * self.step_times
        transfers = up / links.up.clip(max=links.server) + down / links.down.clip(max=links.server)
        return float(np.min(busy + transfers + 2 * links.latency))

    def race(
        self, number: int, now: float, clients: np.ndarray, steps: np.ndarray, up: int, down: int
    ) -> list[Trip]:
        """These clients are all sent the model `now`. Their trips, in the order in which they end."""
        links = self.links
        busy = self.busy(clients, steps, self.jitter(number))
        # Going by id, the same clients would always lose a tie and come last in the server's queue.
        shuffled = stream(self.seed, "queue", number).permutation(len(clients))
        clients = clients[shuffled]
        downloads = Queue(links.server)
        start = np.array([links.downloaded(client, now, down, downloads) for client in clients])
        finish = self.finish(clients, start, busy[shuffled])
        uploads = Queue(links.server)
        trips = []
        for place in np.argsort(finish, kind="stable"):
            client = int(clients[place])
            arrived = links.uploaded(client, finish[place], up, uploads)
            trips.append(Trip(client, now, float(start[place]), float(finish[place]), arrived))
        return sorted(trips, key=lambda trip: trip.arrived)
