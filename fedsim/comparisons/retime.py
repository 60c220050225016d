"""Timing finished rounds again, for the same network or another."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from fedsim.comparisons.records import Record
from fedsim.errors import BadInput, require
from fedsim.network.clock import Clock, TimedExchange
from fedsim.network.devices import come_and_go
from fedsim.network.profiles import read_profiles
from fedsim.network.round import TIMED_MODES
from fedsim.network.settings import NetworkSettings
from fedsim.runs import trace

KEYS = tuple(field.name for field in fields(NetworkSettings))


def retime(records: list[Record], changes: Mapping[str, Any], notes: list[str]) -> None:
    """Give each record the `sim_s` and the settings that a run with `changes` would have had."""
    known: dict[object, np.ndarray] = {}
    problems = []
    for record in records:
        rounds = record.column("round")
        if record.folder and not len(rounds):
            _apply(changes, record)
        if not len(rounds):
            continue
        try:
            text = _trace(record)
            settings = NetworkSettings(**_flags(record) | dict(changes))
            _refuse_timed(record, settings, text)
            _apply(changes, record)
            _require_same_profiles(record, settings)
            seed = record.config.get("seed") if _is_random(settings) else None
            key = (settings, record.config.get("clients"), record.info.get("weights"), seed, text)
            if key not in known:
                known[key] = np.array([0.0, *replay(record)])
            require(rounds[-1] < len(known[key]), f"{record.path}: rounds.csv ends before metrics.csv does")
            record.metrics["sim_s"] = known[key][rounds.astype(int)]
        except BadInput as error:
            # The old network's times must not pass for the new one's.
            record.metrics.pop("sim_s", None)
            problems.append(f"cannot re-time: {error}")
    if problems and len(problems) == len(records):
        raise BadInput(problems[0])
    notes += problems


def replay(record: Record, timeline: list[TimedExchange] | None = None) -> Iterator[float]:
    """The simulated seconds at the end of each round."""
    text = _trace(record)
    # Such a run's times are in its trace, so it needs no file of profiles, which may be gone.
    settings = NetworkSettings() if _first_mode(text) in TIMED_MODES else NetworkSettings(**_flags(record))
    _require_same_profiles(record, settings)
    try:
        clock = Clock(
            settings, record.config["clients"], record.config["seed"], record.info.get("weights", 0)
        )
        for round in trace.decode(text):
            clock.advance(round, timeline)
            yield clock.seconds
    except (ValueError, LookupError) as error:
        raise BadInput(
            f"{record.path}: rounds.csv is damaged or does not fit config.toml ({error})"
        ) from error


def _apply(changes: Mapping[str, Any], record: Record) -> None:
    record.config |= changes
    if "profiles" in changes:
        record.info.setdefault("code", {})["profiles"] = read_profiles(changes["profiles"]).digest


def _require_same_profiles(record: Record, settings: NetworkSettings) -> None:
    recorded = record.info.get("code", {}).get("profiles")
    if recorded and settings.profiles:
        require(
            read_profiles(settings.profiles).digest == recorded,
            f"{settings.profiles} has changed since {record.path} ran; to use it, name it with --profiles",
        )


def _refuse_timed(record: Record, settings: NetworkSettings, text: str) -> None:
    """Refuse a run that would have trained differently."""
    run = f"{record.path} ({record.config.get('algo')})"
    mode = _first_mode(text)
    require(
        mode not in TIMED_MODES,
        f"{run} took its clients in the order of their arrival, so it would train differently; run it again",
    )
    has_server = settings.topology == "server"
    require(
        not (mode == "blocking" and has_server and come_and_go(settings)),
        f"{run} would pick its clients among those online, and so train differently; run it again",
    )
    require(
        has_server or not settings.server_bandwidth,
        f"{run} has a ring and no server; use --server-bandwidth with --topology server",
    )
    require(
        mode != "gossip" or not settings.server_bandwidth,
        f"{run} gossips and has no server; leave out --server-bandwidth",
    )


def _first_mode(text: str) -> str:
    return text.partition("\n")[2].partition(",")[2].partition(",")[0]


def _is_random(settings: NetworkSettings) -> bool:
    draws = (settings.speed_spread, settings.jitter, settings.link_spread, settings.availability)
    return any(draws) or bool(settings.server_bandwidth)


def _flags(record: Record) -> dict[str, Any]:
    """Those of the clock. An algorithm may have a flag of its own under such a name."""
    return {key: record.config[key] for key in KEYS if key in record.config and key not in record.algo_flags}


def _trace(record: Record) -> str:
    if not record.folder:
        raise BadInput(f"{record.path} is a bare CSV file, and only a run's folder records its rounds")
    return record.folder.read_trace()
