"""Each client's ordinary step on a CUDA stream, so that a wave's graph has parallel branches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from fedsim.engine.engines import Objective, Outcome, Plain
from fedsim.state.layout import Views
from fedsim.tasks.batch import Batch, joined
from fedsim.util.tensors import tree_map_only

# cuBLAS keeps scratch memory for each stream, and torch hands out only 32 before it repeats them.
_STREAMS = 8


@dataclass(frozen=True)
class SideBySide(Plain):
    """The plain engine on each row of a wave. In a graph, the rows run at the same time.

    Outside a capture they run in turn. So whatever a first step sets up is ready before another row reads
    it, and the check of a graph's first replay holds the parallel step against one that cannot race.
    """

    name: ClassVar[str] = "tuned"

    @torch.no_grad()
    def gradient(
        self,
        views: Views,
        batch: Batch,
        into: list[Tensor],
        descend: Tensor | None = None,
        objective: Objective | None = None,
        after_backward: Callable[[], None] | None = None,
    ) -> Outcome:
        assert objective is None and after_backward is None, "these take all rows at once"
        clients = batch.clients
        if clients == 1:
            return super().gradient(views, batch, into, descend)
        steps = []
        for row in range(clients):
            own = tree_map_only(Tensor, partial(_row, row), (views, batch, into, descend))
            steps.append(partial(super().gradient, *own))
        outcomes = _run(steps, self.layout.device)
        untouched = outcomes[0].untouched
        if any(outcome.untouched != untouched for outcome in outcomes):
            raise RuntimeError(
                "the clients of a wave used different weights of the model; use --engine plain"
            )
        scores = torch.cat([outcome.scores for outcome in outcomes])
        return Outcome(scores, untouched, joined([outcome.output for outcome in outcomes]))

    def output(self, views: Views, batch: Batch, keep_buffers: bool = False) -> Any:
        found = []
        for row in range(batch.clients):
            own_views, own_batch = tree_map_only(Tensor, partial(_row, row), (views, batch))
            found.append(super().output(own_views, own_batch, keep_buffers))
        return joined(found)


def _row(row: int, rows: Tensor) -> Tensor:
    return rows[row : row + 1]


def _run(steps: Sequence[Callable[[], Outcome]], device: torch.device) -> list[Outcome]:
    """No tensor that crosses streams needs `record_stream`.

    The allocator reuses memory only on the stream that it came from. The caller's tensors live until the
    streams have joined, and a stream next allocates only after it has waited for the caller's.
    """
    if device.type != "cuda":
        return [step() for step in steps]
    main = torch.cuda.current_stream()
    streams = _streams(device)[: len(steps)]
    in_turn = not torch.cuda.is_current_stream_capturing()
    for stream in streams:
        stream.wait_stream(main)
    outcomes = []
    try:
        for number, step in enumerate(steps):
            stream = streams[number % len(streams)]
            if in_turn and number:
                stream.wait_stream(streams[(number - 1) % len(streams)])
            # Autograd runs each backward pass on the stream of its forward pass.
            with torch.cuda.stream(stream):
                outcomes.append(step())
    finally:
        for stream in streams:
            main.wait_stream(stream)
    return outcomes


@cache
def _streams(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(_STREAMS)]
