"""The stages in real runs: on the tuned engine, over several workers, and through a resume."""

import shutil

import numpy as np
import pytest
import torch
from running import ROOT, assert_same_run, info, rows, small, weights
from torch import nn

import fedsim
from fedsim.errors import BadInput
from fedsim.runs import trace

BEACON = ROOT / "tests/helpers/beacon.py"
KNOWN = {"algo": f"{BEACON}:Beacon", "model": f"{BEACON}:zeros", "tau": 1}
KNOWN_WEIGHTS = 9 * 1000 + 1001 * 3


def run(folder, **changes):
    usual = {"algo": "fedavg", "engine": "auto", "schedule": "constant", "rounds": 4, "quiet": True}
    done = fedsim.run(**small(folder, **usual | changes))
    assert done.status == "done" and done.info["engine"] == "tuned"
    return done.path


def cohorts(folder):
    return [round.clients for round in trace.decode((folder / "rounds.csv").read_text())]


@pytest.mark.parametrize(
    ("algo", "split"),
    [("fednova", "quantity:1"), ("scaffold", "iid"), ("overlap", "iid"), ("sync", "iid")],
)
def test_stages_that_do_nothing_give_the_plain_mean(tmp_path, algo, split):
    idle = {"topk": {"compress": "topk:1"}, "trimmed": {"aggregate": "trimmed:0"}}
    common = {"algo": algo, "partition": split, "model": f"{BEACON}:normed"}
    plain = weights(run(tmp_path, **common))
    for name, stage in idle.items():
        torch.testing.assert_close(weights(run(tmp_path / name, **common, **stage)), plain, atol=1e-5, rtol=0)


@pytest.mark.parametrize("common", [{"algo": "fednova", "weighting": "uniform"}, {"algo": "sync", "tau": 1}])
def test_no_noise_and_a_huge_clip_give_the_plain_mean(tmp_path, common):
    private = run(tmp_path / "private", **common, dp_clip=1e9, dp_noise=0)
    torch.testing.assert_close(weights(private), weights(run(tmp_path, **common)), atol=1e-6, rtol=0)
    assert rows(private)[-1]["epsilon"] == "inf"


@pytest.mark.parametrize(
    "stages",
    [
        {"algo": "scaffold", "compress": "topk:0.2", "cohort": 3},
        {"algo": "overlap", "compress": "lowrank:1", "aggregate": "median", "faulty": 0.2, "fault": "noise"},
        {"algo": "postlocal", "switch_epoch": 0.9, "compress": "quantize:4", "aggregate": "geomedian"},
        {"algo": "fednova", "compress": "bf16", "aggregate": "krum", "client_dropout": 0.5},
        {"compress": "topk:0.2", "aggregate": "trimmed:0.2", "partition": "quantity:1"},
    ],
    ids=lambda stages: stages.get("algo", "fedavg"),
)
def test_a_resume_on_other_workers_changes_no_bit(tmp_path, stages):
    common = {"clients": 5, "model": f"{BEACON}:normed", "deterministic": True} | stages
    whole = run(tmp_path / "whole", **common, workers=1)
    halves = run(tmp_path, **common, workers=3, rounds=2)
    fedsim.run(resume=halves, rounds=4, workers=2, quiet=True)
    assert_same_run(halves, whole)


@pytest.mark.parametrize("rule", ["median", "trimmed:0.2", "krum", "geomedian"])
def test_workers_that_share_the_columns_agree_with_one(tmp_path, rule):
    common = {"aggregate": rule, "clients": 7, "partition": "quantity:1", "client_dropout": 0.4}
    one, three = (weights(run(tmp_path / str(count), **common, workers=count)) for count in (1, 3))
    torch.testing.assert_close(three, one, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("rule", "each_round"), [("mean", 3 * (4 - 10) / 5), ("median", 3), ("geomedian", 3)]
)
def test_one_client_in_five_flips_signs(tmp_path, rule, each_round):
    folder = run(tmp_path, **KNOWN, clients=5, rounds=2, faulty=0.2, fault_scale=10, aggregate=rule)
    np.testing.assert_allclose(weights(folder), 2 * each_round, rtol=1e-4)


def test_clients_with_flipped_labels_learn_them(tmp_path):
    # The three classes map to 2, 1, 0, so only the middle one stays right.
    folder = run(tmp_path, faulty=1, fault="labels", rounds=30, eval_every=30)
    assert float(rows(folder)[-1]["train_acc"]) > 75 and 25 < float(rows(folder)[-1]["test_acc"]) < 40


@pytest.mark.parametrize("stages", [{}, {"aggregate": "median", "compress": "topk:1"}])
def test_a_round_with_no_survivor_changes_nothing(tmp_path, stages):
    folder = run(tmp_path, **KNOWN, **stages, loudness=0.001, rounds=16, client_dropout=0.75)
    survivors = np.array([len(cohort) for cohort in cohorts(folder)])
    assert 0 < (survivors == 0).sum() < 16 and 5 <= survivors.sum() <= 28
    np.testing.assert_allclose(weights(folder), 0.003 * (survivors > 0).sum(), rtol=1e-5)
    assert [int(row["bytes_up"]) for row in rows(folder)] == list(survivors.cumsum() * 8 * KNOWN_WEIGHTS)


def test_the_clock_counts_the_encoded_bytes(tmp_path):
    last = rows(run(tmp_path, **KNOWN, compress="topk:0.01", network="8Mbps,0ms", topology="server"))[-1]
    up, down = 2 * (120 * 4 + 120 * 14 // 8), 4 * KNOWN_WEIGHTS
    assert (int(last["bytes_up"]), int(last["bytes_down"])) == (16 * up, 16 * down)
    assert float(last["sim_s"]) == pytest.approx(4 * (0.01 + (up + down) / 1e6))


def test_all_messages_are_clipped_together_and_divided_by_the_expected_cohort(tmp_path):
    sampling = {"clients": 20, "cohort": 10, "client_dropout": 0.5, "rounds": 60, "eval_every": 60}
    folder = run(tmp_path, **KNOWN, **sampling, dp_clip=0.5, dp_noise=0, dp_seed=0)
    sizes = np.array([len(cohort) for cohort in cohorts(folder)])
    # Poisson sampling at 1/4 has mean 5 and variance 3.75.
    assert abs(sizes.mean() - 5) < 0.8 and 2.2 < sizes.var() < 6
    np.testing.assert_allclose(weights(folder), sizes.sum() / 5 * 0.5 * 0.6 / KNOWN_WEIGHTS**0.5, rtol=1e-4)


def test_noise_has_its_spread_in_every_round_and_epsilon_is_the_accountants(tmp_path):
    accountant = pytest.importorskip("opacus.accountants").RDPAccountant()
    private = {"loudness": 0, "clients": 20, "cohort": 1, "dp_clip": 0.01, "dp_noise": 1.5, "dp_delta": 1e-4}
    folder = run(tmp_path, **KNOWN, **private, rounds=4, dp_seed=0)
    fedsim.run(resume=folder, rounds=9, workers=3, quiet=True)
    assert any(not len(cohort) for cohort in cohorts(folder))
    assert float(weights(folder).std()) == pytest.approx(1.5 * 0.01 * 9**0.5, rel=0.025)
    assert abs(float(weights(folder).mean())) < 0.002
    assert len(rows(folder)) == 9
    for row in rows(folder):
        accountant.step(noise_multiplier=1.5, sample_rate=0.05)
        assert float(row["epsilon"]) == pytest.approx(accountant.get_epsilon(1e-4), rel=1e-9)


def test_a_target_epsilon_is_spent_and_not_exceeded(tmp_path):
    accountant = pytest.importorskip("opacus.accountants").RDPAccountant()
    sampling = {"clients": 20, "cohort": 10, "client_dropout": 0.2}
    folder = run(tmp_path, **KNOWN, **sampling, loudness=0, dp_clip=1, dp_epsilon=3, dp_seed=0)
    noise = info(folder)["dp_noise"]
    accountant.history = [(noise, 0.4, 4)]
    assert 2.98 < float(rows(folder)[-1]["epsilon"]) <= 3
    assert float(rows(folder)[-1]["epsilon"]) == pytest.approx(accountant.get_epsilon(1e-5), rel=1e-9)
    assert float(weights(folder).std()) == pytest.approx(noise / 8 * 4**0.5, rel=0.025)


def test_batchnorm_statistics_are_refused_under_privacy(tmp_path):
    with pytest.raises(BadInput, match="BatchNorm"):
        run(tmp_path, model=f"{BEACON}:normed", dp_clip=1, dp_noise=0)
    assert not (tmp_path / "run").exists()


PRIVATE = {"clients": 20, "cohort": 8, "dp_clip": 0.1, "dp_noise": 1.0, "workers": 1}


def test_noise_and_cohorts_are_secret_unless_they_are_seeded(tmp_path):
    pytest.importorskip("opacus")
    first, second = (run(tmp_path / name, **PRIVATE) for name in "ab")
    assert not torch.equal(weights(first), weights(second))
    assert (first / "rounds.csv").read_text() != (second / "rounds.csv").read_text()
    secret = torch.load(first / "checkpoint.pt")["secret"].encode()
    holders = [path.name for path in first.iterdir() if secret in path.read_bytes()]
    assert all(name.startswith("checkpoint") for name in holders)
    assert_same_run(*(run(tmp_path / name, **PRIVATE, dp_seed=1) for name in "cd"))


def test_a_secret_run_resumes_exactly_on_any_workers(tmp_path):
    pytest.importorskip("opacus")
    folder = run(tmp_path, **PRIVATE, rounds=2, deterministic=True)
    copy = shutil.copytree(folder, tmp_path / "copy")
    fedsim.run(resume=folder, rounds=4, quiet=True)
    fedsim.run(resume=copy, rounds=4, workers=2, quiet=True)
    assert_same_run(copy, folder)


def test_no_saved_model_holds_the_statistics_of_private_data(tmp_path):
    class Frozen(nn.Sequential):
        def __init__(self, shape, classes):
            super().__init__(nn.BatchNorm1d(shape[0], affine=False), nn.Linear(shape[0], classes))

        def train(self, mode=True):
            return super().train(False)

    folder = run(tmp_path, model=Frozen, dp_clip=1, dp_noise=0, swa_start=0, workers=1)
    for name in ("model.pt", "model_swa.pt"):
        assert not torch.load(folder / name)["0.running_mean"].any()
