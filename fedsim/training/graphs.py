"""Replaying a whole local step as a CUDA graph, which takes Python and kernel launches out of it."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable

import torch

_WARM_UPS = 2
_MOST_GRAPHS = 128


class Graphs:
    """A step must read and write only tensors that stay where they are.

    The first runs of each shape of step are real, eager steps, so warming up needs no undoing.
    """

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._stream = torch.cuda.Stream()
        # Graphs run one after another and leave nothing alive in the pool, so they can share it.
        self._pool = torch.cuda.graph_pool_handle()
        self._runs: Counter[Hashable] = Counter()
        self.captured: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._usable = True
        self.replays = 0

    def run(self, shape: Hashable, step: Callable[[], None]) -> None:
        if shape in self.captured:
            self.captured[shape].replay()
            self.replays += 1
        elif not self._usable or len(self.captured) >= _MOST_GRAPHS:
            step()
        elif self._runs[shape] < _WARM_UPS:
            self._warm_up(step, watch=self._runs[shape] > 0)
            self._runs[shape] += 1
        else:
            self._capture(shape, step)
            self.run(shape, step)

    def _warm_up(self, step: Callable[[], None], watch: bool) -> None:
        """Run on the capture stream, so that the libraries set up their scratch memory for it."""
        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream), warnings.catch_warnings(record=True, action="always") as seen:
            torch.cuda.set_sync_debug_mode("warn" if watch else "default")
            try:
                step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        main.wait_stream(self._stream)
        if any("called a synchronizing" in str(warning.message) for warning in seen or ()):
            self._give_up("a step makes the host wait for the GPU")

    def _capture(self, shape: Hashable, step: Callable[[], None]) -> None:
        graph = torch.cuda.CUDAGraph()
        try:
            # The outer context restores the stream even if ending a broken capture raises.
            with (
                torch.cuda.stream(self._stream),
                torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
            ):
                step()
        except RuntimeError as error:
            self._give_up(str(error).splitlines()[0])
        else:
            self.captured[shape] = graph

    def _give_up(self, reason: str) -> None:
        self._usable = False
        self._note(f"Steps run without CUDA graphs: {reason}")
