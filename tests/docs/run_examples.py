"""Runs the manual's commands and programs. It is slow for the test suite, so it has to be named:

    pytest -n auto tests/docs/run_examples.py

Each page is followed from top to bottom in a new folder, which has the files of example_files.py.

| A block                               | Is                                                   |
|---------------------------------------|------------------------------------------------------|
| Under `<!-- not run: REASON -->`      | Passed over, as is any `text` block                  |
| Under `<!-- file: NAME -->`           | Saved under that name                                |
| That begins `# NAME.py` or `.toml`    | The same                                             |
| `python`                              | Run, and shares its variables with the later ones    |
| `sh`                                  | Run, and each command must succeed                   |
| `console`                             | The same, and must print each line that it shows     |

Only the size of a run is changed, by `SMALL`. fedsim's commands run in this process, to share one import of
torch. `pip install` is passed over, since the tests could not run without it.
"""

import io
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import example_files
import pytest
from pages import MANUAL, blocks

from fedsim.cli.main import main
from fedsim.data.readers import downloads
from fedsim.process import children
from fedsim.settings import run as run_settings

SMALL = {
    "rounds": 2,
    "batch_size": 4,
    "clip_grad": 1,
    "train_samples": 1000,
    "test_samples": 100,
    "workers": 1,
}
"""These win over an example's own values. Without clipping, such small batches could diverge."""
SELF_SIZED = ("check", "doctor")
"""These commands choose small runs of their own."""
MEASUREMENTS = ("benchmark.md", "results.md", "speed.md")
"""These pages record measurements, whose commands take hours and mean nothing at another size."""
PRELOADED = ["peft", "transformers.models.distilbert.modeling_distilbert"]

PAGES = [page for page in MANUAL if page.name not in MEASUREMENTS and list(blocks(page))]


@pytest.fixture(scope="session")
def files(tmp_path_factory, preloaded):
    folder = tmp_path_factory.mktemp("files")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("FEDSIM_DATA", str(tmp_path_factory.mktemp("data")))
        patch.setattr(downloads, "read", example_files.public_set)
        children.warm_up(*PRELOADED)
        example_files.write_all(folder)
        yield folder


class Reader:
    """Does what a page says, in the working folder."""

    def __init__(self):
        self.variables = {"__name__": "__main__"}
        self.shrinks = True

    def follow(self, page, block):
        if block.language == "text" or block.remark.startswith("not run: "):
            return
        named = re.match(r"file: (\S+)", block.remark) or re.match(r"# (\w+\.(?:py|toml))\n", block.code)
        if named:
            Path(named[1]).write_text(block.code, encoding="utf-8")
        elif block.language == "python":
            # The empty lines make a traceback point at the page's own.
            exec(compile("\n" * (block.line - 1) + block.code, page, "exec"), self.variables)
        elif block.language == "sh":
            for line in block.code.replace("\\\n", "").splitlines():
                for command in line.split(" && "):
                    self.type(command)
        elif block.language == "console":
            command, *shown = block.code.splitlines()
            printed = self.type(command.removeprefix("$ ")).splitlines()
            assert [line for line in shown if line not in printed] == []
        else:
            pytest.fail(f"{page.name}:{block.line} is a {block.language!r} block that nothing runs or saves")

    def type(self, command):
        """Run a command, and return what it printed."""
        print("$", command)
        words = shlex.split(command.replace("python run_sim.py", "fedsim run"), comments=True)
        if words[:2] == ["pip", "install"]:
            return ""
        if words[0] != "fedsim":
            path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
            variables = os.environ | {"PATH": path}
            return subprocess.check_output(command, shell=True, env=variables, text=True, timeout=120)
        if words[-2] == ">":
            printed = self._fedsim(words[1:-2])
            Path(words[-1]).write_text(printed, encoding="utf-8")
            return ""
        return self._fedsim(words[1:])

    def _fedsim(self, arguments):
        self.shrinks = arguments[0] not in SELF_SIZED
        with redirect_stdout(io.StringIO()) as output:
            status = main(arguments)
        self.shrinks = True
        print(output.getvalue())
        assert status == 0, f"fedsim {shlex.join(arguments)}"
        return output.getvalue()


@pytest.fixture
def reader(files, tmp_path, monkeypatch):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    reader = Reader()
    read_layers = run_settings._read_layers

    def with_small(given):
        return [*read_layers(given), dict(SMALL)] if reader.shrinks else read_layers(given)

    monkeypatch.setattr(run_settings, "_read_layers", with_small)
    return reader


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_run(page, reader):
    for block in blocks(page):
        reader.follow(page, block)
