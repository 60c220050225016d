"""A table from the command line to the results, with the defaults that its data decides."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.cli.main import main
from fedsim.cli.parser import read_lists
from fedsim.sweeps import request

pytestmark = pytest.mark.usefixtures("in_scratch")


def houses(count, seed):
    random = np.random.default_rng(seed)
    area = random.normal(120, 30, count).round()
    year = random.integers(1950, 2020, count)
    is_city = random.random(count) < 0.4
    price = 2000 * area + 900 * (year - 1950) + 60_000 * is_city + random.normal(0, 20_000, count)
    place = np.where(is_city, "city", "village")
    return pd.DataFrame({"area": area, "year": year, "place": place, "price": price.round()})


def design(frame):
    return np.column_stack([frame.area, frame.year, frame.place == "city", np.ones(len(frame))])


def test_default_settings_match_least_squares_on_prices_and_are_not_run_twice(capsys):
    train = houses(2000, seed=0)
    test = houses(500, seed=1)
    train.to_csv("train.csv", index=False)
    test.to_csv("test.csv", index=False)
    weights = np.linalg.lstsq(design(train), train.price)[0]
    least_squares = np.sqrt(np.mean((design(test) @ weights - test.price) ** 2))

    flags = "--dataset train.csv --test-file test.csv --label price --workers 1 --out runs"
    command = ["sweep", *flags.split()]
    assert main(command) == 0
    run = fedsim.Run("runs/localsgd")
    rmse = run.metrics.test_rmse.iloc[-1]
    assert rmse == pytest.approx(least_squares, rel=0.02)
    out = capsys.readouterr().out
    assert f"test RMSE {rmse:.0f} in" in out and "accuracy" not in out

    assert main(command) == 0
    assert "skip (done)" in capsys.readouterr().out


def test_a_list_of_columns_is_one_value():
    _, points = request.read(
        read_lists(["--dataset", "a.csv", "--label", "a,b", "c", "--ignore-columns", "d,e"])
    )
    found = [(point.settings.data.label, point.settings.data.ignore_columns) for point in points]
    assert found == [("a,b", "d,e"), ("c", "d,e")]


def test_a_tasks_own_flag_goes_only_to_that_task():
    lines = [
        "import fedsim",
        "class Mine(fedsim.Task):",
        " gamma: float = 1",
        " def loss(self, out, batch): ...",
    ]
    Path("mine.py").write_text("\n".join(lines))
    _, points = request.read(read_lists(["--task", "classification", "mine.py", "--gamma", "2", "3"]))
    assert [point.swept.get("gamma") for point in points] == [None, 2, 3]
    assert ["task" in point.settings.code.digests for point in points] == [False, True, True]
