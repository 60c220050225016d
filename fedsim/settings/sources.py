"""Where values come from: flags, TOML files and the Overlap-Local-SGD authors' short spellings."""

import codecs
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedsim.errors import BadInput, require
from fedsim.fields import Typed, convert, flag
from fedsim.names import choose

Values = dict[str, Any]

SHORT = {"size": "clients", "cp": "tau", "bs": "batch_size", "epoch": "epochs"}
# Each of these switches stands for the first values when true, and the second when false.
SWITCHES: dict[str, tuple[Values, Values]] = {
    "niid": ({"partition": "dirichlet:0.5"}, {}),
    "all_reduce": ({"algo": "sync"}, {}),
    "warmup": ({"warmup_epochs": 5.0}, {"warmup_epochs": 0.0}),
    "p": ({}, {}),
    "save": ({}, {}),
}
# These take NAME:NUMBER, which people type with a space.
_WITH_NUMBER = ("partition", "compress", "aggregate")


def key_of(name: str) -> str:
    return name.strip().lstrip("-").lower().replace("-", "_")


def wants_help(argv: list[str]) -> bool:
    return any(_is_flag(word) and key_of(word) in ("h", "help") for word in argv)


def _is_flag(word: str) -> bool:
    """A negative number is a value."""
    return word.startswith("--") or (word[:1] == "-" and word[1:2].isalpha() and word != "-inf")


def split_flags(argv: list[str]) -> dict[str, list[Typed]]:
    """Each flag with the words that follow it. A flag that is repeated keeps its last words."""
    found: dict[str, list[Typed]] = {}
    words: list[Typed] | None = None
    for word in argv:
        if _is_flag(word):
            name, equals, value = word.partition("=")
            found.pop(key_of(name), None)
            words = found[key_of(name)] = [Typed(value)] if equals else []
        elif words is None:
            raise BadInput(f"{word!r} is not a flag; flags look like --algo localsgd")
        else:
            words.append(Typed(word))
    return found


def read_flags(argv: list[str]) -> Values:
    """The command line as values; a bare flag is true."""
    values: Values = {}
    for key, words in split_flags(argv).items():
        require(
            key not in _WITH_NUMBER or len(words) != 2 or not words[1][:1].isdigit(),
            f"{flag(key)} takes one value; did you mean {':'.join(words)}?",
        )
        require(
            len(words) < 2 or key == "schedule",
            f"{flag(key)} takes one value, not {len(words)}; `fedsim sweep` takes lists",
        )
        values[key] = Typed(" ".join(words)) if words else True
    return values


def shipped_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted((Path(__file__).parent.parent / "configs").glob("*.toml"))}


def read_config(spec: str | Path) -> Values:
    """The values in a TOML file, in a run folder's config, or in the shipped config of that name."""
    path = Path(os.path.expanduser(spec))
    if os.path.isfile(path / "config.toml"):
        path = path / "config.toml"
    elif not os.path.exists(path) or os.path.isdir(path):
        require(len(path.parts) == 1, f"no such config file: {path}")
        path = shipped_configs()[choose("config", path.name.removesuffix(".toml"), shipped_configs())]
    try:
        data = path.read_bytes()
        # PowerShell's `>` writes UTF-16, and Notepad may start UTF-8 with a mark.
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return tomllib.loads(data.decode("utf-16" if wide else "utf-8-sig"))
    except (OSError, ValueError) as error:
        raise BadInput(f"cannot read {path} as TOML: {error}") from error


def spell_out(values: Mapping[str, Any]) -> Values:
    """The same values under their full names."""
    full: Values = {}
    for name, value in values.items():
        key = key_of(name)
        if key == "schedule" and isinstance(value, list | tuple):
            value = " ".join(map(str, value))
        if key in SWITCHES:
            meant = SWITCHES[key][0 if convert(key, bool, value) else 1]
        else:
            meant = {SHORT.get(key, key): value}
        for target, setting in meant.items():
            require(
                str(full.setdefault(target, setting)).lower() == str(setting).lower(),
                f"{flag(target)} is given twice, as {full[target]} and as {setting}",
            )
    return full
