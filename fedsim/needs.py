"""What an algorithm needs of the runtime. Stages, tasks, orders and `fedsim.optim` refuse by this record.

Each of them lists the hooks that it is known to be right for, and refuses all others. So a hook that is
added to `Algorithm` goes with none of them until somebody has thought about it.
"""

import inspect
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache

from fedsim.algorithm import FIRST_HOOKS, HOOKS, Algorithm
from fedsim.errors import BadInput
from fedsim.util.reachable import Reachable, own_classes

AVERAGING = frozenset({"validate", "init", "correct", "send", "update"})
"""The hooks of an algorithm that only corrects gradients, and whose server sees only a mean."""
OF_A_STEP = frozenset({"loss", "trains", "correct"})
PERSONAL_LAYERS = frozenset({"personal", "personal_layers"})
PRIVATE = AVERAGING | {"lockstep", "receive", "loss", "local_model", "global_model"}
"""With these, all that reaches the global model passes the clipping and the noise of a random cohort."""

_PURPOSES = {
    "receive": "chooses what its clients start from",
    "loss": "has a loss of its own",
    "correct": "corrects each step's gradient",
    "lockstep": "averages gradients in lockstep",
    "trains": "holds some layers still",
    "personal": "keeps layers on its clients",
    "personal_layers": "keeps layers on its clients",
    "local_model": "scores each client with a model of its own",
    "classify": "scores each client with a classifier of its own",
    "aggregate": "looks at each client's message",
    "global_model": "scores another model than the server's",
    "select": "chooses its own cohort",
}
PASSES = frozenset({"batch", "second_batch", "full_loss", "full_gradient"})
"""The attributes of `Clients` that run the model."""
_NEWER_ATTRIBUTES = {*PASSES, "class_counts"}
"""Code that reads one of these was not written for fedsim 0.1.0."""


@dataclass(frozen=True)
class Needs:
    """The hooks that an algorithm defines, and what it declares about itself."""

    hooks: frozenset[str]
    """The runtime calls these and no others. A plug-in's flag or helper of such a name is not among them."""
    passes: frozenset[str]
    """Those of the `PASSES` that its code mentions, if only for some later round."""
    reach: bool
    """It reads `clients.reach`."""
    sgd: bool
    """Its rule holds only for local SGD."""
    changes: bool
    """Its messages are changes, so that what one leaves out can go with the next."""
    mean: bool
    """Its server tracks a sum over clients."""
    classes: bool
    """It takes the model's output for a score of each class, and the target for one class."""

    @staticmethod
    def of(algorithm: Algorithm) -> "Needs":
        kind: type = type(algorithm)
        return Needs(
            hooks=hooks_of(kind),
            passes=_passes_of(kind),
            reach=algorithm.needs_reach,
            sgd=algorithm.needs_sgd or algorithm.needs_reach,
            changes=algorithm.sends_changes,
            mean=algorithm.needs_mean,
            classes=algorithm.needs_classes,
        )

    @property
    def lockstep(self) -> bool:
        return "lockstep" in self.hooks

    @property
    def personal_layers(self) -> bool:
        return not self.hooks.isdisjoint(PERSONAL_LAYERS)

    def refuse_all_but(self, hooks: Collection[str], name: str, reason: str) -> None:
        """Refuse the algorithm `name` if it has any other hook. `reason` follows ", which"."""
        for hook in sorted(self.hooks.difference(hooks)):
            purpose = _PURPOSES.get(hook, "has a hook")
            raise BadInput(f"{name} {purpose} (`{hook}`), which {reason}")


@cache
def hooks_of(algorithm: type) -> frozenset[str]:
    """The hooks that this class defines."""
    return frozenset(name for name in HOOKS if _looks_like_hook(algorithm, name)) - helpers_of(algorithm)


@cache
def helpers_of(algorithm: type) -> frozenset[str]:
    """Methods that look just like a newer hook, but that the class calls itself, as it could in 0.1.0."""
    owners = [owner for owner in own_classes(algorithm) if not owner.__module__.startswith("fedsim.")]
    built_in = {name for owner in own_classes(algorithm) if owner not in owners for name in vars(owner)}
    names = [name for name in {*HOOKS} - {*FIRST_HOOKS} - built_in if _looks_like_hook(algorithm, name)]
    if not names or Reachable(algorithm, HOOKS).reads_any(_NEWER_ATTRIBUTES):
        return frozenset()
    # A subclass may have replaced the hook that called its parent's helper.
    searches = [Reachable(owner, FIRST_HOOKS) for owner in owners]
    return frozenset(name for name in names if any(search.reads_any({name}) for search in searches))


@cache
def _passes_of(algorithm: type) -> frozenset[str]:
    reachable = Reachable(algorithm, hooks_of(algorithm))
    return frozenset(name for name in PASSES if reachable.reads_any({name}))


def parameters_of(hook: str) -> list[str]:
    return list(inspect.signature(getattr(Algorithm, hook)).parameters)


def _looks_like_hook(algorithm: type, name: str) -> bool:
    member = inspect.getattr_static(algorithm, name, None)
    if member is None or member is vars(Algorithm)[name]:
        return False
    if name in FIRST_HOOKS:
        return True
    return inspect.isfunction(member) and list(inspect.signature(member).parameters) == parameters_of(name)
