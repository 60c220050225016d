"""What a run on GPUs checks for itself, what it falls back to, and what it measures."""

import itertools
import sys

import pytest
import torch
from running import small, weights
from torch import nn

import fedsim
from fedsim import Algorithm, RunFailed

pytestmark = pytest.mark.gpu


def run(folder, **changes):
    usual = {"algo": "localsgd", "device": "cuda", "engine": None, "workers": None, "rounds": 4}
    return fedsim.run(**small(folder, **usual | changes))


def dropping(shape, classes):
    return nn.Sequential(nn.Linear(shape[0], 16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, classes))


class Synchronises(nn.Sequential):
    def __init__(self, shape, classes):
        super().__init__(*dropping(shape, classes))

    def forward(self, x):
        if x.is_cuda:
            torch.cuda.synchronize()
        return super().forward(x)


class ReadsBack(Algorithm):
    def correct(self, clients, server):
        clients.grad /= 1 + clients.grad.abs().max().item()


class HostNoise(Algorithm):
    def correct(self, clients, server):
        clients.grad += 1e-6 * torch.randn(())


class OwnGenerator(Algorithm):
    def correct(self, clients, server):
        generator = torch.Generator(clients.x.device).manual_seed(0)
        clients.grad += 1e-3 * torch.randn(clients.x.shape, device=clients.x.device, generator=generator)


def counting():
    calls = itertools.count()

    class Counting(Algorithm):
        def correct(self, clients, server):
            clients.grad *= 1 if next(calls) < 1000 else 0

    return Counting


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model": Synchronises}, "cannot be captured"),
        ({"algo": ReadsBack}, "makes the host wait"),
        ({"algo": HostNoise}, "random numbers on the host"),
        ({"algo": OwnGenerator}, "cannot be captured"),
        ({"algo": counting()}, "keeps state in Python"),
    ],
    ids=["synchronise", "item", "host draw", "own generator", "counter"],
)
def test_what_a_graph_would_leave_out_runs_eagerly(tmp_path, capsys, gpus, changes, reason):
    gpus.use(1)
    gpus.expect_fault("during a capture")
    settings = {"model": dropping} | changes
    found = run(tmp_path, **settings)
    assert reason in capsys.readouterr().out
    assert found.status == "done"
    assert found.info["steps"]["replayed"] == 0
    assert found.metrics.train_loss.iloc[-1] < found.metrics.train_loss.iloc[1]


def test_a_wrong_replay_is_noticed_and_leaves_no_trace(tmp_path, capsys, gpus):
    gpus.use(1)
    sound = run(tmp_path / "sound", model=dropping)
    assert sound.info["steps"]["replayed"] == 6
    gpus.set(fault="replay")
    broken = run(tmp_path / "broken", model=dropping)
    assert "the first replay of a graph differs" in capsys.readouterr().out
    assert broken.info["steps"]["replayed"] == 0
    assert torch.equal(weights(broken.path), weights(sound.path))


def test_a_wrong_sum_ends_the_run_with_the_cause(tmp_path, gpus):
    gpus.set(gpus=2, fault="sum")
    with pytest.raises(RunFailed, match=r"(?s)workers 0 and 1 differ.*fedsim doctor"):
        run(tmp_path)


def test_weights_that_are_drawn_on_the_gpu_follow_the_seed(tmp_path, gpus):
    def model(shape, classes):
        layer = nn.Linear(shape[0], classes).to("cuda")
        nn.init.kaiming_normal_(layer.weight)
        return layer

    gpus.use(2)
    one, two = (run(tmp_path / str(count), model=model, workers=count) for count in (1, 2))
    torch.testing.assert_close(weights(two.path), weights(one.path), atol=1e-5, rtol=0)


def test_dropout_at_test_time_does_not_depend_on_the_workers(tmp_path, gpus):
    class AlwaysDrops(nn.Linear):
        def __init__(self, shape, classes):
            super().__init__(shape[0], classes)

        def forward(self, x):
            return super().forward(nn.functional.dropout(x, 0.5, training=True))

    gpus.use(2)
    one, two = (run(tmp_path / str(n), model=AlwaysDrops, workers=n, deterministic=True) for n in (1, 2))
    assert list(two.metrics.test_loss) == list(one.metrics.test_loss)


def test_the_wave_follows_the_card_and_not_its_neighbours(tmp_path, gpus):
    settings = {"algo": "fedavg", "model": "mlp", "clients": 120, "batch_size": 2, "schedule": "constant"}
    gpus.set(gpus=1, mb=400)
    alone = run(tmp_path / "alone", **settings, rounds=2)
    assert 1 < alone.info["wave"] < 120
    gpus.set(taken_mb=100)
    crowded = run(tmp_path / "crowded", **settings, rounds=1)
    assert crowded.info["wave"] == alone.info["wave"]
    gpus.set(mb=80_000)
    resumed = fedsim.run(resume=crowded.path, rounds=2)
    assert resumed.info["wave"] == alone.info["wave"]
    assert torch.equal(weights(resumed.path), weights(alone.path))


def with_fast_maths(shape, classes):
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")
    return nn.Linear(shape[0], classes)


class Inspects(Algorithm):
    def update(self, server, mean):
        if server.round:
            assert not torch.backends.cudnn.benchmark
            assert not torch.backends.cuda.matmul.allow_tf32
            assert "torch._inductor" not in sys.modules
        super().update(server, mean)


def test_a_worker_loads_no_compiler_and_overrules_a_scripts_fast_maths(tmp_path, gpus):
    gpus.use(1)
    assert run(tmp_path, model=with_fast_maths, algo=Inspects).status == "done"


@pytest.mark.parametrize("workers", [2, 3], ids=["nccl", "gloo"])
def test_time_that_the_gpu_spends_on_steps_is_not_communication(tmp_path, gpus, workers):
    """The stand-in's streams keep a clock of their own, so these are its settings and no timings."""
    gpus.set(gpus=2, graph_us=200_000)
    found = run(tmp_path, workers=workers, rounds=6, eval_every=6)
    last = found.metrics.iloc[-1]
    assert last.compute_s >= 0.2 * found.info["steps"]["replayed"] - 0.01
    assert last.comm_s < 0.5 * last.compute_s


def test_comm_s_shows_what_overlap_hides(tmp_path, gpus):
    gpus.set(gpus=2, graph_us=100_000, nccl_us=300_000)
    common = {"rounds": 6, "tau": 4, "eval_every": 6}
    blocking, overlapped = (run(tmp_path / algo, algo=algo, **common) for algo in ("localsgd", "overlap"))
    assert blocking.metrics.comm_s.iloc[-1] >= 5 * 0.3
    assert overlapped.metrics.comm_s.iloc[-1] < 0.5 * blocking.metrics.comm_s.iloc[-1]
