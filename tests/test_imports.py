"""Imports run one way, between modules and between packages."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import fedsim

ROOT = Path(fedsim.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    # The second is a link, which `rglob` does not follow.
    for path in (*ROOT.rglob("*.py"), *ROOT.glob("algorithms/*.py"))
}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in inner)


@pytest.mark.parametrize("depth", [2, None], ids=["packages", "modules"])
def test_there_is_no_cycle(depth):
    needs = defaultdict(set)
    for module, path in MODULES.items():
        # The top module is the public face: it imports the rest, and lends only its version.
        for other in (MODULES.keys() & set(imported_by(path))) - {"fedsim"}:
            user, used = (".".join(name.split(".")[:depth]) for name in (module, other))
            needs[user] |= {used} - {user}
    assert len(list(TopologicalSorter(needs).static_order())) > 10


def test_algorithms_stand_on_the_interface_alone():
    needs = MODULES.keys() & {name for path in ROOT.glob("algorithms/*.py") for name in imported_by(path)}
    assert {name.split(".")[1] for name in needs} == {"algorithm", "algorithms", "errors"}
    assert not MODULES.keys() & set(imported_by(MODULES["fedsim.algorithm"]))
