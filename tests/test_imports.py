"""Imports run one way, between modules and between packages, and the parent's side needs no torch."""

import ast
import subprocess
import sys
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import fedsim

ROOT = Path(fedsim.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    # The second is a link, which `rglob` does not follow.
    for path in (*ROOT.rglob("*.py"), *ROOT.glob("algorithms/*.py"))
}
TORCH_FREE_PACKAGES = [
    "util",
    "settings",
    "experiment",
    "orders",
    "process",
    "launch",
    "runs",
    "comparisons",
    "sweeps",
]
NEED_TORCH = {"util.tensors", "util.stopwatch", "launch.torchrun", "launch.guard", "launch.hosts"}
IMPORT_EACH = """
import importlib, sys
for name in sys.argv[1:]:
    importlib.import_module(name)
    if "torch" in sys.modules:
        sys.exit(f"{name} imports torch")
"""


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import, which this check cannot follow"
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in inner)


def find_cycle(modules, depth):
    """Names that import each other in a ring, or None. Names are cut to `depth` parts."""
    needs = defaultdict(set)
    for module, path in modules.items():
        # The top module is the public face: it imports the rest, and lends only its version.
        for other in (modules.keys() & set(imported_by(path))) - {"fedsim"}:
            user, used = (".".join(name.split(".")[:depth]) for name in (module, other))
            needs[user] |= {used} - {user}
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        return error.args[1]
    return None


@pytest.mark.parametrize("depth", [2, None], ids=["packages", "modules"])
def test_there_is_no_cycle(depth):
    assert find_cycle(MODULES, depth) is None


@pytest.mark.parametrize("depth", [2, None], ids=["packages", "modules"])
@pytest.mark.parametrize(
    "statement",
    ["import fedsim.cli.main", "from fedsim.cli import main", "def late(): from fedsim.cli.main import main"],
)
def test_an_import_against_the_order_is_found(tmp_path, statement, depth):
    errors = tmp_path / "errors.py"
    errors.write_text(statement)
    assert "fedsim.errors" in find_cycle(MODULES | {"fedsim.errors": errors}, depth)


def test_algorithms_stand_on_the_interface_alone():
    needs = MODULES.keys() & {name for path in ROOT.glob("algorithms/*.py") for name in imported_by(path)}
    assert {name.split(".")[1] for name in needs} == {"algorithm", "algorithms", "cohort", "errors", "orders"}
    parts = ("algorithm", "clients", "cohort", "errors", "flags", "layers", "local", "server")
    interface = {f"fedsim.{name}" for name in parts}
    for module in interface:
        assert MODULES.keys() & set(imported_by(MODULES[module])) <= interface


def test_the_parents_packages_import_no_torch():
    inner = [name.removeprefix("fedsim.") for name in MODULES]
    ours = {name for name in inner if name.split(".")[0] in TORCH_FREE_PACKAGES}
    assert ours > NEED_TORCH | set(TORCH_FREE_PACKAGES)
    names = [f"fedsim.{name}" for name in sorted(ours - NEED_TORCH)]
    done = subprocess.run([sys.executable, "-c", IMPORT_EACH, *names], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
