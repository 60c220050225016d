"""Plain PyTorch: a process for each client, a DataLoader and `PeriodicModelAverager`."""

import math
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.utils.data import DataLoader

from peers.job import Job, Log
from peers.launch import launch
from peers.work import Data, Objective, enter, sgd


def train(job: Job, data: Data, rank: int) -> None:
    device = enter(job, int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(job.backend)
    objective = Objective(job, data.model(device))
    client = data.client(rank, device)
    loader = DataLoader(client, batch_size=None)
    optimizer = sgd(job, objective.parameters(), job.lr)
    steps = job.tau or (job.local_epochs or 0) * math.ceil(len(client) / job.batch_size)
    averager = PeriodicModelAverager(period=steps, warmup_steps=steps - 1)
    log = Log(job) if rank == 0 else None
    for _ in range(job.rounds):
        for inputs, labels in loader:
            optimizer.zero_grad()
            objective.loss(inputs, labels).backward()
            optimizer.step()
            averager.average_parameters(objective.parameters())
        # The averager leaves the weights contiguous. That is slower, and no longer the layout of their
        # momentum, which the fused optimizer refuses on a GPU.
        objective.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        if not job.keep_momentum:
            optimizer.state.clear()
        objective.report(log)


if __name__ == "__main__":
    launch(train, Job.load(sys.argv[1]))
