"""Runs that torchrun starts: on one machine, and as two agents on loopback that share no folder."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from isolation import offline
from running import (
    PATIENCE,
    ROOT,
    as_flags,
    assert_same_run,
    command,
    free_port,
    info,
    rows,
    small,
    torchrun,
    weights,
    write_blobs,
)

from fedsim.cli.main import main
from fedsim.launch import hosts
from fedsim.launch.launch import launch
from fedsim.runs.folder import RunFolder

SHORT = "--algo overlap --NIID --lr 0.1 --bs 128 --cp 2 --alpha 0.6 -p --name demo --size 4 --backend gloo --epoch 10"  # noqa: E501


def on_two_machines(folder, flags, trouble="none -1 0"):
    """Each machine's exit status, output and errors. Each has its own folder, with its own blobs.npz."""
    group = "--nnodes", 2, "--nproc-per-node", 1, "--master-port", free_port()
    # A rank that is killed cannot remove its scratch folder.
    env = {"TROUBLE": trouble, "TMPDIR": str(folder)}
    with ExitStack() as stack:
        agents = []
        for node in (0, 1):
            if not (data := folder / f"machine{node}/blobs.npz").exists():
                write_blobs(data)
            words = *group, "--node-rank", node, ROOT / "run_sim.py", *flags
            agents.append(stack.enter_context(torchrun(*words, cwd=data.parent, env=env)))
        said = [agent.communicate(timeout=PATIENCE) for agent in agents]
    assert [path.name for path in (folder / "machine1").iterdir()] == ["blobs.npz"]
    return [(agent.returncode, *texts) for agent, texts in zip(agents, said, strict=True)]


def flags_for(folder, **changes):
    return as_flags(
        small(folder, dataset="blobs.npz", out="run", workers=None, checkpoint_every=0, **changes)
    )


def test_the_authors_command_is_the_same_run_with_and_without_torchrun(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    x, y = random.integers(256, size=(64, 32, 32, 3), dtype=np.uint8), np.arange(64) % 4
    np.savez(tmp_path / "tiny.npz", x_train=x, y_train=y, x_test=x[:8], y_test=y[:8])
    flags = [*SHORT.split(), "--dataset", str(tmp_path / "tiny.npz"), "--device", "cpu"]
    (tmp_path / "under").mkdir()
    with torchrun("--master-port", free_port(), ROOT / "run_sim.py", *flags, cwd=tmp_path / "under") as agent:
        _, errors = agent.communicate(timeout=PATIENCE)
    assert agent.returncode == 0, errors
    monkeypatch.chdir(tmp_path)
    assert main(["run", *flags]) == 0
    assert_same_run(tmp_path / "under/runs/demo", tmp_path / "runs/demo")
    meant = {"algo": "overlap", "partition": "dirichlet:0.5", "batch_size": 128, "tau": 2, "alpha": 0.6}
    assert (meant | {"clients": 4, "epochs": 10}).items() <= RunFolder("runs/demo").read_config().items()


def test_two_machines_report_a_failure_and_resume_to_the_single_machine_result(tmp_path):
    folder = tmp_path / "machine0/run"
    for status, _, errors in on_two_machines(tmp_path, flags_for(tmp_path), "raise 4 1"):
        assert status == 1
        assert errors.count("fedsim: worker 1 failed: ZeroDivisionError: the saboteur struck") == 1, errors
    assert (info(folder)["status"], len(rows(folder))) == ("failed", 4)

    first, second = on_two_machines(tmp_path, ["--resume", "run", "--dataset", "blobs.npz"])
    assert (first[0], second[0], second[1]) == (0, 0, ""), first[2] + second[2]
    # The failure may have cut the checkpoint of round 4 short.
    assert re.search("going on after round [34]", first[1]) and info(folder)["status"] == "done"
    assert len(info(folder)["workers"]) == 2
    alone = launch(small(tmp_path, workers=1)).folder
    torch.testing.assert_close(weights(folder), weights(alone), atol=1e-5, rtol=0)
    assert [row["samples"] for row in rows(folder)] == [row["samples"] for row in rows(alone)]


@pytest.mark.parametrize(
    ("trouble", "cause"), [("SIGKILL", "worker 1 is gone"), ("hang", "worker 1 is frozen")]
)
def test_a_machine_that_is_lost_or_frozen_is_named(tmp_path, trouble, cause):
    flags = flags_for(tmp_path, timeout=5 if trouble == "hang" else None)
    first, second = on_two_machines(tmp_path, flags, f"{trouble} 4 1")
    assert (first[0], second[0]) == (1, 1) and cause in first[2]
    assert cause in info(tmp_path / "machine0/run")["error"]


def test_machines_with_different_data_are_refused(tmp_path):
    write_blobs(tmp_path / "machine1/blobs.npz", shift=1)
    for status, _, errors in on_two_machines(tmp_path, flags_for(tmp_path)):
        assert status and "different copies of the data set" in errors
    assert not (tmp_path / "machine0/run").exists()


def as_srun_tasks(folder, flags, visible_gpus=None):
    """Each task's exit status and errors. They get no agent, and no LOCAL_WORLD_SIZE."""
    group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with ExitStack() as stack:
        tasks = []
        for rank in "01":
            env = group | {"RANK": rank, "LOCAL_RANK": rank}
            if visible_gpus:
                env["CUDA_VISIBLE_DEVICES"] = visible_gpus[int(rank)]
            tasks.append(stack.enter_context(command(ROOT / "run_sim.py", *flags, cwd=folder, env=env)))
        errors = [task.communicate(timeout=PATIENCE)[1] for task in tasks]
    return [(task.returncode, text) for task, text in zip(tasks, errors, strict=True)]


def test_tasks_that_know_only_their_rank_train_together(tmp_path):
    for status, errors in as_srun_tasks(tmp_path, flags_for(tmp_path)):
        assert status == 0, errors
    assert_same_run(tmp_path / "run", launch(small(tmp_path, out=str(tmp_path / "whole"))).folder)


COUNTS_THREADS = """
import pathlib, sys
from fedsim.cli.main import main
assert main(["run", "--quiet", *sys.argv[1:]]) == 0
names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
assert not [name for name in names if "gloo" in name], names
"""


def test_no_thread_of_gloos_is_left_to_abort_pythons_exit(tmp_path):
    (tmp_path / "counts.py").write_text(COUNTS_THREADS)
    flags = as_flags(small(tmp_path, workers=None, rounds=1))
    with torchrun(
        "--nproc-per-node", 2, "--master-port", free_port(), tmp_path / "counts.py", *flags
    ) as agent:
        _, errors = agent.communicate(timeout=PATIENCE)
    assert agent.returncode == 0, errors


@pytest.mark.gpu
@pytest.mark.parametrize("one_each", [True, False])
def test_tasks_take_a_gpu_each_whether_they_see_all_or_only_their_own(tmp_path, gpus, one_each):
    gpus.use(2)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",") if one_each else None
    for status, errors in as_srun_tasks(tmp_path, flags_for(tmp_path, device="cuda"), visible):
        assert status == 0, errors
    found = info(tmp_path / "run")
    assert found["backend"] == "nccl"
    assert [worker["device"] for worker in found["workers"]] == ["cuda:0", "cuda:0" if one_each else "cuda:1"]


def test_a_refusal_reaches_every_task_before_the_first_takes_the_store_away(tmp_path):
    for status, errors in as_srun_tasks(tmp_path, [*flags_for(tmp_path), "--lr", "-1"]):
        assert status == 2 and "--lr" in errors and "Traceback" not in errors


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"RANK": "0", "WORLD_SIZE": "2"}, "MASTER_ADDR expected"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "RANK is 2"),
        ({"RANK": "", "WORLD_SIZE": "2"}, "a RANK of its own"),
        ({"RANK": "0", "WORLD_SIZE": ""}, "WORLD_SIZE is ''"),
    ],
)
def test_a_group_that_is_badly_described_is_refused(monkeypatch, capsys, variables, cause):
    monkeypatch.setattr(os, "environ", variables)
    assert main(["run"]) == 2
    assert cause in capsys.readouterr().err


def test_ranks_share_gpus_only_with_those_that_see_the_same_ones():
    both = [hosts.Host(name, None, ("GPU-1", "GPU-2")) for name in "abab"]
    assert [hosts.sharers(both, rank) for rank in range(4)] == [[0, 2], [1, 3], [0, 2], [1, 3]]
    one_each = [hosts.Host("a", None, ("0", uuid)) for uuid in ("GPU-1", "GPU-2")]
    assert [hosts.sharers(one_each, rank) for rank in range(2)] == [[0], [1]]


def test_gloo_takes_the_interface_towards_the_other_machines():
    script = """
import os, subprocess
from fedsim.process.environment import route_gloo
for step in ("link add near type veth peer name far", "addr add 192.0.2.1/24 dev near", "link set near up"):
    if subprocess.run(["ip", *step.split()]).returncode:
        raise SystemExit(77)
os.environ.pop("GLOO_SOCKET_IFNAME", None)
route_gloo(["127.0.1.1", "192.0.2.2"])
print(os.environ["GLOO_SOCKET_IFNAME"])
"""
    if not shutil.which("ip"):
        pytest.skip("needs the ip command")
    done = subprocess.run([*offline(), sys.executable, "-c", script], capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip("cannot make an interface in a network namespace")
    assert done.stdout == "near\n", done.stderr


def test_a_stop_on_one_rank_stops_all_and_one_rank_speaks(tmp_path):
    words = "--master-port", free_port(), "--nproc-per-node", 2, ROOT / "run_sim.py", *flags_for(tmp_path)
    with torchrun(*words, cwd=tmp_path, env={"TROUBLE": "SIGTERM 4 1"}) as agent:
        out, errors = agent.communicate(timeout=PATIENCE)
    assert errors.count("fedsim: interrupted after round 5") == 1 and out.count("round 4/8") == 1
    assert info(tmp_path / "run")["status"] == "interrupted"
    launch({"resume": str(tmp_path / "run"), "workers": 2})
    assert_same_run(tmp_path / "run", launch(small(tmp_path, out=str(tmp_path / "whole"))).folder)
