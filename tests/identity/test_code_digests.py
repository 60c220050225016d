"""A digest changes with what the user's code does, and with nothing else."""

import os
import subprocess
import sys
import typing
from functools import partial

import cloudpickle
import numpy as np
import pytest
import torch

from fedsim.identity import built_in
from fedsim.identity.code import read_code
from fedsim.settings.run import resolve
from fedsim.util import pinning, usercode

PROJECT = {
    "own.py": '''"""A model."""
import os, tools
from base import Base, spare
from parts.deep import block
import plugin

WIDTH = 16
UNUSED = 1
SIZES = {}
SIZES["a"] = 2

def register(function):
    SIZES[function.__name__] = function

@register
def entered(): return 3

class Net(Base):
    """Its docstring."""
    def forward(self, x):
        from late import scale
        return block(x) * WIDTH * tools.gain() * scale * SIZES["a"]

class Other:
    rate = 4

if __name__ == "__main__":
    print(Other, 5)
''',
    "base.py": "class Base:\n    depth = 6\n\ndef spare(): return 7\n",
    "tools.py": "def gain(): return 8\n",
    "late.py": "scale = 9\n",
    "plugin.py": "from base import Base\nBase.extra = 10\n",
    "parts/__init__.py": "",
    "parts/deep.py": "from . import sibling\nfrom .leaf import *\ndef block(x): return sibling.a + b\n",
    "parts/sibling.py": "a = 11\n",
    "parts/leaf.py": "b = 12\n",
}


def write(folder, files, old="", new="", **options):
    assert any(old in text for text in files.values())
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace(old, new), **options)
    return folder


def digest(spec):
    return read_code({"model": spec}).digests.get("model")


def typed(text, name="net"):
    """An object as a notebook's cell leaves it."""
    namespace = {"__name__": "__main__"}
    exec(compile(text, "<cell>", "exec"), namespace)
    return namespace[name]


@pytest.mark.parametrize("number", ["16", "= 2", "n 3", "= 6", "8", "9", "10", "11", "12"])
@pytest.mark.parametrize("place", ["{}/own.py:Net", "{}/own.py:net", "own:Net"])
def test_an_edit_to_anything_that_a_file_uses_counts(tmp_path, number, place):
    sys.path.append(str(tmp_path))
    before = digest(place.format(write(tmp_path, PROJECT)))
    assert before and digest(place.format(write(tmp_path, PROJECT, number, f"{number}1"))) != before


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("WIDTH = 16", "# Wide enough.\n\nWIDTH   = (16)  # units"),
        ("Its docstring", "Other words"),
        ('"a"', "'a'"),
        ("rate = 4", "rate = 40"),
        ("UNUSED = 1", "import math\nUNUSED = math.pi"),
        ("return 7", "return 70"),
        ("Other, 5", "Other, 50"),
    ],
)
def test_layout_unused_code_and_the_folder_do_not_count(tmp_path, old, new):
    first = write(tmp_path / "first", PROJECT)
    second = write(tmp_path / "the second", PROJECT, old, new, encoding="utf-8-sig", newline="\r\n")
    assert digest(f"{first}/own.py:Net") == digest(f"{second}/own.py:Net") != digest(f"{first}/own.py:Other")


@pytest.mark.parametrize(
    "text",
    [
        "def a(): return 1\ndef net(): return globals()['a']()",
        "import sys\ndef a(): return 1\ndef net(): return getattr(sys.modules[__name__], 'a')()",
        "class A: pass\nclass B(A): size = 1\ndef net(): return A.__subclasses__()",
        "import importlib\ndef net(): return importlib.import_module('near').size",
        "import sys, os\nsys.path.append(os.path.dirname(__file__) + '/lib')\nimport far\nnet = far.size",
    ],
)
def test_code_that_is_reached_indirectly_counts(tmp_path, text):
    files = {"own.py": text, "near.py": "size = 1", "lib/far.py": "size = 1"}
    before = digest(f"{write(tmp_path, files)}/own.py:net")
    assert digest(f"{write(tmp_path, files, '1', '2')}/own.py:net") != before


def test_built_ins_and_installed_packages_are_not_the_users_code():
    assert resolve({"algo": "fedprox", "model": "torchvision.models:resnet18"}).with_code().code.digests == {}
    assert digest(torch.nn.Linear) is None


def test_the_record_of_the_built_in_algorithms_is_current():
    stale = [name for name, digest in built_in.recorded().items() if built_in.current().get(name) != digest]
    assert built_in.recorded() and not stale, "run `python -m fedsim.identity.built_in`"


def test_an_edit_to_a_built_in_algorithm_or_its_parent_is_the_users_code():
    def digests(old, new):
        parent = built_in.FOLDER / "fedavg.py"
        with pinning.pinned({parent: parent.read_bytes().replace(old, new)}):
            return [
                resolve({"algo": algo}).with_code().code.digests for algo in ("fedavg", "fedprox", "easgd")
            ]

    assert digests(b"class ", b"# A comment.\nclass ") == [{}, {}, {}]
    assert [list(found) for found in digests(b'mean["delta"]', b'-mean["delta"]')] == [["algo"], ["algo"], []]


def test_a_file_that_is_dropped_among_the_built_ins_is_the_users_code(monkeypatch):
    others = {name: digest for name, digest in built_in.recorded().items() if name != "easgd.py"}
    monkeypatch.setattr(built_in, "recorded", lambda: others)
    assert list(resolve({"algo": "easgd"}).with_code().code.digests) == ["algo"]


def test_an_imported_object_has_the_digest_of_its_place(tmp_path):
    sys.path.append(str(write(tmp_path, PROJECT)))
    assert digest(usercode.load("own:Net")) == digest("own:Net") == digest(f"{tmp_path}/own.py:Net")


CELL = """
import functools
import numpy as np, torch
from dataclasses import dataclass
from fedsim import Algorithm

WIDTH = 11
x = "a global with an attribute's name"
KINDS = {"relu", "gelu", "tanh", "k12"}
MASK, START = np.full(5000, 13), torch.full((5000,), 14.0).half()
LAYER = torch.nn.LeakyReLU(15)

@functools.cache
def cached(): return 16

@dataclass(frozen=True)
class Parent(Algorithm):
    step: float = 17
    @property
    def gain(self): return 18

def make(depth):
    @dataclass(frozen=True)
    class Net(Parent):
        "Words."
        @torch.no_grad()
        def update(self, server, mean, scale=19):
            inner = lambda: dict(k20=WIDTH + depth)
            return super().update(server.x, KINDS, MASK, START, LAYER, cached(), inner, 21, Net)
    return Net

net = functools.partial(make(22), step=23)
"""


@pytest.mark.parametrize("number", range(11, 24))
def test_an_edit_to_anything_that_a_notebooks_object_uses_counts(number):
    assert digest(typed(CELL)) != digest(typed(CELL.replace(str(number), "99")))


def test_a_cell_that_is_run_again_is_the_same_code():
    again = typed("\n# A comment.\n" + CELL.replace("Words", "More").replace("a global", "another"))
    before = digest(again)
    # Python adds to a class when it is inspected or its instances are pickled.
    typing.get_type_hints(again.func)
    again().__reduce_ex__(4)
    assert digest(typed(CELL)) == before == digest(again)


def test_sending_an_object_to_a_worker_does_not_change_it():
    text = CELL.replace("@functools.cache", "")
    sent = typed(text)
    cloudpickle.dumps(sent)
    assert digest(sent) == digest(typed(text))


def test_tensors_count_by_their_values_however_they_are_stored():
    def holding(tensor):
        return digest(lambda: tensor)

    grid = torch.arange(6.0).view(2, 3)
    assert holding(grid[:1, 1]) == holding(torch.ones(1)) != holding(grid[:1, 2])
    assert holding(grid.to_sparse()) == holding(grid) != holding(grid.to("meta"))
    assert holding(grid.bfloat16()) != holding(grid.bfloat16() + 1)


def test_a_data_function_that_fills_its_cache_is_the_same_code():
    cell = "cache = []\ndef read(): return 1\ndef net(): cache.append(read())"
    function = typed(cell)
    before = read_code({"dataset": function}).digests
    function()
    assert read_code({"dataset": function}).digests == before
    assert read_code({"dataset": typed(cell.replace("1", "2"))}).digests != before


def test_lambdas_on_one_line_and_partials_of_large_arrays_differ():
    first, second = (lambda: 1), (lambda: 2)
    assert digest(first) != digest(second)
    changed = np.zeros(5000)
    changed[2500] = 1
    assert digest(partial(np.sum, np.zeros(5000))) != digest(partial(np.sum, changed))


@pytest.mark.parametrize(
    "cell",
    [
        "import tools\nnet = lambda: tools.gain()",
        "from tools import gain\nnet = lambda: gain()",
        "def net():\n    from tools import gain\n    return gain()",
    ],
)
def test_a_notebooks_function_includes_the_files_that_it_uses(tmp_path, cell):
    sys.path.append(str(write(tmp_path, PROJECT)))
    before = digest(typed(cell))
    write(tmp_path, PROJECT, "8", "80")
    assert digest(typed(cell)) != before


def test_another_process_finds_the_same_digests_without_torch(tmp_path):
    write(tmp_path, PROJECT, "import os,", "import torch,")
    cell = "\n".join(line for line in CELL.splitlines() if "torch" not in line)
    script = (
        f"{cell}\nimport sys\nfrom fedsim.identity.code import read_code\n"
        f"print(*read_code(dict(a=net, b='{tmp_path}/own.py:Net')).digests.values(), 'torch' in sys.modules)"
    )
    said = [
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    ]
    assert said[0] == said[1] and said[0].decode().split()[1:] == [digest(f"{tmp_path}/own.py:Net"), "False"]


def test_pinned_files_run_as_they_were(tmp_path):
    files = {"own.py": "from near import size\nnet = size + 1", "near.py": "size = 10"}
    spec = f"{write(tmp_path, files)}/own.py:net"
    code = read_code({"model": spec})
    write(tmp_path, files, "1", "2")
    with pinning.pinned(code.texts):
        assert usercode.load(spec) == 11 and digest(spec) == code.digests["model"]
    assert digest(spec) != code.digests["model"]
