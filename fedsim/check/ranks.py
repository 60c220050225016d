"""A few processes in one Gloo group that run one function after another, as ranks under torchrun would."""

import itertools
import pickle
import time
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist

from fedsim import usercode
from fedsim.errors import RunFailed
from fedsim.runtime import children
from fedsim.runtime.launch import scratch_folder
from fedsim.runtime.worker import keep_to_loopback

_PATIENCE = 300.0


class Ranks:
    """They start at the first call and are kept, since a process's first torch optimizer takes seconds."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._stack = ExitStack()
        self._ranks: list[children.Child] = []

    def call(self, function: Callable[[int], Any]) -> list[Any]:
        """`function(rank)` from each rank. An error on any raises `RunFailed`, and ends them all."""
        try:
            if not self._ranks:
                self._start()
            self._store.set(f"call {next(self._calls)}", cloudpickle.dumps(function))
            return self._answers()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._ranks = []
        self._stack.close()

    def _start(self) -> None:
        children.warm_up()
        scratch = self._stack.enter_context(scratch_folder())
        self._store, self._calls = dist.FileStore(str(scratch / "group")), itertools.count()
        for rank in range(self.size):
            self._ranks.append(children.Child(partial(_serve, rank, self.size, scratch), scratch))
            self._stack.callback(self._ranks[-1].end)

    def _answers(self) -> list[Any]:
        answers, deadline = {}, time.monotonic() + _PATIENCE
        while waiting := {child.pipe: r for r, child in enumerate(self._ranks) if r not in answers}:
            if time.monotonic() > deadline:
                raise RunFailed(f"rank {min(waiting.values())} gave no answer in {_PATIENCE:.0f} seconds")
            ready = wait(list(waiting), 1)
            for rank in (rank for pipe, rank in waiting.items() if pipe in ready):
                match self._ranks[rank].receive():
                    case None:
                        raise RunFailed(f"rank {rank} {self._ranks[rank].cause_of_death()}")
                    case children.Result(error):
                        raise RunFailed(f"rank {rank} failed: {error}")
                    case bytes(answer):
                        answers[rank] = pickle.loads(answer)
        return [answers[rank] for rank in range(self.size)]


def _serve(rank: int, size: int, scratch: Path, pulse: object, send: Callable[[Any], None]) -> str:
    """Returns only with an error."""
    keep_to_loopback()
    torch.set_num_threads(1)
    store = dist.FileStore(str(scratch / "group"))
    store.set_timeout(timedelta(days=1))
    try:
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        calls = itertools.count()
        while True:
            send(cloudpickle.dumps(pickle.loads(store.get(f"call {next(calls)}"))(rank)))
    except Exception as error:
        return usercode.explain(error)
