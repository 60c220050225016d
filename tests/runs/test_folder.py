import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from fedsim.errors import BadInput, FolderLost
from fedsim.network.clock import Round
from fedsim.runs.folder import RunFolder, atomic
from fedsim.runs.run import Run

HEADER = (
    "round,epoch,samples,lr,train_loss,train_acc,test_loss,test_acc,drift,"
    "bytes_up,bytes_down,compute_s,comm_s,wall_s,sim_s"
)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = RunFolder.create(None, "my run", "unused")
    made.write_config({"algo": "fedavg", "lr": 0.1})
    made.update_info(status="running")
    yield made
    made.release()


def row(number):
    return {"round": number, "test_acc": 10.0 * number + 1 / 3, "drift": None, "epsilon": 2.0, "val_acc": 1.0}


def write(log, numbers):
    for number in numbers:
        log.round(Round(number, np.array([3, 1]), np.array([2, 7]), 10, 20))
        log.metrics(row(number))


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic(path) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old" and os.listdir(tmp_path) == ["file"]


def test_generated_names_never_collide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ThreadPoolExecutor(16) as pool:
        folders = list(pool.map(lambda _: RunFolder.create(None, None, "a/b:c"), range(32)))
    assert len({made.path for made in folders}) == 32
    assert {made.path.parent for made in folders} == {Path("runs")}


def test_of_many_claims_on_one_folder_one_wins(tmp_path):
    def claim(_):
        try:
            return RunFolder.create(str(tmp_path / "out"), None, "run")
        except BadInput:
            return None

    with ThreadPoolExecutor(8) as pool:
        assert len([made for made in pool.map(claim, range(8)) if made]) == 1


def test_nothing_is_overwritten(folder, tmp_path):
    folder.release()
    with pytest.raises(BadInput, match="--resume 'runs/my run'"):
        RunFolder.create(None, "my run", "run")
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis/main.tex").touch()
    with pytest.raises(BadInput, match="not empty"):
        RunFolder.create("thesis", None, "run")
    with pytest.raises(BadInput, match="not a run"):
        RunFolder.reopen("thesis")
    with pytest.raises(BadInput, match="cannot write"):
        RunFolder.create("thesis/main.tex", None, "run")
    with pytest.raises(BadInput, match="outside runs"):
        RunFolder.create(None, "../up", "run")
    assert os.listdir("thesis") == ["main.tex"]


def test_a_folder_whose_run_never_began_can_be_used_again(tmp_path):
    RunFolder.create(str(tmp_path), None, "run").release()
    assert RunFolder.create(str(tmp_path), None, "run").path == tmp_path


def test_the_lock_holds_until_its_process_is_killed(folder):
    folder.release()
    code = "from fedsim.runs.folder import *; held = RunFolder.reopen('runs/my run'); print(); input()"
    with subprocess.Popen(
        [sys.executable, "-uc", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        assert Run(folder.path).status == "running"
        with pytest.raises(BadInput, match="another fedsim process"):
            RunFolder.reopen(folder.path)
        holder.kill()
    assert Run(folder.path).status == "killed"
    (folder.path / ".tmp-1-checkpoint.pt").touch()
    RunFolder.reopen(folder.path).release()
    assert not list(folder.path.glob(".tmp*"))


def test_asking_for_the_status_does_not_free_ones_own_lock(folder):
    assert [Run(folder.path).status for _ in range(2)] == ["running", "running"]


def test_info_is_merged_and_a_newer_format_is_refused(folder):
    folder.update_info(name="é")
    assert json.loads((folder.path / "run.json").read_text()) == {
        "format": 3,
        "status": "running",
        "name": "é",
    }
    folder.update_info(format=4)
    with pytest.raises(BadInput, match="upgrade fedsim"):
        RunFolder.reopen(folder.path)


def test_metrics_follow_the_contract_and_are_readable_at_once(folder):
    log = folder.open_log([], 0)
    run = Run(folder.path)
    assert run.metrics.empty and "running" in repr(run)
    write(log, [1, 2])
    header, first, _ = (folder.path / "metrics.csv").read_text().splitlines()
    assert header == HEADER + ",val_acc,epsilon"
    assert first == f"1,,,,,,,{10 + 1 / 3},,,,,,,,1.0,2.0"
    assert run.metrics["test_acc"].tolist() == [10 + 1 / 3, 20 + 1 / 3]
    assert run.metrics["round"].dtype.kind == "i"
    assert "fedavg, running, round 2, test accuracy 20.33%" in repr(run)
    log.close()


@pytest.mark.parametrize("checkpoint", [0, 2, 4])
def test_a_resumed_log_equals_an_uninterrupted_one(folder, checkpoint):
    files = [folder.path / "metrics.csv", folder.path / "rounds.csv"]
    log = folder.open_log([], 0)
    write(log, range(1, 6))
    log.close()
    whole = [file.read_bytes() for file in files]
    for file, content in zip(files, whole, strict=True):
        file.write_bytes(content[:-4])
    log = folder.open_log([row(number) for number in range(1, checkpoint + 1)], checkpoint)
    write(log, range(checkpoint + 1, 6))
    log.sync()
    assert [file.read_bytes() for file in files] == whole
    log.close()


def test_the_columns_are_those_of_all_rows(folder):
    log = folder.open_log([{"round": 1, "client_acc": 5.0}, {"round": 2, "personal_acc": 6.0}], 0)
    log.metrics({"round": 3, "personal_loss": 0.5})
    log.metrics({"round": 4, "personal_acc": 7.0})
    log.close()
    metrics = Run(folder.path).metrics.fillna(0)
    assert metrics["client_acc"].tolist() == [5, 0, 0, 0]
    assert metrics["personal_acc"].tolist() == [0, 6, 0, 7]
    assert metrics["personal_loss"].tolist() == [0, 0, 0.5, 0]


def test_an_older_folder_keeps_its_format_until_told(folder):
    folder.update_info(format=1)
    folder.update_info(status="running")
    folder.write_config({"algo": "fedavg"})
    assert folder.read_info()["format"] == 1


@pytest.mark.parametrize("status", ["running", "done", "diverged"])
def test_resume_is_not_offered_for_a_run_that_is_live_or_over(folder, status):
    folder.update_info(status=status)
    if status != "running":
        folder.release()
    with pytest.raises(BadInput, match="already holds a run; give another"):
        RunFolder.create(None, "my run", "run")


def test_a_claim_follows_a_folder_that_is_moved(folder):
    folder.path.rename("moved")
    other = RunFolder.create(None, "my run", "run")
    for handle in (folder, RunFolder.attach(folder.claim.ticket)):
        handle.update_info(name="first")
        assert handle.claim.locate() == Path("moved").absolute()
    assert Run("moved").info["name"] == "first"
    assert os.listdir(other.path) == [".lock"]


@pytest.mark.parametrize("removed", ["the folder", "*", "[!.]*", ".lock"])
def test_a_claim_writes_nothing_once_its_folder_is_deleted_or_emptied(folder, removed):
    if removed == "the folder":
        shutil.rmtree(folder.path)
        RunFolder.create(None, "my run", "run").write_config({"algo": "other"})
    for path in list(folder.path.glob(removed)):
        path.unlink()
    before = {path: path.read_bytes() for path in folder.path.iterdir()}
    with pytest.raises(FolderLost):
        folder.update_info(status="done")
    with pytest.raises(FolderLost):
        RunFolder.attach(folder.claim.ticket).open_log([], 0)
    assert {path: path.read_bytes() for path in folder.path.iterdir()} == before


def test_a_folder_that_is_replaced_during_a_write_is_left_alone(folder):
    with pytest.raises(FolderLost), folder.claim.replacing("config.toml", keep_as="old.toml") as file:
        shutil.rmtree(folder.path)
        RunFolder.create(None, "my run", "run").write_config({"algo": "other"})
        file.write(b"algo = 'mine'")
    assert Run(folder.path).config == {"algo": "other"}


def test_class_names_stay_text(folder):
    counts, names = np.array([[1, 2, 0], [0, 4, 5]]), ["a,b", "=1+1", "ü"]
    folder.write_clients(counts, names)
    text = (folder.path / "clients.csv").read_text(encoding="utf-8")
    assert text == 'client,samples,"a,b",\'=1+1,ü\n0,3,1,2,0\n1,9,0,4,5\n'
    read, read_names = folder.read_clients()
    assert np.array_equal(read, counts) and read_names == names
