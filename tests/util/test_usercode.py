import sys
from functools import partial

import pytest

from fedsim.errors import BadInput
from fedsim.util import usercode


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_saved_on_windows_is_found_from_any_folder(tmp_path, monkeypatch, encoding):
    (tmp_path / "my file.py").write_text("def name():\n    return 'é'\n", encoding, newline="\r\n")
    monkeypatch.chdir(tmp_path)
    spec = usercode.describe("my file.py:name")
    monkeypatch.chdir("/")
    assert usercode.load(spec)() == "é"


def test_an_edited_file_is_read_again(tmp_path):
    for value in (1, 2):
        (tmp_path / "own.py").write_text(f"def value():\n    return {value}\n")
        assert usercode.load(f"{tmp_path}/own.py:value")() == value


def test_an_edited_neighbour_is_read_again(tmp_path):
    (tmp_path / "own.py").write_text("from edited_neighbour import value")
    for value in (1, 20):
        (tmp_path / "edited_neighbour.py").write_text(f"value = {value}")
        assert usercode.load(f"{tmp_path}/own.py:value") == value


def test_each_project_gets_its_own_neighbour_of_one_name(tmp_path):
    for project in ("first", "second"):
        (tmp_path / project).mkdir()
        (tmp_path / project / "common_name.py").write_text(f"PLACE = {project!r}")
        for name in ("a", "b"):
            (tmp_path / project / f"{name}.py").write_text("from common_name import PLACE")
    for project, name in [("first", "a"), ("second", "a"), ("first", "b")]:
        assert usercode.load(f"{tmp_path}/{project}/{name}.py:PLACE") == project


def test_neighbours_come_before_installed_modules(tmp_path):
    for folder in ("installed", "project"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "rival_module.py").write_text(f"PLACE = {folder!r}")
    sys.path.append(str(tmp_path / "installed"))
    (tmp_path / "project/own.py").write_text("from rival_module import PLACE")
    assert usercode.load(f"{tmp_path}/project/own.py:PLACE") == "project"
    del sys.modules["rival_module"]


@pytest.mark.parametrize(
    ("text", "name", "cause"),
    [
        ("def build(): pass", ":biuld", "Did you mean build"),
        ("def build(): pass", "", r"as in .*own.py:name"),
        ("x = 1\ndef build(:", ":build", r"SyntaxError.*own.py, line 2"),
        ("import numpy\nnumpy.stack([])", ":build", r"ValueError.*\n.*own.py, line 2: numpy.stack"),
        ("import absent_module", ":build", r"absent_module'\n.*own.py, line 1"),
        (
            "import argparse\nargparse.ArgumentParser().parse_args(['-x'])",
            ":build",
            r"line 2: .*\n.*__main__",
        ),
        ("x = 1", ":build", "does not define build"),
        (None, ":build", "no such file"),
    ],
)
def test_refusals(tmp_path, text, name, cause):
    if text:
        (tmp_path / "own.py").write_text(text)
    with pytest.raises(BadInput, match=cause):
        usercode.load(f"{tmp_path}/own.py{name}")


def test_a_module_is_named_with_dots():
    assert usercode.load("os.path:basename")("a/b") == "b"


def test_partials_are_told_apart_by_their_arguments():
    assert usercode.describe(partial(round, ndigits=2)) == "builtins:round(ndigits=2)"
    assert usercode.describe(partial(round, object())) == "builtins:round(<object object>)"
