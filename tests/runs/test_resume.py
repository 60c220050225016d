"""A run that is stopped goes on as if it had not been, and what cannot go on is refused untouched."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest
import tomli_w
import torch
from running import SABOTEUR, assert_same_run, contents, info, rows, small, weights, write_blobs

from fedsim.algorithms.overlap import Overlap
from fedsim.errors import BadInput
from fedsim.launch.launch import launch
from fedsim.launch.request import read_request
from fedsim.settings.run import resolve

SETTINGS = {"model": f"{SABOTEUR}:dropout", "partition": "dirichlet:1", "cohort": 3, "checkpoint_every": 0}


def stopped(settings, trouble="SIGTERM 5 0"):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TROUBLE", trouble)
        outcome = launch(settings)
    assert outcome.status == "interrupted", outcome.message
    return outcome.folder


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return launch(small(tmp_path_factory.mktemp("whole"), **SETTINGS)).folder


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return stopped(small(tmp_path_factory.mktemp("part"), **SETTINGS))


@pytest.fixture
def part(original, tmp_path):
    """A copy of the run that was stopped in its sixth round, which it finished but did not evaluate."""
    return Path(shutil.copytree(original, tmp_path / "a copy"))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_resuming_needs_no_other_flag_and_is_exact(part, whole):
    assert (info(part)["status"], len(rows(part))) == ("interrupted", 5)
    assert launch({"resume": str(part)}).status == info(part)["status"] == "done"
    assert_same_run(part, whole)
    assert launch({"resume": str(part)}).status == "done"
    assert_same_run(part, whole)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_long_round_is_dropped_and_leaves_no_trace(tmp_path, whole, monkeypatch, rank):
    monkeypatch.setenv("ROUNDS", "long")
    folder = stopped(small(tmp_path, **SETTINGS), f"SIGTERM 5 {rank}")
    assert torch.load(folder / "checkpoint.pt")["history"]["round"] == 5
    launch({"resume": str(folder)})
    assert_same_run(folder, whole)


@pytest.mark.parametrize("workers", [1, 3])
def test_resuming_keeps_the_workers_that_were_asked_for(tmp_path, workers):
    folder = stopped(small(tmp_path, workers=workers))
    launch({"resume": str(folder)})
    assert len(info(folder)["workers"]) == workers


def test_a_run_from_gpus_goes_on_without_them(part, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    config = part / "config.toml"
    text = config.read_text().replace('device = "cpu"', 'device = "cuda"')
    config.write_text(text.replace('backend = "auto"', 'backend = "nccl"'))
    assert launch({"resume": str(part)}).status == "done" and info(part)["backend"] == "gloo"


def test_the_original_command_with_resume_added_goes_on_with_moved_data(part, whole, tmp_path):
    assert launch(small(tmp_path, **SETTINGS, out=str(part), resume=str(part))).status == "done"
    assert_same_run(part, whole)


def test_a_stop_between_evaluations_keeps_the_training_figures(tmp_path):
    settings = small(tmp_path, eval_every=3, swa_start=0.5)
    folder = stopped(settings, "SIGINT 4 1")
    launch({"resume": str(folder)})
    assert_same_run(folder, launch(settings | {"out": str(tmp_path / "whole")}).folder)
    assert [row["round"] for row in rows(folder)] == ["3", "6", "8"]


def test_another_number_of_workers_changes_only_rounding(tmp_path):
    settings = small(tmp_path, partition="dirichlet:1")
    folder = stopped(settings)
    launch({"resume": str(folder), "workers": 3})
    expected = launch(settings | {"out": str(tmp_path / "whole")}).folder
    assert len(info(folder)["workers"]) == 3
    torch.testing.assert_close(weights(folder), weights(expected), atol=1e-5, rtol=0)


def test_deterministic_runs_are_identical_for_any_workers_with_dropout(tmp_path):
    settings = small(tmp_path, **SETTINGS, deterministic=True, engine=None, precision=None)
    one, *others = (launch(settings | {"workers": n, "out": f"{tmp_path}/{n}"}).folder for n in (1, 2, 3))
    moved = stopped(settings)
    launch({"resume": str(moved), "workers": 3})
    for other in [*others, moved]:
        assert_same_run(other, one)


@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: os.truncate(path, 0), os.remove])
def test_the_checkpoint_before_a_damaged_one_is_used(part, whole, damage, capsys):
    damage(part / "checkpoint.pt")
    launch({"resume": str(part)})
    assert ("is damaged" in capsys.readouterr().out) == (damage is not os.remove)
    assert_same_run(part, whole)


def test_rows_after_the_checkpoint_and_a_torn_row_are_replaced(tmp_path, whole, monkeypatch):
    monkeypatch.setenv("TROUBLE", "SIGKILL 5 0")
    folder = launch(small(tmp_path, **SETTINGS | {"checkpoint_every": 1000})).folder
    monkeypatch.delenv("TROUBLE")
    assert len(rows(folder)) == 5
    for name in ("metrics.csv", "rounds.csv"):
        with (folder / name).open("a") as file:
            file.write("6,0.")
    launch({"resume": str(folder)})
    assert_same_run(folder, whole)


@pytest.mark.parametrize(("damage", "cause"), [(flip_a_bit, "is damaged"), (os.remove, "has results but no")])
def test_results_are_never_replaced_by_starting_over(part, damage, cause):
    for path in part.glob("checkpoint*.pt"):
        damage(path)
    before = contents(part)
    with pytest.raises(BadInput, match=cause):
        launch({"resume": str(part)})
    assert contents(part) == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"lr": 0.2}, "--lr is 0.05"),
        ({"seed": 1}, "--seed is 0"),
        ({"bs": 4}, "--batch-size is 8"),
        ({"algo": "fedadam"}, "--algo is"),
        ({"clip_grad": 1}, "--clip-grad is not set"),
        ({"local_epochs": 1}, "--local-epochs"),
        ({"no_nesterov": True}, "--nesterov"),
        ({"deterministic": True}, "--deterministic"),
        ({"dataset": "mnist"}, "--dataset"),
        ({"config": "silo"}, "--algo"),
        ({"rounds": 20}, "--rounds cannot change"),
        ({"out": "elsewhere"}, "stays in its folder"),
    ],
)
def test_a_change_to_the_maths_is_refused_by_name(part, change, cause):
    before = contents(part)
    with pytest.raises(BadInput, match=cause):
        launch({"resume": str(part), **change})
    assert contents(part) == before


def test_other_samples_are_refused(part, tmp_path):
    with pytest.raises(BadInput, match="does not hold the samples"):
        launch({"resume": str(part), "dataset": write_blobs(tmp_path / "other.npz", shift=0.5)})
    assert info(part)["status"] == "interrupted"


def scaled(gain):
    def model(input_shape, classes):
        layer = torch.nn.Linear(input_shape[0], classes)
        layer.weight.data *= gain
        return layer

    return model


def test_changed_code_is_refused_unless_allowed_and_then_marks_the_run(tmp_path):
    settings = small(tmp_path, schedule="constant", workers=1, rounds=1)
    folder = launch(settings | {"model": scaled(1)}).folder
    first = info(folder)["code"]
    second = read_request(settings | {"model": scaled(2)}).settings.code.digests
    before = contents(folder)
    longer = {"resume": str(folder), "rounds": 2, "model": scaled(2)}
    with pytest.raises(BadInput, match=r"code of --model .* has changed.*--allow-changed-code"):
        launch(longer)
    assert contents(folder) == before
    assert launch(longer | {"allow_changed_code": True}).status == "done"
    marked = {"algo": first["algo"], "model": f"{first['model']}+{second['model']}"}
    assert info(folder)["code"] == marked
    assert launch(longer | {"rounds": 3}).status == "done"
    assert info(folder)["code"] == marked
    with pytest.raises(BadInput, match="goes with --resume"):
        launch(settings | {"allow_changed_code": True})


def test_a_run_that_recorded_no_code_resumes_and_claims_none(part):
    (part / "run.json").write_text(json.dumps({k: v for k, v in info(part).items() if k != "code"}))
    assert launch({"resume": str(part)}).status == "done" and "code" not in info(part)


def test_an_edit_while_a_run_starts_does_not_reach_it(tmp_path, whole, monkeypatch):
    own = Path(shutil.copy(SABOTEUR, tmp_path / "own.py"))

    def read_and_edit(given):
        request = read_request(given)
        own.write_text(own.read_text().replace("0.3", "0.6"))
        return request

    monkeypatch.setattr("fedsim.launch.launch.read_request", read_and_edit)
    folder = launch(
        small(tmp_path, **SETTINGS | {"algo": f"{own}:Saboteur", "model": f"{own}:dropout"})
    ).folder
    assert_same_run(folder, whole)
    assert info(folder)["code"] == info(whole)["code"]


def test_a_stored_run_keeps_its_values_when_defaults_change(part, monkeypatch):
    stored = resolve({"algo": "overlap"}).flat()
    older = {key: value for key, value in stored.items() if key != "normalize"}
    (part / "config.toml").write_text(tomli_w.dumps(older))
    monkeypatch.setattr(Overlap, "defaults", {"local_epochs": 3, "lr": 0.77, "clip_grad": 5, "alpha": 0.1})
    assert resolve({"algo": "overlap"}).optimizer.clip_grad == 5
    assert read_request({"resume": str(part)}).settings.flat() == stored


def test_a_run_at_a_constant_rate_can_be_made_longer_but_not_shorter(tmp_path):
    settings = small(tmp_path, schedule="constant", workers=1)
    folder = launch(settings | {"rounds": 4}).folder
    with pytest.raises(BadInput, match="shorter"):
        launch({"resume": str(folder), "rounds": 3})
    launch({"resume": str(folder), "rounds": 8})
    assert_same_run(folder, launch(settings | {"out": str(tmp_path / "whole")}).folder)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_checkpoint_is_plain_data_and_nothing_else_is_unpickled(part, tmp_path):
    path = part / "checkpoint.pt"
    state = torch.load(path, weights_only=True)
    assert state["history"]["round"] == 6
    torch.save(state | {"swa": MakesAFolder(str(tmp_path / "made"))}, path)
    path.write_bytes(path.read_bytes() + hashlib.sha256(path.read_bytes()).hexdigest().encode())
    with pytest.raises(BadInput, match="more than plain data"):
        launch({"resume": str(part)})
    assert not (tmp_path / "made").exists()


def test_a_runs_config_repeats_it(whole, tmp_path):
    assert_same_run(launch({"config": str(whole), "out": str(tmp_path / "again")}).folder, whole)
