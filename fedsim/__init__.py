"""fedsim: a simulator for federated learning and local-update SGD."""

import importlib
from typing import TYPE_CHECKING, Any

from fedsim.algorithm import Algorithm, Clients, Message, Server, bounded, head, is_norm, last_layers
from fedsim.cohort import Candidates, Inbox
from fedsim.errors import BadInput, RunFailed
from fedsim.tasks.task import Ratio, Task

if TYPE_CHECKING:
    from fedsim.api import run, sweep
    from fedsim.comparisons.results import Results, compare
    from fedsim.trained.run import Run

__version__ = "0.2.0"
__all__ = [
    "Algorithm",
    "BadInput",
    "Candidates",
    "Clients",
    "Inbox",
    "Message",
    "Ratio",
    "Results",
    "Run",
    "RunFailed",
    "Server",
    "Task",
    "bounded",
    "compare",
    "head",
    "is_norm",
    "last_layers",
    "run",
    "sweep",
]
# So that an algorithm's file imports only the interface. No module of the package may have one of these
# names, since importing it would put it in their place.
_LOADED_ON_USE = {
    "run": "fedsim.api",
    "Run": "fedsim.api",
    "sweep": "fedsim.api",
    "compare": "fedsim.comparisons.results",
    "Results": "fedsim.comparisons.results",
}


def __getattr__(name: str) -> Any:
    if name in _LOADED_ON_USE:
        return getattr(importlib.import_module(_LOADED_ON_USE[name]), name)
    raise AttributeError(f"module 'fedsim' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
