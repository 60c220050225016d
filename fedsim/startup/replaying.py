"""Which of a worker's work may be replayed as CUDA graphs."""

from collections.abc import Callable, Iterator

from torch import nn

from fedsim.adapter.snapshot import Snapshot
from fedsim.engine.graphs import Eager, Graphs
from fedsim.settings.run import RunSettings
from fedsim.startup.build import AlgorithmState
from fedsim.state.hooks import Hooks
from fedsim.state.layout import Layout


def make_graphs(
    settings: RunSettings, layout: Layout, state: AlgorithmState, note: Callable[[str], None]
) -> Eager:
    """A graph runs no Python, so work that depends on a Python value stays eager."""
    # Which steps are eager and which are replayed follows placement, so an exact run replays none.
    if layout.device.type != "cuda" or settings.engine.deterministic:
        return Eager()
    facts = state.server.hook_facts
    eager = {hook for hook in ("send", "update") if not facts.is_steady(hook)}
    stages = settings.stages
    if stages.robust or stages.compress or stages.faulty:
        # These depend on who the clients are, or draw from a seed for each.
        eager.add("send")
    if _keeps_python_state(state.server.hooks):
        eager |= {"send", "update"}
        if state.server.hooks.algorithm.overrides("correct"):
            eager.add("step")
            note("Steps run without CUDA graphs: the algorithm keeps state in Python, outside `state`")
    elif not facts.is_steady("correct"):
        eager.add("step")
        note("Steps run without CUDA graphs: `correct` reads the server's round, epoch, cohort or rate")
    weights = {slot.names[0]: slot.span for slot in layout.slots["weights"]}
    return Graphs(note, weights, eager)


def _keeps_python_state(hooks: Hooks) -> bool:
    """Whether a round changes a global, a closure's variable or a class's attribute that the hooks use."""
    holder = nn.Module()
    vars(holder)["algorithm"] = type(hooks.algorithm)
    before = Snapshot(holder)
    hooks.rehearse()
    has_iterator = any(isinstance(value, Iterator) for value in before.values.values())
    changed = bool(before.differences(Snapshot(holder)))
    before.restore()
    return changed or has_iterator
