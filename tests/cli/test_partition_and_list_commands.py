import csv
import json
import re

import pytest
from data_samples import blobs, save
from PIL import Image

import fedsim
from fedsim.cli.main import main
from fedsim.data.settings import DATASETS, PARTITIONS
from fedsim.models.catalog import MODELS
from fedsim.settings import algorithms


def test_partition_shows_the_split_that_a_run_trains_on(tmp_path, capsys):
    settings = {"dataset": save(tmp_path, blobs(300)), "partition": "dirichlet:0.3", "clients": 5, "seed": 3}
    flags = [word for key, value in settings.items() for word in (f"--{key}", str(value))]
    assert main(["partition", *flags, "--out", str(tmp_path / "new folder/split.png")]) == 0
    shown = re.findall(r"^ +(\d+) +(\d+) +(\d+)  (\d)", capsys.readouterr().out, re.MULTILINE)
    run = fedsim.run(**settings, model="linear", rounds=1, workers=1, out=tmp_path / "run", quiet=True)
    _, *rows = csv.reader((run.path / "clients.csv").read_text().splitlines())
    assert shown == [
        (client, samples, str(3 - counts.count("0")), str(counts.index(max(counts, key=int))))
        for client, samples, *counts in rows
    ]
    assert json.loads((run.path / "preprocessing.json").read_text())["classes"] == ["0", "1", "2"]
    with Image.open(tmp_path / "new folder/split.png") as picture:
        assert picture.format == "PNG"


def test_partition_says_what_stands_in_for_classes(tmp_path, capsys):
    arrays = blobs(300)
    arrays |= {"y_train": arrays["x_train"][:, 0], "y_test": arrays["x_test"][:, 0]}
    flags = ["--dataset", save(tmp_path, arrays), "--partition", "labels:1", "--clients", "10"]
    assert main(["partition", *flags, "--out", str(tmp_path / "a.svg")]) == 0
    shown = capsys.readouterr().out
    assert "ranges of the first target" in shown
    assert len(re.findall(r" 30 +1 .* to .*100%", shown)) == 10


def test_partition_abridges_many_clients(tmp_path, capsys):
    flags = ["--dataset", save(tmp_path, blobs(3000)), "--clients", "1500", "--out", str(tmp_path / "a.pdf")]
    assert main(["partition", *flags]) == 0
    assert "and 1,480 more" in capsys.readouterr().out
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")


def test_a_bad_picture_name_is_refused_before_the_data_is_read(capsys):
    assert main(["partition", "--dataset", "absent.npz", "--out", "split.jpg"]) == 2
    assert "cannot draw split.jpg" in capsys.readouterr().err


def test_list_shows_every_name_and_the_algorithms_flags(capsys):
    assert main(["list"]) == 0
    text = capsys.readouterr().out
    names = set(re.findall(r"^  (\S+) +\S", text, re.MULTILINE))
    assert names >= {*algorithms.shipped(), *MODELS, *DATASETS, *PARTITIONS, "silo"}
    assert re.search(r"fedprox .*\n( +--.*\n)* +--mu X +\w", text)


@pytest.mark.parametrize(
    ("topic", "status", "expected"), [("Models", 0, "lenet"), ("modles", 2, "Did you mean models")]
)
def test_list_takes_a_topic(capsys, topic, status, expected):
    assert main(["list", topic]) == status
    text = "".join(capsys.readouterr())
    assert expected in text
    assert "fedavg" not in text
