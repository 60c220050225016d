"""Clients that train in this process, on an engine of the test's choice."""

import numpy as np
import torch
from torch.nn import functional as F

from fedsim.engine import probe
from fedsim.engine.checks.reference import Reference
from fedsim.engine.engines import Plain
from fedsim.engine.graphs import Eager
from fedsim.engine.optimizer import RowOptimizer
from fedsim.engine.trainer import Trainer
from fedsim.experiment.batches import Batches
from fedsim.experiment.experiment import build_experiment
from fedsim.settings.run import resolve
from fedsim.startup.build import build_problem, build_state
from fedsim.state.wave import Wave, WaveRows, WaveShape

CPU = torch.device("cpu")


def images(folder, side=16, sizes=(9, 6, 2)):
    random, count = np.random.default_rng(0), sum(sizes)
    x, y = random.integers(256, size=(count, side, side, 3), dtype=np.uint8), np.arange(count) % 3
    owners = np.repeat(np.arange(len(sizes)), sizes)
    np.savez(folder / "images.npz", x_train=x, y_train=y, x_test=x, y_test=y, client=owners)
    return {"dataset": str(folder / "images.npz"), "partition": "natural", "augment": True}


def length(rows):
    """The Euclidean norm. On a CPU `norm` comes out too low for long fp32 rows, and `sum` does not."""
    return rows.square().sum().sqrt()


class Rig:
    """Clients of unequal size, outside any worker."""

    def __init__(self, folder, data=None, **settings):
        settings = {"local_epochs": 1, "batch_size": 4, "lr": 0.01, "schedule": "constant"} | settings
        self.experiment = build_experiment(resolve((data or images(folder)) | settings), folder)
        self.problem = build_problem(self.experiment, CPU)
        self.layout = self.problem.layout
        self.feed = self.problem.feed
        self.state = build_state(self.experiment, self.layout, self.feed)
        self.start = self.state.server.model
        """The first model's rows."""
        self.facts = probe.find_facts(self.layout, self.feed.spread(probe.SAMPLES))
        self.reference = Reference(self.layout, self.feed.spread)
        self.batches = Batches(self.experiment.plan, self.experiment.members)

    @torch.no_grad()
    def train(self, kind, wave, graphs=None, rounds=1, bf16=False):
        """Every client's rows after its last round. Each round starts from the first values."""
        plan = self.experiment.plan
        options = {"channels_last": self.facts.channels_last} if kind is Plain else {}
        engine = kind(self.layout, bf16, **options)
        optimizer = RowOptimizer(self.experiment.settings.optimizer, self.layout, bf16)
        hooks = self.state.server.hooks
        trainer = Trainer(engine, self.facts, optimizer, hooks, self.feed, graphs or Eager())
        width = max(int(plan.batch.max()), self.facts.smallest_batch)
        shape = WaveShape(wave, int(plan.steps.max()), width, len(self.problem.scores))
        rows = WaveRows(self.layout, self.state.schema, shape)
        found = []
        for ids in np.arange(plan.clients).reshape(-1, wave):
            clients = Wave(ids, np.ones(wave), rows)
            for number in range(rounds):
                for key, first in self.state.schema.everything.items():
                    clients.views.parts[key].copy_(first)
                draws = self.batches.draws(number, ids, width)
                trainer.begin(clients, plan.rates(number, plan.steps[ids]), draws)
                trainer.train(clients, draws, lambda: None)
            results = clients.views.parts | {"scores": rows.table.scores}
            found.append({key: part.clone() for key, part in results.items()})
        return {key: torch.cat([results[key] for results in found]) for key in found[0]}

    def state_dict(self, rows=None, client=0):
        """One client's model from the result of `train`, or else the first model."""
        own = {kind: part[client : client + 1] for kind, part in (rows or {}).items() if kind in self.start}
        return self.layout.state_dict(self.start | own)

    def train_in_pytorch(self, net, client, loss=F.cross_entropy):
        """The first model after a client's first round of plain SGD, in an ordinary loop on `net`."""
        net.load_state_dict(self.state_dict())
        optimizer = torch.optim.SGD(net.parameters(), lr=self.experiment.settings.rate.lr)
        draws = self.batches.draws(0, np.array([client]), int(self.experiment.plan.batch[client]))
        for step, size in enumerate(draws.sizes[:, 0]):
            samples = torch.as_tensor(draws.sample[step, :, :size])
            variants = torch.as_tensor(draws.variant[step, :, :size])
            optimizer.zero_grad()
            fields = self.feed.batch(samples, variants, None).fields
            loss(net(fields["x"][0]), fields["y"][0]).backward()
            optimizer.step()
        return dict(net.state_dict())

    def assert_close(self, found, expected, tolerance):
        for key, rows in expected.items():
            moved = length(rows - self.state.schema.everything.get(key, 0))
            assert length(found[key] - rows) <= tolerance * moved, key
