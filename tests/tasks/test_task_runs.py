"""Whole runs of every task, with real workers."""

import math
import re
from itertools import cycle, product

import numpy as np
import pytest
import torch
from own_tasks import CASES, HERE, Sparse, write_case
from running import ROOT, assert_same_run, info, rows, weights
from sampled import EVERY_PAIR

import fedsim
from fedsim.needs import hooks_of
from fedsim.settings import algorithms

GOALS = {
    "classification": "acc",
    "multilabel": "f1",
    "regression": "rmse",
    "language": "loss",
    "segmentation": "miou",
    "sparse": "worst",
}
NEW_TASKS = [name for name in GOALS if name != "classification"]
"""Run every algorithm and stage with every task, which takes minutes."""
SHORT = {"rounds": 3, "tau": 2, "batch_size": 4, "lr": 0.05, "schedule": "constant", "eval_every": 1}
HERE_ALONE = {"workers": 1, "device": "cpu", "precision": "fp32", "quiet": True}


def run(folder, name, out="run", **changes):
    settings = write_case(folder, name) | SHORT | HERE_ALONE | {"out": folder / out} | changes
    return fedsim.run(**{key: value for key, value in settings.items() if value is not None})


@pytest.mark.parametrize("name", GOALS)
def test_a_streamed_run_that_is_resumed_on_two_workers_is_the_same_run(tmp_path, name):
    options = {"deterministic": True, "faulty": 0.25, "fault": "labels", "swa_start": 1, "algo": "scaffold"}
    options |= {"augment": name == "segmentation", "val_fraction": 0.1}
    whole = run(tmp_path, name, "whole", **options)
    part = run(tmp_path, name, "part", **options, rounds=2, stream_data=True)
    fedsim.run(resume=part.path, rounds=3, workers=2, quiet=True)
    assert_same_run(part.path, whole.path)
    assert [info(each.path)["streamed"] for each in (whole, part)] == [False, True]

    goal = GOALS[name]
    assert whole.info["goal"] == goal
    assert "personal_loss" not in whole.metrics or whole.metrics.personal_loss.isna().all()
    columns = [f"{scope}_{goal}" for scope in ("test", "val", "swa", "client")] + ["train_loss"]
    last = whole.metrics.iloc[-1]
    assert np.isfinite(last[columns].astype(float)).all()
    is_higher_better = goal in ("acc", "f1", "miou")
    assert (last[f"client_{goal}_worst"] < last[f"client_{goal}"]) == is_higher_better


@pytest.mark.parametrize("name", ["language", "sparse"])
def test_logged_losses_are_those_of_pytorch(tmp_path, name):
    """With one step on all of a client's samples, and no rate to speak of, nothing is left to chance."""
    done = run(tmp_path, name, rounds=1, tau=None, local_epochs=1, batch_size=9, lr=1e-12, workers=2)
    data = {key: torch.tensor(values) for key, values in np.load(done.config["dataset"]).items()}
    case = CASES[name]
    model = case.model([6], 7)
    model.load_state_dict(torch.load(done.path / "model.pt"))
    for split in ("train", "test"):
        x, y = data[f"x_{split}"], data[f"y_{split}"]
        assert done.metrics[f"{split}_loss"][1] == pytest.approx(case.loss(model(x), x, y).item(), rel=1e-5)
    if name == "sparse":
        x = data["x_train"]
        large_error = (model(x).decoded - x)[x > 1].abs().mean().item()
        assert done.metrics.train_large_error[1] == pytest.approx(large_error, rel=1e-5)


def test_test_losses_are_neither_weighted_nor_smoothed(tmp_path):
    plain = run(tmp_path, "classification", "plain", rounds=1, lr=1e-12).metrics
    shaped = run(tmp_path, "classification", rounds=1, lr=1e-12, class_weights="3:3:3", label_smoothing=0.1)
    assert shaped.metrics.test_loss[1] == pytest.approx(plain.test_loss[1])
    assert shaped.metrics.train_loss[1] > 2.5 * plain.train_loss[1]


def test_regression_on_large_targets_matches_least_squares(tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(size=(2500, 5))
    y = 4e5 + x @ [9e4, -5e4, 2e4, 0, 1e4] + 1e4 * random.normal(size=2500)
    np.savez(tmp_path / "prices.npz", x_train=x[:2000], y_train=y[:2000], x_test=x[2000:], y_test=y[2000:])
    done = fedsim.run(dataset=tmp_path / "prices.npz", model="linear", out=tmp_path / "run", workers=1)
    design = np.c_[x, np.ones(2500)]
    errors = design[2000:] @ np.linalg.lstsq(design[:2000], y[:2000])[0] - y[2000:]
    assert done.metrics.test_rmse.iloc[-1] == pytest.approx(math.sqrt(np.mean(errors**2)), rel=0.01)
    assert "test_acc" not in done.metrics


def _pairs(choices):
    """Each choice with one task, in turn."""
    return list(product(choices, NEW_TASKS) if EVERY_PAIR else zip(choices, cycle(NEW_TASKS)))


def _algorithms():
    """One for each way in which an algorithm's clients meet their task."""
    kinds = {}
    for name in algorithms.shipped():
        algorithm = algorithms.find(name)[1]
        hooks = hooks_of(algorithm) - {"validate", "init", "send", "update", "aggregate"}
        kinds.setdefault(name if EVERY_PAIR else (hooks, algorithm.needs_classes), name)
    return list(kinds.values())


@pytest.mark.parametrize(("algo", "name"), _pairs(_algorithms()))
def test_every_algorithm_runs_other_tasks_or_says_that_it_needs_classes(tmp_path, algo, name):
    algorithm = algorithms.find(algo)[1]
    if algorithm.needs_classes:
        with pytest.raises(fedsim.BadInput, match="needs one class for each sample"):
            run(tmp_path, name, algo=algo)
        return
    done = run(tmp_path, name, algo=algo, lr=0.01, stream_data=True)
    assert done.status == "done"
    assert done.metrics.train_loss.nunique() == 3


def test_second_batches_are_streamed_too(tmp_path):
    class Both(fedsim.Algorithm):
        def correct(self, clients, server):
            clients.grad += clients.second_batch.gradient(clients.x)

    runs = [run(tmp_path, "language", str(flag), algo=Both, stream_data=flag) for flag in (False, True)]
    assert_same_run(runs[0].path, runs[1].path)


STAGES = [
    {"compress": "topk:0.5"},
    {"aggregate": "median"},
    {"dp_clip": 1.0, "dp_noise": 0.1, "algo": "fedavg"},
    {"faulty": 0.25, "cohort": 3, "algo": "fedavg"},
    {"precision": "bf16", "engine": "plain"},
]


@pytest.mark.parametrize(("stage", "name"), _pairs(STAGES))
def test_every_stage_runs_other_tasks(tmp_path, stage, name):
    if "dp_clip" in stage:
        pytest.importorskip("opacus")
    done = run(tmp_path, name, **stage)
    assert done.status == "done"
    assert done.metrics.test_loss[1:].nunique() == 3


def test_the_tasks_in_the_docs_do_what_they_say(tmp_path):
    for name, code in re.findall(r"# (\w+\.py)\n(.*?)```", (ROOT / "docs/tasks.md").read_text(), re.DOTALL):
        assert len(code.splitlines()) < 20
        (tmp_path / name).write_text(code)
    unfocused = run(tmp_path, "classification", "focal", task=str(tmp_path / "focal.py"), focus=0)
    torch.testing.assert_close(weights(unfocused.path), weights(run(tmp_path, "classification").path))

    data = write_case(tmp_path, "regression", sizes=(300, 300), tested=1000)
    changes = {"task": str(tmp_path / "quantile.py"), "quantile": 0.8, "model": "linear", "epochs": 20}
    done = fedsim.run(**data | HERE_ALONE | changes, out=tmp_path / "quantile", engine="tuned")
    assert done.metrics.test_covered.iloc[-1] == pytest.approx(0.8, abs=0.04)


def test_a_task_is_the_same_from_a_file_a_class_or_an_instance(tmp_path):
    from_file = run(tmp_path, "sparse", "file", sparsity=0.5)
    assert from_file.config["sparsity"] == 0.5
    assert rows(run(tmp_path, "sparse", "instance", task=Sparse(0.5)).path) == rows(from_file.path)
    assert not torch.equal(
        weights(run(tmp_path, "sparse", "class", task=Sparse).path), weights(from_file.path)
    )


def test_a_run_does_not_go_on_under_an_edited_task(tmp_path):
    source = tmp_path / "mine.py"
    source.write_text(HERE.read_text())
    done = run(tmp_path, "sparse", task=f"{source}:Sparse")
    source.write_text(HERE.read_text().replace("error + self", "2 * error + self"))
    with pytest.raises(fedsim.BadInput, match=r"the code of --task .* has changed"):
        fedsim.run(resume=done.path, rounds=4)
    with pytest.raises(fedsim.BadInput, match=r"--sparsity is 0\.1"):
        fedsim.run(resume=done.path, sparsity=0.2)
