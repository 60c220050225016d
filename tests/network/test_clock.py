import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsim.errors import BadInput
from fedsim.network.clock import Clock, Round
from fedsim.network.settings import NetworkSettings
from fedsim.runs import trace

MB = 1_000_000
LINK = "8Mbps,50ms"  # a megabyte a second


def clock_for(clients=4, seed=0, **values):
    return Clock(NetworkSettings(**{"network": LINK, "step_time": 0.1} | values), clients, seed)


def play(clock, rounds, steps=(5, 5, 5, 5), up=MB, down=MB, mode="blocking", summable=True, timeline=None):
    for number in range(1, rounds + 1):
        clock.advance(
            Round(number, np.arange(len(steps)), np.array(steps), up, down, mode, summable), timeline
        )
    return clock


@pytest.mark.parametrize(
    ("topology", "summable", "transfer"),
    [
        ("ring", True, 2 * 3 * (0.05 + 1 / 4)),
        ("ring", False, 3 * (0.05 + 1)),
        ("server", True, 2 * (0.05 + 1)),
        ("server", False, 2 * (0.05 + 1)),
    ],
)
def test_a_blocking_round_costs_the_slowest_client_plus_the_transfer(topology, summable, transfer):
    clock = play(clock_for(topology=topology), 7, steps=(1, 9, 2, 3), summable=summable)
    assert clock.seconds == pytest.approx(7 * (0.9 + transfer))
    assert (clock.bytes_up, clock.bytes_down) == (7 * 4 * MB, 7 * 4 * MB)


@pytest.mark.parametrize("steps", [1, 18, 40])
def test_overlap_hides_the_transfer_behind_the_next_steps(steps):
    clock = play(clock_for(), 10, steps=[steps] * 4, mode="overlapped")
    assert clock.seconds == pytest.approx(0.1 * steps + 9 * max(0.1 * steps, 1.8))


def test_an_overlapped_client_that_is_early_starts_its_next_round():
    clock = clock_for(2, topology="server")
    for number, steps in enumerate([(1, 20), (20, 1)], start=1):
        clock.advance(Round(number, np.arange(2), np.array(steps), 0, 0, "overlapped"))
    assert clock.seconds == pytest.approx(2.1)


def test_lockstep_exchanges_after_every_step():
    clock = play(clock_for(), 3, steps=(5, 2, 5, 1), up=MB, down=3 * MB, mode="lockstep")
    assert clock.seconds == pytest.approx(15 * (0.1 + 3 * (0.1 + 1)))
    assert (clock.bytes_up, clock.bytes_down) == (15 * 4 * MB, 15 * 12 * MB)


def test_a_lone_client_on_a_ring_and_an_empty_round_transfer_nothing():
    assert play(clock_for(), 2, steps=[3]).seconds == pytest.approx(0.6)
    clock = play(clock_for(), 2, steps=[])
    assert (clock.seconds, clock.bytes_up) == (0, 0)


def test_exponential_steps_in_lockstep_wait_for_a_harmonic_number():
    clock = play(
        clock_for(network="1Gbps,0ms", jitter=1.0), 20, steps=[500] * 4, up=0, down=0, mode="lockstep"
    )
    assert clock.seconds / 10_000 == pytest.approx(0.1 * (1 + 1 / 2 + 1 / 3 + 1 / 4), rel=0.02)


@pytest.mark.parametrize("steps", [1, 16])
def test_jitter_keeps_the_mean_and_averages_out_over_a_round(steps):
    timeline = []
    play(clock_for(10_000, jitter=0.4), 1, steps=[steps] * 10_000, timeline=timeline)
    assert timeline[0].finish.mean() == pytest.approx(0.1 * steps, rel=0.02)
    assert timeline[0].finish.std() == pytest.approx(0.04 * steps**0.5, rel=0.03)


def test_speeds_are_lognormal_fixed_for_a_client_and_seeded():
    def times(seed):
        timeline = []
        play(clock_for(10_000, seed, speed_spread=0.5), 2, steps=[1] * 10_000, timeline=timeline)
        return [one.finish - one.start for one in timeline]

    first, second = times(0)
    assert np.allclose(first, second) and np.array_equal(first, times(0)[0])
    assert not np.allclose(first, times(1)[0])
    assert np.median(first) == pytest.approx(0.1, rel=0.03)
    assert np.log(first).std() == pytest.approx(0.5, rel=0.03)


ROUNDS = st.lists(
    st.tuples(
        st.dictionaries(st.integers(0, 5), st.integers(1, 4)),
        st.sampled_from(["blocking", "overlapped", "lockstep"]),
        st.booleans(),
    ),
    max_size=6,
)


@settings(max_examples=60)
@given(ROUNDS)
def test_saved_state_and_the_trace_each_reproduce_the_clock_exactly(plans):
    def fresh():
        return clock_for(6, jitter=0.5, speed_spread=0.5)

    rounds = [
        Round(number, np.array([*work], int), np.array([*work.values()], int), 1000, 2000, mode, summable)
        for number, (work, mode, summable) in enumerate(plans, start=1)
    ]
    straight, resumed, replayed = fresh(), fresh(), fresh()
    decoded = trace.decode(trace.HEADER + "".join(map(trace.encode, rounds)))
    for round, again in zip(rounds, decoded, strict=True):
        before, state, resumed = straight.seconds, json.dumps(resumed.state_dict()), fresh()
        resumed.load_state_dict(json.loads(state))
        straight.advance(round)
        resumed.advance(round)
        replayed.advance(again)
        assert straight.state_dict() == resumed.state_dict() == replayed.state_dict()
        assert straight.seconds >= before


@pytest.mark.parametrize("mode", ["blocking", "overlapped"])
def test_the_state_of_many_clients_is_small(mode):
    clock = play(clock_for(10_000), 3, steps=[2] * 10_000, mode=mode)
    assert len(json.dumps(clock.state_dict())) < 300


@pytest.mark.parametrize(
    ("spec", "link"),
    [
        ("100Mbps,20ms", (12.5e6, 0.02)),
        ("1.5 gbps, 50 us", (187.5e6, 50e-6)),
        ("64kbit/s,1s", (8000, 1)),
        ("WAN", (12.5e6, 0.02)),
        ("data-center", (1.25e9, 1e-4)),
    ],
)
def test_networks_are_read_as_people_write_them(spec, link):
    assert NetworkSettings(spec).link == pytest.approx(link)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"network": "100,20"}, "with units"),
        ({"network": "100Mbps"}, "latency"),
        ({"network": "100MBps,20ms"}, "in bits"),
        ({"network": "0Mbps,20ms"}, "above 0"),
        ({"network": "mobil"}, "Did you mean mobile"),
        ({"step_time": 0}, "--step-time"),
        ({"jitter": 30}, "not a percentage"),
    ],
)
def test_bad_networks_are_refused(values, message):
    with pytest.raises(BadInput, match=message):
        NetworkSettings(**values)
