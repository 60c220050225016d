"""Comparing runs by metrics of any name, range and direction."""

import csv
import io
import re
from pathlib import Path

import pytest
from made_up_runs import make_run

from fedsim.cli.compare import main
from fedsim.comparisons.grouping import compare
from fedsim.comparisons.plots import curves
from fedsim.comparisons.records import collect
from fedsim.errors import BadInput
from fedsim.runs.folder import RunFolder
from fedsim.runs.log import metrics_text
from fedsim.runs.run import Run
from fedsim.runs.scores import Score, Scoring

pytestmark = pytest.mark.usefixtures("in_scratch")

REGRESSION = Scoring("rmse", percent=())


def make_scored(path, scoring, columns, **flags):
    """A run whose metrics are `columns`, with a value for each round."""
    make_run(path, [50.0], **flags)
    RunFolder(path).update_info(**scoring.as_info())
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    rows = [{"round": number, "epoch": number} | row for number, row in enumerate(rows, 1)]
    Path(path, "metrics.csv").write_text(metrics_text(rows))


def make_regressions():
    for lr, val, staleness in [(0.1, 30_000, 1), (0.2, 20_000, 2), (0.3, 25_000, 3)]:
        columns = {"test_rmse": [90_000, 51_000 - val], "test_r2": [-2.5, 0.75], "val_rmse": [1, val]}
        make_scored(
            f"runs/{lr}", REGRESSION, columns | {"val_r2": [0, lr], "staleness": [0, staleness]}, lr=lr
        )


@pytest.fixture
def table(capsys):
    def read(*argv):
        assert main([*argv, "--format", "csv"]) == 0
        return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))

    return read


@pytest.fixture
def header(capsys):
    def read(*argv):
        assert main([*argv, "--format", "markdown"]) == 0
        return [cell.strip() for cell in capsys.readouterr().out.splitlines()[0].strip("|").split("|")]

    return read


@pytest.mark.parametrize("column", ["test_mAP", "personal_val_f1", "personal_f1", "client_r2_worst", "drift"])
def test_a_columns_name_can_be_taken_apart_and_put_together(column):
    assert Score.of(column).name in ("mAP", "f1", "r2", "drift")
    assert Score.of(column).column == column


@pytest.mark.parametrize(
    ("value", "text"), [(123456.7, "123457"), (0.50312, "0.5031"), (-2.5, "-2.500"), (3e-5, "0.00003000")]
)
def test_a_figure_of_any_size_keeps_its_digits(value, text):
    assert REGRESSION.text("test_rmse", value) == text


def test_a_regression_has_no_accuracy_anywhere(header):
    make_regressions()
    assert header() == ["algorithm", "lr", "n", "test RMSE", "validation RMSE", "test R2", "rounds"]
    run = Run("runs/0.1")
    assert "test RMSE 21000>" in repr(run) and "test_acc" not in run.metrics
    main(["--report", "report.html", "--target", "25000"])
    assert "accuracy" not in re.sub(r"base64,[^\"]*", "", Path("report.html").read_text()).lower()


@pytest.mark.parametrize(
    ("flags", "lr"),
    [
        ("", "0.2"),
        ("--metric r2", "0.3"),
        ("--metric staleness --better lower", "0.1"),
        ("--better higher", "0.1"),
    ],
)
def test_picking_knows_which_way_is_better(table, flags, lr):
    make_regressions()
    assert [row["lr"] for row in table("--pick", "lr", *flags.split())] == [lr]


def test_a_target_is_reached_from_above_or_from_below(table):
    make_regressions()
    assert [row["round_to_target_mean"] for row in table("--target", "26000")] == ["2.0", "", "2.0"]
    assert [row["round_to_target_mean"] for row in table("--metric", "r2", "--target", "-3")] == ["1.0"] * 3


def test_a_task_says_which_way_its_own_metric_is_better(table):
    for lr, error in [(0.1, 0.3), (0.2, 0.2)]:
        columns = {"test_WER": [error], "val_WER": [error], "test_acc": [-400]}
        make_scored(f"runs/{lr}", Scoring("WER", {"WER": "lower"}, percent=()), columns, lr=lr)
    (row,) = table("--pick", "lr", "--target", "0.25")
    assert (row["lr"], row["reached"], row["test_WER_mean"]) == ("0.2", "1", "0.2")


def test_losses_that_a_tasks_flag_defines_are_not_ranked(table):
    for quantile in (0.5, 0.99):
        for lr in (0.1, 0.2):
            columns = {"test_loss": [1], "val_loss": [lr * (1 - quantile)]}
            path = f"runs/{quantile}-{lr}"
            make_scored(path, Scoring("loss"), columns, lr=lr, config={"quantile": quantile})
            RunFolder(path).update_info(task_flags=["quantile"])
    assert [row["lr"] for row in table("--pick", "lr")] == ["0.1", "0.1"]
    with pytest.raises(BadInput, match="which quantile may change"):
        table("--pick", "quantile")
    assert len(table("--pick", "quantile", "--metric", "loss")) == 2


def test_personal_scores_can_be_the_target_and_be_picked_by(table):
    for lr, personal in [(0.1, 80), (0.2, 60)]:
        extra = {"personal_acc": personal, "personal_val_acc": personal}
        make_run(f"runs/{lr}", [50.0], val=100 * lr, lr=lr, extra=extra)
    assert [row["reached"] for row in table("--metric", "personal_acc", "--target", "70")] == ["1", "0"]
    assert [row["lr"] for row in table("--metric", "personal_acc", "--pick", "lr")] == ["0.1"]
    assert [row["lr"] for row in table("--metric", "acc", "--pick", "lr")] == ["0.2"]


@pytest.mark.parametrize(("balanced", "shown"), [(50.0, True), (95.6, False)])
def test_accuracy_stands_alone_only_where_it_tells_the_story(header, balanced, shown):
    make_run("runs/a", [95.62], extra={"test_balanced_acc": balanced, "test_auc": 0.503})
    assert ("test AUC" in header()) == shown
    assert "test AUC" in header("--columns", "auc")


def test_a_logged_value_is_in_the_csv_and_can_be_shown_and_drawn(table, header):
    make_regressions()
    assert [row["staleness_mean"] for row in table()] == ["1.0", "2.0", "3.0"]
    assert "staleness" in header("--columns", "staleness")
    (axes,) = curves.curves_figure(compare(collect(["runs"], []), []), curves.View("round", "staleness")).axes
    assert (axes.get_ylabel(), [line.get_ydata()[-1] for line in axes.lines]) == ("staleness", [1, 2, 3])


def test_runs_of_two_tasks_are_each_shown_by_their_own_goal(header):
    make_regressions()
    make_run("runs/images", [40.0, 50.0], dataset="mnist")
    assert {"test RMSE", "test accuracy (%)"} <= set(header())
    figure = curves.curves_figure(compare(collect(["runs"], []), []), curves.View("round"))
    assert [axes.get_ylabel() for axes in figure.axes] == ["test RMSE", "test accuracy (%)"]
    with pytest.raises(BadInput, match="test_acc and test_rmse; choose with --metric"):
        main(["--target", "70"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--target 70%", "no percentage"),
        ("--metric staleness --pick lr", "--better"),
        ("--metric rsme", "unknown column"),
        ("--better less", "Choose from higher, lower"),
    ],
)
def test_a_metric_that_cannot_serve_is_refused(flags, message):
    make_regressions()
    with pytest.raises(BadInput, match=message):
        main(flags.split())


@pytest.mark.parametrize("column", ["loss", "train_loss", "Val Loss", "test_loss"])
def test_a_bare_file_with_only_a_loss_can_be_compared(table, column):
    Path("mine.csv").write_text(f"epoch,{column}\n1,2.5\n2,0.5\n3,0.25\n")
    (row,) = table("mine.csv", "--target", "0.6", "--plot", "loss.svg")
    assert (row[column.lower().replace(" ", "_") + "_mean"], row["epoch_to_target_mean"]) == ("0.25", "2.0")


def test_a_setting_and_a_figure_never_share_a_heading(header):
    for rounds in (2, 4):
        make_run(f"runs/{rounds}", [50.0] * (rounds // 2), rounds=rounds)
    headings = header()
    assert len(set(headings)) == len(headings) and {"rounds (setting)", "rounds"} <= set(headings)


@pytest.mark.parametrize("dataset", ["mnist", "/a/long/path/to/the/folder/that/holds/the/data/set.npz"])
def test_a_wide_table_fits_80_columns_and_loses_no_cell(capsys, monkeypatch, dataset):
    make_run("runs/a", [50.0], val=1.0, algo="sync", extra={"personal_acc": 2.0})
    make_run("runs/b", [60.0], val=3.0, algo="fedavgm", dataset=dataset)
    shown = {}
    for width in (80, 400):
        monkeypatch.setenv("COLUMNS", str(width))
        main(["--no-plot", "--target", "55"])
        shown[width] = capsys.readouterr().out
    assert max(map(len, shown[80].splitlines())) <= 80 < len(shown[400].splitlines()[0])
    assert {word for word in shown[400].split() if word.strip("-")} <= set(shown[80].split())


def test_a_task_that_was_typed_is_the_one_that_the_data_decided(table):
    make_run("runs/typed", [50.0], config={"task": "regression"}, info={"task": "regression"})
    make_run("runs/inferred", [50.0], seed=1, info={"task": "regression"})
    make_run("runs/died", [], "failed", seed=2)
    assert [row["status"] for row in table()] == ["2 done, 1 failed"]
