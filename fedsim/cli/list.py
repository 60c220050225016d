"""`fedsim list`."""

import inspect
from collections.abc import Callable, Mapping

from fedsim.cli import flags
from fedsim.cli.parser import read_options, wants_help
from fedsim.data.settings import DATASETS, PARTITIONS
from fedsim.errors import BadInput
from fedsim.models.catalog import MODELS
from fedsim.settings import algorithms
from fedsim.settings.sources import shipped_configs
from fedsim.util.names import choose


def main(argv: list[str]) -> int:
    topics: dict[str, Callable[[], str]] = {
        "algorithms": _algorithms,
        "models": lambda: _table(MODELS),
        "datasets": lambda: _table(DATASETS),
        "partitions": lambda: _table(PARTITIONS),
        "configs": _configs,
    }
    if wants_help(argv):
        print(f"usage: fedsim list [{'|'.join(topics)}]\n\nShow what can be chosen by name.")
        return 0
    typed, _ = read_options(argv, {})
    chosen = [choose("topic", topic, topics) for topic in typed] or topics
    print("\n\n".join(f"{name.capitalize()}:\n{topics[name]()}" for name in chosen))
    return 0


def _algorithms() -> str:
    lines: list[str] = []
    for name in algorithms.files():
        try:
            algorithm = algorithms.find(name)[1]
            summary = (inspect.getdoc(algorithm) or "").partition("\n")[0]
            own_flags = flags.describe(algorithm, indent=6)
        except BadInput as error:
            summary = f"cannot be used: {error}"
            own_flags = ""
        lines.append(_table({name: summary}))
        if own_flags:
            lines.append(own_flags)
    return "\n".join(lines)


def _configs() -> str:
    paths = shipped_configs().items()
    return _table(
        {name: path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ") for name, path in paths}
    )


def _table(entries: Mapping[str, str]) -> str:
    return "\n".join(f"  {name:<17} {text}" for name, text in entries.items())
