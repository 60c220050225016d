"""Plain PyTorch: a few processes, each of which trains its clients in turn."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

from peers.job import Job, Log
from peers.launch import launch
from peers.work import AnyData, Objective, cohort, enter, local_optimizer


def train(job: Job, data: AnyData, rank: int) -> None:
    device = enter(job, int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(job.backend)
    objective = Objective(job, data.model(device))
    weights = [weight for weight in objective.parameters() if weight.requires_grad]
    values = [weight.detach() for weight in weights]
    optimizer = local_optimizer(job, weights, job.lr)
    server = values[0].new_empty(sum(value.numel() for value in values))
    torch._foreach_copy_(_pieces(server, values), values)
    log = Log(job) if rank == 0 else None
    for round_ in range(job.rounds):
        total = torch.zeros_like(server)
        for client in cohort(job, round_)[rank :: job.workers]:
            torch._foreach_copy_(values, _pieces(server, values))
            optimizer.state.clear()
            for batch in data.client(client, device):
                optimizer.zero_grad()
                objective.loss(*batch).backward()
                if job.clip_grad:
                    nn.utils.clip_grad_norm_(weights, job.clip_grad, foreach=True)
                optimizer.step()
            torch._foreach_add_(_pieces(total, values), values)
        dist.all_reduce(total)
        server = total.div_(job.cohort)
        objective.report(log)


def _pieces(flat: torch.Tensor, like: list[torch.Tensor]) -> list[torch.Tensor]:
    """Each in its weight's memory order, which torch's `foreach` kernels need to run as one."""
    pieces = flat.split([value.numel() for value in like])
    return [piece.as_strided(value.shape, value.stride()) for piece, value in zip(pieces, like, strict=True)]


if __name__ == "__main__":
    launch(train, Job.load(sys.argv[1]))
