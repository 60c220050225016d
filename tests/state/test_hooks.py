"""The mistakes that are easy to make in a hook are harmless or refused."""

import pytest
import torch

from fedsim import Algorithm, BadInput
from fedsim.state.hooks import Hooks, blank_clients
from fedsim.state.rehearsal import rehearse


def hooks(**methods):
    """Of an algorithm with these methods. A lambda's value is dropped where a hook has none."""
    for name in methods.keys() & {"init", "correct", "update"}:
        methods[name] = lambda *arguments, method=methods[name]: (method(*arguments), None)[1]
    return Hooks(type("Mine", (Algorithm,), methods)(), torch.arange(3.0), clients=4)


def declare(self, clients, server):
    clients.state["a"], clients.state["b"] = clients.zeros(), clients.zeros() + 1
    server.state["c"], server.state["count"] = server.zeros(), torch.tensor(0)


def test_assigned_tensors_reach_the_stored_rows_even_when_swapped():
    def send(self, clients, server):
        message = {"old": clients.state["a"]}
        clients.state["a"], clients.state["b"] = clients.state["b"], clients.state["a"]
        clients.x = clients.x + 5
        return message

    mine, x = hooks(init=declare, send=send), torch.zeros(1, 3)
    clients = blank_clients(x)
    clients.state = dict(stored := mine.initial)
    assert mine.send(clients)["old"].tolist() == [[0, 0, 0]]
    assert (x.tolist(), stored["a"].tolist(), stored["b"].tolist()) == ([[5] * 3], [[1] * 3], [[0] * 3])


def test_state_never_aliases_the_model_and_numbers_become_tensors():
    def init(self, clients, server):
        server.state.update(start=server.x, steps=0)

    mine = hooks(init=init)
    mine.update({"delta": torch.ones(3)}, lr=0.1)
    assert mine.server.state["start"].tolist() == [0, 1, 2] and mine.server.x.tolist() == [1, 2, 3]
    assert isinstance(mine.server.state["steps"], torch.Tensor)


@pytest.mark.parametrize(
    ("methods", "words"),
    [
        ({"init": lambda _, c, s: c.state.update(a=s.zeros())}, "one row for each client"),
        ({"send": lambda _, c, s: c.x - s.x}, "must return a dict"),
        ({"send": lambda _, c, s: {"delta": c.x.mean(0)}}, "one row for each client"),
        ({"correct": lambda _, c, s: c.state.update(new=c.x)}, "has not declared"),
        ({"correct": lambda _, c, s: s.state["c"].add_(c.grad[0])}, "changes the server"),
        ({"correct": lambda _, c, s: setattr(s, "x", c.x[0])}, "changes the server"),
        ({"correct": lambda _, c, s: c.grad.div_(c.reach)}, "known only in `send`"),
        ({"lockstep": lambda _, s: s.state["count"].add_(1) < 3}, "changes the server"),
        ({"update": lambda _, s, m: s.state.update(c=s.x.sum())}, r"from \[3\] to \[\]"),
        ({"update": lambda _, s, m: s.state.update(count=0.5)}, "fractions in the integer"),
    ],
)
def test_what_would_go_silently_wrong_is_refused(methods, words):
    with pytest.raises(BadInput, match=words):
        rehearse(hooks(**{"init": declare} | methods))


@pytest.mark.parametrize("hook", ["init", "correct", "update"])
def test_a_result_that_nothing_would_read_is_refused(hook):
    mine = type("Mine", (Algorithm,), {hook: lambda *arguments: torch.zeros(3)})()
    with pytest.raises(BadInput, match=f"Mine.{hook} returns a value"):
        rehearse(Hooks(mine, torch.zeros(3), clients=4))


@pytest.mark.parametrize(
    ("methods", "read", "in_steps", "epoch"),
    [
        ({}, set(), False, False),
        ({"correct": lambda _, c, s: s.state.get("c")}, {"c"}, False, False),
        ({"correct": lambda _, c, s: list(s.state.values())}, {"c", "count"}, False, False),
        ({"correct": lambda _, c, s: {**s.state}}, {"c", "count"}, False, False),
        ({"correct": lambda _, c, s: s.epoch}, set(), True, True),
        ({"lockstep": lambda _, s: s.epoch < 1}, set(), False, True),
        ({"update": lambda _, s, m: s.state["c"].add_(s.epoch + 1)}, set(), False, True),
    ],
)
def test_a_rehearsal_sees_what_is_read_and_leaves_no_trace(methods, read, in_steps, epoch):
    mine = hooks(init=declare, **methods)
    facts = rehearse(mine)
    assert facts.steady_reads("correct") == {f"state/{name}" for name in read}
    assert facts.is_steady("correct") != in_steps
    assert facts.reads_epoch == epoch
    assert not mine.server.state["c"].any()


def test_clients_may_not_change_the_server_in_a_later_round_either():
    mine = hooks(init=declare, correct=lambda _, c, s: s.round and s.state["c"].add_(1))
    rehearse(mine)
    mine.server.round = 1
    with pytest.raises(BadInput, match="changes the server"):
        mine.correct(blank_clients(torch.zeros(1, 3)))


def test_the_servers_noise_is_new_each_round_and_leaves_the_callers_stream_alone():
    mine, drawn = hooks(update=lambda _, s, m: s.x.normal_()), []
    before = torch.get_rng_state()
    for mine.server.round in (0, 1, 0):
        with mine.same_draws("update"):
            mine.update({}, lr=0.1)
        drawn.append(mine.server.x.tolist())
    assert drawn[0] == drawn[2] != drawn[1]
    assert torch.equal(torch.get_rng_state(), before)
