"""The built-in metrics against scikit-learn and torchmetrics, and the exact sums of training scores."""

import math
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedsim import tasks
from fedsim.evaluation.samples import SampleTable
from fedsim.runs.history import SCORE_UNIT, History
from fedsim.worker.metrics import TrainMetrics

CPU = torch.device("cpu")
ALONE = SimpleNamespace(rank=0, size=1, sum_on_host=lambda table: table)


def figures(task, output, y, outputs, **data):
    """As two workers would find them, in batches of unequal size."""
    task.attach(SimpleNamespace(**{"outputs": outputs, "label_values": range(outputs)} | data), CPU)
    batches = np.array_split(np.random.default_rng(0).permutation(len(y)), 5)
    tables = [SampleTable(task, len(y)), SampleTable(task, len(y))]
    for number, samples in enumerate(batches):
        tables[number % 2].add(samples, output[samples], {"y": y[samples]})
    return tables[0].scored([table.on_host() for table in tables], len(y)).figures()


def tied(*shape):
    """Scores of which many are equal."""
    torch.manual_seed(0)
    return torch.randn(shape).round()


@pytest.mark.parametrize("classes", [2, 3, 10])
def test_classification(classes):
    sk = pytest.importorskip("sklearn.metrics")
    output = tied(300, classes)
    y = (output + 2 * torch.randn(300, classes) + torch.linspace(2, 0, classes)).argmax(1)
    predicted = output.argmax(1)
    chances = output.double().softmax(1)
    is_binary = classes == 2
    expected = {
        "loss": sk.log_loss(y, chances),
        "acc": 100 * sk.accuracy_score(y, predicted),
        "balanced_acc": 100 * sk.balanced_accuracy_score(y, predicted),
        "f1": sk.f1_score(y, predicted, average="binary" if is_binary else "macro"),
        "auc": sk.roc_auc_score(y, chances[:, 1] if is_binary else chances, multi_class="ovr"),
    }
    assert figures(tasks.Classification(), output, y, classes) == pytest.approx(expected)


def test_predicting_no_positives_shows_in_all_but_the_accuracy():
    found = figures(tasks.Classification(), torch.tensor([[3.0, 0]] * 100), (torch.arange(100) < 5).long(), 2)
    assert [found[name] for name in ("acc", "balanced_acc", "f1", "auc")] == [95, 50, 0, 0.5]


@pytest.mark.parametrize(
    ("names", "first", "positive"),
    [("sick well", 5, 0), ("healthy sick", 95, 1), ("cat dog", 45, 1), ("No Yes", 5, 1)],
)
def test_f1_is_that_of_a_rare_class_wherever_its_name_sorts(names, first, positive):
    sk = pytest.importorskip("sklearn.metrics")
    output = tied(100, 2)
    y = (torch.arange(100) >= first).long()
    data = {"label_values": None, "class_names": names.split(), "class_sizes": np.bincount(y)}
    found = figures(tasks.Classification(), output, y, 2, **data)
    assert found["f1"] == pytest.approx(sk.f1_score(y, output.argmax(1), pos_label=positive))
    assert found["auc"] == pytest.approx(sk.roc_auc_score(y, output[:, 1] - output[:, 0]), abs=0.02)


def test_auc_is_undefined_on_one_class_and_left_out_for_many():
    zeros = torch.zeros(10, dtype=torch.int64)
    assert figures(tasks.Classification(), tied(10, 2), zeros, 2)["auc"] is None
    assert "auc" not in figures(tasks.Classification(), tied(10, 100), zeros, 100)


def test_multilabel():
    sk = pytest.importorskip("sklearn.metrics")
    output = tied(200, 4)
    y = (output + torch.randn(200, 4) > torch.arange(4) / 2).float()
    expected = {
        "loss": sk.log_loss(y.flatten(), output.double().sigmoid().flatten()),
        "acc": 100 * (1 - sk.hamming_loss(y, output > 0)),
        "f1": sk.f1_score(y, output > 0, average="macro"),
        "micro_f1": sk.f1_score(y, output > 0, average="micro"),
        "auc": sk.roc_auc_score(y, output),
        "map": sk.average_precision_score(y, output),
    }
    assert figures(tasks.Multilabel(), output, y, 4) == pytest.approx(expected)


def test_regression_is_in_the_units_of_the_data():
    sk = pytest.importorskip("sklearn.metrics")
    output = tied(50, 2)
    y = output + torch.randn(50, 2)
    true, predicted = (values.double().numpy() * [1e5, 3] + [7e5, 1] for values in (y, output))
    expected = {
        "loss": sk.mean_squared_error(y, output),
        "rmse": sk.root_mean_squared_error(true, predicted),
        "mae": sk.mean_absolute_error(true, predicted),
        "r2": sk.r2_score(true, predicted),
    }
    assert figures(tasks.Regression(), output, y, 2, target_std=(1e5, 3)) == pytest.approx(expected)


def test_language_and_segmentation_count_only_what_has_a_target():
    metrics = pytest.importorskip("torchmetrics.functional")
    output = tied(20, 6, 5)
    y = (output + torch.randn(20, 6, 5)).argmax(2).where(torch.rand(20, 6) < 0.6, -100)
    y[3] = -100
    options = {"task": "multiclass", "num_classes": 5, "ignore_index": -100}
    perplexity = metrics.text.perplexity(output, y, ignore_index=-100).item()
    shared = {"loss": math.log(perplexity), "acc": 100 * metrics.accuracy(output.mT, y, **options).item()}
    assert figures(tasks.Language(), output, y, 5) == pytest.approx(shared | {"perplexity": perplexity})

    images, masks = output.mT.unflatten(2, (2, 3)), y.unflatten(1, (2, 3))
    miou = metrics.jaccard_index(images, masks, **options).item()
    assert figures(tasks.Segmentation(), images, masks, 5) == pytest.approx(shared | {"miou": miou})


def totals_of(names, waves):
    metrics = TrainMetrics(names, CPU, 0)
    for wave in waves:
        metrics.add(torch.tensor(wave, dtype=torch.float64))
    metrics.end_round()
    return metrics.collect(ALONE)


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1, max_size=6))
def test_losses_of_any_size_add_up_exactly(losses):
    totals, failed = totals_of(("loss",), [[[loss]] for loss in losses])
    assert failed is None
    assert Fraction(totals["loss"], SCORE_UNIT) == sum(map(Fraction, losses))


def test_only_a_loss_that_is_not_finite_ends_a_run():
    names = ("loss", "loss/items", "dice")
    totals, failed = totals_of(names, [[[3e30, 2, math.nan], [3e30, 1, 1]]])
    history = History(samples=7)
    history.add_scores(totals)
    assert (history.mean_scores(), failed) == ({"loss": pytest.approx(2e30), "dice": None}, None)
    assert totals_of(names, [[[math.inf, 1, 1]]])[1] == 1
