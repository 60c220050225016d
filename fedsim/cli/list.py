"""`fedsim list`."""

import inspect
from collections.abc import Callable, Mapping

from fedsim.cli import flags
from fedsim.cli.parser import read_options, wants_help
from fedsim.comparisons.names import FAMILIES
from fedsim.data.settings import DATASETS, PARTITIONS
from fedsim.errors import BadInput
from fedsim.models.catalog import MODELS
from fedsim.orders.named import NAMED
from fedsim.settings import algorithms
from fedsim.settings.sources import shipped_configs
from fedsim.tasks.settings import TASKS
from fedsim.util.names import choose


def main(argv: list[str]) -> int:
    topics: dict[str, Callable[[], str]] = {
        "algorithms": _algorithms,
        "orders": _orders,
        "tasks": lambda: _table(TASKS),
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
    families: dict[str, list[str]] = {family: [] for family in FAMILIES}
    yours: list[str] = []
    for name in algorithms.files():
        try:
            algorithm = algorithms.find(name)[1]
        except BadInput as error:
            yours.append(_table({name: f"cannot be used: {error}"}))
            continue
        lines = families.setdefault(algorithm.family, []) if name in algorithms.shipped() else yours
        lines.append(_table({name: (inspect.getdoc(algorithm) or "").partition("\n")[0]}))
        own_flags = flags.describe(algorithm, indent=6)
        if own_flags:
            lines.append(own_flags)
    groups = families | {"Yours": yours}
    return "\n".join(f"\n {family}\n" + "\n".join(lines) for family, lines in groups.items() if lines)


def _orders() -> str:
    lines = []
    for name, order in NAMED.items():
        lines.append(_table({name: (inspect.getdoc(order) or "").partition("\n")[0]}))
        lines.append(flags.describe(order, indent=6))
    return "\n".join(lines)


def _configs() -> str:
    paths = shipped_configs().items()
    return _table(
        {name: path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ") for name, path in paths}
    )


def _table(entries: Mapping[str, str]) -> str:
    return "\n".join(f"  {name:<17} {text}" for name, text in entries.items())
