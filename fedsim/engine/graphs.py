"""Replaying a step, or a part of a round's boundary, as a CUDA graph: one launch, and no Python."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

from fedsim.engine.replay_check import check_replay
from fedsim.util.seeding import host_random_state
from fedsim.util.tensors import Rows

Key = tuple[str, *tuple[Hashable, ...]]
"""The kind of work, such as "step", and then all else that decides its kernels and their memory."""
Work = Callable[[], None]
_MOST_GRAPHS = 128
"""Of each kind, so that cohorts of many sizes leave room for the steps."""


class Eager:
    """Does each piece of work as it comes. This is all there is on a CPU."""

    def replays(self, kind: str) -> bool:
        """Whether work of this kind becomes graphs, and so should come in few shapes."""
        return False

    def run(self, key: Key, work: Work, written: Callable[[], Rows]) -> bool:
        """Do the work, which changes only what `written` gives. Returns whether it was a replay."""
        work()
        return False

    def for_trial(self) -> "Eager":
        """Another with the same rules, which starts without graphs and prints nothing."""
        return Eager()


class Graphs(Eager):
    """Owns a worker's graphs. Their work must use only tensors that stay where they are.

    The work under each key goes the same way. Its first two runs are ordinary ones, so warming up needs no
    undoing, and it is captured after the second. The third is replayed and compared with an eager run.
    """

    def __init__(
        self,
        note: Callable[[str], None],
        weights: Mapping[str, slice],
        eager: set[str],
        model_tensors: Callable[[], list[Tensor]] = list,
    ) -> None:
        """`weights` are the columns of each of the model's tensors. The `eager` kinds are never captured.

        `model_tensors` gives all that the model holds at the moment, and a step may therefore read.
        """
        self._note = note
        self._weights = weights
        self._eager = set(eager)
        self._usable = True
        self._model_tensors = model_tensors
        self._kept_alive: list[Tensor] = []
        """A model may replace a tensor that it has cached, such as a mask, while a graph still reads it."""
        self._stream = _capture_stream(torch.cuda.current_device())
        # Graphs run one after another and leave nothing alive in the pool, so they can share it.
        self._pool = torch.cuda.graph_pool_handle()
        self._warm: set[Key] = set()
        self._captures: Counter[str] = Counter()
        self._unchecked: dict[Key, torch.cuda.CUDAGraph] = {}
        self._trusted: dict[Key, torch.cuda.CUDAGraph] = {}

    def replays(self, kind: str) -> bool:
        return self._usable and kind not in self._eager

    def for_trial(self) -> "Graphs":
        """Let it die before this one captures: a graph's end frees cuBLAS's scratch for its whole stream."""
        return Graphs(lambda text: None, self._weights, self._eager, self._model_tensors)

    def run(self, key: Key, work: Work, written: Callable[[], Rows]) -> bool:
        if key in self._trusted:
            self._trusted[key].replay()
            return True
        if key in self._unchecked:
            return self._first_replay(key, work, written())
        if not self.replays(key[0]) or self._captures[key[0]] >= _MOST_GRAPHS:
            work()
        elif key not in self._warm:
            self._on_capture_stream(work)
            self._warm.add(key)
        else:
            self._watch_and_capture(key, work)
        return False

    def _on_capture_stream(self, work: Work) -> None:
        """Run where it will be captured, so that the libraries set up their scratch memory there."""
        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            work()
        main.wait_stream(self._stream)

    def _watch_and_capture(self, key: Key, work: Work) -> None:
        kind = key[0]
        on_host = self._work_on_host(work)
        if on_host is None:
            self._capture(key, work)
            return
        self._eager.add(kind)
        # A round's boundary is little work, and nobody needs to hear that it is not replayed.
        if kind == "step":
            self._note(f"Steps run without CUDA graphs: a step {on_host}")

    def _work_on_host(self, work: Work) -> str | None:
        """Run it, and say what it does on the host that a graph would leave out."""
        random_state = host_random_state()
        with warnings.catch_warnings(record=True, action="always") as seen:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self._on_capture_stream(work)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        # Should torch reword this, the capture fails instead, and the work is eager all the same.
        if any("called a synchronizing" in str(warning.message) for warning in seen or ()):
            return "makes the host wait for the GPU"
        if host_random_state() != random_state:
            return "draws random numbers on the host, which a graph would repeat"
        return None

    def _capture(self, key: Key, work: Work) -> None:
        if key[0] == "step":
            self._kept_alive += self._model_tensors()
        graph = torch.cuda.CUDAGraph()
        # An algorithm that shares no weights has nothing to download.
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        device = torch.cuda.current_device()
        generator = torch.cuda.default_generators[device]
        spare_generator = generator.clone_state()
        try:
            # The outer context restores the stream even if ending a broken capture raises.
            with (
                torch.cuda.stream(self._stream),
                torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
            ):
                work()
        except RuntimeError as error:
            # Torch 2.11 leaves the generator and the allocator in capture mode; newer ones refuse the call.
            generator.graphsafe_set_state(spare_generator)
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(device, self._pool)
            cause = error.__context__ or error
            self._give_up(f"a {key[0]} cannot be captured ({str(cause).splitlines()[0]})")
        else:
            self._unchecked[key] = graph
            self._captures[key[0]] += 1

    def _first_replay(self, key: Key, work: Work, written: Rows) -> bool:
        graph = self._unchecked.pop(key)
        fault = check_replay(work, graph.replay, written, self._weights)
        if fault:
            self._give_up(fault)
            return False
        self._trusted[key] = graph
        return True

    def _give_up(self, reason: str) -> None:
        self._usable = False
        self._unchecked.clear()
        self._trusted.clear()
        self._note(f"Steps run without CUDA graphs: {reason}")


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """One for the process. Torch has a small pool of streams, and would in time hand out NCCL's."""
    return torch.cuda.Stream(device)
