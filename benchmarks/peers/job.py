"""What a peer is asked to do, and the table in which it answers. Imports no torch."""

import csv
import json
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Job:
    folder: str
    dataset: str
    device: str
    gpus: int
    cores: int
    workers: int
    bf16: bool
    model: str
    clients: int
    cohort: int
    rounds: int
    tau: int | None
    local_epochs: int | None
    batch_size: int
    lr: float
    momentum: float
    weight_decay: float
    keep_momentum: bool
    normalize: bool
    seed: int
    nesterov: bool = False
    augment: bool = False
    optimizer: str = "sgd"
    adam_beta2: float = 0.999
    decay_vectors: bool = True
    clip_grad: float | None = None
    lora: int | None = None
    lora_targets: str = ""
    rounds_per_record: int = 1
    reading: dict[str, Any] = field(default_factory=dict)
    """fedsim's flags for reading a text workload's data. Empty for images."""

    @property
    def threads(self) -> int:
        return max(1, self.cores // self.workers)

    @property
    def backend(self) -> str:
        """NCCL refuses two processes on one GPU."""
        return "nccl" if self.workers <= self.gpus else "gloo"

    def save(self) -> None:
        Path(self.folder, "job.json").write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, folder: str) -> "Job":
        return cls(**json.loads(Path(folder, "job.json").read_text()))


class Log:
    """Writes `metrics.csv` as fedsim does: rows of cumulative samples and seconds."""

    def __init__(self, job: Job) -> None:
        self.path = Path(job.folder, "metrics.csv")
        self.path.write_text("round,samples,wall_s,train_loss,busy_s\n")
        self.job = job
        self.round = 0
        self.samples = 0
        self.busy_s = 0.0
        self.start = time.perf_counter()

    def add(self, samples: int, loss: float, busy_s: float = 0.0) -> None:
        """`busy_s` is the time that the mean worker spent in client code, where the peer measures it."""
        self.round += 1
        self.samples += samples
        self.busy_s += busy_s
        if self.round % self.job.rounds_per_record and self.round < self.job.rounds:
            return
        seconds = time.perf_counter() - self.start
        with self.path.open("a", newline="") as file:
            csv.writer(file).writerow([self.round, self.samples, seconds, loss, self.busy_s])
