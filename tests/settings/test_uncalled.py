"""A method that nothing will ever call is refused, and every way of calling a helper is understood."""

import textwrap

import pytest

from fedsim import BadInput
from fedsim.cli.main import main
from fedsim.settings import algorithms

HEADER = """
import functools, operator
from typing import Literal
import torch
from fedsim import Algorithm
from fedsim.algorithms.fedadam import FedAdam
from fedsim.algorithms.fedavg import FedAvg
from fedsim.algorithms.sync import Sync
"""

CALLED = {
    "through other helpers": """
        class Mine(FedAvg):
            def update(self, server, mean): server.x += self.outer(mean)
            def outer(self, mean): return sum(self._middle(value) for value in mean.values())
            def _middle(self, value): return (lambda: Mine.inner(value))()
            @staticmethod
            def inner(value): return value
    """,
    "by a built-in parent": """
        class Mine(FedAdam):
            def second_moment(self, v, squared): return self.blend(super().second_moment(v, squared))
            def blend(self, v): return v
    """,
    "only by the hook that a subclass replaces": """
        class Base(FedAdam):
            def update(self, server, mean): self.helper()
            def helper(self): pass
        class Mine(Base):
            def update(self, server, mean): pass
    """,
    "by a hidden hook": """
        class Base(FedAvg):
            def update(self, server, mean): self.helper()
        class Mine(Base):
            def update(self, server, mean): Base.update(self, server, mean)
            def helper(self): pass
    """,
    "from a mixin": """
        class Tools:
            def used(self): return self.mine()
            def spare(self): pass
        class Mine(Tools, FedAvg):
            def update(self, server, mean): self.used()
            def mine(self): pass
    """,
    "through properties and decorators": """
        def logged(function):
            def wrapper(*args): return function(*args)
            return wrapper
        class Mine(FedAvg):
            @torch.no_grad()
            def update(self, server, mean): self.rate
            @property
            def rate(self): return self.cached
            @functools.cached_property
            def cached(self): return self.first()
            @functools.lru_cache
            def first(self): return self.second()
            @logged
            def second(self): return self.third()
            def fourth(self, value): pass
            third = functools.partialmethod(fourth, 1)
    """,
    "through functions and classes of the module": """
        class Stepper:
            def __call__(self, algorithm): self.go(algorithm)
            def go(self, algorithm): algorithm.helper()
        STEPPER = Stepper()
        def apply(algorithm): STEPPER(algorithm)
        class Mine(FedAvg):
            def update(self, server, mean): apply(self)
            def helper(self): pass
    """,
    "through an imported module": """
        import neighbour_of_mine
        class Mine(FedAvg):
            def update(self, server, mean): neighbour_of_mine.apply(self)
            def helper(self): pass
    """,
    "through a module imported in the hook": """
        class Mine(FedAvg):
            def update(self, server, mean):
                from neighbour_of_mine import apply
                apply(self)
            def helper(self): pass
    """,
    "through a table or another name": """
        class Mine(FedAvg):
            def soft(self): pass
            RULES = {"soft": soft}
            def aggregate(self, server, mean): self.RULES["soft"](self)
            update = aggregate
    """,
    "by getattr": """
        class Mine(FedAvg):
            rule: Literal["soft", "hard"] = "soft"
            def update(self, server, mean):
                getattr(self, self.rule)()
                getattr(self, f"phase_{server.round % 2}")()
                operator.methodcaller("last")(self)
            def soft(self): pass
            def hard(self): pass
            def phase_0(self): pass
            def phase_1(self): pass
            def last(self): pass
    """,
    "by a name in a flag": """
        class Mine(FedAvg):
            rule: str = "soft"
            def update(self, server, mean): getattr(self, self.rule)()
            def soft(self): pass
            def hard(self): pass
    """,
    "by the user's script": """
        class Mine(FedAvg):
            def _report(self): pass
            @classmethod
            def tuned(cls): return cls(0.5)
            @property
            def title(self): return "mine"
            def __str__(self): return self.describe()
            def describe(self): return "mine"
    """,
    "when lockstep ends": """
        class Mine(FedAvg):
            def lockstep(self, server): return server.round < 3
            def update(self, server, mean): pass
    """,
    "in a parent that is put in lockstep": """
        class Base(FedAvg):
            def update(self, server, mean): pass
        class Mine(Base):
            def lockstep(self, server): return True
            def correct(self, clients, server): pass
    """,
}

UNCALLED = {
    "Mine.aggregate_fit. Did you mean aggregate? fedsim calls only": """
        class Mine(FedAvg):
            def aggregate_fit(self, results): pass
    """,
    "Mine.corect. Did you mean correct": """
        class Mine(FedAvg):
            def corect(self, clients, server): pass
    """,
    "Mine.ping": """
        class Mine(FedAvg):
            def ping(self): self.pong()
            def pong(self): self.ping()
    """,
    "Mine.aggregate": """
        def aggregate(mean): pass
        class Mine(FedAvg):
            def update(self, server, mean):
                "See aggregate."
                from torch import nn
                print("aggregate", aggregate(mean))
            def aggregate(self): pass
    """,
    "Mine.local_objective": """
        class Mine(FedAvg):
            def update(self, server, mean): getattr(self, f"phase_{server.round}")()
            def phase_0(self): pass
            @staticmethod
            @torch.no_grad()
            def local_objective(logits, labels): pass
    """,
    "Mine.second_moment": """
        class Mine(FedAdam):
            def update(self, server, mean): pass
            def second_moment(self, v, squared): pass
    """,
    "Base.configure_fit": """
        class Base(FedAvg):
            def update(self, server, mean): self._helper()
            def _helper(self): pass
            def configure_fit(self): pass
        class Mine(Base):
            pass
    """,
    "Strategy.evaluate": """
        class Strategy:
            def evaluate(self): pass
        class Mine(Strategy, FedAvg):
            pass
    """,
    "Put Damping first": """
        class Damping:
            def update(self, server, mean): pass
        class Mine(FedAvg, Damping):
            pass
    """,
    "Mine.update, because Sync.lockstep is always True": """
        class Mine(Sync):
            def update(self, server, mean): pass
    """,
    "Mine.send, because Mine.lockstep is always True": """
        class Mine(Algorithm):
            def lockstep(self, server):
                "Always."
                return True
            def send(self, clients, server): pass
    """,
}


@pytest.fixture(params=["file", "notebook"])
def place(request, tmp_path, monkeypatch):
    """Makes what `--algo` is given from a class's text."""
    (tmp_path / "neighbour_of_mine.py").write_text("def apply(algorithm): algorithm.helper()")
    monkeypatch.syspath_prepend(tmp_path)

    def define(text):
        text = HEADER + textwrap.dedent(text)
        if request.param == "file":
            (tmp_path / "mine.py").write_text(text)
            return str(tmp_path / "mine.py")
        namespace = {"__name__": "__main__"}
        exec(text, namespace)
        return namespace["Mine"]

    return define


@pytest.mark.parametrize("way", CALLED)
def test_a_method_that_is_called_is_accepted(place, way):
    assert algorithms.find(place(CALLED[way]))[1].__name__ == "Mine"


@pytest.mark.parametrize("words", UNCALLED)
def test_a_method_that_nothing_calls_is_refused_by_name(place, words):
    with pytest.raises(BadInput, match="nothing calls") as refusal:
        algorithms.find(place(UNCALLED[words]))
    assert words in str(refusal.value)


def test_fedsim_check_does_not_approve_it(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(HEADER + "class Mine(FedAvg):\n    def aggregate_fit(self): pass")
    assert main(["check", str(tmp_path / "mine.py")]) == 2
    output = capsys.readouterr()
    assert "nothing calls Mine.aggregate_fit" in output.err and not output.out
