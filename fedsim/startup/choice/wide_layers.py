"""Finding the dense layers that a wave can train without a copy for each client."""

import torch

from fedsim.adapter.repeatable import NoDropout
from fedsim.adapter.snapshot import undone
from fedsim.engine.engines import Tuned
from fedsim.engine.optimizer import RowOptimizer
from fedsim.engine.stacked.low_rank import LowRankLayers
from fedsim.experiment.experiment import Experiment
from fedsim.orders import Order, order_of
from fedsim.startup.build import Problem
from fedsim.state.rehearsal import HookFacts
from fedsim.tasks.batch import Batch, take
from fedsim.tasks.built_in import trial_batch
from fedsim.util.seeding import reseeded
from fedsim.util.tensors import Rows, cloned

_WIDE = 2**18
_CLIENTS = 2
_STEPS = 2
_SAMPLES = 4
_RATE = 0.01
# As for any gradient in fp32, where a ReLU that rounding flips can move it by so much.
_LIMIT = 0.03


def find_low_rank_slots(experiment: Experiment, problem: Problem, bf16: bool, hooks: HookFacts) -> list[int]:
    """The weights, by number, for which `LowRankLayers` saves work and is seen to take the right steps."""
    layout = problem.layout
    plan = experiment.plan
    settings = experiment.settings
    algorithm = settings.algorithm
    order = order_of(algorithm)
    start_alike = type(order).receive is Order.receive and not order.starts_differ
    descends = RowOptimizer(settings.optimizer).is_plain_descent and not hooks.edits_gradient
    has_waves = not settings.engine.deterministic and settings.engine.wave != 1 and plan.at_once > 1
    if not (start_alike and hooks.starts_from_server and descends and has_waves):
        return []
    rank = int(plan.steps.max()) * max(int(plan.batch.max()), 2)
    return [
        number
        for number, slot in enumerate(layout.slots["weights"])
        if slot.span.stop <= layout.shared["weights"]
        and len(slot.shape) == 2
        and slot.shape.numel() >= _WIDE
        and 2 * rank <= min(slot.shape)
        and takes_the_same_steps(problem, number, bf16)
    ]


def takes_the_same_steps(problem: Problem, number: int, bf16: bool) -> bool:
    """Whether each weight moves as it does when this one has its copies."""
    layout = problem.layout
    start = {kind: row.repeat(_CLIENTS, 1) for kind, row in layout.read().items()}
    try:
        with undone(layout.module), NoDropout(), reseeded(0):
            expected = _moves(problem, cloned(start), [])
            found = _moves(problem, cloned(start), [number])
        # It must also run as the run has it: dropout may be applied to the weight, and autocast turned off.
        with undone(layout.module), reseeded(0):
            _moves(problem, start, [number], bf16)
    except Exception:
        return False
    # A bias before BatchNorm moves by rounding alone.
    floor = 1e-4 * expected.norm()
    spans = [slot.span for slot in layout.slots["weights"]]
    return all(
        torch.dist(found[:, s], expected[:, s]) <= _LIMIT * expected[:, s].norm() + floor for s in spans
    )


def _moves(problem: Problem, rows: Rows, slots: list[int], bf16: bool = False) -> torch.Tensor:
    """How far a few steps of plain descent move each client's weights."""
    layout = problem.layout
    engine = Tuned(layout, bf16)
    views = layout.views(rows)
    before = rows["weights"].clone()
    grad = torch.zeros_like(before)
    grad_views = [slot.view(grad) for slot in layout.slots["weights"]]
    rates = before.new_full((_CLIENTS, 1), _RATE)
    count = _CLIENTS * _SAMPLES
    samples = problem.feed.spread(_STEPS * count)
    layers = LowRankLayers(views, slots, _STEPS, _SAMPLES, torch.bfloat16 if bf16 else layout.dtype)
    layers.begin(views)
    layout.set_training(True)
    for step in range(_STEPS):
        fields = trial_batch(problem.task, take(samples, slice(step * count, (step + 1) * count)), step)
        batch = Batch({name: values.unflatten(0, (_CLIENTS, _SAMPLES)) for name, values in fields.items()})
        step_number = torch.tensor([step], device=layout.device)
        with layers.step(views, grad_views, 0, step_number, _SAMPLES, rates) as (model, into):
            engine.gradient(model, batch, into)
        rows["weights"] -= _RATE * grad
    layers.finish(views)
    return rows["weights"] - before
