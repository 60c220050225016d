"""The one reader of command lines.

Letter case does not matter in a flag, nor does `_` for `-`, and `--flag=value` is `--flag value`.
It is not argparse because the flags of a run depend on its --algo, and are checked together with
those of a config.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from fedsim.errors import BadInput, require
from fedsim.settings.layers import without_no
from fedsim.settings.sources import Values, key_of
from fedsim.util.fields import CliText, convert, flag
from fedsim.util.names import choose

# These take NAME:NUMBER, which people type with a space.
_WITH_NUMBER = ("partition", "compress", "aggregate", "select")


class _Flag(NamedTuple):
    """One flag of a command line, before its type is known."""

    key: str
    words: list[CliText]
    """All that follows it, up to the next flag."""


def wants_help(argv: list[str]) -> bool:
    return any(key in ("h", "help") for key, _ in _split(argv)[1])


def read_lists(argv: list[str]) -> dict[str, list[Any]]:
    """Each flag with all its values, unchecked. A bare flag is true, and a repeated one keeps its last."""
    arguments, flags = _split(argv)
    if arguments:
        raise BadInput(f"{arguments[0]!r} is not a flag; flags look like --algo localsgd")
    lists: dict[str, list[Any]] = {}
    for key, words in flags:
        # The order decides between --augment and --no-augment.
        lists.pop(key, None)
        lists[key] = words or [True]
    return lists


def read_flags(argv: list[str]) -> Values:
    """Each flag with its one value, unchecked."""
    values: Values = {}
    for key, words in read_lists(argv).items():
        if len(words) == 1:
            values[key] = words[0]
        elif key == "schedule":
            values[key] = CliText(" ".join(words))
        elif key in _WITH_NUMBER and len(words) == 2 and words[1][:1].isdigit():
            raise BadInput(f"{flag(key)} takes one value; did you mean {':'.join(words)}?")
        else:
            raise BadInput(f"{flag(key)} takes one value, not {len(words)}; `fedsim sweep` takes lists")
    return values


def read_options(
    argv: list[str],
    kinds: Mapping[str, Any],
    spellings: Mapping[str, str] | None = None,
    repeatable: Collection[str] = (),
) -> tuple[list[str], Values]:
    """The arguments of a command whose flags are known, and the flags' values as their `kinds`.

    Arguments may stand anywhere. `spellings` are other names for flags. The values of a `repeatable`
    flag are joined by commas.
    """
    arguments, flags = _split(argv)
    values: Values = {}
    for name, words in flags:
        key = _known_key((spellings or {}).get(name, name), kinds)
        is_switch = kinds.get(key, bool) is bool
        has_value = bool(words) and (not is_switch or words[0].lower() in ("true", "false"))
        given = words.pop(0) if has_value else True
        arguments += words
        key, value = without_no(key, given, kinds)
        value = convert(key, kinds[key], value)
        values[key] = f"{values[key]},{value}" if key in repeatable and key in values else value
    return arguments, values


def _known_key(name: str, kinds: Mapping[str, Any]) -> str:
    require(kinds, f"unknown flag {flag(name)!r}; this command takes none")
    if kinds.get(name.removeprefix("no_")) is bool:
        return name
    return key_of(choose("flag", flag(name), map(flag, kinds)))


def _split(argv: list[str]) -> tuple[list[str], list[_Flag]]:
    """The words that belong to no flag, being before the first or after `--`, and the flags in order."""
    arguments: list[str] = []
    flags: list[_Flag] = []
    for position, word in enumerate(argv):
        if word == "--":
            return arguments + argv[position + 1 :], flags
        if _is_flag(word):
            name, equals, value = word.partition("=")
            flags.append(_Flag(key_of(name), [CliText(value)] if equals else []))
        elif flags:
            flags[-1].words.append(CliText(word))
        else:
            arguments.append(word)
    return arguments, flags


def _is_flag(word: str) -> bool:
    """A negative number is a value."""
    return word.startswith("--") or (word[:1] == "-" and word[1:2].isalpha() and word != "-inf")
