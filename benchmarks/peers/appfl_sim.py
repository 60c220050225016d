"""APPFL: `FedBuffAggregator` on its virtual-time `AsyncSimDriver`, which trains one client at a time.

The job's `cohort` is the buffer, and the second argument the concurrency. Two things favour APPFL. All
clients share one model and the peers' lean training loop, in place of a `ClientAgent` with a model and a
DataLoader each. And `optimize_memory` is off, which would collect garbage several times for each arrival.
"""

import logging
import sys
from dataclasses import replace
from typing import Any

import torch
from appfl.agent import ServerAgent
from appfl.vsim import AsyncSimDriver, ClientProfile
from omegaconf import OmegaConf
from torch import Tensor

from fedsim.util.seeding import stream
from peers.job import Job, Log
from peers.work import Data, Objective, enter, sgd

State = dict[str, Tensor]


class Agent:
    """What the driver asks of a client."""

    def __init__(self, index: int, data: Data, objective: Objective, device: torch.device) -> None:
        self._index = index
        self._client = data.client(index, device)
        self._objective = objective
        self._start: State = {}
        self._steps = 0

    def get_id(self) -> int:
        return self._index

    def load_parameters(self, state: State) -> None:
        self._start = state

    def train(self) -> None:
        objective = self._objective
        objective.model.load_state_dict(self._start)
        optimizer = sgd(objective.job, objective.parameters(), objective.job.lr)
        self._steps = 0
        for inputs, labels in self._client:
            optimizer.zero_grad()
            objective.loss(inputs, labels).backward()
            optimizer.step()
            self._steps += 1

    def get_parameters(self) -> tuple[State, dict[str, int]]:
        state = self._objective.model.state_dict()
        gradient = {name: self._start[name] - value for name, value in state.items()}
        self._start = {}
        return gradient, {"current_local_steps": self._steps}


def train(job: Job, concurrency: int, rounds_per_row: int) -> None:
    device = enter(replace(job, workers=1), 0)
    data = Data(job)
    objective = Objective(job, data.model(device))
    log = Log(job)

    class Server(ServerAgent):
        def _load_model(self) -> None:
            self.model = data.model(torch.device("cpu"))

        def global_update(self, *values: Any, **named: Any) -> Any:
            model = super().global_update(*values, **named)
            if self.scheduler.get_num_global_epochs() % (job.cohort * rounds_per_row) == 0:
                samples, loss = objective.take().tolist()
                log.add(round(samples), loss / samples)
            return model

    lean = {"optimize_memory": False}
    weights = {"staleness_fn": "polynomial", "staleness_fn_kwargs": {"a": 0.5}}
    # APPFL divides by the number of clients, and not by the buffer.
    step = {"K": job.cohort, "alpha": job.clients / job.cohort}
    configs = lean | {
        "num_clients": job.clients,
        "num_global_epochs": job.rounds * job.cohort,
        "logging_output_dirname": job.folder,
        "aggregator": "FedBuffAggregator",
        "aggregator_kwargs": lean | weights | step,
        "scheduler": "AsyncScheduler",
        "scheduler_kwargs": lean,
    }
    server = Server(
        OmegaConf.create(
            {"client_configs": {"train_configs": {"send_gradient": True}}, "server_configs": configs}
        )
    )
    agents = [Agent(index, data, objective, device) for index in range(job.clients)]
    speeds = stream(job.seed, "speeds").lognormal(0, 1, job.clients)
    profiles = {index: ClientProfile(speed, bandwidth=10_000) for index, speed in enumerate(speeds)}
    logger = logging.getLogger("quiet")
    AsyncSimDriver(server, agents, profiles, concurrency, logger, job.seed, base_step_time=0.01).run()


if __name__ == "__main__":
    train(Job.load(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
