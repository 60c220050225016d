"""A few processes in one Gloo group that run one function after another, as ranks under torchrun would."""

import itertools
import pickle
import time
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist

from fedsim.errors import RunFailed
from fedsim.launch.launch import scratch_folder
from fedsim.process import children
from fedsim.process.environment import keep_to_loopback
from fedsim.util import usercode

_PATIENCE = 300.0


class Ranks:
    """The group's processes.

    They start at the first call and are kept, since a process's first torch optimizer takes seconds.
    """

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
        self._store = dist.FileStore(str(scratch / "group"))
        self._calls = itertools.count()
        for rank in range(self.size):
            child = children.Child(partial(_serve, rank, self.size, scratch), scratch)
            self._stack.callback(child.end)
            self._ranks.append(child)

    def _answers(self) -> list[Any]:
        answers: dict[int, Any] = {}
        deadline = time.monotonic() + _PATIENCE
        waiting = dict(enumerate(self._ranks))
        while waiting:
            if time.monotonic() > deadline:
                raise RunFailed(f"rank {min(waiting)} gave no answer in {_PATIENCE:.0f} seconds")
            for rank, message in children.next_messages(waiting, patience=1).items():
                match message:
                    case None:
                        raise RunFailed(f"rank {rank} {waiting[rank].cause_of_death()}")
                    case children.Returned(error):
                        raise RunFailed(f"rank {rank} failed: {error}")
                    case bytes(answer):
                        answers[rank] = pickle.loads(answer)
                        del waiting[rank]
        return [answers[rank] for rank in range(self.size)]


def _serve(rank: int, size: int, scratch: Path, heartbeat: object, send: Callable[[Any], None]) -> str:
    """Run each function that appears in the store, and send its result. Returns only with an error."""
    keep_to_loopback()
    torch.set_num_threads(1)
    store = dist.FileStore(str(scratch / "group"))
    store.set_timeout(timedelta(days=1))
    try:
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        calls = itertools.count()
        while True:
            function = pickle.loads(store.get(f"call {next(calls)}"))
            send(cloudpickle.dumps(function(rank)))
    except Exception as error:
        return usercode.explain(error)
