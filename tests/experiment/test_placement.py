"""Which devices the workers get, and which clients each hosts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsim.errors import BadInput
from fedsim.experiment.placement import Placement, Share, assign_workers, place
from fedsim.settings.groups import PlacementSettings


@pytest.mark.parametrize(
    ("gpus", "clients", "expected"),
    [
        (0, 4, Placement(["cpu"] * 4, "gloo", 2)),
        (0, 100, Placement(["cpu"] * 8, "gloo", 1)),
        (0, 1, Placement(["cpu"], "gloo", 8)),
        (1, 4, Placement(["cuda:0"], "nccl", 1)),
        (2, 4, Placement(["cuda:0", "cuda:1"], "nccl", 1)),
        (4, 4, Placement(["cuda:0", "cuda:1", "cuda:2", "cuda:3"], "nccl", 1)),
        (8, 4, Placement(["cuda:0", "cuda:1", "cuda:2", "cuda:3"], "nccl", 1)),
        (8, 100, Placement([f"cuda:{gpu}" for gpu in range(8)], "nccl", 1)),
    ],
)
def test_default_placement(gpus, clients, expected):
    assert place(PlacementSettings(), clients, list(range(gpus)), cores=8) == expected


def test_placement_follows_the_flags():
    shared = place(PlacementSettings(workers=3), 4, [0, 1], 8)
    assert (shared.devices, shared.backend) == (["cuda:0", "cuda:1", "cuda:0"], "gloo")
    assert place(PlacementSettings(backend="gloo"), 2, [0, 1], 8) == Placement(
        ["cuda:0", "cuda:1"], "gloo", 1
    )
    assert place(PlacementSettings(device="cpu"), 2, [0, 1], 8) == Placement(["cpu", "cpu"], "gloo", 4)
    for flags, gpus in [({"device": "cuda"}, []), ({"backend": "nccl"}, []), ({"backend": "nccl"}, [0])]:
        with pytest.raises(BadInput, match="--backend gloo"):
            place(PlacementSettings(workers=2, **flags), 4, gpus, 8)


@pytest.mark.parametrize("gpus", [1, 2, 4, 8])
@pytest.mark.parametrize("runs", [1, 2, 3, 8])
def test_runs_side_by_side_share_a_gpu_only_when_they_must(gpus, runs):
    taken = [Share(index, runs).of(list(range(gpus)), 16)[0] for index in range(runs)]
    assert all(taken) and np.bincount(np.concatenate(taken)).max() == -(-runs // gpus)


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=40), st.integers(1, 8))
def test_no_worker_has_a_whole_client_more_than_another(loads, workers):
    totals = np.bincount(assign_workers(np.array(loads), workers), loads, workers)
    assert len(totals) == workers and np.ptp(totals) <= max(loads)
    assert np.count_nonzero(totals) == min(workers, len(loads))
