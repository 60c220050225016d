"""Telling which of a sample's named fields are its input, its target and its client."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fedsim.data.settings import DataSettings
from fedsim.errors import BadInput, require
from fedsim.util.names import choose

INPUTS = ("x", "input", "inputs", "image", "images", "img", "features", "data", "pixel_values", "input_ids")
TEXTS = ("text", "sentence", "content", "review", "document")
LABELS = ("y", "label", "labels", "target", "targets", "class")
MASKS = ("mask", "masks", "segmentation", "annotation")
CLIENTS = ("client", "clients", "client_id")


@dataclass(frozen=True)
class Keys:
    """Which key holds what."""

    input: Any
    labels: list[Any]
    client: Any
    extras: list[Any]

    @property
    def used(self) -> list[Any]:
        named = [self.input, *self.labels, self.client, *self.extras]
        return list(dict.fromkeys(key for key in named if key is not None))


def choose_keys(keys: Sequence[Any], settings: DataSettings, problem: str) -> Keys:
    """By the flags, or else by the usual names. `problem` begins the message if neither tells."""
    labels = label_keys(keys, settings)
    client = client_key(keys, settings)
    rest = [key for key in keys if key not in (*labels, client, *columns(settings.ignore_columns, keys))]
    inputs = columns(settings.text_column, keys) or named(rest, INPUTS) or named(rest, TEXTS)
    # An input with another name is the first field, and a user's task finds it under both names.
    is_guessed = len(inputs) != 1 and bool(rest) and (settings.has_own_task or len(rest) == 1)
    if is_guessed:
        inputs = rest[:1]
    has_target = len(labels) == 1 or settings.label or (not labels and settings.may_lack_targets)
    if len(inputs) != 1 or not (has_target or (not labels and named(inputs, TEXTS))):
        raise BadInput(f"{problem}; cannot tell which they are among the keys {list(keys)[:8]}")
    extras = [key for key in rest if settings.keeps(str(key)) and (is_guessed or key != inputs[0])]
    return Keys(inputs[0], labels, client, [key for key in extras if key not in ("x", "y")])


def label_keys(keys: Sequence[Any], settings: DataSettings) -> list[Any]:
    return columns(settings.label, keys) or named(keys, LABELS) or named(keys, MASKS)


def client_key(keys: Sequence[Any], settings: DataSettings) -> Any:
    found = columns(settings.client_column, keys) or named(keys, CLIENTS)
    require(len(found) < 2, f"each of {found} may name the client; choose one with --client-column")
    return found[0] if found else None


def columns(given: str | None, keys: Sequence[Any]) -> list[Any]:
    """The keys that a flag names."""
    if not given:
        return []
    known = [str(key) for key in keys]
    names = [given] if given in known else given.split(",")
    return [name if name in known else choose("column", name, known) for name in names]


def named(keys: Sequence[Any], names: Sequence[str]) -> list[Any]:
    return [key for key in keys if str(key).lower() in names]
