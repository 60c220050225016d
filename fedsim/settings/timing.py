"""Synchronous rounds in which the simulated clock decides whose work counts."""

from typing import Any

from fedsim.errors import require
from fedsim.needs import Needs
from fedsim.network.devices import come_and_go
from fedsim.network.profiles import read_profiles
from fedsim.orders import Blocking, order_of


def is_first_come(settings: Any) -> bool:
    """Whether these `RunSettings` have a server that picks among clients by when they are there."""
    return _has_plain_rounds(settings) and (_limit(settings) is not None or come_and_go(settings.network))


def check_timing(settings: Any) -> None:
    name = settings.label
    rounds = settings.rounds
    network = settings.network
    require(
        network.topology == "server" or not network.server_bandwidth,
        "a ring has no server; use --server-bandwidth with --topology server",
    )
    # It also reads --profiles, so that a bad file is refused at once.
    come_and_go(network)
    if network.profiles and rounds.clients:
        read_profiles(network.profiles).check_clients(rounds.clients)
    limit = _limit(settings)
    if limit:
        require(
            _is_blocking(settings), f"{limit} is for rounds that wait for a cohort, which {name}'s do not"
        )
        require(network.topology == "server", f"{limit} is a server's decision; add --topology server")
    if rounds.overselect and rounds.overselect > 1 and rounds.clients:
        cohort = rounds.cohort or rounds.clients
        require(
            cohort < rounds.started(rounds.clients),
            f"--overselect {rounds.overselect:g} starts no more than the cohort's {cohort} of "
            f"{rounds.clients} clients; raise it, or choose a --cohort that leaves some over",
        )
    if is_first_come(settings):
        cause = limit or "a server that picks among the clients who are online"
        require(
            settings.stages.dp_clip is None,
            f"privacy is accounted for cohorts that are drawn at random, and {cause} favours some clients",
        )
        require(
            "select" not in Needs.of(settings.algorithm).hooks,
            f"{name} chooses its own cohort, which does not go with {cause}",
        )
        require(not rounds.select, f"--select chooses the cohort, which does not go with {cause}")


def _limit(settings: Any) -> str | None:
    if settings.rounds.overselect:
        return "--overselect"
    return "--deadline" if settings.rounds.deadline else None


def _is_blocking(settings: Any) -> bool:
    order = order_of(settings.algorithm)
    waits = isinstance(order, Blocking) and order.mode == "blocking" and not order.keeps_model
    return waits and not Needs.of(settings.algorithm).lockstep


def _has_plain_rounds(settings: Any) -> bool:
    return _is_blocking(settings) and settings.network.topology == "server"
