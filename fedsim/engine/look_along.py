"""`look_along` for a wave whose wide layers have neither their weights nor their gradient in the rows."""

import torch
from torch import Tensor

from fedsim.engine.engines import Engine, Objective
from fedsim.engine.stacked.low_rank import LowRankLayers
from fedsim.state.layout import STATISTICS, Layout
from fedsim.state.wave import RowViews
from fedsim.tasks.batch import Batch


def step_size(size: float, length: Tensor) -> Tensor:
    """What takes a gradient of this length to the length `size`. One that is zero stays so."""
    return size / length.clamp(min=1e-16)


def gradient_nearby(
    engine: Engine,
    rows: RowViews,
    low_rank: LowRankLayers,
    batch: Batch,
    objective: Objective | None,
    size: float,
    normalise: bool,
) -> None:
    """Replace the step's gradient: in the rows, and in the factors of the wide layers."""
    spans = _spans_in_rows(engine.layout, low_rank)
    layers = low_rank.latest.values()
    length = torch.ones_like(rows.clients.lr)
    if normalise:
        squares = [rows.grad[:, span].square().sum(1) for span in spans]
        squares += [layer.squared_norm() for layer in layers]
        length = torch.stack(squares, 1).sum(1, keepdim=True).sqrt()
    sizes = step_size(size, length)

    weights = rows.tensors["weights"]
    nearby = torch.empty_like(weights)
    for span in spans:
        torch.addcmul(weights[:, span], rows.grad[:, span], sizes, out=nearby[:, span])
    for layer in layers:
        layer.move_instead(sizes)

    statistics = {kind: rows.tensors[kind].clone() for kind in STATISTICS}
    views = engine.layout.views({"weights": nearby, **statistics})
    with low_rank.standing_in(views, rows.grad_views) as (model, into):
        engine.gradient(model, batch, into, objective=objective)


def _spans_in_rows(layout: Layout, low_rank: LowRankLayers) -> list[slice]:
    """The columns before, between and after the wide layers."""
    wide = [layout.slots["weights"][slot].span for slot in sorted(low_rank.latest)]
    starts = [0, *(span.stop for span in wide)]
    stops = [*(span.start for span in wide), layout.size["weights"]]
    return [slice(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]
