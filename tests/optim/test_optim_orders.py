"""Gossip and streaming in a user's own loop. test_check.py compares them with the simulator."""

import copy
import time
from contextlib import closing
from functools import partial

import pytest
import torch
from reference import assert_same, normed
from torch import nn

from fedsim import optim
from fedsim.algorithms.dpsgd import DPSGD
from fedsim.algorithms.streaming import StreamingDiLoCo
from fedsim.algorithms.tracking import Tracking
from fedsim.check.ranks import Ranks
from fedsim.errors import BadInput


@pytest.fixture(scope="module")
def ranks():
    with closing(Ranks(2)) as ranks:
        yield ranks


def start(algorithm, tau, **options):
    model = normed()
    return model, optim.wrap(model, torch.optim.SGD(model.parameters(), 0.1, 0.9), algorithm, tau, **options)


def train(model, optimizer, rank, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(1000 * rank + step)
        x = torch.randn(6, 2, 4, 4, generator=generator, dtype=torch.float64) + rank
        nn.functional.cross_entropy(model(x), torch.randint(3, (6,), generator=generator)).backward()
        optimizer.step()
        optimizer.zero_grad()
        optimizer.average()


def global_state(model, optimizer):
    with optimizer.global_model():
        return copy.deepcopy(model.state_dict())


def test_a_rank_steps_on_while_its_fragment_waits_for_the_other(ranks, tmp_path):
    """Rank 1 does not begin until rank 0 is past both turns. A blocking exchange would never let it."""
    passed = tmp_path / "passed"

    def play(rank):
        model, optimizer = start(StreamingDiLoCo(fragments=2, delay=3), tau=4)
        deadline = time.monotonic() + 60
        while rank == 1 and not passed.exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        train(model, optimizer, rank, range(4))
        passed.touch()
        train(model, optimizer, rank, range(4, 8))
        return global_state(model, optimizer)

    assert_same(*ranks.call(play), 0)


@pytest.mark.parametrize(
    "algorithm", [StreamingDiLoCo(fragments=3, delay=2), Tracking()], ids=["stream", "track"]
)
def test_a_checkpoint_at_any_step_goes_on_bit_for_bit(ranks, algorithm):
    def play(rank):
        ends = []
        for stop in (8, 3, 4, 5):
            model, optimizer = start(algorithm, tau=3)
            train(model, optimizer, rank, range(stop))
            saved = optimizer.state_dict()
            model, optimizer = start(algorithm, tau=3)
            optimizer.load_state_dict(saved)
            train(model, optimizer, rank, range(stop, 8))
            ends.append(global_state(model, optimizer))
        return ends

    first, *others = [end for ends in ranks.call(play) for end in ends]
    for other in others:
        assert_same(other, first, 0)


@pytest.mark.parametrize(
    "algorithm", [StreamingDiLoCo(fragments=3, delay=0, mix=0.0), DPSGD()], ids=["stream", "gossip"]
)
def test_a_round_that_ends_early_still_exchanges_everything(ranks, algorithm):
    def play(rank):
        model, optimizer = start(algorithm, tau=30)
        train(model, optimizer, rank, range(2 + rank))
        optimizer.average(now=True)
        return {name: weight.detach() for name, weight in model.named_parameters()}

    one, other = ranks.call(play)
    assert_same(one, other, 1e-12)
    assert not torch.equal(one["0.weight"], normed()[0].weight)


def refusal(rank, algorithm, tau, **options):
    with pytest.raises(BadInput) as error:
        start(algorithm, tau, **{key: values[rank] for key, values in options.items()})
    return str(error.value)


@pytest.mark.parametrize(
    ("algorithm", "tau", "options", "words"),
    [
        ("dpsgd", 1, {"samples": (10, 30)}, "plain mean of the ranks"),
        ("streaming", 1, {}, "need a step each"),
        ("streaming", 4, {"keep_momentum": (False, False)}, "leave out keep_momentum"),
        ("hierarchical", 4, {}, "run it with `fedsim run`"),
    ],
)
def test_refusals_reach_every_rank(ranks, algorithm, tau, options, words):
    for message in ranks.call(partial(refusal, algorithm=algorithm, tau=tau, **options)):
        assert words in message
