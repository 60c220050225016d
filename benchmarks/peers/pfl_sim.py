"""pfl-research: `FederatedAveraging` on its `SimulatedBackend`, in several worker processes."""

import multiprocessing
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from peers.job import Job, Log
from peers.launch import launch
from peers.work import AnyData, Objective, cohort, enter, local_optimizer


def join(job: Job) -> None:
    """pfl joins its process group as it is imported, if it finds itself in a process of torchrun's."""
    os.environ["TORCHELASTIC_RUN_ID"] = "benchmark"
    multiprocessing.current_process().name = "MainProcess"
    # It would always choose NCCL on a GPU, and so rule out the several workers per GPU that suit it best.
    start = dist.init_process_group
    with mock.patch.object(dist, "init_process_group", lambda backend: start(job.backend)):
        import pfl.model.pytorch  # noqa: F401


def train(job: Job, data: AnyData, rank: int) -> None:
    device = enter(job, int(os.environ["LOCAL_RANK"]))
    join(job)
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data.dataset import Dataset
    from pfl.data.federated_dataset import FederatedDataset
    from pfl.hyperparam import NNTrainHyperParams
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel

    class Module(Objective):
        def metrics(self, inputs: torch.Tensor, labels: torch.Tensor) -> dict[str, Any]:
            raise AssertionError("pfl requires this method, but no peer evaluates")

    class User(Dataset):
        def __init__(self, index: int) -> None:
            self.client = data.client(index, device)
            super().__init__((self.client.labels,), user_id=str(index))

        def iter(self, batch_size: int | None) -> Iterator[tuple[torch.Tensor, ...]]:
            return iter(self.client)

    class Unevaluated(FederatedAveraging):
        """pfl evaluates every client in the first round, whatever its `evaluation_frequency`."""

        def simulate_one_user(self, model: Any, user_dataset: Any, central_context: Any) -> Any:
            context = replace(central_context, do_evaluation=False)
            return super().simulate_one_user(model, user_dataset, context)

    class Report(TrainingProcessCallback):
        def after_central_iteration(self, *args: Any, **kwargs: Any) -> tuple[bool, Any]:
            module.report(log)
            return False, Metrics()

    np.random.seed(job.seed)
    module = Module(job, data.model(device))
    central = torch.optim.SGD([weight for weight in module.parameters() if weight.requires_grad], lr=1.0)
    model = PyTorchModel(module, partial(local_optimizer, job), central)
    # Every worker draws the whole cohort and keeps its own part.
    order = (client for round_ in range(job.rounds) for client in cohort(job, round_))
    users = FederatedDataset(User, partial(next, order))
    log = Log(job) if rank == 0 else None
    Unevaluated().run(
        NNAlgorithmParams(job.rounds, job.rounds, train_cohort_size=job.cohort, val_cohort_size=0),
        SimulatedBackend(users, None),
        model,
        # One pass over a `User` is a whole round's local work.
        NNTrainHyperParams(
            local_batch_size=job.batch_size,
            local_num_epochs=1,
            local_learning_rate=job.lr,
            local_max_grad_norm=job.clip_grad,
        ),
        callbacks=[Report()],
        send_metrics_to_platform=False,
    )


if __name__ == "__main__":
    launch(train, Job.load(sys.argv[1]))
