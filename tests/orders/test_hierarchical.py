"""Hierarchical rounds in real workers, against a plain loop and their identities."""

import pytest
from decentralised import Lab, model_of
from reference import assert_same, bare
from running import assert_same_run

import fedsim
from fedsim.algorithms.fedavgm import FedAvgM
from fedsim.algorithms.fedprox import FedProx
from fedsim.algorithms.scaffold import Scaffold
from fedsim.errors import BadInput
from fedsim.orders import Hierarchical
from fedsim.settings.run import resolve

# 99 weights and BatchNorm's 6 statistics.
MODEL_BYTES = (99 + 6) * 8


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)


class GroupedProxWithMomentum(FedProx, FedAvgM):
    order = Hierarchical


class GroupedScaffold(Scaffold):
    order = Hierarchical


def test_groups_with_servers_of_their_own_and_a_sampled_cohort(lab):
    """Some rounds have nobody from a group, and the run ends between two merges."""
    flags = {
        "groups": 3,
        "group_rounds": 2,
        "cohort": 3,
        "local_epochs": 1,
        "mu": 0.4,
        "server_momentum": 0.6,
    }
    run = lab.run(GroupedProxWithMomentum, **flags, workers=2, engine="tuned")
    loops = lab.loops(GroupedProxWithMomentum, **flags)
    assert_same(model_of(run), loops.hierarchy([[0, 1], [2, 3], [4, 5]], 2, server_momentum=0.6))


def test_bytes_and_time_over_the_two_links(lab):
    links = {"network": "1Mbps,20ms", "group_network": "8Mbps,1ms"}
    run = lab.run("hierarchical", groups=2, group_rounds=2, **links)
    assert_same(model_of(run), lab.loops("hierarchical").hierarchy([[0, 1, 2], [3, 4, 5]], 2))
    last = run.metrics.iloc[-1]
    assert last.bytes_up == last.bytes_down == (5 * 6 + 2 * 2) * MODEL_BYTES
    in_group = 2 * (0.001 + MODEL_BYTES / 1e6)
    to_server = 2 * (0.02 + MODEL_BYTES / 125e3)
    assert last.sim_s == pytest.approx(5 * (3 * 0.01 + in_group) + 2 * to_server)


@pytest.mark.parametrize(
    ("algo", "central", "shape", "flags"),
    [
        ("hierarchical", "fedavg", {"groups": 4, "group_rounds": 1}, {"cohort": 4}),
        (GroupedScaffold, "scaffold", {"groups": 1, "group_rounds": 3}, {"cohort": 4}),
    ],
)
def test_with_one_group_or_one_round_between_merges_it_is_flat(lab, algo, central, shape, flags):
    flags = flags | {"server_lr": 1.0}
    assert_same(lab.model(algo, **shape, **flags), lab.loops(central, **flags).run())


def test_groups_of_one_are_fedavg_with_longer_rounds(lab):
    flags = {"momentum": 0.0, "server_lr": 1.0}
    found = lab.model("hierarchical", groups=6, group_rounds=2, rounds=4, **flags)
    assert_same(found, lab.loops("fedavg", tau=6, rounds=2, **flags).run())


def test_with_stages_it_is_the_same_on_any_placement_and_after_a_resume(lab):
    flags = {"groups": 2, "group_rounds": 3, "deterministic": True, "eval_every": 1, "model": bare}
    flags |= {"compress": "quantize:4", "aggregate": "clip:0.1", "faulty": 0.2}
    whole = lab.run(GroupedProxWithMomentum, **flags)
    half = lab.run(GroupedProxWithMomentum, **flags, rounds=2, workers=3)
    fedsim.run(resume=half.path, rounds=5, workers=2, algo=GroupedProxWithMomentum, model=bare, quiet=True)
    assert_same_run(half.path, whole.path)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"groups": 5}, "--groups 5 exceeds --clients 4"),
        ({"group_rounds": 0}, "--group-rounds must be at least 1"),
        ({"dp_clip": 1.0, "dp_noise": 0.0}, "one for each group"),
        ({"clients": 8, "aggregate": "trimmed:0.2"}, "trims none of a round's 4"),
    ],
    ids=str,
)
def test_what_is_not_sound_is_refused(flags, words):
    with pytest.raises(BadInput, match=words):
        resolve({"algo": "hierarchical"} | flags)
