"""Refusing an algorithm with a method that nothing will ever call.

A misspelt hook, or one of another library, would leave users with the parent's rule under their own name.
"""

import difflib
import dis
import inspect
from functools import cache
from typing import Any

from fedsim.algorithm import FIRST_HOOKS, HOOKS
from fedsim.errors import BadInput
from fedsim.needs import hooks_of, parameters_of
from fedsim.util.reachable import Reachable, is_special, own_classes


@cache
def refuse_uncalled(algorithm: type) -> None:
    """Raise `BadInput` for the first method that the hooks cannot reach, with the way out."""
    reachable = _reachable(algorithm)
    for owner in own_classes(algorithm):
        for name in _public_methods(owner):
            if name in FIRST_HOOKS or name in hooks_of(algorithm):
                _check_hook(algorithm, owner, name, reachable)
            elif not _is_needed(algorithm, owner, name, reachable):
                raise BadInput(f"nothing calls {owner.__name__}.{name}. {_way_out(name)}")


def _reachable(algorithm: type) -> Reachable:
    return Reachable(algorithm, {*FIRST_HOOKS, *hooks_of(algorithm)})


def _way_out(name: str) -> str:
    if name in HOOKS:
        return f"To make it the hook, write `def {name}({', '.join(parameters_of(name))})`"
    nearest = [f"Did you mean {hook}? " for hook in difflib.get_close_matches(name, HOOKS, 1, 0.7)]
    return (
        f"{''.join(nearest)}fedsim calls only the hooks {', '.join(HOOKS)}. "
        "Call it from one of them, or start its name with _ if it is for your own use"
    )


def _is_needed(algorithm: type, owner: type, name: str, reachable: Reachable) -> bool:
    if reachable.includes(owner, name):
        return True
    if owner is algorithm:
        return False
    # A subclass may replace the hook that called its parent's helper, or the helper itself.
    parents = [parent for parent in own_classes(algorithm)[1:] if issubclass(parent, owner)]
    if any(_reachable(parent).includes(owner, name) for parent in parents):
        return True
    # An algorithm need not use all of a class that only offers helpers.
    helpers = [name for name, value in vars(owner).items() if callable(value) and not is_special(name)]
    return set(helpers).isdisjoint(FIRST_HOOKS) and any(
        reachable.includes(owner, helper) for helper in helpers
    )


def _check_hook(algorithm: type, owner: type, name: str, reachable: Reachable) -> None:
    winner = _owner_of(algorithm, name)
    if _is_built_in(winner) and not _is_built_in(owner) and not reachable.includes(owner, name):
        raise BadInput(
            f"nothing calls {owner.__name__}.{name}, because {winner.__name__}.{name} comes before it. "
            f"Put {owner.__name__} first among the parents of {algorithm.__name__}"
        )
    # To put a parent in lockstep is a choice. To write these hooks for a class in lockstep is a mistake.
    decider = _owner_of(algorithm, "lockstep")
    inherited = owner in decider.__mro__[1:]
    if name in ("send", "update") and not inherited and _returns_true(vars(decider)["lockstep"]):
        raise BadInput(
            f"nothing calls {owner.__name__}.{name}, because {decider.__name__}.lockstep is always True, and "
            "a round in lockstep only averages gradients. Edit those in `correct`, or start from Algorithm"
        )


def _returns_true(function: object) -> bool:
    """Whether the body is `return True`."""

    def body(of: Any) -> list[tuple[str, object]]:
        return [(each.opname, each.argval) for each in dis.get_instructions(of)]

    return inspect.isfunction(function) and body(function) == body(lambda: True)


def _owner_of(algorithm: type, name: str) -> type:
    return next(owner for owner in algorithm.__mro__ if name in vars(owner))


def _is_built_in(owner: type) -> bool:
    return owner.__module__.startswith("fedsim.")


def _public_methods(owner: type) -> list[str]:
    """A class method makes instances for the user's script, and a property only describes."""
    methods = [name for name, value in vars(owner).items() if callable(value) and not isinstance(value, type)]
    return [name for name in methods if not name.startswith("_")]
