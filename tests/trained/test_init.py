"""--init: a run's round 0 is the model that it was started from."""

import shutil

import numpy as np
import pytest
import torch
from running import assert_same_run, write_blobs
from torch import nn
from torch.nn import functional as F
from trained_runs import HERE, houses, last, pictures, train, write_tables

import fedsim
from fedsim.cli.main import main
from fedsim.models import weights
from fedsim.settings.run import resolve


def arrays(pixels, labels):
    return {"x_train": pixels, "y_train": labels, "x_test": pixels[:18], "y_test": labels[:18]}


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    np.savez(folder / "data.npz", **arrays(*pictures(48, seed=0)))
    return train(folder / "run", dataset=folder / "data.npz", model="mlp", lr=0.01)


def test_a_run_lends_its_model_and_data_and_the_new_one_resumes_exactly(earlier, tmp_path):
    source = shutil.copytree(earlier.path, tmp_path / "source")
    same = {"init": source, "seed": 1, "lr": 0.01, "schedule": "constant", "eval_every": 1}
    whole = train(tmp_path / "whole", **same)
    assert whole.metrics.test_loss[0] == last(earlier, "test_loss")

    part = train(tmp_path / "part", **same, rounds=1)
    moved = source.rename(tmp_path / "moved")
    fedsim.run(resume=part.path, rounds=2, init=moved, quiet=True)
    assert_same_run(part.path, whole.path)
    shutil.copy(whole.path / "model.pt", moved)
    with pytest.raises(fedsim.BadInput, match=r"--init .* has changed since"):
        fedsim.run(resume=part.path, rounds=3, init=moved, allow_changed_code=True)


@pytest.mark.parametrize("is_a_run", [True, False])
def test_a_resume_needs_nothing_outside_the_runs_folder(earlier, tmp_path, is_a_run):
    source = shutil.copytree(earlier.path, tmp_path / "source")
    first = source if is_a_run else shutil.copy(source / "model.pt", source / "weights.pt")
    # Brighter than the earlier run's, so that their own scale would give other results.
    np.savez(tmp_path / "bright.npz", **arrays(*pictures(48, seed=3, brightness=50)))
    same = {"init": first, "dataset": tmp_path / "bright.npz", "model": "mlp", "lr": 0.01}
    # A client that first trains after the resume starts its own model from the first weights.
    same |= {"algo": "ditto", "clients": 6, "cohort": 2, "schedule": "constant", "eval_every": 1}
    whole = train(tmp_path / "whole", **same)
    part = train(tmp_path / "part", **same, rounds=1)
    shutil.rmtree(source)
    fedsim.run(resume=part.path, rounds=2, quiet=True)
    assert_same_run(part.path, whole.path)
    assert part.config == whole.config


def test_an_algorithm_of_several_models_is_refused(earlier, tmp_path):
    with pytest.raises(fedsim.BadInput, match="starts from several models, and --init gives one"):
        train(tmp_path / "run", init=earlier, algo="ifca")


def test_other_images_keep_the_scale_and_other_classes_get_a_new_head(earlier, tmp_path, capsys):
    pixels, labels = pictures(48, seed=3, brightness=50)
    run = train(tmp_path / "run", init=earlier, dataset=arrays(pixels, labels % 2), lr=1e-12, quiet=False)
    before, after = (each.model() for each in (earlier, run))
    assert torch.equal(after.prepare(pixels)["x"], before.prepare(pixels)["x"])
    *body, head, _ = zip(before.parameters(), after.parameters(), strict=True)
    for old, new in body:
        torch.testing.assert_close(new, old)
    assert [len(weight) for weight in head] == [3, 2]
    assert "starts afresh" in capsys.readouterr().out


def test_another_table_keeps_the_columns_and_units(tmp_path):
    files = write_tables(tmp_path, houses(80, seed=0), houses(30, seed=1))
    first = train(tmp_path / "first", **files, label="price", model="linear")
    large = houses(200, seed=2).query("town != 'Hull' and `Floor area` > 130").assign(rooms=3.5)
    run = train(tmp_path / "run", init=first, dataset=(large, large[:9]))
    errors = first.model().predict(large[:9]) - large.price[:9]
    assert run.metrics.test_rmse[0] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)
    assert resolve({"init": first.path, "dataset": files["test_file"]}).data.label == "price"
    assert resolve({"init": first.path, "dataset": files["test_file"], "label": "age"}).data.label == "age"
    assert resolve({"init": first.path, "dataset": "synthetic"}).data.label is None


def test_a_sweep_starts_again_when_its_file_of_weights_changes(tmp_path, capsys):
    data = write_blobs(tmp_path / "blobs.npz")
    flags = {
        "dataset": data,
        "model": "linear",
        "rounds": 1,
        "init": tmp_path / "w.pt",
        "out": tmp_path / "s",
    }
    command = ["sweep", *(f"--{key}={value}" for key, value in (flags | HERE).items())]
    x, y = (torch.tensor(np.load(data)[key]) for key in ("x_test", "y_test"))
    expected = []
    for scale in (1.0, 2.0):
        state = {"layers.1.weight": scale * torch.eye(3, 8), "layers.1.bias": torch.zeros(3)}
        torch.save(state, flags["init"])
        expected.append(F.cross_entropy(scale * x[:, :3], y).item())
        assert main(command) == main(command) == 0
    runs = [fedsim.Run(path.parent) for path in sorted(flags["out"].glob("*/run.json"))]
    assert [run.metrics.test_loss[0] for run in runs] == pytest.approx(expected, rel=1e-4)
    capsys.readouterr()
    main(["compare", str(flags["out"])])
    assert "differ in the weights of" in "".join(capsys.readouterr())


def net(hidden=4, outputs=3):
    return nn.Sequential(nn.Linear(8, hidden), nn.BatchNorm1d(hidden), nn.Linear(hidden, outputs))


@pytest.mark.parametrize("form", ["plain", "checkpoint", "wrapped", "safetensors"])
def test_weights_load_as_people_save_them(tmp_path, form):
    source = net()
    state = source.state_dict()
    file = tmp_path / ("w.safetensors" if form == "safetensors" else "w.pth")
    if form == "safetensors":
        pytest.importorskip("safetensors.torch").save_file(state, file)
    else:
        wrapped = {f"module._orig_mod.{name}": value for name, value in state.items()}
        torch.save(
            {"plain": state, "checkpoint": {"epoch": 3, "model": state}, "wrapped": wrapped}[form], file
        )
    model = net()
    assert weights.load(model, weights.read(file), file, new_outputs=3) == []
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (net(), "could run code"),
        (torch.ones(3), "holds a Tensor"),
        (net(hidden=5).state_dict(), r"0.weight is \[5, 8\] there and \[4, 8\] here"),
        (net()[:2].state_dict(), "it lacks 2.weight, 2.bias"),
        (net().state_dict() | {"extra": torch.ones(1)}, "the model has no extra"),
        (net().state_dict() | {"0.bias": torch.full((4,), torch.nan)}, "NaN in 0.bias"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, saved, cause):
    torch.save(saved, tmp_path / "w.pt")
    with pytest.raises(fedsim.BadInput, match=cause):
        weights.load(net(), weights.read(tmp_path / "w.pt"), tmp_path / "w.pt", new_outputs=3)
