import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
from isolation import offline
from running import all_rows, rows, write_blobs

from fedsim.errors import BadInput
from fedsim.runs import trackers
from fedsim.runs.trackers import Trackers
from fedsim.settings import groups
from fedsim.settings.groups import TrackerSettings

# A run that logs rounds 1 to 3, and is then resumed from its checkpoint of round 1.
TWO_ATTEMPTS = """
import json, sys
from pathlib import Path
from fedsim.runs.trackers import Trackers
from fedsim.settings.groups import TrackerSettings
for resumed_from, rounds, base in ((0, (1, 2, 3), 10), (1, (2, 3, 4), 20)):
    settings = TrackerSettings(**{sys.argv[1]: True})
    trackers = Trackers(settings, Path.cwd(), {"algo": "scaffold"}, resumed_from)
    for number in rounds:
        trackers.log({"round": number, "test_acc": base + number + 0.5, "drift": None})
    trackers.close()
assert "torch" not in sys.modules
"""
# Two real runs, side by side in one process.
SWEEP = """
import json, os, sys
from fedsim.cli.main import main
flags = "--dataset blobs.npz --model linear --rounds 3 --eval-every 1 --seed 0 1 --jobs 2 --device cpu"
assert main(["sweep", *flags.split(), "--quiet", "--" + sys.argv[1]]) == 0
os.chdir("runs/sweep/localsgd_seed=1")
"""
READ_TENSORBOARD = """
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
events = EventAccumulator("tensorboard").Reload()
tags = events.Tags()["scalars"]
print(json.dumps({tag: [[one.step, one.value] for one in events.Scalars(tag)] for tag in tags}))
"""


def track(name, folder, afterwards="", script=TWO_ATTEMPTS):
    if not find_spec(name):
        pytest.skip(f"needs {name}")
    quiet = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(folder)}
    command = [*offline(), sys.executable, "-c", script + afterwards, name]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | quiet, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0 and "stopped" not in done.stderr, done.stderr
    return done.stdout


def test_tensorboard_shows_each_round_once_after_a_resume(tmp_path):
    scalars = json.loads(track("tensorboard", tmp_path, READ_TENSORBOARD))
    assert scalars == {"test_acc": [[1, 11.5], [2, 22.5], [3, 23.5], [4, 24.5]]}


def test_wandb_gets_the_settings_and_rows_under_one_id(tmp_path):
    track("wandb", tmp_path)
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{(tmp_path / 'wandb-id.txt').read_text()}.wandb"}
    written = b"".join(file.read_bytes() for file in files)
    assert all(word in written for word in (b"scaffold", b"test_acc", b"11.5", b"24.5"))


def test_tensorboard_has_a_real_runs_metrics(tmp_path):
    write_blobs(tmp_path / "blobs.npz")
    scalars = json.loads(track("tensorboard", tmp_path, READ_TENSORBOARD, SWEEP))
    logged = all_rows(tmp_path / "runs/sweep/localsgd_seed=1")
    assert len(logged) == 4
    for key in ("test_acc", "train_loss", "sim_s"):
        expected = [[int(row["round"]), pytest.approx(float(row[key]))] for row in logged if row[key]]
        assert scalars[key] == expected


def test_wandb_keeps_the_runs_of_a_sweep_apart(tmp_path):
    write_blobs(tmp_path / "blobs.npz")
    track("wandb", tmp_path, script=SWEEP)
    folders = [tmp_path / f"runs/sweep/localsgd_seed={seed}" for seed in (0, 1)]
    for folder in folders:
        (file,) = folder.glob("wandb/offline-run-*/*.wandb")
        for other in folders:
            assert (rows(other)[-1]["test_loss"].encode() in file.read_bytes()) == (other == folder)


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_a_missing_extra_is_refused_even_beside_a_folder_of_its_name(name, tmp_path, monkeypatch):
    (tmp_path / name).mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.raises(BadInput, match=f"pip install -U {name}$"):
        TrackerSettings(**{name: True})


def test_a_tracker_that_breaks_is_dropped_with_one_warning(tmp_path, monkeypatch):
    class Broken:
        def __init__(self, *_):
            pass

        def log(self, *_):
            raise ConnectionError("gone")

    monkeypatch.setattr(groups, "require_extra", lambda package, wanted: None)
    monkeypatch.setattr(trackers, "_WandB", Broken)
    chosen = Trackers(TrackerSettings(wandb=True), tmp_path, {}, 0)
    with pytest.warns(UserWarning, match="gone") as caught:
        chosen.log({"round": 1})
        chosen.log({"round": 2})
        chosen.close()
    assert len(caught) == 1
