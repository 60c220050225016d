"""Config files, and the spellings of settings, among them the Overlap-Local-SGD authors' short ones."""

import codecs
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedsim.errors import BadInput, require
from fedsim.util.fields import convert, flag
from fedsim.util.names import choose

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


def key_of(name: str) -> str:
    return name.strip().lstrip("-").lower().replace("-", "_")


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
