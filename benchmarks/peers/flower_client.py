"""Flower's client. It is a module of its own so that each Ray actor keeps its data and model."""

import time
from functools import cache

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict

from peers.job import Job
from peers.work import Data, Objective, cohort, enter, sgd


@cache
def _actor(folder: str) -> tuple[Job, Data, torch.device, Objective]:
    job = Job.load(folder)
    data, device = Data(job), enter(job, 0)  # Ray shows each actor its own GPU alone.
    return job, data, device, Objective(job, data.model(device))


def train(message: Message, context: Context) -> Message:
    start = time.perf_counter()
    config = message.content["config"]
    job, data, device, objective = _actor(config["folder"])
    # A node stands for a place in the cohort, not for a client: the engine polls idle nodes too.
    index = cohort(job, config["server-round"] - 1)[int(context.node_config["partition-id"])]
    objective.model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    weights = dict(objective.named_parameters())
    optimizer = sgd(job, weights.values(), job.lr)
    if "momentum" in context.state:
        for name, saved in context.state["momentum"].to_torch_state_dict().items():
            optimizer.state[weights[name]]["momentum_buffer"] = torch.empty_like(weights[name]).copy_(saved)
    for inputs, labels in data.client(index, device):
        optimizer.zero_grad()
        objective.loss(inputs, labels).backward()
        optimizer.step()
    if job.keep_momentum and job.momentum:
        momentum = {name: optimizer.state[weight]["momentum_buffer"] for name, weight in weights.items()}
        context.state["momentum"] = ArrayRecord(momentum)
    samples, loss = objective.take().tolist()
    metrics = {"num-examples": round(samples), "loss": loss, "busy_s": time.perf_counter() - start}
    content = {"arrays": ArrayRecord(objective.model.state_dict()), "metrics": MetricRecord(metrics)}
    return Message(RecordDict(content), reply_to=message)
