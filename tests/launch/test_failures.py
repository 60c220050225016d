"""Workers that fail, freeze or diverge, full disks, and runs that compete, all with real processes."""

import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import psutil
import pytest
import torch
from running import assert_same_run, contents, info, rows, small, until, workers_of

from fedsim import Algorithm
from fedsim.errors import BadInput
from fedsim.experiment.placement import Share
from fedsim.launch import advice, reporter
from fedsim.launch.launch import launch
from fedsim.process import events
from fedsim.process.heartbeat import Liveness, Watchdog
from fedsim.runs import checkpoint
from fedsim.runs.folder import RunFolder


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return launch(small(tmp_path_factory.mktemp("whole"))).folder


def assert_ended(outcome, status):
    assert outcome.status == info(outcome.folder)["status"] == status, outcome.message
    assert not any(map(psutil.pid_exists, workers_of(outcome.folder)))
    assert not RunFolder(outcome.folder).is_held()


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ("raise 3 0", "worker 0 failed: ZeroDivisionError: the saboteur struck"),
        ("raise 3 1", "worker 1 failed: ZeroDivisionError: the saboteur struck"),
        ("SIGKILL 3 1", "worker 1 was killed by SIGKILL"),
        ("exit 3 0", "worker 0 exited with status 0"),
        ("memory 3 1", "worker 1 ran out of memory"),
        ("full 3 0", "worker 0 cannot write the run's folder"),
    ],
)
def test_a_failure_ends_the_run_with_rank_and_cause_and_loses_nothing(
    tmp_path, monkeypatch, whole, trouble, cause
):
    monkeypatch.setenv("TROUBLE", trouble)
    outcome = launch(small(tmp_path, checkpoint_every=0))
    assert_ended(outcome, "failed")
    assert cause in outcome.message and cause in info(outcome.folder)["error"]
    assert f"--resume {outcome.folder}" in outcome.message
    if trouble.startswith("raise"):
        assert "saboteur.py, line" in outcome.message
        assert "Traceback" in (outcome.folder / "error.txt").read_text()
    # Worker 1 may fail while worker 0 is still writing the checkpoint of round 3.
    kept = torch.load(checkpoint.newest(outcome.folder), weights_only=True)["history"]["round"]
    assert kept in ((3,) if trouble.endswith("0") else (2, 3))
    monkeypatch.delenv("TROUBLE")
    assert launch({"resume": str(outcome.folder)}).status == "done"
    assert_same_run(outcome.folder, whole)
    assert contents(outcome.folder).keys() == contents(whole).keys()


@pytest.mark.parametrize("trouble", ["raise 2 0", "give-up 3 0"])
def test_resume_is_not_offered_where_it_would_end_alike(tmp_path, monkeypatch, trouble):
    monkeypatch.setenv("TROUBLE", trouble)
    settings = small(tmp_path, workers=1, checkpoint_every=0 if "give-up" in trouble else 10**6)
    outcome = launch(settings)
    assert_ended(outcome, "failed")
    assert "resume" not in outcome.message.replace(str(tmp_path), "")
    if trouble.startswith("give-up"):
        assert outcome.message == "the workers' models differ"
    with pytest.raises(BadInput, match="already holds a run; give another --out"):
        launch(settings)


def test_a_run_of_objects_is_told_to_resume_from_python(tmp_path, monkeypatch):
    monkeypatch.setenv("TROUBLE", "SIGTERM 2 0")
    outcome = launch(small(tmp_path, workers=1, model=lambda shape, classes: torch.nn.Linear(8, classes)))
    assert outcome.message.endswith(f"Go on with: fedsim.run(resume='{outcome.folder}', model=...)")


def test_a_failed_collective_points_to_the_doctor(tmp_path, monkeypatch):
    monkeypatch.setenv("TROUBLE", "collective 1 0")
    message = launch(small(tmp_path, workers=1)).message
    assert "a link is down" in message and "fedsim doctor" in message and "NCCL" not in message


def test_a_group_that_cannot_form_points_to_the_doctor(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    outcome = launch(small(tmp_path))
    assert_ended(outcome, "failed")
    assert "absent0" in outcome.message and "fedsim doctor" in outcome.message


@pytest.mark.parametrize("trouble", ["collective", "freeze"])
def test_on_nccl_a_freeze_or_a_failed_collective_names_the_ways_out(trouble):
    said = " ".join(advice.on_collectives(events.Ended("failed", trouble=trouble), "nccl"))
    for way_out in ("fedsim doctor", "--backend gloo", "NCCL_P2P_DISABLE=1", "NCCL_DEBUG=WARN"):
        assert way_out in said
    assert not advice.on_collectives(events.Ended("failed", trouble="code"), "nccl")


def test_workers_start_with_native_jit_and_nvls_off(tmp_path):
    @dataclass(frozen=True)
    class Witness(Algorithm):
        def init(self, clients, server):
            # What the fork server had when it imported torch.
            at_start = psutil.Process(os.getppid()).environ()
            assert at_start["TORCH_DISABLE_NATIVE_JIT"] == "1"
            assert os.environ["NCCL_NVLS_ENABLE"] == "0"

    assert launch(small(tmp_path, algo=Witness, workers=1, rounds=1)).status == "done"
    assert "NCCL_NVLS_ENABLE" not in os.environ


@pytest.mark.parametrize("trouble", ["hang", "SIGSTOP"])
def test_a_frozen_worker_is_named_at_the_timeout(tmp_path, monkeypatch, trouble):
    monkeypatch.setenv("TROUBLE", f"{trouble} 3 1")
    outcome = launch(small(tmp_path, timeout=2))
    assert_ended(outcome, "failed")
    assert "worker 1 is frozen" in outcome.message and len(rows(outcome.folder)) == 3


def test_a_round_longer_than_the_timeout_is_no_freeze(tmp_path, monkeypatch):
    monkeypatch.setenv("TROUBLE", "slow 0 1")
    outcome = launch(small(tmp_path, timeout=2, clients=2, tau=40, rounds=1))
    assert_ended(outcome, "done")


def watched(signs, seconds, gap=0.25):
    """The first verdict of a watch with a timeout of 10 s. `signs(t)` gives each worker's, or None."""
    clock = [0.0]
    watch = Watchdog(2, 10, lambda: clock[0])
    while clock[0] < seconds:
        for rank, sign in enumerate(signs(clock[0])):
            if sign:
                watch.hear(rank, Liveness(*sign))
        clock[0] += gap
        if ended := watch.frozen():
            return clock[0], ended.cause
    return None


def test_the_watch_tells_waiting_from_freezing():
    assert watched(lambda t: [(1, True), (1 + int(t / 9), False)], 1000) is None
    when, cause = watched(lambda t: [(1, True), (1, False)], 1000)
    assert 10 <= when <= 11 and cause.startswith("worker 1")
    when, cause = watched(lambda t: [(1 + int(t), False), (1, True) if t < 5 else None], 1000)
    assert 15 <= when <= 16 and cause.startswith("worker 1")
    assert watched(lambda t: [(1, True), (1, True)], 1000)[1].startswith("all workers")


def test_the_watch_allows_for_start_up_and_for_being_suspended():
    assert 120 <= watched(lambda t: [(0, False), (0, False)], 1000)[0] <= 121
    assert 10 <= watched(lambda t: [(5, True), None], 1000)[0] <= 11
    assert watched(lambda t: [(1, False), (1, False)], 1000, gap=500) is None


@pytest.mark.parametrize("eval_every", [1, 100])
def test_divergence_names_its_round_and_keeps_the_last_good_checkpoint(tmp_path, monkeypatch, eval_every):
    monkeypatch.setenv("TROUBLE", "nan 3 1")
    outcome = launch(small(tmp_path, checkpoint_every=0, eval_every=eval_every))
    assert_ended(outcome, "diverged")
    assert "not finite in round 4" in outcome.message
    assert len(rows(outcome.folder)) == (3 if eval_every == 1 else 0)
    state = torch.load(outcome.folder / "checkpoint.pt", weights_only=True)
    assert state["history"]["round"] == 3 and state["model"]["weights"].isfinite().all()
    assert not (outcome.folder / "model.pt").exists()


def test_a_diverged_run_does_not_go_on_to_its_next_evaluation(tmp_path):
    outcome = launch(small(tmp_path, model="mlp", lr=1e30, rounds=10**6, eval_every=10**6))
    assert_ended(outcome, "diverged")


def test_checkpoints_are_spaced_by_what_writing_one_costs(tmp_path):
    @dataclass(frozen=True)
    class SlowDisk(Algorithm):
        """In a worker, the clock moves 20 s in a round, and 2 s while a checkpoint is written."""

        def init(self, clients, server):
            from fedsim.worker import saving

            def save(folder, state, *rest, real=checkpoint.save):
                saving.time.now += 2
                with open(tmp_path / "saved", "a") as log:
                    log.write(f"{state['history']['round']} ")
                real(folder, state, *rest)

            saving.time = SimpleNamespace(now=0, monotonic=lambda: saving.time.now)
            checkpoint.save = save

        def send(self, clients, server):
            from fedsim.worker import saving

            saving.time.now += 20
            return {"delta": clients.x - server.x}

    launch(small(tmp_path, algo=SlowDisk, clients=2, rounds=25))
    # 2 s is 1% of ten rounds; the first and the last are always written.
    assert (tmp_path / "saved").read_text().split() == ["0", "10", "20", "25"]


def test_a_run_is_never_overwritten(whole, tmp_path):
    before = contents(whole)
    with pytest.raises(BadInput, match="already holds a run"):
        launch(small(tmp_path, out=str(whole)))
    assert contents(whole) == before


def test_a_run_killed_before_it_wrote_its_config_can_start_again(whole, tmp_path):
    folder = RunFolder.create(str(tmp_path / "run"), None, "")
    folder.update_info(**info(whole) | {"status": "running", "workers": []})
    (folder.path / ".tmp-123-config.toml").write_text("lr =")
    folder.release()
    launch(small(tmp_path))
    assert contents(folder.path).keys() == contents(whole).keys()


def test_a_live_run_has_one_writer_and_listens_on_loopback_only(tmp_path, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    settings, stop = small(tmp_path, rounds=10**6, quiet=True), threading.Event()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(launch, settings, stop=stop)
        try:
            until(lambda: first.done() or (rows(settings["out"]) and workers_of(settings["out"])))
            workers = [psutil.Process(pid) for pid in workers_of(settings["out"])]
            family = [*workers, workers[0].parent()]
            addresses = {socket.laddr.ip for member in family for socket in member.net_connections()}
            with pytest.raises(BadInput, match="another fedsim process is writing"):
                launch({"resume": settings["out"]})
            with pytest.raises(BadInput, match="already holds a run"):
                launch(settings)
        finally:
            stop.set()
    assert addresses and addresses <= {"127.0.0.1", "::1"}
    assert_ended(first.result(), "interrupted")


def test_many_runs_start_at_once(tmp_path, monkeypatch, whole):
    monkeypatch.chdir(tmp_path)
    settings = small(tmp_path, out=None, quiet=True)
    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(lambda n: launch(settings, Share(n, 4), threading.Event()), range(4)))
    assert len({outcome.folder for outcome in outcomes}) == 4
    for outcome in outcomes:
        assert rows(outcome.folder)[-1]["test_acc"] == rows(whole)[-1]["test_acc"]


def test_a_tracker_that_cannot_start_is_bad_input_and_is_recorded(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise BadInput("--wandb: no key")

    monkeypatch.setattr(reporter, "Trackers", refuse)
    with pytest.raises(BadInput, match="no key"):
        launch(small(tmp_path, rounds=10**6))
    assert info(tmp_path / "run")["status"] == "failed"
    assert not any(map(psutil.pid_exists, workers_of(tmp_path / "run")))


@pytest.mark.parametrize("writes", [0, 2, 5])
def test_a_disk_that_fills_under_the_parent_gives_its_cause(tmp_path, monkeypatch, writes):
    left, sync = iter(range(writes)), os.fsync

    def fill(file):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(file)

    settings = small(tmp_path, workers=1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill)
        try:
            message = launch(settings).message
        except BadInput as error:
            message = str(error)
    assert "No space left" in message
    began = RunFolder(settings["out"]).is_run()
    assert launch({"resume": settings["out"]} if began else settings).status == "done"


def test_a_class_that_cannot_be_sent_to_a_worker_is_refused(tmp_path):
    lock = threading.Lock()

    @dataclass(frozen=True)
    class Locked(Algorithm):
        def correct(self, clients, server):
            lock.locked()

    with pytest.raises(BadInput, match="cannot be sent to a worker"):
        launch(small(tmp_path, algo=Locked))
