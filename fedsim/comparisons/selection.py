"""`--where`: taking only the runs with some values of their settings."""

from collections.abc import Iterable, Mapping
from typing import Any

from fedsim.comparisons.identity import Settings, identify, short_name
from fedsim.comparisons.names import as_stored, spellings
from fedsim.comparisons.records import Record
from fedsim.errors import require
from fedsim.util.names import choose


def select(records: list[Record], where: Mapping[str, Any]) -> tuple[list[Record], dict[str, list[Any]]]:
    """The runs that have the values, and those values as the runs spell them, in the user's order.

    A run stays if the setting does not apply to it, so `mu=0.1` keeps FedAvg beside FedProx.
    """
    if not where:
        return records, {}
    settings = {record: record.config | values for record, values in identify(records).items()}
    keys = {key: None for values in settings.values() for key in values}
    wanted = {}
    for typed, given in where.items():
        key = choose("setting", typed, keys)
        wanted[key] = _values(key, given, settings.values())
    kept = [
        record
        for record, values in settings.items()
        if all(values[key] in wanted[key] for key in wanted if key in values)
    ]
    require(kept, "no run has all the values of --where")
    return kept, wanted


def _values(key: str, given: Any, settings: Iterable[Settings]) -> list[Any]:
    known: dict[str, list[Any]] = {}
    for value in dict.fromkeys(values[key] for values in settings if key in values):
        for text in dict.fromkeys(spellings(value)):
            known.setdefault(text, []).append(value)
    if isinstance(given, str):
        # A network's description has commas of its own.
        given = [given] if given in known else given.split(",")
    elif not isinstance(given, Iterable):
        given = [given]
    texts = [_spelled(key, as_stored(each).strip(), known) for each in given]
    return [value for text in texts for value in known[text]]


def _spelled(key: str, typed: str, known: Mapping[str, Any]) -> str:
    try:
        typed = as_stored(float(typed)) if typed not in known else typed
    except ValueError:
        typed = short_name(typed)
    return typed if typed in known else choose(f"value of {key}", typed, known)
