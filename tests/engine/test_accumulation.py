"""A step in micro-batches is the step on the whole batch."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
from rig import Rig, images

from fedsim.algorithms.fedprox import FedProx
from fedsim.engine.engines import Plain, Tuned
from fedsim.errors import BadInput
from fedsim.experiment.placement import Share
from fedsim.startup.preflight import run_preflight


@dataclass(frozen=True)
class Counting(FedProx):
    calls: ClassVar[list] = []

    def correct(self, clients, server):
        self.calls.append(1)
        super().correct(clients, server)


def both(folder, data, **settings):
    for name, size in (("whole", None), ("parts", 2)):
        (folder / name).mkdir()
        yield Rig(folder / name, data, batch_size=5, micro_batch=size, **settings)


@pytest.mark.parametrize(("engine", "wave"), [(Plain, 1), (Tuned, 3)])
@pytest.mark.parametrize(
    "settings",
    [
        {"algo": Counting, "mu": 1, "clip_grad": 0.5},
        {"algo": "fedavg", "momentum": 0, "weight_decay": 0},
    ],
    ids=["corrected", "plain descent"],
)
def test_clients_of_unequal_size_take_the_same_steps(tmp_path, engine, wave, settings):
    whole, parts = both(tmp_path, images(tmp_path), model="mlp", **settings)
    Counting.calls.clear()
    expected = whole.train(engine, wave)
    corrections = len(Counting.calls)
    widths = []
    parts.layout.module.register_forward_pre_hook(lambda module, inputs: widths.append(len(inputs[0])))
    whole.assert_close(parts.train(engine, wave), expected, 1e-4)
    assert max(widths) == 2
    assert len(Counting.calls) == 2 * corrections


def test_batch_norm_is_refused(tmp_path):
    with pytest.raises(BadInput, match="--micro-batch would not equal the whole batch"):
        run_preflight(Rig(tmp_path, model="cnn", micro_batch=2, device="cpu").experiment, Share())


def test_parts_weigh_as_much_as_they_have_tokens(tmp_path):
    random = np.random.default_rng(0)
    x = random.integers(7, size=(17, 6))
    # From no target at all in a sample to six.
    y = np.where(np.arange(6) < random.integers(7, size=(17, 1)), np.roll(x, -1, 1), -100)
    np.savez(
        tmp_path / "text.npz",
        x_train=x,
        y_train=y,
        x_test=x,
        y_test=y,
        client=np.repeat([0, 1, 2], [9, 6, 2]),
    )
    data = {"dataset": str(tmp_path / "text.npz"), "partition": "natural", "task": "language"}
    whole, parts = both(tmp_path, data, model_layers=1, model_width=8, optimizer="sgd", clip_grad=0)
    whole.assert_close(parts.train(Tuned, 3), whole.train(Plain, 1), 1e-4)
