"""Users' models and data through whole runs, against FedAvg written in plain torch."""

import copy

import numpy as np
import own_models
import pytest
import torch
from data_samples import blobs, pictures, save
from torch.nn import functional as F

import fedsim
from fedsim.errors import BadInput, RunFailed
from fedsim.models import catalog

CLIENTS = np.repeat([0, 1, 2], [10, 20, 30])
FEATURES = blobs() | {"client": CLIENTS}
TOKENS = FEATURES | {"x_train": pictures(60, 6) % 20, "x_test": pictures(30, 6) % 20}
IMAGES = FEATURES | {"x_train": pictures(60, 6, 8, 3), "x_test": pictures(30, 6, 8, 3)}
# Each batch is a client's whole data, so the order of the samples does not matter.
FEDAVG = {"algo": "fedavg", "partition": "natural", "batch_size": 64, "tau": 2, "rounds": 2, "lr": 0.1}
FEDAVG |= {"momentum": 0, "weight_decay": 0.05, "schedule": "constant", "precision": "fp32", "device": "cpu"}


def run(tmp_path, arrays, model, **settings):
    settings = FEDAVG | {"workers": 1, "quiet": True} | settings
    return fedsim.run(dataset=save(tmp_path, arrays), model=model, out=tmp_path / "run", **settings)


def own(name):
    return f"{own_models.__file__}:{name}"


def inputs_of(arrays, key):
    inputs = arrays[key]
    if inputs.ndim == 4:
        inputs = (inputs - arrays["x_train"].mean((0, 1, 2))) / arrays["x_train"].std((0, 1, 2))
        return torch.tensor(inputs).permute(0, 3, 1, 2).float().contiguous()
    return torch.tensor(inputs if inputs.dtype.kind == "f" else inputs.astype(int))


def fedavg(model, inputs, labels):
    for _ in range(FEDAVG["rounds"]):
        start, mean = copy.deepcopy(model.state_dict()), dict.fromkeys(model.state_dict(), 0)
        for client in range(3):
            model.train().load_state_dict(start)
            mine = torch.tensor(client == CLIENTS)
            optimizer = torch.optim.SGD(model.parameters(), FEDAVG["lr"], weight_decay=FEDAVG["weight_decay"])
            for _ in range(FEDAVG["tau"]):
                optimizer.zero_grad()
                F.cross_entropy(model(inputs[mine]), labels[mine]).backward()
                for weight in model.parameters():
                    weight.grad = None if weight.grad is None else weight.grad.to_dense()
                optimizer.step()
            mean = {
                key: mean[key] + int(mine.sum()) * value.double() for key, value in model.state_dict().items()
            }
        model.load_state_dict({key: value / len(CLIENTS) for key, value in mean.items()})
    return model


@pytest.mark.parametrize(
    ("name", "arrays"),
    [
        *(
            (name, FEATURES)
            for name in (
                "tied",
                "frozen",
                "FrozenNorm",
                "Unused",
                "Branching",
                "lazy",
                "double",
                "weight_normed",
                "scripted",
            )
        ),
        *((name, TOKENS) for name in ("embedding", "sparse_bag", "Recurrent", "transformer")),
        ("Viewing", IMAGES),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_module_trains_as_in_plain_torch(tmp_path, name, arrays):
    result = run(tmp_path, arrays, own(name))
    train, test = (inputs_of(arrays, key) for key in ("x_train", "x_test"))
    if name == "double":
        train, test = train.double(), test.double()
    model = fedavg(catalog.build(own(name), train.shape[1:], 3, 0), train, torch.tensor(arrays["y_train"]))
    torch.testing.assert_close(torch.load(result.path / "model.pt"), model.state_dict(), atol=2e-5, rtol=1e-4)
    loss = F.cross_entropy(model.eval()(test), torch.tensor(arrays["y_test"]))
    assert result.columns()["test_loss"][-1] == pytest.approx(loss.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "error", "cause"),
    [
        ("two_scores", BadInput, r"is \[3, 2\], but this data needs \[3, 3\]"),
        ("WrongWidth", BadInput, r"shapes cannot be multiplied.*\n.*own_models.py, line \d+: return super"),
        ("FailsOnLongBatches", BadInput, r"\[30, 5\]: ValueError: too many\n.*own_models.py, line \d+"),
        ("FailsLater", RunFailed, r"ValueError: too many\n.*own_models.py, line \d+: raise ValueError"),
    ],
)
def test_a_faulty_model_is_explained(tmp_path, name, error, cause):
    with pytest.raises(error, match=cause):
        run(tmp_path, FEATURES, own(name), engine="plain")
    assert (tmp_path / "run").exists() == (error is RunFailed)


def test_functions_from_a_notebook_and_their_weights_are_the_start(tmp_path):
    def sets():
        return [(FEATURES[f"x_{name}"], FEATURES[f"y_{name}"]) for name in ("train", "test")]

    def perfect(shape, classes):
        layer = torch.nn.Linear(shape[0], classes, bias=False)
        torch.nn.init.eye_(layer.weight)
        return layer

    result = fedsim.run(dataset=sets, model=perfect, lr=1e-9, rounds=1, workers=2, out=tmp_path, quiet=True)
    torch.testing.assert_close(torch.load(result.path / "model.pt"), {"weight": torch.eye(3, 5)})
    assert result.columns()["test_acc"][-1] == 100


def never_says_two(shape, classes):
    """Right on classes 0 and 1 of the blobs, wrong on class 2."""
    layer = torch.nn.Linear(shape[0], classes)
    layer.load_state_dict({"weight": torch.eye(3, 5), "bias": torch.tensor([0, 0, -99])})
    return layer


def test_validation_and_each_clients_mix_of_classes(tmp_path):
    result = run(
        tmp_path, FEATURES, never_says_two, partition="labels:1", clients=3, val_fraction=0.2, lr=1e-9
    )
    last = {key: column[-1] for key, column in result.columns().items()}
    assert last["samples"] == 2 * 2 * 48
    assert [last[key] for key in ("val_acc", "test_acc", "client_acc")] == pytest.approx(
        [200 / 3] * 3, abs=0.01
    )
    assert last["client_acc_worst"] == 0


def test_natural_clients_are_judged_on_their_own_test_samples(tmp_path):
    arrays = FEATURES | {"client_test": np.repeat([0, 1, 2], [2, 4, 24])}
    columns = run(tmp_path, arrays, never_says_two, lr=1e-9).columns()
    assert columns["client_acc"][-1] == pytest.approx((100 + 50 + 200 / 3) / 3, abs=0.01)
    assert columns["client_acc_worst"][-1] == pytest.approx(50)
