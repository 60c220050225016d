"""A live run whose folder is moved or deleted, and then made again by another run."""

import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from running import assert_same_run, contents, info, small, until

from fedsim.launch.launch import launch


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return launch(small(tmp_path_factory.mktemp("whole"))).folder


def supplant(tmp_path, monkeypatch, take_away, paused_round):
    """Take a paused run's folder away, let another run make it anew, and return the first's outcome."""
    folder = tmp_path / "run"
    monkeypatch.setenv("GATE", str(tmp_path / "gate"))
    monkeypatch.setenv("TROUBLE", f"pause {paused_round} 0")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(launch, small(tmp_path), stop=threading.Event())
        try:
            until(lambda: first.done() or (tmp_path / "gate.reached").exists())
            take_away(folder)
            assert launch(small(tmp_path, algo="localsgd", workers=1, rounds=2)).status == "done"
            others = contents(folder)
        finally:
            (tmp_path / "gate.open").touch()
    assert contents(folder) == others
    return first.result()


def test_a_run_follows_its_folder_when_that_is_moved(tmp_path, monkeypatch, capsys, whole):
    moved = tmp_path / "moved"
    outcome = supplant(tmp_path, monkeypatch, lambda folder: folder.rename(moved), paused_round=3)
    assert (outcome.status, outcome.folder, info(moved)["status"]) == ("done", moved, "done")
    assert f"the run goes on in {moved}" in capsys.readouterr().out
    assert_same_run(moved, whole)


@pytest.mark.parametrize("paused_round", [3, 7], ids=["half way", "in the last round"])
def test_a_run_whose_folder_is_deleted_stops_and_loses_nothing(tmp_path, monkeypatch, whole, paused_round):
    outcome = supplant(tmp_path, monkeypatch, shutil.rmtree, paused_round)
    assert outcome.status == "failed"
    assert f"{tmp_path / 'run'} was deleted" in outcome.message
    saved = outcome.message.split("is saved in ")[1].split(": ")[0]
    rescued = shutil.move(saved, tmp_path / "rescued")
    assert info(rescued)["status"] == "interrupted"
    assert (rescued / "rounds.csv").read_text().count("\n") > paused_round
    assert launch({"resume": str(rescued)}).status == "done"
    assert_same_run(rescued, whole)


def test_only_the_owner_can_read_a_checkpoint(whole):
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in whole.iterdir()}
    assert modes["checkpoint.pt"] == modes["checkpoint.previous.pt"] == 0o600
    assert modes["model.pt"] == modes["metrics.csv"]
