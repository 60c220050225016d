"""The gradient of a large batch, from several passes over parts of it."""

import torch

from fedsim.engine.engines import Engine, Outcome
from fedsim.state.wave import RowViews
from fedsim.tasks.batch import Batch

_ITEMS = "loss/items"


def micro_batches(batch: Batch, size: int, smallest: int) -> list[Batch]:
    """Even parts of at most `size` samples, or of `smallest` if the model needs more."""
    count = max(1, min(-(-batch.width // size), batch.width // smallest))
    fields = {name: values.tensor_split(count, 1) for name, values in batch.fields.items()}
    real = [None] * count if batch.real is None else batch.real.tensor_split(count, 1)
    return [
        Batch(
            {
                name: parts[number].clone(memory_format=torch.contiguous_format)
                for name, parts in fields.items()
            },
            real[number],
        )
        for number in range(count)
    ]


def accumulate(engine: Engine, rows: RowViews, parts: list[Batch]) -> Outcome:
    """As `Engine.gradient`, for each client's mean loss over all the parts."""
    score_names = engine.layout.forward.score_names
    grad = rows.grad
    total = torch.zeros_like(grad)
    counted = grad.new_zeros(len(grad), 1)
    outcomes = []
    for part in parts:
        outcome = engine.gradient(rows.model, part, rows.grad_views)
        # A part weighs as much as it has tokens, pixels or samples.
        if _ITEMS in score_names:
            count = outcome.scores[:, score_names.index(_ITEMS), None]
        elif part.real is not None:
            count = part.real.sum(1, keepdim=True)
        else:
            count = torch.full_like(counted, part.width)
        total.addcmul_(grad, count)
        counted += count
        # Without its output, which is the memory that this is meant to save.
        outcomes.append(Outcome(outcome.scores, outcome.untouched, None))
        del outcome
    torch.div(total, counted.where(counted > 0, 1), out=grad)
    untouched = [span for span in outcomes[0].untouched if all(span in each.untouched for each in outcomes)]
    return Outcome(torch.stack([each.scores for each in outcomes]).sum(0), untouched, None)
