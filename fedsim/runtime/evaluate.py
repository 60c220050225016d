"""Evaluation, shared between the workers. It works on copies, and changes no training state."""

from dataclasses import replace
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.data.dataset import Split
from fedsim.runtime.job import Job
from fedsim.runtime.kit import Kit
from fedsim.runtime.pulse import Pulse
from fedsim.seeding import stream
from fedsim.stages.exchange import Reducer
from fedsim.training.engines import Engine
from fedsim.training.inputs import Inputs, upload
from fedsim.training.layout import STATISTICS, Rows, cloned
from fedsim.training.store import Store

_RECOMPUTE_BATCHES, _RECOMPUTE_BATCH = 50, 256


class Evaluator:
    def __init__(
        self, job: Job, kit: Kit, engine: Engine, store: Store, reducer: Reducer, pulse: Pulse
    ) -> None:
        self._experiment, self._kit, self._engine = job.experiment, kit, engine
        self._store, self._reducer, self._pulse = store, reducer, pulse
        dataset, layout = job.experiment.dataset, kit.layout
        self._seed = job.experiment.settings.rounds.seed
        splits = filter(None, (dataset.test, dataset.val))
        self._inputs = {split: Inputs(dataset, split, layout.device, layout.dtype) for split in splits}
        room = 2**30 if layout.device.type == "cuda" else 2**24
        self._owners = cache(self._find_owners)
        self._batch = int(np.clip(room // max(1, job.findings.traits.sample_bytes), 32, 2048))

    def figures(self, model: Rows, homes: np.ndarray, last: bool) -> dict[str, float]:
        """The last round is judged in full precision, so that its figures are those of `model.pt`."""
        dataset = self._experiment.dataset
        figures: dict[str, float] = {}
        for name, split in (("test", dataset.test), ("val", dataset.val)):
            if split:
                losses, right = self._judge(model, split, homes, last)
                figures |= {f"{name}_loss": float(losses.mean()), f"{name}_acc": 100 * float(right.mean())}
                if name == "test":
                    figures |= self._by_client(right)
        return figures

    def accuracy(self, model: Rows, last: bool) -> float:
        return 100 * float(self._judge(model, self._experiment.dataset.test, None, last)[1].mean())

    def _judge(self, model: Rows, split: Split, homes: np.ndarray | None, last: bool) -> np.ndarray:
        """Each sample's loss, and whether it was right. Without `homes`, no personal layers are used."""
        layout, group = self._kit.layout, self._reducer.group
        engine = replace(self._engine, bf16=False) if last else self._engine
        rows = cloned(model)
        views, parts, shared = layout.views(rows), layout.parts(rows), layout.parts(model)
        results = torch.zeros(2, len(split), dtype=torch.float64, device=layout.device)
        labels = upload(split.labels, layout.device)
        layout.model.eval()
        for client, samples in self._my_batches(split, homes if layout.has_personal else None):
            if self._pulse.stop:
                break
            self._pulse.beat()
            for key in parts:
                if client is not None and key.startswith("own/"):
                    parts[key].copy_(self._store.kept.get(key, {}).get(client, shared[key]))
            torch.default_generator.manual_seed(int(samples[0]))
            index = upload(samples, layout.device)
            logits = engine.logits(views, self._inputs[split][index][None])[0]
            results[0, index] = nn.functional.cross_entropy(logits, labels[index], reduction="none").double()
            results[1, index] = (logits.argmax(1) == labels[index]).double()
        return group.sum_on_host(results.cpu()).numpy()

    def _my_batches(self, split: Split, homes: np.ndarray | None) -> list[tuple[int | None, np.ndarray]]:
        group = self._reducer.group
        if homes is None:
            return [(None, batch) for batch in self._cut(np.arange(len(split)))[group.rank :: group.size]]
        owners = self._owners(split)
        order = owners.argsort(kind="stable")
        clients, starts = np.unique(owners[order], return_index=True)
        return [
            (client, batch)
            for client, samples in zip(clients.tolist(), np.split(order, starts[1:]), strict=True)
            if homes[client % len(homes)] == group.rank
            for batch in self._cut(samples)
        ]

    def _cut(self, samples: np.ndarray) -> list[np.ndarray]:
        return np.array_split(samples, -(-len(samples) // self._batch))

    def _natural_owners(self, split: Split) -> np.ndarray | None:
        return split.owners if self._experiment.settings.data.partition == "natural" else None

    def _find_owners(self, split: Split) -> np.ndarray:
        """The data's own owners, or else each class dealt to the clients as its training samples are."""
        if (natural := self._natural_owners(split)) is not None:
            return natural
        owners = np.zeros(len(split), int)
        for label, held in enumerate(self._experiment.class_counts.cumsum(0).T):
            samples = stream(self._seed, "owners", label).permutation(np.flatnonzero(split.labels == label))
            places = (np.arange(len(samples)) + 0.5) / max(1, len(samples)) * held[-1]
            owners[samples] = np.searchsorted(held, places)
        return owners

    def _by_client(self, right: np.ndarray) -> dict[str, float]:
        """Accuracy on data like each client's own: their mean, and the mean of the worst tenth."""
        test = self._experiment.dataset.test
        if self._natural_owners(test) is not None or self._kit.layout.has_personal:
            counts = np.bincount(owners := self._owners(test))
            each = np.bincount(owners, right)[counts > 0] / counts[counts > 0]
        else:
            counts = np.bincount(test.labels, minlength=self._mixes.shape[1])
            each = self._mixes @ (np.bincount(test.labels, right, len(counts)) / np.maximum(counts, 1))
        if not len(each):
            return {}
        worst = np.sort(each)[: -(-len(each) // 10)]
        return {"client_acc": 100 * float(each.mean()), "client_acc_worst": 100 * float(worst.mean())}

    @cached_property
    def _mixes(self) -> np.ndarray:
        """[client, class] each client's mix of the classes that the test set has."""
        counts = self._experiment.class_counts
        counts = counts * np.isin(np.arange(counts.shape[1]), self._experiment.dataset.test.labels)
        counts = counts[counts.any(1)]
        return counts / counts.sum(1, keepdims=True)

    def with_fresh_statistics(self, model: Rows, weights: Tensor) -> Rows:
        """`model` with these weights, and with BatchNorm statistics recomputed for them on training data."""
        layout, group = self._kit.layout, self._reducer.group
        fresh = cloned(model | {"weights": weights})
        norms = {
            m: m.momentum for m in layout.model.modules() if isinstance(m, nn.modules.batchnorm._NormBase)
        }
        if not norms or not layout.size["buffers"]:
            return fresh
        order = stream(self._seed, "recompute").permutation(len(self._kit.inputs))
        order = order[: _RECOMPUTE_BATCHES * _RECOMPUTE_BATCH]
        batches = np.array_split(order, -(-len(order) // _RECOMPUTE_BATCH))
        mean = self._reducer.sum(layout.size["buffers"])
        layout.model.eval()
        for norm in norms:
            # At momentum 1 the running statistics are those of the latest batch alone.
            norm.train().momentum = 1.0
        for batch in batches[group.rank :: group.size]:
            if self._pulse.stop:
                break
            self._pulse.beat()
            rows = fresh | {kind: fresh[kind].clone() for kind in STATISTICS}
            views = layout.views(rows)
            self._engine.logits(
                views, self._kit.inputs[upload(batch, layout.device)][None], keep_buffers=True
            )
            mean.add(rows["buffers"], np.array([len(batch) / len(order)]))
        for norm, momentum in norms.items():
            norm.momentum = momentum
        return fresh | {"buffers": mean.result()[None]}
