"""Under the stand-in, capture one bf16 step of the default run with a wave of 4, and one of resnet.

The steps have their real batches, since BatchNorm's kernels depend on them. No values are computed.
"""

import os
import sys
import tomllib
from pathlib import Path

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

import fedsim
from fedsim.engine.engines import Tuned
from fedsim.engine.facts import ModelFacts
from fedsim.engine.graphs import Eager
from fedsim.engine.optimizer import RowOptimizer
from fedsim.engine.trainer import Trainer
from fedsim.experiment.batches import Batches
from fedsim.experiment.experiment import build_experiment
from fedsim.settings.run import resolve
from fedsim.startup.build import build_problem, build_state
from fedsim.state.wave import Wave, WaveRows, WaveShape

FACTS = ModelFacts(
    channels_last=True,
    ignores_filler=False,
    mixes_only_in_batch_norm=True,
    changes_buffers=True,
    smallest_batch=1,
    unused=[],
    sample_bytes=0,
)


class Capture(Eager):
    def run(self, key, work, written):
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            work()
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
            work()
        return False


def capture_a_step(settings, clients, folder):
    data = {"dataset": "synthetic", "train_samples": 600, "test_samples": 10, "augment": True}
    experiment = build_experiment(resolve(settings | data | {"tau": 1}), folder)
    plan = experiment.plan
    problem = build_problem(experiment, torch.device("cuda"))
    state = build_state(experiment, problem.layout)
    engine = Tuned(problem.layout, bf16=True)
    optimizer = RowOptimizer(experiment.settings.optimizer)
    trainer = Trainer(engine, FACTS, optimizer, state.server.hooks, problem.feed, Capture())
    ids = np.arange(clients)
    width = int(plan.batch.max())
    rows = WaveRows(problem.layout, state.schema, WaveShape(clients, 1, width, len(problem.scores)))
    wave = Wave(ids, np.ones(clients), rows)
    draws = Batches(plan, experiment.members).draws(0, ids, width)
    trainer.begin(wave, plan.rates(0, plan.steps[ids]), draws)
    with _disable_current_modes():
        trainer.train(wave, draws, lambda: None)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    resnet = tomllib.loads(Path(fedsim.__file__).with_name("configs").joinpath("resnet.toml").read_text())
    capture_a_step({}, 4, Path(sys.argv[1]))
    capture_a_step(resnet, 1, Path(sys.argv[1]))
    # Under the stand-in, autograd's thread may still want Python while it shuts down, and would abort.
    os._exit(0)
