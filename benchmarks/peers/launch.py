"""Starts a peer's worker processes."""

import importlib
import os
import socket
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo  # The first optimizer imports this; here it is paid for once, not by every worker.
import torch.multiprocessing

from peers.job import Job
from peers.text import TextData
from peers.work import Data

Worker = Callable[[Job, Any, int], None]
"""It is given the job, the job's data and its own rank."""


def launch(worker: Worker, job: Job) -> None:
    """Like torchrun, but on a CPU the workers are forked and share the imports: quicker and smaller."""
    torch.set_num_threads(1)  # A thread pool does not survive a fork.
    if job.lora:
        importlib.import_module("peft")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(job.workers))
    method = "fork" if job.device == "cpu" else "spawn"
    torch.multiprocessing.start_processes(_start, (worker, job), job.workers, start_method=method)


def _start(rank: int, worker: Worker, job: Job) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank % max(1, job.gpus)))
    torch.manual_seed(job.seed + rank)
    worker(job, TextData(job) if job.reading else Data(job), rank)
    torch.distributed.destroy_process_group()
