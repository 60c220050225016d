"""Each algorithm, run by real worker processes, against the independent float64 reference."""

import copy

import numpy as np
import pytest
import torch
from decentralised import DECENTRALISED
from event_loop import ASYNCHRONOUS
from objective_reference import OBJECTIVES
from reference import BASE, FLAGS, OVERLAPPED, UNEQUAL, Reference, assert_same, bare, normed, write_data
from test_personalised import FLAGS as PERSONALISED
from test_server_rules import FLAGS as SERVER_RULES

import fedsim
from fedsim.settings import algorithms


@pytest.fixture
def both(tmp_path):
    """Run fedsim and the reference, and compare their final models."""
    data = write_data(tmp_path / "data.npz", UNEQUAL)

    def run(algo, **flags):
        given = (
            BASE | {"algo": algo, "dataset": data, "model": normed, "engine": "tuned"} | FLAGS[algo] | flags
        )
        reference, run = Reference(given, tmp_path), fedsim.run(**given, out=tmp_path / "run")
        assert_same(torch.load(run.path / "model.pt"), reference.run())
        return run, reference

    return run


def test_every_built_in_has_a_reference():
    elsewhere = [*ASYNCHRONOUS, *DECENTRALISED, *OBJECTIVES, *PERSONALISED, *SERVER_RULES, "central"]
    assert sorted([*FLAGS, *elsewhere]) == sorted(algorithms.shipped())


@pytest.mark.parametrize("algo", FLAGS)
def test_rounds_of_steps(both, algo):
    run, reference = both(algo, tau=3)
    losses, counts = np.array(reference.losses).T
    last = run.metrics.iloc[-1]
    assert last.samples == counts.sum()
    assert last.train_loss == pytest.approx(losses @ counts / counts.sum(), abs=1e-6)


@pytest.mark.parametrize("algo", FLAGS)
def test_unequal_passes_of_a_clipped_cohort(both, algo):
    cohort = None if algo in OVERLAPPED else 2
    both(algo, local_epochs=2, cohort=cohort, clip_grad=0.8, nesterov=False, schedule="2.2 0.3")


@pytest.mark.parametrize(
    ("algo", "flags"),
    [
        ("sync", {"optimizer": "adamw", "weighting": "samples", "workers": 4}),
        ("postlocal", {"optimizer": "adamw", "momentum": 0.8, "cohort": 3}),
        ("localsgd", {"weighting": "samples", "keep_momentum": False, "workers": 1}),
        ("overlap", {"weighting": "samples", "optimizer": "adamw", "workers": 4}),
        ("overlap", {"gmf": 0.0, "momentum": 0.0, "engine": "plain", "workers": 1}),
        ("easgd", {"alpha": 0.3, "wave": 1}),
        ("cocod", {"weighting": "samples", "workers": 3}),
        ("fedavg", {"weighting": "uniform", "keep_momentum": True, "cohort": 1}),
        ("fedprox", {"optimizer": "adamw", "cohort": 3, "workers": 4}),
        ("scaffold", {"weighting": "samples", "cohort": 2}),
        ("feddyn", {"weighting": "samples", "cohort": 2}),
        ("fedavg", {"client_dropout": 0.2, "schedule": "constant", "rounds": 3}),
    ],
    ids=str,
)
def test_other_optimizers_weights_and_placements(both, algo, flags):
    both(algo, tau=3, **flags)


@pytest.mark.parametrize("algo", ["fednova", "scaffold", "sync"])
def test_short_batches_are_filled_without_effect(both, algo):
    """Without BatchNorm, clients whose batches differ in size share one step."""
    both(algo, local_epochs=1, model=bare, workers=1)


@pytest.mark.parametrize(
    ("algo", "clip"), [("fedavg", None), ("fedavg", 0.5), ("fedprox", None), ("sync", None), ("fedbn", None)]
)
def test_plain_descent_whose_dense_layers_may_step_early(both, algo, clip):
    both(algo, local_epochs=1, momentum=0.0, weight_decay=0.0, clip_grad=clip, workers=1)


def test_fedbn_saves_each_clients_own_layers(both):
    run, reference = both("fedbn", local_epochs=1)
    personal = torch.load(run.path / "model_personal.pt")
    for client, model in enumerate(reference.models):
        assert_same(personal[str(client)], model[1].state_dict(prefix="1."))


def test_logged_figures_are_the_global_models_and_change_nothing(both):
    run, reference = both("overlap", tau=2, eval_every=1)
    data, model = np.load(reference.s.dataset), normed().eval()
    x, y = torch.tensor(data["x_test"]).double(), torch.tensor(data["y_test"])
    for row, state in zip(run.metrics[1:].itertuples(), reference.history, strict=True):
        model.load_state_dict(state)
        assert row.test_loss == pytest.approx(torch.nn.functional.cross_entropy(model(x), y).item(), abs=1e-5)
        assert row.test_acc == pytest.approx(100 * (model(x).argmax(1) == y).double().mean().item(), abs=1e-3)


@pytest.mark.parametrize("algo", ["fedavg", "overlap"])
def test_swa_is_the_mean_model_with_recomputed_statistics(both, algo):
    run, reference = both(algo, local_epochs=1, swa_start=3)
    model, average = normed(), torch.optim.swa_utils.AveragedModel(normed())
    for state in reference.history[2:]:  # the models after 3, 4 and 5 epochs
        model.load_state_dict(state)
        average.update_parameters(model)
    torch.optim.swa_utils.update_bn([reference.inputs], average)
    expected, found = copy.deepcopy(average.module.state_dict()), torch.load(run.path / "model_swa.pt")
    del expected["1.num_batches_tracked"], found["1.num_batches_tracked"]
    assert_same(found, expected)
    data = np.load(reference.s.dataset)
    right = average.eval()(torch.tensor(data["x_test"]).double()).argmax(1).numpy() == data["y_test"]
    assert run.metrics.swa_acc.iloc[-1] == pytest.approx(100 * right.mean(), abs=1e-3)


WEIGHTS, NORM_WEIGHTS, STATISTICS = 8 * (54 + 6 + 39), 8 * 6, 8 * 6


@pytest.mark.parametrize(
    ("algo", "up", "down"),
    [
        *((algo, WEIGHTS + STATISTICS, WEIGHTS + STATISTICS) for algo in ("fedavg", "feddyn", "fedadam")),
        ("scaffold", 2 * WEIGHTS + STATISTICS, 2 * WEIGHTS + STATISTICS),
        ("fednova", WEIGHTS + 8 + STATISTICS, WEIGHTS + STATISTICS),
        ("fedbn", WEIGHTS - NORM_WEIGHTS, WEIGHTS - NORM_WEIGHTS),
        ("overlap", WEIGHTS, WEIGHTS),
        ("sync", 3 * (WEIGHTS + STATISTICS), 3 * (WEIGHTS + STATISTICS)),
    ],
)
def test_bytes_of_one_client_in_one_round(both, algo, up, down):
    cohort = 4 if algo in OVERLAPPED else 3
    last = both(algo, tau=3, rounds=2, cohort=cohort, topology="server", workers=1)[0].metrics.iloc[-1]
    assert (last.bytes_up, last.bytes_down) == (2 * cohort * up, 2 * cohort * down)
