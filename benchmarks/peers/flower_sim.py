"""Flower's simulation on Ray: `FedAvg` over a pool of actors. Start it through `peers.offline`."""

import math
import sys

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

from peers import flower_client
from peers.job import Job, Log
from peers.work import Data


def simulate(job: Job) -> None:
    torch.set_num_threads(1)
    initial = ArrayRecord(Data(job).model(torch.device("cpu")).state_dict())
    client, server, log = ClientApp(), ServerApp(), Log(job)
    client.train()(flower_client.train)

    def report(replies: list[RecordDict], weight: str) -> MetricRecord:
        # Flower goes on without a client that failed, which would be less work.
        if len(replies) != job.cohort:
            raise RuntimeError(f"only {len(replies)} of {job.cohort} clients answered")
        samples, loss, busy_s = (
            sum(r["metrics"][key] for r in replies) for key in (weight, "loss", "busy_s")
        )
        log.add(samples, loss / samples, busy_s / job.workers)
        return MetricRecord({"loss": loss / samples})

    @server.main()
    def serve(grid: Grid, context: Context) -> None:
        strategy = FedAvg(
            fraction_evaluate=0.0,
            min_train_nodes=job.cohort,
            min_available_nodes=job.cohort,
            train_metrics_aggr_fn=report,
        )
        strategy.start(grid, initial, job.rounds, train_config=ConfigRecord({"folder": job.folder}))

    gpu_share = 1 / math.ceil(job.workers / job.gpus) if job.gpus else 0.0
    backend = {
        "init_args": {"num_cpus": job.workers, "num_gpus": job.gpus, "_temp_dir": job.folder},
        # Ray counts resources in ten-thousandths.
        "client_resources": {"num_cpus": 1, "num_gpus": int(gpu_share * 10_000) / 10_000},
    }
    run_simulation(server, client, job.cohort, backend_config=backend)


if __name__ == "__main__":
    simulate(Job.load(sys.argv[1]))
