"""`fedsim check` passes every built-in, and names what is wrong with broken algorithms."""

from contextlib import closing

import pytest
import torch
from running import ROOT
from sampled import all_or

from fedsim import Algorithm
from fedsim.algorithms.fedavg import FedAvg
from fedsim.check.clients import CLIENTS
from fedsim.check.contract import Contract
from fedsim.check.ranks import Ranks
from fedsim.cli.main import main

EXAMPLE = str(ROOT / "examples" / "fedcm.py")


@pytest.fixture(scope="module")
def ranks():
    with closing(Ranks(CLIENTS)) as ranks:
        yield ranks


@pytest.fixture
def faults(ranks, tmp_path):
    def check(algo, **flags):
        return {v.promise: v.fault for v in Contract({"algo": algo, **flags}, tmp_path, ranks).verdicts()}

    return check


ONE_OF_EACH_KIND = "postlocal overlap scaffold ditto fedbuff dpsgd streaming"


@pytest.mark.parametrize("algo", all_or(*ONE_OF_EACH_KIND.split()))
def test_every_built_in_keeps_the_contract(faults, algo):
    assert list(faults(algo).values()) == [None] * 7


class StartsAhead(FedAvg):
    def init(self, clients, server):
        clients.state["last"] = clients.zeros()

    def receive(self, clients, server):
        clients.x += clients.state["last"] / (1 + server.round)

    def send(self, clients, server):
        clients.state["last"] = 0.3 * (clients.x - server.x)
        return super().send(clients, server)

    def global_model(self, server):
        return server.x * (1 - 0.5 ** (server.round + 1))


def test_a_users_own_loop_runs_receive_and_global_model(ranks, tmp_path):
    verdicts = Contract({"algo": StartsAhead}, tmp_path, ranks).verdicts()
    assert [(verdict.fault, verdict.exemption) for verdict in verdicts] == [(None, None)] * 7


class InTurn(FedAvg):
    def select(self, server, candidates):
        return (server.round + torch.arange(candidates.count)) % server.clients


def test_an_algorithm_that_chooses_its_cohort_can_be_checked(capsys):
    assert main(["check", f"{__file__}:InTurn"]) == 0
    assert capsys.readouterr().out.split().count("ok") == 6


class Uphill(Algorithm):
    def update(self, server, mean):
        server.x -= 0.1 * mean["delta"]


class MixesRows(Algorithm):
    def correct(self, clients, server):
        clients.grad /= 1 + clients.grad.norm()


class HidesState(Algorithm):
    def update(self, server, mean):
        vars(self)["u"] = 0.5 * vars(self).get("u", 0) * (server.round > 0) + mean["delta"]
        server.x += self.u


class RemembersTheLastClient(Algorithm):
    def send(self, clients, server):
        deltas = clients.x - server.x
        for row in deltas:
            number, last = vars(self).get("last", (None, 0))
            vars(self)["last"] = server.round, row.clone()
            row += 0.1 * last * (number == server.round > 0)
        return {"delta": deltas}


class ForeseesTheRate(Algorithm):
    def correct(self, clients, server):
        clients.grad *= 1 + server.lr


@pytest.mark.parametrize(
    ("algo", "broken", "words"),
    [
        (Uphill, ["it learns"], "sign and size"),
        (MixesRows, ["waves = all at once"], "mixes the rows"),
        (HidesState, ["resumed = uninterrupted"], "checkpoint misses"),
        (ForeseesTheRate, ["simulator = fedsim.optim"], "clients.lr"),
        (RemembersTheLastClient, ["1 worker = several", "simulator = fedsim.optim"], "its own copy"),
    ],
)
def test_a_fault_breaks_its_own_promise_and_no_other(faults, algo, broken, words):
    found = faults(algo)
    assert [promise for promise, fault in found.items() if fault] == broken
    assert words in found[broken[0]]


def test_an_algorithm_that_diverges_is_told_so(faults):
    class DividesByZero(Algorithm):
        def update(self, server, mean):
            server.x += mean["delta"] / server.round

    [fault] = faults(DividesByZero).values()
    assert "diverged" in fault and "round 1" in fault


def test_the_command_passes_the_example_with_its_flags(capsys):
    assert main(["check", EXAMPLE, "--blend", "0.3", "--no-nesterov"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == ["ok"] * 7 + ["fedcm"]


def test_the_command_shows_the_line_that_fails(tmp_path, capsys):
    (tmp_path / "late.py").write_text(
        "from fedsim import Algorithm\n"
        "class Late(Algorithm):\n"
        "    def update(self, server, mean):\n"
        "        server.x += mean['delta'] * [1, 1][server.round]\n"
    )
    assert main(["check", str(tmp_path / "late.py")]) == 1
    output = " ".join(capsys.readouterr().out.split())
    assert "FAILED it runs" in output and "IndexError" in output and "late.py, line 4" in output


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        ([], "name the algorithm"),
        (["fedporx"], "Did you mean fedprox"),
        (["fedavg", "--mu", "1"], "belongs to fedprox"),
        (["fedavg", "--clients", "9"], "chooses --clients itself"),
        ([EXAMPLE, "--blend", "2"], "--blend must be"),
    ],
)
def test_bad_input_is_not_a_verdict(capsys, argv, words):
    assert main(["check", *argv]) == 2
    assert words in capsys.readouterr().err
