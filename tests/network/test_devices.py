"""Unequal links, a finite server, absences, and the modes beyond one mean, against closed forms."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsim.errors import BadInput
from fedsim.network.availability import Availability
from fedsim.network.clock import Clock
from fedsim.network.devices import Devices
from fedsim.network.round import Fragment, Groups, Round
from fedsim.network.settings import NetworkSettings
from fedsim.network.timetable import Timetable
from fedsim.runs import trace
from fedsim.settings.run import resolve

MB = 1_000_000
USUAL = {"network": "8Mbps,50ms", "step_time": 0.1, "topology": "server"}  # a megabyte a second
EVERYONE = np.arange(4)
RING = np.array([(i, (i + side) % 4) for i in range(4) for side in (1, -1)])


def devices(clients=4, **flags):
    return Devices(NetworkSettings(**USUAL | flags), clients, seed=0)


def played(details, weights=0, **flags):
    """The clock after a round of 5 steps for each of `details`, which the trace and a resume must repeat."""
    usual = {"clients": EVERYONE, "steps": np.full(4, 5), "up": MB, "down": MB}
    rounds = [Round(number, **usual | own) for number, own in enumerate(details, start=1)]
    straight, resumed = (Clock(NetworkSettings(**USUAL | flags), 4, 0, weights) for _ in range(2))
    stored = trace.decode(trace.HEADER + "".join(map(trace.encode, rounds)))
    for round, again in zip(rounds, stored, strict=True):
        state = json.dumps(resumed.state_dict())
        resumed = Clock(NetworkSettings(**USUAL | flags), 4, 0, weights)
        resumed.load_state_dict(json.loads(state))
        straight.advance(round)
        resumed.advance(again)
        assert straight.state_dict() == resumed.state_dict()
    return straight


@pytest.fixture
def profiles(tmp_path):
    def write(text):
        path = tmp_path / "profiles.csv"
        path.write_bytes(text.encode())
        return str(path)

    return write


@pytest.mark.parametrize(
    ("flags", "mode", "seconds"),
    [
        ({"uplink": "2Mbps"}, "blocking", 0.5 + 0.1 + 4 + 1),
        ({"uplink": "2Mbps", "topology": "ring"}, "blocking", 0.5 + 6 * (0.05 + 1)),
        # The last download ends after 4 seconds, and its upload then has the server to itself.
        ({"server_bandwidth": "8Mbps"}, "blocking", 4 + 0.5 + 1 + 0.1),
        ({"server_bandwidth": "1Gbps"}, "blocking", 0.5 + 2.1),
        ({"server_bandwidth": "8Mbps"}, "lockstep", 5 * (0.1 + 8.1)),
        ({"step_weights": 1000}, "blocking", 3 * 0.5 + 2.1),
    ],
    ids=str,
)
def test_a_round_on_each_kind_of_network(flags, mode, seconds):
    assert played([{"mode": mode}] * 3, weights=3000, **flags).seconds == pytest.approx(3 * seconds)


def test_a_slow_link_and_slow_steps_add_up_only_on_one_client(profiles):
    file = profiles("step_time,up_mbps,latency_ms\n1,,\n,2,\n,,500\n0.1,,\n")
    assert played([{}], profiles=file).seconds == pytest.approx(5 + 2.1)
    assert played([{}], profiles=file, topology="ring").seconds == pytest.approx(5 + 6 * (0.5 + 1))


def test_links_are_lognormal_and_apart_from_speeds():
    many = devices(10_000, link_spread=0.5, speed_spread=0.5, uplink="2Mbps")
    assert np.median(many.links.down) == pytest.approx(MB, rel=0.03)
    assert np.log(many.links.down).std() == pytest.approx(0.5, rel=0.03)
    assert np.allclose(many.links.up, many.links.down / 4)
    assert abs(np.corrcoef(many.links.down, many.step_times)[0, 1]) < 0.05


def test_polled_clients_download_once_and_report_a_number():
    clock = played([{"polled": 10}])
    assert (clock.bytes_up, clock.bytes_down) == (4 * MB + 40, 10 * MB)
    assert clock.seconds == pytest.approx(0.5 + 2.1 + 0.1 + 4 / MB)


def test_gossip_costs_a_clients_own_messages_and_waits_only_for_neighbours(profiles):
    clock = played([{"mode": "gossip", "edges": RING}] * 3, jitter=0)
    assert clock.seconds == pytest.approx(3 * (0.5 + 2 + 0.05))
    assert (clock.bytes_up, clock.bytes_down) == (24 * MB, 24 * MB)
    # Nobody hears from the slow client, so it alone is late.
    chain = {"mode": "gossip", "edges": np.array([(0, 1), (1, 2), (2, 3)])}
    state = played([chain] * 2, profiles=profiles("speed\n1\n1\n1\n0.1")).state_dict()
    assert state["ready"] == pytest.approx([1, 1 + 1.05, 1.55 + 0.5 + 1.05, 10])


def test_groups_use_their_own_link_until_they_meet():
    def grouped(root):
        return {"mode": "groups", "groups": Groups(np.array([0, 1, 0, 1]), 3, root, root)}

    clock = played([grouped(0), grouped(0), grouped(MB)] * 2, group_network="80Mbps,1ms")
    assert clock.seconds == pytest.approx(2 * (3 * (0.5 + 0.202) + 2.1))
    assert clock.bytes_up == clock.bytes_down == 2 * (12 + 3) * MB


@pytest.mark.parametrize(
    ("delay", "size", "seconds"),
    [(0, MB // 10, 2 + 4 * 0.3), (2, MB // 10, 2 + 4 * 0.1), (3, MB // 10, 2), (4, MB // 20, 2)],
)
def test_a_fragment_is_hidden_as_far_as_its_delay_reaches(delay, size, seconds):
    clock = played([{"mode": "streaming", "fragments": (Fragment(2, 2 + delay, size, size),)}] * 4)
    assert clock.seconds == pytest.approx(seconds)
    assert clock.bytes_up == 16 * size


def test_fragments_in_flight_share_the_link_and_are_awaited_in_the_next_round():
    both = {"mode": "streaming", "fragments": (Fragment(4, 7, MB, MB), Fragment(5, 8, MB, MB))}
    assert played([both, {"mode": "streaming"}]).seconds == pytest.approx(0.4 + 4 + 0.1 + 0.2)


@settings(max_examples=150)
@given(st.sets(st.integers(0, 9), min_size=1), st.integers(0, 9), st.integers(0, 40), st.integers(1, 25))
def test_work_pauses_while_a_client_is_away(online, shift, now, work):
    starts = np.array(sorted(online)) + shift
    windows = Availability(np.zeros(len(online), int), starts * 0.1, np.full(len(online), 0.1), 1.0)
    ticks = [tick for tick in range(now, 400) if (tick - shift) % 10 in online]
    assert windows.finish(0, now * 0.1, work * 0.1) == pytest.approx((ticks[work - 1] + 1) * 0.1)
    assert windows.waits((now + 0.5) * 0.1)[0] == pytest.approx(max(ticks[0] - now - 0.5, 0) * 0.1)


def test_seeded_clients_are_online_for_their_share():
    many = devices(10_000, availability=0.3, availability_period=50)
    for now in (0, 17, 1e6):
        assert (many.waits(now) == 0).mean() == pytest.approx(0.3, abs=0.02)
    assert many.waits(0).max() == pytest.approx(35, abs=0.1)


def test_keeping_n_of_m_exponential_clients_takes_a_harmonic_sum():
    racers = devices(13, jitter=1, step_time=1, network="1Gbps,0ms")
    ends = [racers.race(number, 0, np.arange(13), np.ones(13), 0, 0)[9].arrived for number in range(2000)]
    assert np.mean(ends) == pytest.approx(sum(1 / k for k in range(4, 14)), rel=0.03)


def test_ties_favour_no_client():
    last = [devices().race(number, 0, EVERYONE, np.ones(4), 0, 0)[-1].client for number in range(400)]
    assert np.bincount(last).min() > 70


def intervals(clients, concurrency, buffer, rounds, **flags):
    timetable = Timetable(devices(clients, **flags), np.full(clients, 5), concurrency, buffer, MB, MB)
    return [timetable.interval(number) for number in range(rounds)]


@pytest.mark.parametrize(("concurrency", "buffer", "spread"), [(21, 1, 0), (21, 4, 1.0), (5, 10, 0.5)])
def test_the_mean_staleness_follows_from_concurrency_and_buffer(concurrency, buffer, spread):
    found = intervals(100, concurrency, buffer, 4000 // buffer, speed_spread=spread, jitter=0.5)
    staleness = [trip.staleness for interval in found for trip in interval.arrived.values()]
    assert np.mean(staleness) == pytest.approx((concurrency - 1) / buffer, rel=0.03)


def test_a_finite_server_limits_the_rate_of_arrivals():
    last = intervals(100, 50, 10, 50, server_bandwidth="16Mbps")[-1]
    assert max(trip.arrived for trip in last.arrived.values()) == pytest.approx(500 / 2, rel=0.02)


def test_clients_start_only_while_online_and_one_turn_at_a_time():
    flags = {"availability": 0.1, "availability_period": 30, "jitter": 0.3}
    trips = [trip for interval in intervals(6, 3, 2, 100, **flags) for trip in interval.arrived.values()]
    assert all(devices(6, **flags).waits(trip.asked)[trip.client] == 0 for trip in trips)
    for client in range(6):
        own = [time for trip in trips if trip.client == client for time in trip[1:5]]
        assert len(own) > 8 and own == sorted(own)


def test_profiles_are_read_as_a_spreadsheet_saves_them(profiles):
    text = (
        "\ufeffClient;Step time;online_from;online_until\r\n10;0,5;;\r\n2;1,5;0;10\r\n2;;5;20\r\n2;;30;40\r\n"
    )
    found = devices(3, profiles=profiles(text), availability_period=100)
    assert found.step_times.tolist() == [1.5, 0.5, 1.5]
    assert [found.waits(now).tolist() for now in (15, 25, 60)] == [[0, 0, 0], [5, 0, 5], [40, 0, 40]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2", "needs a header"),
        ("speed\n", "no rows"),
        ("speed,up_mbs\n1,2", "Did you mean up_mbps"),
        ("speed\n1\nfast", "line 3: speed must be a number above 0, not 'fast'"),
        ("speed\n0", "above 0"),
        ("client,speed\na,1\na,2", "another speed"),
        ("online_from,online_until\n5,3", "the earlier first"),
        ("online_from,speed\n5,3", "go together"),
    ],
)
def test_bad_profiles_are_refused(profiles, text, message):
    with pytest.raises(BadInput, match=message):
        devices(profiles=profiles(text))


@pytest.mark.parametrize(("named", "missing"), [("3", 1), ("0 1 5", 2)])
def test_profiles_of_only_some_clients_do_not_spread_to_the_others(tmp_path, named, missing):
    path = tmp_path / "stragglers.csv"
    path.write_text("client,speed\n" + "".join(f"{client},0.1\n" for client in named.split()))
    with pytest.raises(BadInput, match=f"none for client {missing};"):
        resolve({"clients": 8, "profiles": str(path)})


@pytest.mark.parametrize("named", ["1 2", "1041 2977"], ids=["from 1", "a trace's ids"])
def test_profiles_of_numbered_devices_are_used_in_turn(tmp_path, named):
    path = tmp_path / "devices.csv"
    path.write_text("client,step_time\n{},1\n{},2\n".format(*named.split()))
    assert Devices(NetworkSettings(profiles=str(path)), 4, 0).step_times.tolist() == [1, 2, 1, 2]
