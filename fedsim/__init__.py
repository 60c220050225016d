"""fedsim: a simulator for federated learning and local-update SGD."""

from typing import TYPE_CHECKING, Any

from fedsim.algorithm import Algorithm, Clients, Message, Server, bounded, head, is_norm, last_layers
from fedsim.cohort import Candidates, Inbox
from fedsim.errors import BadInput, RunFailed
from fedsim.tasks.task import Ratio, Task

if TYPE_CHECKING:
    from fedsim.api import run
    from fedsim.runs.run import Run

__version__ = "0.1.0"
__all__ = [
    "Algorithm",
    "BadInput",
    "Candidates",
    "Clients",
    "Inbox",
    "Message",
    "Ratio",
    "Run",
    "RunFailed",
    "Server",
    "Task",
    "bounded",
    "head",
    "is_norm",
    "last_layers",
    "run",
]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that an algorithm's file imports only the interface.
    if name in ("run", "Run"):
        from fedsim import api

        return getattr(api, name)
    raise AttributeError(f"module 'fedsim' has no attribute {name!r}")
