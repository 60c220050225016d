"""Clients whose weights and gradient are not whole during a step, because dense layers step early."""

from dataclasses import fields
from typing import Any

from fedsim.algorithm import Clients
from fedsim.errors import require


class _WithoutRows(Clients):
    """Layers step early only if a rehearsal saw no use of these two. This stops any use that it missed."""

    def __getattribute__(self, name: str) -> Any:
        _refuse_rows(name)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        _refuse_rows(name)
        object.__setattr__(self, name, value)


def without_rows(clients: Clients) -> Clients:
    hidden = object.__new__(_WithoutRows)
    for field in fields(clients):
        object.__setattr__(hidden, field.name, getattr(clients, field.name))
    return hidden


def _refuse_rows(name: str) -> None:
    require(
        name not in ("x", "grad"),
        f"the algorithm uses clients.{name} only at some steps, so fedsim did not know to keep it whole; "
        "use it at every step, and choose with `torch.where`",
    )
