"""How much the host does in a round, counted in the stand-in's log."""

import statistics
from collections import Counter
from itertools import pairwise

import pytest
from standin.control import LAUNCHES

import fedsim

pytestmark = pytest.mark.gpu

_WARM_UP_ROUNDS = 3
_CALLS_OF_A_MEETING = 4


def rounds_of(log):
    """The launches and waits from each upload of a wave's table to the next."""
    calls = [(kind, detail) for kind, detail in log.lines if kind in {*LAUNCHES, "wait"}]
    uploads = Counter(call for call in calls if call[1].startswith("to-device") and int(call[1][10:]) > 1000)
    table = uploads.most_common(1)[0][0]
    starts = [place for place, call in enumerate(calls) if call == table]
    return [calls[start:end] for start, end in pairwise(starts)][_WARM_UP_ROUNDS:]


@pytest.mark.parametrize("algo", ["localsgd", "overlap"])
def test_an_ordinary_round_of_the_default_run_is_at_most_15_launches(tmp_path, gpus, algo):
    gpus.set(gpus=1)
    few = {"dataset": "synthetic", "train_samples": 400, "test_samples": 20, "batch_size": 2}
    run = fedsim.run(algo=algo, **few, rounds=8, eval_every=8, wave=4, out=tmp_path / "run")
    log = gpus.log_of(run.info["workers"][0])
    counts = []
    for calls in rounds_of(log):
        # Workers meet five times a second, so on a slow machine that is after every round.
        meetings = sum(kind == "wait" for kind, _ in calls)
        assert meetings <= 1
        counts.append(len(calls) - _CALLS_OF_A_MEETING * meetings)
    assert 8 < statistics.median(counts) <= 15
    assert log.count("nccl", "communicator") == 0
