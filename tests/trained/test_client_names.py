"""The clients of a table go by their names, in a run's first lines and when their models are used."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from trained_runs import houses, train, write_tables

import fedsim
from fedsim.cli.main import main
from fedsim.data.load import prepare
from fedsim.data.settings import DataSettings


@pytest.mark.parametrize("names", [("north", "south", "west"), (1, 2, 10)])
def test_a_tables_clients_go_by_their_names(tmp_path, capsys, names):
    # The first has no training rows, so the others' numbers move up.
    table = houses(61, seed=0).assign(site=[names[0], *names[1:] * 30], dear=lambda rows: rows.price > 2.5e5)
    files = write_tables(tmp_path, table[1:], table)
    columns = {"label": "dear", "client_column": "site", "val_fraction": 0.2}
    run = train(tmp_path / "run", **files, **columns, algo="fedper", model="mlp", quiet=False)
    assert run.client_names == [str(name) for name in names[1:]]
    header = capsys.readouterr().out
    assert "inputs: Floor area, town, age, price\n" in header
    assert f"clients: 0 = {names[1]}, 1 = {names[2]}\n" in header

    heads = torch.load(run.path / "model_personal.pt")
    for number, name in enumerate(names[1:]):
        state = run.model(name).module.state_dict()
        assert all(torch.equal(state[key], value) for key, value in heads[str(number)].items())
    assert main(["eval", str(run.path), "--client", str(names[2]), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == run.evaluate(client=names[2])
    with pytest.raises(fedsim.BadInput, match=f"are {names[1]}, {names[2]}, and"):
        run.model(names[0])
    assert main(["eval", str(tmp_path)]) == 2
    assert f"fedsim eval {run.path}" in capsys.readouterr().err


def test_clients_that_a_subset_loses_take_their_names_along(tmp_path):
    sites = [f"site {row:02}" for row in range(40)]
    table = pd.DataFrame({"site": sites, "number": np.arange(40) + 0.5, "odd": np.arange(40) % 2})
    files = write_tables(tmp_path, table, table)
    columns = {"label": "odd", "client_column": "site", "normalize": False}
    data = prepare(
        DataSettings(**{k: str(v) for k, v in files.items()}, **columns, train_samples=9), tmp_path
    )
    names = [data.client_names[owner] for owner in data.train.owners]
    assert names == [sites[int(number)] for number in data.train.inputs()[:, 0]] != sites[:9]
