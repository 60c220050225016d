"""Which of a worker's work may be replayed as CUDA graphs."""

from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor, nn

from fedsim.adapter.snapshot import Snapshot, places_of
from fedsim.engine.graphs import Eager, Graphs
from fedsim.needs import OF_A_STEP
from fedsim.settings.run import RunSettings
from fedsim.startup.build import AlgorithmState
from fedsim.state.hooks import Hooks
from fedsim.state.layout import Layout
from fedsim.state.rehearsal import rehearse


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
    if state.uplink.holds_messages or stages.compress or stages.faulty:
        # These depend on who the clients are, or draw from a seed for each.
        eager.add("send")
    if _keeps_python_state(state.server.hooks):
        eager |= {"send", "update"}
        if state.server.hooks.defined & OF_A_STEP:
            eager.add("step")
            note("Steps run without CUDA graphs: the algorithm keeps state in Python, outside `state`")
    elif not facts.is_steady("correct"):
        eager.add("step")
        note(
            "Steps run without CUDA graphs: a hook of each step reads the server's round, epoch, cohort or "
            "rate, or all of a client's data"
        )
    if any(map(_drops_out_in_cudnn, layout.module.modules())):
        eager.add("step")
        note("Steps run without CUDA graphs: a recurrent layer has dropout, which a graph cannot reseed")
    weights = {slot.names[0]: slot.span for slot in layout.slots["weights"]}
    return Graphs(note, weights, eager, partial(_tensors_of, layout.module))


def _drops_out_in_cudnn(module: nn.Module) -> bool:
    """cuDNN has its own random state, which torch frees and makes anew on the host after each seeding."""
    scripted_from = getattr(module, "original_name", None)
    is_recurrent = isinstance(module, nn.RNNBase) or scripted_from in ("RNN", "LSTM", "GRU")
    return is_recurrent and bool(module.dropout)


def _tensors_of(module: nn.Module) -> list[Tensor]:
    values = (place.get() for place in places_of(module).values())
    return [value.detach() for value in values if isinstance(value, Tensor)]


def _keeps_python_state(hooks: Hooks) -> bool:
    """Whether a round changes a global, a closure's variable or an attribute that the hooks use."""
    holder = nn.Module()
    vars(holder)["algorithm"] = hooks.algorithm
    vars(holder)["its class"] = type(hooks.algorithm)
    before = Snapshot(holder)
    rehearse(hooks)
    has_iterator = any(isinstance(value, Iterator) for value in before.values.values())
    changed = bool(before.differences(Snapshot(holder)))
    before.restore()
    return changed or has_iterator
