"""Timing finished rounds again, for the same network or another."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from fedsim.compare.records import Record
from fedsim.errors import BadInput, require
from fedsim.network.clock import Clock, TimedExchange
from fedsim.network.settings import NetworkSettings
from fedsim.runs import trace

KEYS = tuple(field.name for field in fields(NetworkSettings))


def retime(records: list[Record], changes: Mapping[str, Any], notes: list[str]) -> None:
    """Give each record the `sim_s` and the settings that a run with `changes` would have had."""
    known: dict[object, np.ndarray] = {}
    problems = []
    for record in records:
        rounds = record.column("round")
        if record.folder:
            record.config |= changes
        if not len(rounds):
            continue
        try:
            settings = _settings(record)
            text = _trace(record)
            seed = record.config.get("seed") if settings.speed_spread or settings.jitter else None
            key = (settings, record.config.get("clients"), seed, text)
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
    settings = _settings(record)
    text = _trace(record)
    try:
        clock = Clock(settings, record.config["clients"], record.config["seed"])
        for round in trace.decode(text):
            clock.advance(round, timeline)
            yield clock.seconds
    except (ValueError, LookupError) as error:
        raise BadInput(
            f"{record.path}: rounds.csv is damaged or does not fit config.toml ({error})"
        ) from error


def _settings(record: Record) -> NetworkSettings:
    return NetworkSettings(**{key: record.config[key] for key in KEYS if key in record.config})


def _trace(record: Record) -> str:
    if not record.folder:
        raise BadInput(f"{record.path} is a bare CSV file, and only a run's folder records its rounds")
    return record.folder.read_trace()
