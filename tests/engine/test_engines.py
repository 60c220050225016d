"""Local steps: the tuned engine against the plain one, and what a CUDA graph needs of a step."""

import tracemalloc

import numpy as np
import pytest
import running
import torch
from rig import Rig, images
from sampled import all_or
from small_convnet import small_net
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fedsim
from fedsim.adapter.repeatable import NoDropout
from fedsim.engine.engines import Plain, Tuned
from fedsim.engine.feed import ResidentFeed
from fedsim.engine.graphs import Eager
from fedsim.engine.optimizer import RowOptimizer
from fedsim.errors import BadInput
from fedsim.models.catalog import IMAGE_MODELS
from fedsim.settings.groups import OptimizerSettings


@pytest.mark.parametrize("model", IMAGE_MODELS)
def test_tuned_equals_plain_for_every_model(tmp_path, monkeypatch, model):
    large = model.startswith(("res", "vgg", "wrn"))
    # One step of a deep net: over several, ReLUs that flip by rounding part any two runs.
    data = images(tmp_path, 8 if model == "wrn28-10" else 16, (4, 3)) if large else None
    # AdamW would blow up the rounding in a gradient that is 0, as that of a key's bias is.
    rig = Rig(tmp_path, data, model=model, algo="fedprox", optimizer="sgd")
    with NoDropout():
        plain = rig.train(Plain, 1)
    # Not the `cpu_kernels` fixture, which would build each large model twice.
    for numba in "10":
        monkeypatch.setenv("FEDSIM_NUMBA", numba)
        with NoDropout():
            tuned = rig.train(Tuned, rig.experiment.plan.clients)
        rig.assert_close(tuned, plain, 3e-2 if large else 1e-3)
        torch.testing.assert_close(tuned["scores"], plain["scores"], rtol=1e-4, atol=0)


def tied(shape, classes):
    square = nn.Linear(8, 8)
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(8), square, nn.Tanh(), square, nn.Linear(8, classes))


class UsedDirectly(nn.Linear):
    """Its weight gets one gradient as a dense layer's factors and another from autograd."""

    def __init__(self, shape, classes):
        super().__init__(int(np.prod(shape)), classes)

    def forward(self, x):
        return super().forward(x.flatten(1)) * self.weight.norm(dim=1)


@pytest.mark.parametrize("model", [tied, UsedDirectly, "lenet"])
@pytest.mark.parametrize("momentum", [0, 0.9])
def test_dense_layers_may_take_their_own_step(tmp_path, cpu_kernels, model, momentum):
    rig = Rig(tmp_path, model=model, momentum=momentum, weight_decay=0, lr=0.1)
    rig.assert_close(rig.train(Tuned, 3), rig.train(Plain, 1), 1e-4)


# The reference tests run every algorithm on both engines too, in float64.
ONE_OF_EACH_KIND = "sync overlap scaffold fedbn moon fedsam fedrep"


@pytest.mark.parametrize("algo", all_or(*ONE_OF_EACH_KIND.split()))
def test_tuned_equals_plain_for_every_algorithm(tmp_path, algo):
    settings = {"algo": algo, "model": small_net, "local_epochs": 1, "batch_size": 4, "rounds": 3, "lr": 0.01}
    if algo == "streaming":
        settings |= {"local_epochs": None, "tau": 2}
    settings |= images(tmp_path) | {"workers": 1, "precision": "fp32", "device": "cpu", "quiet": True}
    runs = [fedsim.run(engine=engine, out=tmp_path / engine, **settings) for engine in ("tuned", "plain")]
    assert [(run.info["engine"], run.info["wave"]) for run in runs] == [("tuned", 3), ("plain", 1)]
    models = [torch.load(run.path / "model.pt", weights_only=True) for run in runs]
    torch.testing.assert_close(*models, atol=2e-5, rtol=1e-4)


def uses_every_kernel(shape, classes):
    """Its 1.1 million weights also make rows that the store keeps in NumPy's memory."""
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3, padding=1)),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.LazyLinear(2048), nn.ReLU(), nn.Dropout(0.5)),
        nn.Linear(2048, classes),
    )


@pytest.mark.parametrize(
    ("changes", "workers"),
    [({"precision": "fp32"}, 1), ({"precision": "bf16", "deterministic": True}, 2)],
    ids=["threads", "other workers"],
)
def test_the_cpus_kernels_resume_to_the_bit(tmp_path, changes, workers):
    settings = {"algo": "scaffold", "model": uses_every_kernel, "tau": 2, "batch_size": 8, "lr": 0.01}
    settings |= images(tmp_path, sizes=(9, 8)) | {"schedule": "constant", "device": "cpu", "workers": 1}
    settings |= changes | {"eval_every": 1, "quiet": True}
    whole, part = (fedsim.run(**settings, rounds=n, out=tmp_path / str(n)) for n in (2, 1))
    fedsim.run(resume=part.path, rounds=2, workers=workers, quiet=True)
    assert whole.info["engine"] == "tuned"
    assert torch.equal(running.weights(part.path), running.weights(whole.path))
    assert running.rows(part.path)[-1] == running.rows(whole.path)[-1]


def test_a_forced_engine_that_cannot_serve_is_refused_before_the_run(tmp_path):
    def model(shape, classes):
        return nn.Sequential(nn.BatchNorm2d(3, momentum=None), nn.Flatten(), nn.LazyLinear(classes))

    with pytest.raises(BadInput, match="--engine tuned cannot be used: it cannot batch"):
        fedsim.run(**images(tmp_path), model=model, engine="tuned", device="cpu", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_finished_passes_take_no_memory(tmp_path):
    batches, size = Rig(tmp_path, images(tmp_path, 8, (600,)), model="linear").batches, 600 * 2 * 8
    tracemalloc.start()
    try:
        for number in range(50):
            batches.draws(number, np.array([0]), 4)
        assert tracemalloc.get_traced_memory()[0] < 10 * size
    finally:
        tracemalloc.stop()


class Tape(TorchDispatchMode, Eager):
    """Replays a step as a CUDA graph does: the same operations on the same memory, and none of its Python."""

    def __init__(self):
        super().__init__()
        self.tapes = {}
        self.replayed = 0

    def replays(self, kind):
        return True

    def run(self, key, work, written):
        if key not in self.tapes:
            self.calls = self.tapes[key] = []
            with self:
                work()
            return False
        self.replayed += 1
        for function, args, kwargs, outputs in self.tapes[key]:
            for old, new in zip(tree_leaves(outputs), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)
        return True

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "the step reads a value back"
        outputs = function(*args, **(kwargs or {}))
        self.calls.append((function, args, kwargs or {}, outputs))
        return outputs


@pytest.mark.parametrize(
    "settings",
    [
        {"algo": "scaffold", "model": small_net, "clip_grad": 1},
        {"algo": "diloco", "model": "mlp"},
        {"algo": "fedavg", "model": "lenet", "momentum": 0, "weight_decay": 0},
    ],
)
def test_a_recorded_step_serves_later_batches_and_rates(tmp_path, settings, monkeypatch):
    # The CPU's own kernels are no torch operations, and a GPU takes other paths.
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    rig, tape = Rig(tmp_path, schedule="cosine", rounds=3, **settings), Tape()
    rig.assert_close(rig.train(Tuned, 3, tape, rounds=3), rig.train(Tuned, 3, rounds=3), 1e-4)
    assert tape.replayed >= 6


@pytest.mark.parametrize("model", ["cnn", "lenet", "cnn2", "resnet18-gn"])
def test_a_step_off_the_cpu_reads_nothing_back_and_mixes_no_devices(tmp_path, model, monkeypatch):
    """The meta device takes the paths that CUDA does, and holds no values that could be read."""
    meta = torch.device("meta")
    rig = Rig(tmp_path, images(tmp_path, sizes=(4, 4)), model=model, algo="scaffold")
    dataset = rig.experiment.dataset
    rig.layout.device = meta
    rig.feed = ResidentFeed(dataset, dataset.train, meta, torch.float32)
    server = rig.state.server.hooks.server
    server.x = server.x.to(meta)
    server.state["c"] = server.state["c"].to(meta)
    schema = rig.state.schema
    schema.initial.update({key: row.to(meta) for key, row in schema.initial.items()})
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: torch.enable_grad())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device: False)
    assert rig.train(Tuned, 2)["weights"].device == meta


def test_augmentation_is_a_crop_of_the_reflected_image_or_its_mirror(tmp_path):
    rig = Rig(tmp_path, local_epochs=100, batch_size=9)
    draws = rig.batches.draws(0, np.array([0]), 9)
    samples = draws.sample.ravel()
    variants = draws.variant.ravel()
    tops, lefts, flips = np.unravel_index(variants, (9, 9, 2))
    assert [set(tops), set(lefts), set(flips)] == [set(range(9)), set(range(9)), {0, 1}]
    padded = nn.functional.pad(rig.feed[np.arange(len(rig.feed))]["x"], (4,) * 4, mode="reflect")
    batch = rig.feed.batch(torch.tensor(samples)[None], torch.tensor(variants)[None], None)
    assert batch.fields["y"][0].tolist() == rig.experiment.dataset.train.labels[samples].tolist()
    for image, sample, top, left, flip in zip(batch.fields["x"][0], samples, tops, lefts, flips, strict=True):
        whole = padded[sample].flip(2) if flip else padded[sample]
        assert torch.equal(image, whole[:, top : top + 16, left : left + 16])


@pytest.mark.parametrize("length", [100, 60_001])
@pytest.mark.parametrize("nesterov", [False, True])
def test_rows_step_as_torchs_sgd_does_each_at_its_own_rate(length, nesterov):
    torch.manual_seed(0)
    rule = {"momentum": 0.9, "nesterov": nesterov, "weight_decay": 0.1}
    x, grads, rates = torch.randn(2, length), torch.randn(3, 2, length), torch.tensor([[0.1], [0.3]])
    rows = [row.clone() for row in x]
    theirs = torch.optim.SGD([{"params": [rows[0]], "lr": 0.1}, {"params": [rows[1]], "lr": 0.3}], **rule)
    ours = RowOptimizer(OptimizerSettings(**rule))
    state = {key: zeros.clone() for key, zeros in ours.initial_state(x).items()}
    for grad in grads:
        ours.step(x, grad.clone(), state, rates, [])
        rows[0].grad, rows[1].grad = grad
        theirs.step()
    torch.testing.assert_close(x, torch.stack(rows))


class Telltale(nn.Linear):
    """Moves its buffer by 1 for each step on the plain engine, and by 1 + 1e-4 on the tuned one."""

    def __init__(self, shape, classes):
        super().__init__(int(np.prod(shape)), classes)
        self.register_buffer("mark", torch.ones(()))

    def forward(self, x):
        if self.training:
            self.mark += 1 if isinstance(x, torch.Tensor) else 1 + 1e-4
        return super().forward(x.flatten(1))


@pytest.mark.parametrize(("engine", "mark"), [("tuned", 2.0001), ("auto", 2.0001), ("plain", 2)])
def test_the_engine_that_is_recorded_is_the_one_that_trained(tmp_path, engine, mark):
    settings = {"model": Telltale, "wave": 1, "tau": 1, "rounds": 1, "workers": 1, "device": "cpu"}
    run = fedsim.run(**images(tmp_path), **settings, engine=engine, precision="fp32", out=tmp_path / "run")
    found = torch.load(run.path / "model.pt", weights_only=True)["mark"]
    assert float(found) == pytest.approx(mark, abs=1e-5)
    assert run.info["engine"] == ("plain" if mark == 2 else "tuned")
