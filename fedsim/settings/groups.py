"""The settings of training, placement and output. Each field is a flag, and the text under it is its help."""

import os
from dataclasses import dataclass, fields
from typing import Literal

from fedsim.errors import BadInput, require
from fedsim.util.extras import require_extra
from fedsim.util.fields import at_least, at_most, positive
from fedsim.util.names import choose, choose_with_number

MAX_CLIENTS = 1_000_000
MAX_ROUNDS = 10_000_000
_MAX_EPOCHS = 1_000_000


@dataclass(frozen=True)
class RoundSettings:
    """Clients and rounds"""

    clients: int | None = None
    """Simulated clients (default: 4, or the data's own under --partition natural)."""
    cohort: int | None = None
    """Clients sampled each round (default: all)."""
    select: str | None = None
    """power:D draws D candidates by their size, and the --cohort with the highest loss trains."""
    client_dropout: float = 0.0
    """The chance that a sampled client drops out of a round."""
    overselect: float | None = None
    """Start this many times --cohort, such as 1.3, and keep the first --cohort to arrive."""
    deadline: float | None = None
    """End a round after this many simulated seconds, without the clients that are late."""
    order: str | None = None
    """Run the algorithm in another order, such as buffered, with that order's flags; see `fedsim list`."""
    tau: int | None = 8
    """Local steps in a round."""
    local_epochs: int | None = None
    """Passes over the client's own data in a round, in place of --tau."""
    epochs: float | None = 10.0
    """Length of the run; an epoch is as many samples, over all clients, as the training set holds."""
    rounds: int | None = None
    """Length of the run, in place of --epochs."""
    batch_size: int = 32
    """Samples in one client's step."""
    weighting: Literal["uniform", "samples"] = "uniform"
    """How clients are weighted in the mean."""
    seed: int = 0
    """Decides the split, the initial weights, cohorts, batches and augmentation."""

    def __post_init__(self) -> None:
        positive(self, "clients", "cohort", "tau", "local_epochs", "epochs", "rounds", "batch_size")
        positive(self, "deadline")
        at_least(self, 1, "overselect")
        at_least(self, 0, "seed", "client_dropout")
        require(self.client_dropout < 1, "--client-dropout must be below 1")
        at_most(self, MAX_CLIENTS, "clients", "cohort")
        at_most(self, MAX_ROUNDS, "rounds")
        at_most(self, _MAX_EPOCHS, "epochs")
        at_most(self, 2**32 - 1, "seed", "batch_size")
        # A round's batches are drawn before it starts.
        at_most(self, 100_000, "tau")
        at_most(self, 1_000, "local_epochs")
        if self.cohort and self.clients:
            require(self.cohort <= self.clients, f"--cohort {self.cohort} exceeds --clients {self.clients}")
        if self.select:
            self._check_select(self.select)

    @property
    def candidates(self) -> int:
        """The D of --select power:D, or 0."""
        return int(self.select.partition(":")[2]) if self.select else 0

    def _check_select(self, spec: str) -> None:
        require(self.cohort, "--select chooses the clients of each round; say how many with --cohort")
        assert self.cohort
        usual = min(2 * self.cohort, self.clients or MAX_CLIENTS)
        _, count = choose_with_number("selection", spec, {"power": usual})
        assert count is not None
        require(
            count % 1 == 0 and self.cohort <= count <= (self.clients or MAX_CLIENTS),
            f"--select power:D takes a whole number of candidates from --cohort to --clients, not {count:g}",
        )
        object.__setattr__(self, "select", f"power:{count:.0f}")

    def started(self, clients: int) -> int:
        """How many of so many clients a round starts. 1.15 times 100 is 115."""
        return min(int((self.overselect or 1) * (self.cohort or clients) + 1e-9), clients)


@dataclass(frozen=True)
class OptimizerSettings:
    """The local optimizer"""

    optimizer: Literal["sgd", "adamw", "muon"] = "sgd"
    """The rule of each local step; adamw is the default for text, vit and pretrained models. Under muon,
    embeddings, vectors and the last layer take AdamW's."""
    momentum: float = 0.9
    """SGD's momentum, AdamW's first beta, or Muon's momentum (0.95)."""
    adam_beta2: float | None = None
    """AdamW's second beta (default: 0.999)."""
    muon_adam_ratio: float | None = None
    """Under muon, AdamW's rate as a fraction of --lr (default: 0.05)."""
    nesterov: bool = True
    """Nesterov's form of SGD's and Muon's momentum."""
    weight_decay: float = 5e-4
    """Applied to every trainable weight, as in torch's optimizers."""
    decay_vectors: bool | None = None
    """Let weight decay reach biases and norms' gains too (default: on)."""
    keep_momentum: bool = True
    """Keep each client's optimizer state between rounds."""
    clip_grad: float | None = None
    """Clip each step's gradient to this L2 norm; 0 is off (default: off, but 1 for text, vit, regression
    and pretrained models)."""
    micro_batch: int | None = None
    """Accumulate each step's gradient over passes of at most this many samples, to save memory."""

    def __post_init__(self) -> None:
        at_least(self, 0, "momentum", "weight_decay", "adam_beta2", "clip_grad")
        require(self.beta2 < 1, f"--adam-beta2 must be below 1, not {self.beta2}")
        require(self.momentum < 1, f"--momentum must be below 1, not {self.momentum}")
        positive(self, "micro_batch", "muon_adam_ratio")

    @property
    def beta2(self) -> float:
        return 0.999 if self.adam_beta2 is None else self.adam_beta2

    @property
    def adam_ratio(self) -> float:
        return self.muon_adam_ratio or 0.05


@dataclass(frozen=True)
class RateSettings:
    """The learning rate"""

    lr: float = 0.1
    """The peak local rate (0.001 under --optimizer adamw, and 0.02 under muon; lower for pretrained
    models)."""
    schedule: str = "cosine"
    """constant, cosine, or pairs of epoch and factor such as: 150 0.1 250 0.1."""
    warmup_epochs: float | None = None
    """Linear warm-up; 0 turns it off (default: with cosine or --scale-lr, 15% of the run up to 5)."""
    scale_lr: bool = False
    """Make the peak rate lr x batch x clients / 128, warming up from lr."""
    min_lr: float | None = None
    """The rate at which the cosine ends (default: 0)."""

    def __post_init__(self) -> None:
        positive(self, "lr")
        at_least(self, 0, "warmup_epochs", "min_lr")
        at_most(self, _MAX_EPOCHS, "warmup_epochs")
        if self.schedule.strip()[:1].isalpha():
            object.__setattr__(self, "schedule", choose("schedule", self.schedule, ("constant", "cosine")))
        self.milestones()
        if self.schedule == "cosine" and self.min_lr:
            require(self.min_lr <= self.lr, f"--min-lr {self.min_lr:g} is above --lr {self.lr:g}")

    def milestones(self) -> list[tuple[float, float]]:
        """The (epoch, factor) pairs of a stepwise schedule."""
        if self.schedule in ("constant", "cosine"):
            return []
        problem = f"--schedule {self.schedule} must be pairs of a rising epoch and a factor above 0"
        try:
            numbers = [float(word) for word in self.schedule.replace(",", " ").split()]
            pairs = list(zip(numbers[::2], numbers[1::2], strict=True))
        except ValueError:
            raise BadInput(problem) from None
        epochs = numbers[::2]
        require(pairs and epochs == sorted(set(epochs)), problem)
        require(all(epoch >= 0 and 0 < factor < float("inf") for epoch, factor in pairs), problem)
        return pairs


@dataclass(frozen=True)
class ModelSettings:
    """The model and its evaluation"""

    model: str = "cnn"
    """A name from `fedsim list`, hf:NAME, timm:NAME or file.py:function. For data other than images, the
    default is mlp, gpt, lstm or unet, as suits it."""
    init: str | None = None
    """Start from the weights of a run, or of a .pt or .safetensors file. A run also lends its preprocessing,
    and its --model and --dataset unless you give others."""
    eval_every: int | None = None
    """Rounds between evaluations (default: about an epoch's, or a tenth of a shorter run). Round 0 and the
    last round are always evaluated."""
    swa_start: float | None = None
    """From this epoch on, also keep a running average of the global model."""
    finetune: int | None = None
    """After the last round, each client trains a copy for so many epochs, and is scored with that."""
    finetune_lr: float | None = None
    """The constant rate of --finetune (default: a tenth of --lr)."""

    def __post_init__(self) -> None:
        if self.init is not None:
            object.__setattr__(self, "init", os.path.abspath(os.path.expanduser(self.init)))
        positive(self, "eval_every", "finetune_lr")
        at_least(self, 0, "swa_start", "finetune")
        at_most(self, _MAX_EPOCHS, "swa_start")


@dataclass(frozen=True)
class EngineSettings:
    """How steps are computed"""

    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """auto is bf16 where the hardware has it and a check finds it harmless; weights stay fp32."""
    engine: Literal["auto", "plain", "tuned"] = "auto"
    """auto is the tuned engine wherever it passes its start-up check against ordinary PyTorch."""
    wave: int | None = None
    """Clients that a worker trains at once (default: from the model's size and the memory)."""
    deterministic: bool = False
    """Give bit-identical results for any number of workers, dropout included. Slower."""
    stream_data: bool | None = None
    """Read batches from disk as they are needed (default: if the data would fill half of the memory)."""

    def __post_init__(self) -> None:
        positive(self, "wave")
        require(
            not self.deterministic or self.wave in (None, 1),
            "--deterministic trains one client at a time; leave out --wave",
        )


@dataclass(frozen=True)
class PlacementSettings:
    """Processes and devices"""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto uses the GPUs if there are any."""
    workers: int | None = None
    """Worker processes (default: one for each GPU or core, and at most one for each client)."""
    backend: Literal["auto", "nccl", "gloo"] = "auto"
    """auto is NCCL when each worker has its own GPU, and otherwise Gloo."""
    timeout: float = 300.0
    """Seconds without a finished step after which a worker counts as frozen."""

    def __post_init__(self) -> None:
        positive(self, "workers", "timeout")
        at_most(self, 256, "workers")
        require(
            (self.device, self.backend) != ("cpu", "nccl"), "--backend nccl needs GPUs; use --backend gloo"
        )


@dataclass(frozen=True)
class OutputSettings:
    """Output"""

    out: str | None = None
    """The run's folder (default: runs/NAME)."""
    name: str | None = None
    """The run's name (default: a generated one)."""
    checkpoint_every: float | None = None
    """Seconds between checkpoints (default: 30, or more if that would cost over 1% of the run)."""
    quiet: bool = False
    """Print nothing but errors."""

    def __post_init__(self) -> None:
        at_least(self, 0, "checkpoint_every")


@dataclass(frozen=True)
class TrackerSettings:
    """Trackers"""

    tensorboard: bool = False
    """Also write the metrics for TensorBoard, in the run's folder."""
    wandb: bool = False
    """Also send the settings and metrics to Weights & Biases; its WANDB_* variables apply."""

    def __post_init__(self) -> None:
        for name, wanted in vars(self).items():
            if wanted:
                require_extra(name, f"--{name}")


INCIDENTAL = frozenset(
    [field.name for group in (PlacementSettings, OutputSettings, TrackerSettings) for field in fields(group)]
    + ["data_dir", "engine", "wave", "micro_batch", "stream_data", "eval_every"]
)
"""These say where and how a run is computed or shown. They change only rounding and dropout masks."""
