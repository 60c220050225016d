"""A user's own algorithm: from a folder, a file, a script or a prompt."""

import subprocess
import sys

import pytest
import torch
from reference import BASE, UNEQUAL, assert_same, normed, write_data
from running import ROOT

import fedsim
from fedsim.cli.main import main

DAMPED = '''from fedsim import Algorithm


class Damped(Algorithm):
    step_size: float = 1.0
    """How much of the mean change to take."""

    def update(self, server, mean):
        server.x += self.step_size * mean["delta"]
'''


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data(tmp_path / "data.npz", UNEQUAL)
    (tmp_path / "algorithms").mkdir()
    for path in ("my.py", "algorithms/damped.py"):
        (tmp_path / path).write_text(DAMPED)
    return tmp_path


def model_of(**flags):
    return torch.load(fedsim.run(**BASE, dataset="data.npz", model=normed, tau=2, **flags).path / "model.pt")


def test_every_way_of_naming_an_algorithm_runs_it(here):
    expected = model_of(algo="fedavg", server_lr=0.5, weighting="uniform", keep_momentum=True)
    for algo in ("damped", "my.py", "my.py:Damped"):
        assert_same(model_of(algo=algo, step_size=0.5), expected)


def test_a_dropped_in_algorithms_config_works_from_another_folder(here, monkeypatch):
    first = fedsim.run(**BASE, algo="damped", step_size=0.5, dataset="data.npz", model="linear")
    (here / "elsewhere").mkdir()
    monkeypatch.chdir(here / "elsewhere")
    again = fedsim.run(config=first.path, quiet=True)
    assert_same(torch.load(again.path / "model.pt"), torch.load(first.path / "model.pt"), 0)


def test_an_editable_install_does_not_hide_a_users_algorithms_folder(here):
    # Such an install puts the clone, which has an algorithms/ of its own, at the end of the path.
    script = f"import sys; sys.path.append({str(ROOT)!r}); from algorithms.damped import Damped"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_example_at_blend_1_is_fedavg(here):
    example = str(ROOT / "examples" / "fedcm.py")
    assert_same(model_of(algo=example, blend=1, server_lr=1), model_of(algo="fedavg", server_lr=1))


@pytest.mark.parametrize(
    "argv", [["run", "--algo", "my.py:Damped", "--help"], ["run", "--algo=damped", "-h"], ["list"]]
)
def test_fields_are_flags_with_help(here, capsys, argv):
    assert main(argv) == 0
    assert "--step-size X How much of the mean change to take (1.0)" in " ".join(
        capsys.readouterr().out.split()
    )


@pytest.mark.parametrize(
    ("old", "new", "status", "words"),
    [
        ("import Algorithm", "import Algorithm, Nothing", 2, "my.py, line 1"),
        ("server, mean):", "server, mean)", 2, "line 8"),
        ('mean["delta"]', 'mean["detla"]', 2, 'my.py, line 9: server.x += self.step_size * mean["detla"]'),
        ("self.step_size *", "1 / (2 - server.round) *", 1, "my.py, line 9"),
        ("(Algorithm)", "", 2, "not a subclass of fedsim.Algorithm"),
        ("step_size: float = 1.0", "lr: float = 1.0", 2, "fedsim's own --lr"),
        ("step_size: float = 1.0", "step_size: float", 2, "needs --step-size"),
        ("def update", "def udpate", 2, "Did you mean update"),
        ("step_size: float = 1.0", "overlap: bool = True", 2, "ClassVar"),
    ],
)
def test_an_error_shows_the_users_line_or_the_way_out(here, capsys, old, new, status, words):
    (here / "my.py").write_text(DAMPED.replace(old, new))
    flags = "--algo my.py:Damped --dataset data.npz --model linear --rounds 4 --workers 2 --quiet"
    assert main(["run", *flags.split()]) == status
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("argv", "words"), [("run --algo my --help", "in full: my.py"), ("--algo my.py", "fedsim run --algo")]
)
def test_a_slip_on_the_command_line_names_the_way_out(here, capsys, argv, words):
    assert main(argv.split()) == 2
    assert words in capsys.readouterr().err


def test_a_broken_file_in_the_folder_troubles_no_other_algorithm(here):
    (here / "algorithms" / "draft.py").write_text("def (")
    assert main(["list"]) == 0
    assert fedsim.run(**BASE, algo="damped", dataset="data.npz", model="linear").status == "done"


def test_an_edited_copy_of_a_built_in_is_not_passed_over(here, capsys):
    (here / "algorithms" / "fedavg.py").write_text("import another_framework")
    assert main(["run", "--algo", "fedavg", "--help"]) == 0
    (here / "algorithms" / "fedavg.py").write_text(DAMPED)
    assert main(["run", "--algo", "fedavg", "--help"]) == 2
    assert "--algo algorithms/fedavg.py" in capsys.readouterr().err


def test_classes_and_functions_typed_at_a_prompt(here):
    """As in a notebook: `__main__` has no file, there is no main guard, and a class is defined anew."""
    session = f"""{DAMPED}
import fedsim, torch

def net(input_shape, classes):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(32, classes))

def losses():
    # In bf16 only the last round would be scored in fp32, so equal models would not have equal losses.
    flags = dict(dataset="data.npz", rounds=3, eval_every=1, precision="fp32", quiet=True)
    run = fedsim.run(algo=Damped, model=net, **flags)
    return run.metrics.test_loss

print("once", losses().nunique())

class Damped(Algorithm):
    def update(self, server, mean):
        pass

print("again", losses().nunique())
"""
    done = subprocess.run([sys.executable, "-"], input=session, capture_output=True, text=True, timeout=300)
    assert done.stdout.split() == ["once", "4", "again", "1"], done.stderr
