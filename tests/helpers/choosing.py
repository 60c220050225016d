"""What a run does before its first round, and one client's training, without any worker process."""

from types import SimpleNamespace

import numpy as np
import torch
from rig import Rig
from torch.nn import functional as F

from fedsim.process.spec import WorkerSpec
from fedsim.startup.choice.engine_choice import choose_engine

ALONE = SimpleNamespace(rank=0, all_gather=lambda value: [value])
"""A group of one worker."""
PLAIN_SGD = {"algo": "fedavg", "momentum": 0, "weight_decay": 0, "lr": 0.1, "precision": "fp32"}


def table(folder, x=None, y=None, samples=24):
    """Two clients, by default with 6 features and 3 classes."""
    x = np.random.default_rng(0).normal(size=(samples, 6)) if x is None else x
    y = np.arange(len(x)) % 3 if y is None else y
    owners = np.arange(len(x)) >= len(x) // 2
    np.savez(folder / "table.npz", x_train=x, y_train=y, x_test=x, y_test=y, client=owners.astype(int))
    return {"dataset": str(folder / "table.npz"), "partition": "natural"}


class Chosen(Rig):
    """A rig with the engine that a run would choose, and the notes that it would print."""

    def __init__(self, folder, model, data=None, resume=False, **settings):
        super().__init__(folder, data or table(folder), model=model, **PLAIN_SGD | settings)
        self.notes = []
        preflight = SimpleNamespace(model_facts=self.facts)
        spec = WorkerSpec(self.experiment, preflight, folder, resume)
        with torch.no_grad():
            self.engine = choose_engine(spec, self.problem, ALONE, self.notes.append)

    def assert_trains_as_in_pytorch(self, build, loss=F.cross_entropy):
        """Each client ends as a new module from `build` does after its batches, in an ordinary loop."""
        rows = self.train(type(self.engine), 2 if self.engine.name == "tuned" else 1)
        for client in range(2):
            net = build(self.experiment.dataset.input_shape, 3)
            torch.testing.assert_close(
                self.state_dict(rows, client), self.train_in_pytorch(net, client, loss)
            )
