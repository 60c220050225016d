"""The data and models of the text workloads, each in the fastest ordinary form we know."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.data.load import prepare
from fedsim.data.settings import DataSettings
from fedsim.models import catalog
from fedsim.models.samples import Samples
from fedsim.util.seeding import stream
from peers.job import Job


class TextData:
    """The training set as token ids in memory, split evenly at random."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.dataset = prepare(DataSettings(dataset=job.dataset, **job.reading), Path(job.folder))
        self.fields = {name: np.asarray(rows) for name, rows in self.dataset.train.fields().items()}
        self.shares = np.array_split(
            stream(job.seed, "split").permutation(len(self.fields["y"])), job.clients
        )
        self.clients: dict[int, TextClient] = {}

    def client(self, index: int, device: torch.device) -> "TextClient":
        if index not in self.clients:
            self.clients[index] = TextClient(self, self.shares[index], device)
        return self.clients[index]

    def model(self, device: torch.device) -> nn.Module:
        job = self.job
        if job.lora:
            return Adapted(job, self.dataset.outputs).to(device).train()
        return catalog.build_for(job.model, Samples.of(self.dataset, wants_tokens=True), job.seed).to(device)


class Adapted(nn.Module):
    """A classifier from transformers under peft's LoRA. With bf16, its frozen weights are loaded in that."""

    def __init__(self, job: Job, classes: int) -> None:
        import peft
        import transformers

        super().__init__()
        # Every worker must draw the same head and adapters.
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(job.seed)
            base = transformers.AutoModelForSequenceClassification.from_pretrained(
                job.model.removeprefix("hf:"),
                num_labels=classes,
                dtype=torch.bfloat16 if job.bf16 else torch.float32,
                local_files_only=True,
                use_kernels=False,
            )
            adapter: dict[str, Any] = {"r": job.lora, "lora_alpha": job.lora, "task_type": "SEQ_CLS"}
            config = peft.LoraConfig(target_modules=job.lora_targets.split(), **adapter)
            self.inner = peft.get_peft_model(base, config)
        for weight in self.parameters():
            if weight.requires_grad:
                weight.data = weight.data.float()

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.inner(input_ids=ids, attention_mask=mask).logits


class TextClient:
    """One client's tokens, kept on the device. Iterating gives the batches of one round."""

    def __init__(self, data: TextData, share: np.ndarray, device: torch.device) -> None:
        self.job = data.job
        own = {name: torch.from_numpy(rows[share].astype(np.int64)) for name, rows in data.fields.items()}
        self.ids = own["x"].to(device)
        self.labels = own["y"].to(device)
        self.mask = own["attention_mask"].to(device) if "attention_mask" in own else None
        # On the host, so that cutting a batch never waits for a GPU.
        self.lengths = own["attention_mask"].sum(1) if "attention_mask" in own else None
        self.endless = self._full_batches()

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        if self.job.tau:
            yield from islice(self.endless, self.job.tau)
        for _ in range(self.job.local_epochs or 0):
            yield from self._one_pass()

    def _full_batches(self) -> Iterator[tuple[Tensor, ...]]:
        while True:
            yield from islice(self._one_pass(), max(1, len(self) // self.job.batch_size))

    def _one_pass(self) -> Iterator[tuple[Tensor, ...]]:
        order = torch.randperm(len(self))
        size = self.job.batch_size
        for on_host, rows in zip(order.split(size), order.to(self.ids.device).split(size), strict=True):
            if self.mask is None or self.lengths is None:
                yield self.ids[rows], self.labels[rows]
                continue
            # Padded only to the batch's longest text, as transformers' own collator does.
            longest = int(self.lengths[on_host].max())
            yield self.ids[rows, :longest], self.labels[rows], self.mask[rows, :longest]
