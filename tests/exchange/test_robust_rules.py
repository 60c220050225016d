"""Multi-Krum, Bulyan, centered clipping and the colluding faults, against rules written out plainly."""

import numpy as np
import pytest
import torch
from reference import BASE, FLAGS, Reference, assert_same, normed, write_data

import fedsim
from fedsim.errors import BadInput
from fedsim.exchange import faults, robust
from fedsim.settings.run import resolve
from fedsim.settings.stages import StageSettings

SIZES = (9, 12, 8, 15, 10, 8, 11)


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def combine(spec, rows):
    return robust.combine(spec, list(rows), np.full(len(rows), 1 / len(rows)), lambda tensor: tensor)


def clip(rows, center, radius):
    return robust.centered_clip(list(rows), center, radius, not radius, lambda tensor: tensor)


def krum_order(rows, faulty):
    neighbours = max(1, len(rows) - faulty - 2)
    scores = [sum(sorted(float((a - b).square().sum()) for b in rows)[1 : neighbours + 1]) for a in rows]
    return np.argsort(scores, kind="stable")


def plain_multikrum(rows, faulty):
    return rows[krum_order(rows, faulty)[: len(rows) - faulty]].mean(0)


def plain_bulyan(rows, faulty):
    left = list(rows)
    winners = np.array([left.pop(krum_order(left, faulty)[0]) for _ in range(len(rows) - 2 * faulty)])
    nearest = np.abs(winners - np.median(winners, 0)).argsort(0)[: len(rows) - 4 * faulty]
    return torch.tensor(np.take_along_axis(winners, nearest, 0).mean(0))


def plain_clip(rows, center, radius):
    return center + sum((row - center) * min(1, radius / (row - center).norm()) for row in rows) / len(rows)


@pytest.mark.parametrize(("count", "faulty"), [(7, 1), (11, 2), (12, 2), (20, 3)])
def test_multikrum_and_bulyan(count, faulty):
    rows = normal(count, 50, seed=count)
    rows[:faulty] *= 30
    fraction = faulty / count
    torch.testing.assert_close(combine(f"multikrum:{fraction}", rows), plain_multikrum(rows, faulty))
    torch.testing.assert_close(combine(f"bulyan:{fraction}", rows), plain_bulyan(rows, faulty))


def test_rules_that_assume_no_fault_give_the_mean():
    rows = normal(6, 9)
    for found in (combine("multikrum:0", rows), combine("bulyan:0", rows), clip(rows, normal(9), 1e9)):
        torch.testing.assert_close(found, rows.mean(0))


def test_multikrum_that_keeps_one_message_is_krum():
    rows = normal(5, 9)
    torch.testing.assert_close(combine("multikrum:0.8", rows), combine("krum:0.8", rows))


@pytest.mark.parametrize("size", [0.1, 10, 1e30])
def test_one_message_moves_centered_clipping_by_at_most_two_radii_over_n(size):
    rows = normal(8, 20).float()
    center = normal(20, seed=1).float()
    before = clip(rows, center, 2.0)
    torch.testing.assert_close(before, plain_clip(rows, center, 2.0))
    rows[0] = size * normal(20, seed=2)
    assert (clip(rows, center, 2.0) - before).norm() <= 2 * 2.0 / 8 + 1e-6


@pytest.mark.parametrize(("faulty", "z"), [(5, 0.2533), (11, 1.0676)])
def test_the_z_of_alie(faulty, z):
    assert StageSettings(faulty=faulty / 25, fault="alie").scale_of_fault(25) == pytest.approx(z, abs=1e-4)


def test_under_ipm_the_mean_is_a_multiple_of_the_honest_one():
    rows = normal(10, 6)
    honest = rows[3:].mean(0)
    faults.collude_(list(rows), np.arange(10) < 3, "ipm", 2.0)
    torch.testing.assert_close(rows.mean(0), (10 - 3 - 2.0 * 3) / 10 * honest)


class Attacked(Reference):
    """FedAvg in which the weights' changes, and the statistics', pass a fault and then a rule."""

    center = 0

    def local_round(self, number, cohort):
        for i in cohort:
            self.train(number, i)
        changes = torch.stack([self.vector(self.models[i]) - self.z for i in cohort])
        self.center = self.rule(self.fault(changes), self.center)
        self.z = self.z + self.center
        self.put(self.server, self.z)
        norm = self.server[1]
        start = torch.cat([norm.running_mean, norm.running_var])
        layers = [self.models[i][1] for i in cohort]
        changes = torch.stack(
            [torch.cat([layer.running_mean, layer.running_var]) - start for layer in layers]
        )
        moved = start + self.rule(self.fault(changes), None)
        norm.running_mean, norm.running_var = moved.chunk(2)
        norm.num_batches_tracked += self.s.tau

    def fault(self, rows):
        faulty = faults.faulty_clients(self.experiment.settings.stages, self.n, self.s.seed)
        honest = rows[~faulty]
        scale = self.s.fault_scale
        rows[faulty] = {
            "signs": -scale * rows[faulty],
            "ipm": -scale * honest.mean(0),
            "alie": honest.mean(0) + scale * honest.std(0),
        }[self.s.fault]
        return rows

    def rule(self, rows, center):
        match self.s.aggregate:
            case "mean":
                return self.mean(dict(enumerate(rows)))
            case "median":
                return rows.median(0).values
            case "multikrum":
                return plain_multikrum(rows, 1)
            case "bulyan":
                return plain_bulyan(rows, 1)
            case "clip:0.05" if center is not None:
                return plain_clip(rows, center, 0.05)
            case "clip:0.05":
                return plain_clip(rows, 0, max(0.05, rows.norm(dim=1).median()))
        return rows.amax(0)


@pytest.fixture
def given(tmp_path):
    own = {"algo": "fedavg", "dataset": write_data(tmp_path / "data.npz", SIZES), "model": normed, "tau": 2}
    return BASE | FLAGS["fedavg"] | own | {"server_lr": 1.0, "rounds": 3, "faulty": 0.15}


@pytest.mark.parametrize(
    ("rule", "fault", "scale", "workers"),
    [
        ("mean", "signs", 2, 1),
        ("mean", "ipm", 2, 2),
        ("median", "signs", 50, 2),
        ("multikrum", "ipm", 0.5, 1),
        ("bulyan", "alie", 1.5, 3),
        ("clip:0.05", "alie", 1.0, 2),
        ("largest.py", "alie", 3, 2),
    ],
)
def test_faults_and_rules_reach_weights_and_statistics(
    given, in_scratch, tmp_path, rule, fault, scale, workers
):
    (tmp_path / "largest.py").write_text("def aggregate(messages, weights):\n    return messages.amax(0)\n")
    given |= {"aggregate": rule, "fault": fault, "fault_scale": scale, "workers": workers}
    run = fedsim.run(**given, out=tmp_path / "run")
    assert_same(torch.load(run.path / "model.pt"), Attacked(given, tmp_path).run())


def test_the_center_of_clipping_survives_a_resume(given, tmp_path):
    given |= {"aggregate": "clip", "algo": "overlap", "deterministic": True, "rounds": 4}
    del given["server_lr"]
    whole = fedsim.run(**given | {"workers": 1}, out=tmp_path / "whole")
    half = fedsim.run(**given | {"rounds": 2}, out=tmp_path / "half")
    fedsim.run(resume=half.path, rounds=4, workers=1, quiet=True)
    assert torch.load(half.path / "checkpoint.pt")["stages"]["round/center"].any()
    assert_same(torch.load(half.path / "model.pt"), torch.load(whole.path / "model.pt"), tolerance=0)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"aggregate": "bulyan", "clients": 10}, "takes 11 in a round, not 10"),
        ({"aggregate": "multikrum"}, "none of a round's 4 clients"),
        ({"aggregate": "clip:0"}, "radius above 0"),
        ({"aggregate": "missing.py"}, "no such file"),
        ({"fault": "alie", "faulty": 0.2, "clients": 10}, "--fault-scale 1.5"),
        ({"fault": "ipm", "faulty": 0.25, "dp_clip": 1, "dp_noise": 0}, "privacy bound"),
    ],
)
def test_what_would_do_nothing_or_leak_is_refused(flags, reason):
    with pytest.raises(BadInput, match=reason):
        resolve({"algo": "fedavg"} | flags)
