"""`pytest -m gpu`: NCCL, CUDA against the CPU, CUDA graphs and bf16."""

import hashlib
import os
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from running import PATIENCE, ROOT, as_flags, free_port, info, small, torchrun, weights
from standin.control import IS_ACTIVE

import fedsim
from fedsim.algorithms.localsgd import LocalSGD
from fedsim.algorithms.overlap import Overlap

pytestmark = pytest.mark.gpu

SHORT = {"dataset": "synthetic", "train_samples": 600, "test_samples": 200, "model": "lenet", "augment": True}
SHORT |= {"rounds": 4, "tau": 4, "batch_size": 16, "lr": 0.01, "precision": "fp32"}
ON_ITS_OWN_HOST = f"""
import os, runpy, socket
socket.gethostname = lambda: os.environ["NCCL_HOSTID"]
runpy.run_path({str(ROOT / "run_sim.py")!r}, run_name="__main__")
"""


def run(folder, **changes):
    changes = SHORT | changes
    return fedsim.run(out=folder, **{key: value for key, value in changes.items() if value is not None})


def assert_agree(found, expected):
    torch.testing.assert_close(weights(found.path), weights(expected.path), atol=1e-3, rtol=1e-3)
    assert list(found.metrics.train_loss[1:]) == pytest.approx(
        list(expected.metrics.train_loss[1:]), rel=1e-3
    )


@pytest.mark.parametrize(
    "changes",
    [
        *({"algo": algo} for algo in ("sync", "localsgd", "overlap", "scaffold", "fedadam")),
        {"algo": "fedbn", "model": "cnn", "lr": 0.001},
        {"algo": "fednova", "partition": "quantity:0.5", "tau": None, "local_epochs": 1},
        {"algo": "fedavg", "clients": 30, "cohort": 8, "momentum": 0, "weight_decay": 0},
        {"algo": "fedavg", "compress": "lowrank:2", "aggregate": "median"},
    ],
    ids=str,
)
def test_one_gpu_with_graphs_agrees_with_the_cpu(tmp_path, capsys, changes):
    found = run(tmp_path / "cuda", device="cuda", workers=1, **changes)
    assert (found.info["backend"], found.info["engine"]) == ("nccl", "tuned")
    assert "without CUDA graphs" not in capsys.readouterr().out
    assert found.info["steps"]["replayed"] > 0
    assert_agree(found, run(tmp_path / "cpu", device="cpu", workers=1, engine="plain", **changes))


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("algorithm", [LocalSGD, Overlap])
def test_four_clients_replay_graphs_and_end_alike_on_every_gpu(tmp_path, gpus, algorithm, count):
    class Witness(algorithm):
        def update(self, server, mean):
            super().update(server, mean)
            digest = hashlib.sha256(server.x.cpu().numpy().tobytes()).hexdigest()
            Path(tmp_path, f"{os.getpid()}.digest").write_text(digest)

    gpus.use(count)
    common = {"algo": Witness, "clients": 4, "batch_size": 8, "test_samples": 20, "rounds": 3}
    found = run(tmp_path / "cuda", **common)
    workers = found.info["workers"]
    assert (found.info["backend"], found.info["engine"]) == ("nccl", "tuned")
    assert [worker["device"] for worker in workers] == [f"cuda:{index}" for index in range(count)]
    assert found.info["steps"] == {"taken": 12, "replayed": 10}
    assert len({Path(tmp_path, f"{worker['pid']}.digest").read_text() for worker in workers}) == 1
    for worker in workers if IS_ACTIVE else ():
        assert gpus.log_of(worker).count("replay") >= 10
    assert_agree(found, run(tmp_path / "cpu", **common, device="cpu", workers=1, engine="plain"))


@pytest.mark.parametrize("changes", [{"algo": "overlap"}, {"algo": "fedavg", "aggregate": "median"}], ids=str)
def test_two_nccl_ranks_on_one_card_agree_with_one(tmp_path, changes):
    """NCCL refuses two ranks on one GPU of one host, so each rank claims a host of its own."""
    settings = small(tmp_path, device="cuda", engine=None, workers=None, **changes)
    group = "--nnodes", 2, "--nproc-per-node", 1, "--master-port", free_port()
    env = {"NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0"}
    env |= {f"NCCL_{transport}_DISABLE": "1" for transport in ("P2P", "SHM", "IB")}
    script = tmp_path / "on_its_own_host.py"
    script.write_text(ON_ITS_OWN_HOST)
    with ExitStack() as stack:
        agents = []
        for node in (0, 1):
            words = *group, "--node-rank", node, script, *as_flags(settings)
            own = env | {"NCCL_HOSTID": f"host{node}"}
            agents.append(stack.enter_context(torchrun(*words, cwd=tmp_path, env=own)))
        errors = [agent.communicate(timeout=PATIENCE)[1] for agent in agents]
    assert [agent.returncode for agent in agents] == [0, 0], errors
    two = tmp_path / "run"
    assert info(two)["backend"] == "nccl"
    assert [worker["device"] for worker in info(two)["workers"]] == ["cuda:0", "cuda:0"]
    one = fedsim.run(**settings | {"workers": 1, "out": tmp_path / "one"})
    torch.testing.assert_close(weights(two), weights(one.path), atol=1e-4, rtol=1e-4)


def test_workers_that_share_a_gpu_use_gloo(tmp_path, gpus):
    """Under Overlap, Gloo's sums run while steps are captured."""
    gpus.use(1)
    shared = run(tmp_path / "shared", algo="overlap", workers=2)
    assert shared.info["backend"] == "gloo"
    assert_agree(shared, run(tmp_path / "cpu", algo="overlap", device="cpu", workers=1))


@pytest.mark.parametrize("model", ["cnn", "cnn2"])
def test_bf16_steps_are_replayed_and_follow_fp32(tmp_path, gpus, model):
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bf16")
    gpus.use(1)
    short = {"model": model, "batch_size": 8, "rounds": 2, "test_samples": 20}
    rounded, exact = (run(tmp_path / name, precision=name, **short) for name in ("bf16", "fp32"))
    assert rounded.info["steps"]["replayed"] == 6
    assert list(rounded.metrics.train_loss[1:]) == pytest.approx(list(exact.metrics.train_loss[1:]), rel=0.02)


@pytest.mark.skipif(IS_ACTIVE, reason="it is about the numerics of real kernels")
@pytest.mark.parametrize("model", ["cnn", "cnn2"])
def test_bf16_learns_as_fp32_does(tmp_path, model):
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bf16")
    length = {"model": model, "train_samples": None, "test_samples": None, "rounds": 200, "batch_size": 64}
    rounded, exact = (run(tmp_path / name, precision=name, **length) for name in ("auto", "fp32"))
    assert rounded.info["precision"] == "bf16"
    assert rounded.metrics.test_acc.iloc[-1] > max(30, exact.metrics.test_acc.iloc[-1] - 5)


def test_a_run_resumes_exactly_on_a_gpu(tmp_path):
    settings = {"algo": "overlap", "model": "cnn2", "schedule": "constant", "workers": 1}
    whole, part = run(tmp_path / "whole", **settings), run(tmp_path / "part", rounds=2, **settings)
    fedsim.run(resume=part.path, rounds=4, workers=1)
    assert whole.info["steps"]["replayed"] == 14
    assert torch.equal(weights(part.path), weights(whole.path))
