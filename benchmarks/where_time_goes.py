"""Where one core's time goes in local steps: python benchmarks/where_time_goes.py [CONFIG ...]."""

import cProfile
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from fedsim.engine.engines import Engine, Plain, Tuned
from fedsim.engine.graphs import Eager
from fedsim.engine.optimizer import RowOptimizer
from fedsim.engine.stacked.cpu import loops
from fedsim.engine.trainer import Trainer
from fedsim.experiment.batches import Batches, Draws
from fedsim.experiment.experiment import build_experiment
from fedsim.experiment.placement import Share
from fedsim.settings.run import resolve
from fedsim.startup import tuning
from fedsim.startup.build import build_problem, build_state
from fedsim.startup.memory import Footprint
from fedsim.startup.preflight import run_preflight
from fedsim.state.wave import Wave, WaveRows, WaveShape
from fedsim.util.tensors import copy_rows

CPU = torch.device("cpu")
STEPS = 8
KINDS = {"bmm": "matrix products", "run_backward": "torch's own backward kernels"}


def kind_of(entry: Any, caller: Any) -> str:
    if isinstance(entry.code, str):
        return next((kind for word, kind in KINDS.items() if word in entry.code), "other torch kernels")
    compiled = not isinstance(caller.code, str) and caller.code.co_filename == loops.__file__
    return "compiled loops" if compiled and entry.code.co_filename != loops.__file__ else "Python"


def one_wave(config: str, engine: type[Engine], scratch: Path) -> Callable[[], int]:
    """A function that takes a round's first steps for one wave, and returns the samples."""
    experiment = build_experiment(resolve({"config": config, "device": "cpu"}), scratch)
    plan = experiment.plan
    preflight = run_preflight(experiment, Share())
    facts = preflight.model_facts
    problem = build_problem(experiment, CPU)
    layout = problem.layout
    state = build_state(experiment, layout)
    optimizer = RowOptimizer(experiment.settings.optimizer)
    trainer = Trainer(engine(layout, bf16=False), facts, optimizer, state.server.hooks, problem.feed, Eager())

    footprint = Footprint(experiment, state, facts)
    size = footprint.wave(len(preflight.placement.devices), None) if engine is Tuned else 1
    shape = WaveShape(size, STEPS, footprint.batch, len(problem.scores))
    longest_first = np.argsort(-plan.samples[:size])
    wave = Wave(longest_first, np.ones(size), WaveRows(layout, state.schema, shape))
    rates = plan.rates(0, plan.steps[wave.ids])[:STEPS]
    whole = Batches(plan, experiment.members).draws(0, wave.ids, shape.width)
    draws = Draws(whole.sample[:STEPS], whole.variant[:STEPS], whole.sizes[:STEPS])

    @torch.no_grad()
    def train() -> int:
        copy_rows(state.schema.everything, into=wave.views.parts)
        trainer.begin(wave, rates, draws)
        trainer.train(wave, draws, lambda: None)
        return int(draws.sizes.sum())

    return train


def seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def report(config: str, scratch: Path) -> None:
    with FlopCounterMode(display=False) as counter:
        samples = one_wave(config, Plain, scratch)()
    train = one_wave(config, Tuned, scratch)
    each = 1 / train() * seconds(train)
    # torch's profiler does not see the loops, and its own allocations cause page faults in every product.
    with cProfile.Profile() as profile:
        train()
    shares: Counter[str] = Counter()
    for caller in profile.getstats():
        for entry in caller.calls or ():
            shares[kind_of(entry, caller)] += entry.inlinetime
    rate = counter.get_total_flops() / samples / each
    print(
        f"{config}: {each * 1e6:,.0f} µs a sample, {rate / 1e9:.0f} GFLOP/s as the plain engine counts them"
    )
    print("  " + ", ".join(f"{kind} {share / shares.total():.0%}" for kind, share in shares.most_common()))


if __name__ == "__main__":
    tuning.configure_process(CPU, threads=1, deterministic=False)
    square = torch.randn(2000, 2000)
    print(f"A large fp32 matrix product: {2 * 2000**3 / seconds(lambda: square @ square) / 1e9:.0f} GFLOP/s")
    for name in sys.argv[1:] or ["silo", "device", "resnet"]:
        with tempfile.TemporaryDirectory() as folder:
            report(name, Path(folder))
