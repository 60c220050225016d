"""Replaying a whole local step as a CUDA graph, which takes Python and kernel launches out of it."""

import warnings
from collections.abc import Callable, Hashable
from contextlib import suppress

import torch

from fedsim.seeding import host_random_state
from fedsim.training.replay_check import Step, check_replay

_MOST_GRAPHS = 128


class Graphs:
    """Runs steps, as graphs where it can. A step must use only tensors that stay where they are.

    Each shape of step goes the same way. Its first two runs are ordinary steps, so warming up needs no
    undoing, and it is captured after the second. The third is replayed and compared with an eager step.
    If anything is amiss, all steps are eager from then on.
    """

    def __init__(self, note: Callable[[str], None]) -> None:
        self.replays = 0
        self._note = note
        self._stream = torch.cuda.Stream()
        # Graphs run one after another and leave nothing alive in the pool, so they can share it.
        self._pool = torch.cuda.graph_pool_handle()
        self._usable = True
        self._warm: set[Hashable] = set()
        self._unchecked: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._trusted: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def run(self, shape: Hashable, step: Step) -> None:
        if shape in self._trusted:
            self._trusted[shape].replay()
            self.replays += 1
        elif shape in self._unchecked:
            self._first_replay(shape, step)
        elif not self._usable or len(self._trusted) + len(self._unchecked) >= _MOST_GRAPHS:
            step.take()
        elif shape not in self._warm:
            self._on_capture_stream(step)
            self._warm.add(shape)
        else:
            self._watch(step)
            if self._usable:
                self._capture(shape, step)

    def _on_capture_stream(self, step: Step) -> None:
        """Take the step where it will be captured, so that the libraries set up their scratch memory."""
        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            step.take()
        main.wait_stream(self._stream)

    def _watch(self, step: Step) -> None:
        """Take the step, and look for work on the host that a graph would leave out."""
        random_state = host_random_state()
        with warnings.catch_warnings(record=True, action="always") as seen:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self._on_capture_stream(step)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        # Should torch reword this, the capture fails instead, and the steps are eager all the same.
        if any("called a synchronizing" in str(warning.message) for warning in seen or ()):
            self._give_up("a step makes the host wait for the GPU")
        elif host_random_state() != random_state:
            self._give_up("a step draws random numbers on the host, which a graph would repeat")

    def _capture(self, shape: Hashable, step: Step) -> None:
        graph = torch.cuda.CUDAGraph()
        device = torch.cuda.current_device()
        generator = torch.cuda.default_generators[device]
        spare_generator = generator.clone_state()
        try:
            # The outer context restores the stream even if ending a broken capture raises.
            with (
                torch.cuda.stream(self._stream),
                torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
            ):
                step.take()
        except RuntimeError as error:
            # Torch 2.11 leaves the generator and the allocator in capture mode; newer ones refuse the call.
            generator.graphsafe_set_state(spare_generator)
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(device, self._pool)
            cause = error.__context__ or error
            self._give_up(f"a step cannot be captured ({str(cause).splitlines()[0]})")
        else:
            self._unchecked[shape] = graph

    def _first_replay(self, shape: Hashable, step: Step) -> None:
        graph = self._unchecked.pop(shape)
        fault = check_replay(step, graph.replay)
        if fault:
            self._give_up(fault)
        else:
            self._trusted[shape] = graph
            self.replays += 1

    def _give_up(self, reason: str) -> None:
        self._usable = False
        self._unchecked.clear()
        self._trusted.clear()
        self._note(f"Steps run without CUDA graphs: {reason}")
