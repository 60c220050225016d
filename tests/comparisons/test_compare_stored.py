"""Folders of format 1 show their figures under the names that say what they are."""

import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from running import STORED

from fedsim import Run
from fedsim.cli.compare import main
from fedsim.runs.folder import FORMAT, RunFolder

# The last row of stored/fedbn/metrics.csv, where they are test_acc, test_loss, val_acc and val_loss.
PERSONAL = {
    "personal_acc": 73.33333333333333,
    "personal_loss": 0.920244691769282,
    "personal_val_acc": 70.83333333333334,
    "personal_val_loss": 0.911147095883886,
}

pytestmark = pytest.mark.usefixtures("in_scratch")


def stored(name, to="runs/a", without=(), **settings):
    shutil.copytree(STORED / name, to, ignore=shutil.ignore_patterns(*without))
    folder = RunFolder(to)
    config = folder.read_config() | settings
    Path(to, "config.toml").write_text(tomli_w.dumps(config))
    return Run(to)


@pytest.mark.parametrize(
    ("algo", "without"),
    [("fedbn", []), ("fedbn", ["*.pt"]), ("mine:Mine", ["checkpoint*"]), ("mine:Mine", ["model*"])],
)
def test_the_scores_of_clients_own_models_are_personal(algo, without):
    run = stored("fedbn", without=without, algo=algo)
    last = run.metrics.iloc[-1]
    assert last[list(PERSONAL)].to_dict() == PERSONAL
    assert run.metrics[["test_acc", "test_loss", "val_acc", "val_loss"]].isna().all(axis=None)
    assert repr(run).endswith("round 4, personal accuracy 73.33%>")


@pytest.mark.parametrize("algo", ["localsgd", "fedbn"])
def test_a_run_without_personal_layers_keeps_its_names(algo):
    metrics = stored("blocking", algo=algo).metrics
    assert "personal_acc" not in metrics
    assert metrics["test_acc"].notna().all()


def test_a_run_with_only_personal_scores_is_tabulated_plotted_and_reported(capsys):
    stored("fedbn")
    main(["--format", "csv", "--plot", "a.svg", "--report", "a.html"])
    (row,) = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert (row["status"], row["test_acc_mean"]) == ("done", "")
    assert float(row["personal_acc_mean"]) == PERSONAL["personal_acc"]
    picture = Path("a.svg").read_text()
    assert "personal accuracy" in picture and "test accuracy" not in picture
    assert "personal accuracy (%)" in Path("a.html").read_text()
    main(["--target", "50", "--no-plot"])
    assert "never" not in capsys.readouterr().out


def test_old_and_new_seeds_fold_and_a_mean_over_fewer_says_so(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    stored("fedbn")
    stored("fedbn", to="runs/b", seed=1)
    RunFolder("runs/b").update_info(format=FORMAT)
    Path("runs/b/metrics.csv").write_text("round,test_acc,personal_acc\n4,41,80\n")
    main(["--no-plot"])
    assert "41.00 (1 of 2)           76.67 ± 4.71" in capsys.readouterr().out
    main(["--format", "csv"])
    (row,) = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert (row["n"], row["test_acc_n"]) == ("2", "1")


def test_a_stored_global_model_is_picked_against_personal_ones_on_the_clients_data(capsys):
    stored("fedbn")
    stored("fedbn", to="runs/b", without=["*.pt"], algo="fedavg")
    main(["--pick", "algo", "--no-plot"])
    assert "by personal_val_acc" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("partition", "ids", "shown"),
    [("natural", ["client"], False), ("natural", ["client", "client_test"], True), ("iid", ["client"], True)],
)
def test_clients_accuracies_are_hidden_where_they_were_guessed(partition, ids, shown):
    np.savez("data.npz", **dict.fromkeys(ids, np.zeros(1)))
    metrics = stored("blocking", dataset=str(Path("data.npz").absolute()), partition=partition).metrics
    assert ("client_acc" in metrics) == ("client_acc_worst" in metrics) == shown
