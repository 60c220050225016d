"""A run's model, in ordinary PyTorch and under `fedsim eval`, scores what the run logged."""

import json
import shutil

import numpy as np
import pytest
import torch
from own_tasks import write_case
from PIL import Image
from running import STORED, write_blobs
from sklearn.metrics import f1_score
from torch import nn
from torch.nn import functional as F
from trained_runs import ANIMALS, houses, last, pictures, reviews, train, write_pictures, write_tables

import fedsim
from fedsim.cli.main import main


@pytest.fixture(scope="module")
def on_images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    write_pictures(folder / "data/train", *pictures(48, seed=0))
    write_pictures(folder / "data/test", *pictures(18, seed=1))
    return train(folder / "run", dataset=folder / "data", model="mlp", lr=0.01, swa_start=0.5)


@pytest.fixture(scope="module")
def on_a_table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    files = write_tables(folder, houses(80, seed=0), houses(30, seed=1))
    return train(folder / "run", **files, label="price", model="linear")


def loss(logits, labels):
    return F.cross_entropy(logits, torch.as_tensor(labels)).item()


def test_images_score_as_logged_however_they_are_held(on_images, tmp_path):
    pixels, labels = pictures(18, seed=1)
    model = on_images.model()
    as_to_tensor_gives = torch.tensor(pixels).permute(0, 3, 1, 2) / 255
    files = write_pictures(tmp_path, pixels, labels)
    for held in (
        pixels,
        as_to_tensor_gives,
        list(as_to_tensor_gives),
        list(map(Image.fromarray, pixels)),
        files,
    ):
        assert loss(model(held), labels) == last(on_images, "test_loss")
    assert not any(module.training for module in model.modules())
    assert 100 * np.mean(model.predict(pixels) == np.array(ANIMALS)[labels]) == last(on_images, "test_acc")
    averaged = on_images.model(swa=True)(pixels)
    assert 100 * np.mean(averaged.argmax(1).numpy() == labels) == last(on_images, "swa_acc")
    assert not torch.equal(averaged, model(pixels))


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (torch.full((2, 3, 6, 8), 200.0), "from 0 to 1"),
        (torch.full((2, 3, 6, 8), -1.0), "do not normalise"),
        (torch.zeros(3, 6, 8), r"batch of samples of shape \[3, 6, 8\]"),
    ],
)
def test_pixels_that_would_be_misread_are_refused(on_images, images, cause):
    with pytest.raises(fedsim.BadInput, match=cause):
        on_images.model()(images)


def test_other_images_keep_the_runs_scale_and_classes(on_images, tmp_path, capsys):
    pixels, labels = pictures(12, seed=2, brightness=30)
    lacks_ants = labels > 0
    write_pictures(tmp_path / "new", pixels[lacks_ants], labels[lacks_ants])
    assert main(["eval", str(on_images.path), "--dataset", str(tmp_path / "new"), "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    expected = loss(on_images.model()(pixels[lacks_ants]), labels[lacks_ants])
    assert (scores["samples"], scores["test_loss"]) == (8, pytest.approx(expected, rel=1e-5))

    only_cats = on_images.evaluate((pixels[2::3] / 255, ["cat"] * 4))
    assert only_cats["test_loss"] == pytest.approx(loss(on_images.model()(pixels[2::3]), [2] * 4), rel=1e-5)
    with pytest.raises(
        fedsim.BadInput, match="does not know the classes dog; it was trained on ant, bee, cat"
    ):
        on_images.evaluate((pixels[:2], ["cat", "dog"]))


def test_eval_prints_the_last_rows_scores(on_images, capsys):
    assert main(["eval", str(on_images.path)]) == 0
    heading, first, *_ = capsys.readouterr().out.splitlines()
    assert heading.endswith("on 18 samples of its test set")
    assert first.split() == ["accuracy", f"{on_images.metrics.test_acc.iloc[-1]:.2f}%"]


def test_a_table_goes_in_with_its_own_columns_and_comes_out_in_its_own_units(on_a_table, tmp_path):
    test = houses(30, seed=1)
    model = on_a_table.model()
    shuffled = test[["age", "town", "Floor area"]].assign(seen=[object()] * 30)
    assert np.sqrt(np.mean((model.predict(shuffled) - test.price) ** 2)) == last(on_a_table, "test_rmse")
    assert model.predict(test[4:5]) == pytest.approx(model.predict(test)[4:5])

    in_york = houses(40, seed=2).query("town == 'York'").dropna()
    in_york.to_csv(tmp_path / "york.csv", index=False)
    error = np.abs(model.predict(in_york) - in_york.price).mean()
    for scores in (on_a_table.evaluate(test_file=tmp_path / "york.csv"), on_a_table.evaluate(in_york)):
        assert (scores["samples"], scores["test_mae"]) == (len(in_york), pytest.approx(error, rel=1e-4))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda table: table.drop(columns="age"), "lacks inputs of the trained model: age"),
        (lambda table: table.assign(age="old"), "age is 'old'.* takes a number"),
        (lambda table: table.assign(town=1), "takes words here"),
        (lambda table: table.to_numpy(), "give it a DataFrame"),
    ],
)
def test_a_table_that_would_be_misread_is_refused(on_a_table, spoil, cause):
    with pytest.raises(fedsim.BadInput, match=cause):
        on_a_table.model()(spoil(houses(5, seed=2)))


def test_labelled_text_keeps_its_words_and_its_positive_class(tmp_path):
    test = reviews(20, seed=1)
    files = write_tables(tmp_path, reviews(60, seed=0), test)
    small = {"model_width": 8, "model_layers": 1, "lr": 0.1}
    run = train(tmp_path / "run", **files, label="mood", text_column="review", **small)
    model = run.model()
    for held in (test, test.review, list(test.review)):
        assert loss(model(held), (test.mood == "good").to_numpy().astype(int)) == last(run, "test_loss")

    mostly_bad = reviews(40, seed=2).sort_values("mood")[:14].replace("film", "unheard of", regex=True)
    mostly_bad.loc[mostly_bad.index[0], "review"] = "good"
    expected = f1_score(mostly_bad.mood, model.predict(mostly_bad), pos_label="bad")
    assert run.evaluate(mostly_bad)["test_f1"] == pytest.approx(expected)


def test_a_language_model_takes_strings_of_any_length_up_to_its_context(tmp_path):
    (tmp_path / "train.txt").write_text("the cat sat on the mat. " * 20)
    (tmp_path / "test.txt").write_text("a cat sat")
    files = {"dataset": tmp_path / "train.txt", "test_file": tmp_path / "test.txt"}
    run = train(tmp_path / "run", **files, context=8, model_width=8, model_layers=1)
    model = run.model()
    following = [model.preprocessing["tokens"].index(letter) for letter in " cat sat"]
    assert loss(model("a cat sa")[0], following) == last(run, "test_loss")
    torch.testing.assert_close(model("a c")[0], model("a cat sa")[0, :3])
    assert run.evaluate(tmp_path / "test.txt")["test_perplexity"] == last(run, "test_perplexity")
    with pytest.raises(fedsim.BadInput, match="no token for the character 'd'"):
        model("a dog")


@pytest.mark.parametrize("name", ["multilabel", "segmentation", "sparse"])
def test_eval_gives_every_test_score_of_any_task(tmp_path, name):
    run = train(tmp_path / "run", **write_case(tmp_path, name) | {"clients": None})
    scores = fedsim.Run(run.path).evaluate()
    del scores["samples"]
    assert scores == {column: last(run, column) for column in run.metrics if column.startswith("test_")}


def test_each_clients_own_model_gives_the_personal_score(tmp_path):
    def normed(shape, classes):
        return nn.Sequential(nn.BatchNorm1d(shape[0]), nn.Linear(shape[0], classes), nn.Softmax(1))

    data = dict(np.load(write_blobs(tmp_path / "blobs.npz")))
    owners = np.arange(60) % 2
    arrays = data | {"client": np.arange(240) % 2, "client_test": owners}
    run = train(tmp_path / "run", dataset=arrays, algo="fedbn", partition="natural", model=normed)
    x, y = data["x_test"], data["y_test"]
    own = [loss(run.model(client)(x[owners == client]), y[owners == client]) for client in (0, 1)]
    assert np.mean(own) == last(run, "personal_loss")
    assert loss(run.model()(x), y) == last(run, "test_loss") != np.mean(own)
    assert run.evaluate()["test_loss"] == last(run, "test_loss")
    with pytest.raises(fedsim.BadInput, match="numbered from 0 to 1"):
        run.model(2)
    with pytest.raises(fedsim.BadInput, match="model= in Python"):
        fedsim.Run(run.path).model()


def test_a_client_that_predicts_by_prototypes_has_no_model_to_give(tmp_path):
    run = train(tmp_path / "run", dataset=write_blobs(tmp_path / "blobs.npz"), algo="fedproto", model="mlp")
    with pytest.raises(fedsim.BadInput, match="no model alone gives their scores"):
        run.evaluate(client=0)
    assert torch.load(run.path / "model_personal.pt").keys() == {"0", "1"}


def test_a_model_whose_code_has_changed_must_be_named_again(tmp_path):
    file = tmp_path / "net.py"
    file.write_text(
        "from torch.nn import *\ndef net(shape, classes): return Sequential(Linear(8, 3), Tanh())"
    )
    run = train(tmp_path / "run", dataset=write_blobs(tmp_path / "blobs.npz"), model=f"{file}:net")
    moved = shutil.copy(file, tmp_path / "moved.py")
    file.write_text(file.read_text().replace("Tanh", "ReLU"))
    with pytest.raises(fedsim.BadInput, match="has changed since"):
        run.model()
    assert run.evaluate(model=f"{moved}:net")["test_loss"] == last(run, "test_loss")


def test_a_run_of_the_first_release_needs_the_very_data_that_it_trained_on(tmp_path):
    folder = shutil.copytree(STORED / "blocking", tmp_path / "run")
    config = folder / "config.toml"
    config.write_text(config.read_text().replace("{stored}/blobs", str(tmp_path / "blobs")))
    config.write_text(config.read_text().replace("{stored}", str(STORED)))
    run = fedsim.Run(folder)
    data = np.load(STORED / "blobs.npz")
    logits = run.model(dataset=STORED / "blobs.npz")(data["x_test"])
    assert loss(logits, data["y_test"]) == last(run, "test_loss")
    with pytest.raises(fedsim.BadInput, match=r"stored no preprocessing.*no such data file"):
        run.model()
    write_blobs(tmp_path / "blobs.npz", shift=1.0)
    with pytest.raises(fedsim.BadInput, match="its samples have changed"):
        run.model()
    with pytest.raises(fedsim.BadInput, match="is interrupted"):
        fedsim.Run(STORED / "interrupted").model()
