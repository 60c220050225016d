"""Finding a user's task from its place, and its own flags."""

import difflib
import inspect
from collections.abc import Collection
from dataclasses import MISSING, fields
from typing import Any

from fedsim.errors import require
from fedsim.settings import plugins
from fedsim.settings.sources import Values
from fedsim.tasks.settings import LossSettings
from fedsim.tasks.task import METHODS, Task
from fedsim.util import usercode
from fedsim.util.fields import flag, types_of


def is_users(spec: Any) -> bool:
    return spec is not None and usercode.is_reference(spec)


def find(spec: Any) -> tuple[Any, type[Task]]:
    """Return the spelling of a user's task that works from any folder, and its class."""
    spelling, task = plugins.load(spec, Task)
    plugins.check_fields(task, Task, never_flags=vars(Task))
    _refuse_misspelt_methods(task)
    return spelling, task


def own_flags(spec: Any) -> dict[str, Any]:
    """The types of a task's flags, beside those of the loss, which every run knows."""
    kinds = types_of(find(spec)[1]) if is_users(spec) else {}
    return {name: kind for name, kind in kinds.items() if name not in types_of(LossSettings)}


def settle(layers: list[Values], taken: Collection[str]) -> Any:
    """Leave the strongest task, and its flags alone, in the layers. `taken` are all the other flags."""
    for layer in layers:
        layer |= _as_flags(layer)
    specs = [layer.pop("task", None) for layer in layers]
    winner = next(filter(None, reversed(specs)), None)
    if is_users(winner):
        winner = find(winner)[0]
    own = own_flags(winner)
    for name in own:
        place = f"{find(winner)[1].__name__}.{name}"
        require(name not in {*taken, "data"}, f"{place} has the name of another flag or value; rename it")
        require(name == name.lower(), f"{place} is a flag; spell it in lower case")
    for layer, spec in zip(layers, specs, strict=True):
        # A task that is replaced takes its own keys along.
        for key in layer.keys() - {*taken, *own}:
            if key in own_flags(spec):
                del layer[key]
    if winner is not None:
        layers[-1]["task"] = winner
    return winner


def own_values(spec: Any, values: Values) -> Values:
    """The value of each of the task's own flags, checked against its bounds."""
    if not is_users(spec):
        return {}
    task = find(spec)[1]
    names = own_flags(spec)
    own = {each.name: values.get(each.name, each.default) for each in fields(task) if each.name in names}
    for key, value in own.items():
        require(value is not MISSING, f"{task.__name__} needs {flag(key)}")
    with usercode.user_errors(task.__name__):
        task(**own)
    return own


def _as_flags(layer: Values) -> Values:
    """An instance as its class and the values of its fields, and a built-in class as its name."""
    spec = layer.get("task")
    values = {}
    if isinstance(spec, Task):
        shared = types_of(LossSettings)
        for each in fields(spec):
            value = getattr(spec, each.name)
            if each.name not in layer and (value != each.default or each.name not in shared):
                values[each.name] = value
        spec = type(spec)
    require(spec is None or isinstance(spec, str | type), "--task takes a name, a file, a class or a Task")
    if isinstance(spec, type) and spec.__module__.startswith("fedsim.tasks."):
        spec = getattr(spec, "targets", None) or spec
    return values | {"task": spec}


def _refuse_misspelt_methods(task: type[Task]) -> None:
    """Nothing would call them, and the task would silently lack its metrics."""
    for name, member in vars(task).items():
        if inspect.isfunction(member) and name not in METHODS and not name.startswith("_"):
            for meant in difflib.get_close_matches(name, METHODS, 1, 0.8):
                require(meant in vars(task), f"nothing calls {task.__name__}.{name}. Did you mean {meant}?")
    require(task.loss is not Task.loss, f"{task.__name__} needs a method `loss(self, output, batch)`")
