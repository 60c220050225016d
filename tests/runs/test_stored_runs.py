"""Folders that version 0.1.0 wrote still open, compare and resume. stored/write.py made them."""

import csv
import io
import shutil

import pandas as pd
import pytest
import torch
from running import STORED

import fedsim
from fedsim.cli.main import main
from fedsim.runs.history import History

NAMES = ["blocking", "overlapped", "fedbn", "compressed", "private", "interrupted"]
# One CPU's kernels round differently from another's.
TOLERANCE = 1e-4


def copy_of(name, tmp_path):
    folder = shutil.copytree(STORED / name, tmp_path / name)
    config = folder / "config.toml"
    config.write_text(config.read_text().replace("{stored}", str(STORED)))
    return folder


def released_metrics(name):
    return pd.read_csv(STORED / "whole" / name / "metrics.csv")


def resume(name, tmp_path):
    rounds = int(released_metrics(name)["round"].iloc[-1])
    return fedsim.run(resume=str(copy_of(name, tmp_path)), rounds=rounds, quiet=True)


def scores(metrics, measure):
    """The released code gave FedBN's personal figures as test figures."""
    personal = f"personal_{measure}"
    return metrics[personal if "personal_loss" in metrics else f"test_{measure}"].tolist()


def close_to(values):
    return pytest.approx(list(values), rel=TOLERANCE)


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_run_opens(name):
    run = fedsim.Run(STORED / name)
    written = pd.read_csv(STORED / name / "metrics.csv")
    assert run.status == ("interrupted" if name == "interrupted" else "done")
    assert run.config["lr"] == 0.05
    assert run.metrics["round"].tolist() == written["round"].tolist()
    assert scores(run.metrics, "acc") == close_to(written["test_acc"])


def test_stored_runs_compare(capsys):
    assert main(["compare", *(str(STORED / name) for name in NAMES), "--format", "csv"]) == 0
    _, *table = csv.reader(io.StringIO(capsys.readouterr().out))
    assert len(table) == len(NAMES)
    for algorithm in ("localsgd", "overlap", "fedbn", "fedavg", "scaffold"):
        assert any(algorithm in row[0] for row in table)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "private"])
def test_a_stored_run_resumes_to_the_result_of_the_released_code(name, tmp_path):
    run = resume(name, tmp_path)
    found, expected = run.metrics, released_metrics(name)
    assert run.status == "done"
    assert run.info["format"] == 3
    for column in ("round", "samples", "lr", "train_loss", "drift", "bytes_up", "sim_s"):
        assert found[column].tolist() == close_to(expected[column]), column
    assert scores(found, "loss") == close_to(expected["test_loss"])
    torch.testing.assert_close(
        torch.load(run.path / "model.pt"),
        torch.load(STORED / "whole" / name / "model.pt"),
        rtol=TOLERANCE,
        atol=TOLERANCE,
    )
    assert (run.path / "model_swa.pt").exists() == (name == "compressed")


def test_totals_of_format_2_keep_their_value():
    saved = {"round": 3, "samples": 10, "scores": {"loss": 15 * 2**20, "acc": 700 * 2**20}, "rows": []}
    assert History.restore(saved, has_personal=False).mean_scores() == {"loss": 1.5, "acc": 70}


def test_a_stored_private_run_resumes_with_its_rows_and_its_budget(tmp_path):
    """Its later noise and cohorts need not be those of the released code, which drew them from --seed."""
    pytest.importorskip("opacus")
    found, expected = resume("private", tmp_path).metrics, released_metrics("private")
    assert found["epsilon"].tolist() == close_to(expected["epsilon"])
    assert found["test_loss"][:2].tolist() == close_to(expected["test_loss"][:2])
    assert found["test_loss"].notna().all()
