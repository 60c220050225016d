"""Asynchronous orders on a GPU: steps are replayed as graphs, and give the CPU's result."""

import pytest
import torch
from running import small, weights

import fedsim

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "flags",
    [
        {"algo": "fedbuff", "buffer": 8, "rounds": 6},
        # Its clients start from several versions, which each step's correction reads.
        {"algo": "fedprox", "mu": 1.0, "order": "mixing", "rounds": 40},
    ],
    ids=lambda flags: flags["algo"],
)
def test_steps_are_replayed_and_a_resume_goes_on(tmp_path, gpus, flags):
    gpus.set(gpus=1)
    given = small(tmp_path, clients=12, concurrency=8, speed_spread=0.5, tau=6, workers=1, engine="tuned")
    given |= flags | {"quiet": True, "eval_every": 100, "schedule": "constant"}
    expected = fedsim.run(**given)
    half = fedsim.run(**given | {"device": "cuda", "rounds": flags["rounds"] // 2, "out": tmp_path / "gpu"})
    steps = half.info["steps"]
    assert steps["replayed"] >= steps["taken"] / 2
    fedsim.run(resume=half.path, rounds=flags["rounds"], quiet=True)
    torch.testing.assert_close(weights(half.path), weights(expected.path), atol=1e-5, rtol=1e-4)
