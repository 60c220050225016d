"""What gossip, hierarchy and streaming share: newer hooks, the client store and the clock."""

import pytest
from decentralised import Lab, model_of
from reference import assert_same, bare
from running import SABOTEUR, small

import fedsim
from fedsim import Algorithm
from fedsim.comparisons.records import collect
from fedsim.comparisons.retime import retime
from fedsim.errors import BadInput


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)


class Knowing(Algorithm):
    """Its loss passes through the server's model, and its steps know their place in the round."""

    def loss(self, clients, server):
        own = clients.batch.forward()
        return own.loss + (own.output - clients.batch.forward(server.x).output).square().sum(2)

    def correct(self, clients, server):
        clients.grad *= 1 - 0.5 * clients.progress


def test_newer_hooks_give_the_same_under_each_order_at_its_plainest(lab):
    flags = {"model": bare, "engine": "tuned", "rounds": 3}
    expected = lab.model(Knowing, **flags)
    assert_same(lab.model(Knowing, **flags, order="gossip", graph="complete"), expected)
    assert_same(lab.model(Knowing, **flags, order="hierarchical", group_rounds=1), expected)
    assert_same(lab.model(Knowing, **flags, order="streaming", fragments=1, delay=0, mix=0.0), expected)


class NeedsOneServer(Algorithm):
    """Its steps take a norm of the whole server, and from the second round on they read its state."""

    def init(self, clients, server):
        server.state["last"] = server.zeros()

    def correct(self, clients, server):
        clients.grad /= server.x.norm()
        if server.round:
            clients.grad -= server.state["last"]

    def update(self, server, mean):
        server.state["last"] = mean["delta"].clone()
        server.x += mean["delta"]


@pytest.mark.parametrize("algo", [NeedsOneServer, "mimelite"], ids=["own", "mimelite"])
def test_hooks_that_need_a_single_server_work_unchanged(lab, algo):
    flags = {"model": bare, "engine": "tuned", "rounds": 3, "weighting": "uniform"}
    expected = lab.model(algo, **flags)
    assert_same(lab.model(algo, **flags, order="gossip", graph="complete"), expected)
    assert_same(lab.model(algo, **flags, order="hierarchical", groups=1), expected)


class ScaledByNorm(Algorithm):
    by_rows: bool = False

    def correct(self, clients, server):
        clients.grad /= server.x.norm(dim=-1, keepdim=True) if self.by_rows else server.x.norm()


def test_clients_that_start_apart_each_get_their_own_server(lab):
    flags = {"model": bare, "engine": "tuned", "rounds": 3, "order": "gossip"}
    alone, together = (lab.run(ScaledByNorm, **flags, by_rows=by_rows) for by_rows in (False, True))
    assert_same(model_of(alone), model_of(together))
    assert together.info["steps"]["taken"] < alone.info["steps"]["taken"]


def test_gossip_with_nothing_to_share_is_local_training(lab):
    found = lab.run("local", order="gossip", rounds=2, weighting="uniform")
    assert_same(model_of(found), lab.model("local", rounds=2, weighting="uniform"))
    assert found.metrics.bytes_up.iloc[-1] == 0


def test_streaming_refuses_a_message_that_takes_the_whole_model(lab):
    with pytest.raises(BadInput, match="`send` runs the whole model"):
        lab.run("mimelite", order="streaming", keep_momentum=True)


class Slowing(Algorithm):
    def correct(self, clients, server):
        clients.grad *= 1 - 0.5 * clients.progress


def test_a_pause_for_a_fragment_does_not_restart_the_rounds_steps(lab):
    flags = {"order": "streaming", "mix": 1.0, "rounds": 2}
    paused = lab.run(Slowing, **flags, fragments=3)
    assert_same(model_of(paused), lab.model(Slowing, **flags, fragments=1, delay=0))


@pytest.mark.parametrize(
    "flags",
    [
        {"algo": "dpsgd"},
        {"algo": "fedavgm", "order": "gossip", "graph": "one-peer"},
        {"algo": "localsgd", "gmf": 0.5, "order": "streaming", "tau": 3, "compress": "topk:0.5"},
        {"algo": "hierarchical", "groups": 3, "group_rounds": 2, "cohort": 4},
    ],
    ids=["dpsgd", "own servers", "streaming", "hierarchical"],
)
def test_the_store_and_the_network_change_nothing_but_the_time(tmp_path, flags):
    """One worker has too many waves to keep them resident, and two have few enough."""
    flags = flags | {"clients": 10, "deterministic": True, "model": f"{SABOTEUR}:dropout", "rounds": 3}
    uneven = {"network": "1Mbps,20ms", "speed_spread": 0.5, "jitter": 0.3}
    uneven |= {"group_network": "5Mbps,3ms", "link_spread": 0.5}
    stored = fedsim.run(**small(tmp_path / "one", **flags, **uneven, workers=1, quiet=True))
    resident = fedsim.run(**small(tmp_path / "two", **flags, workers=2, quiet=True))
    assert_same(model_of(stored), model_of(resident), 0)

    records = collect([str(resident.path)], [])
    retime(records, uneven, [])
    assert list(records[0].column("sim_s")) == pytest.approx(list(stored.metrics.sim_s))
