"""Every command reads its flags by the same rules."""

import pytest

from fedsim.cli.main import COMMANDS, main
from fedsim.cli.parser import read_options

KINDS = {"each": bool, "log_x": bool, "plot": str, "no_plot": bool, "pick": str, "step_time": float}


@pytest.mark.parametrize(
    ("line", "arguments", "values"),
    [
        ("a --each 0 1 --plot x.png b", ["a", "0", "1", "b"], {"each": True, "plot": "x.png"}),
        ("--Step_Time=-1e-3 --EACH False", [], {"step_time": -0.001, "each": False}),
        ("--log-x --no_log_x --no-plot a", ["a"], {"log_x": False, "no_plot": True}),
        ("--pick lr --pick mu --plot a --figure b", [], {"pick": "lr,mu", "plot": "b"}),
        ("--each -- --plot -a", ["--plot", "-a"], {"each": True}),
    ],
)
def test_arguments_may_stand_among_flags(line, arguments, values):
    assert read_options(line.split(), KINDS, {"figure": "plot"}, ["pick"]) == (arguments, values)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run --Batch_Sise 3", "Did you mean --batch-size?"),
        ("sweep --Batch_Sise 3", "Did you mean --batch-size?"),
        ("partition --Cleints 3", "Did you mean --clients?"),
        ("check fedprox --Muu 3", "Did you mean --mu?"),
        ("compare --Per_Cleint", "Did you mean --per-client?"),
        ("compare --no-format", "unknown flag"),
        ("compare --format", "--format needs a value"),
        ("doctor --Timeuot 3", "Did you mean --timeout?"),
        ("doctor 3", "only --timeout"),
        ("list --models", "takes none"),
        ("run localsgd", "'localsgd' is not a flag"),
    ],
)
def test_a_slip_is_refused_with_the_way_out(line, cause, capsys):
    assert main(line.split()) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("spelling", ["-h", "--HELP"])
def test_every_command_has_help(command, spelling, capsys):
    assert main([command, spelling]) == 0
    assert capsys.readouterr().out.startswith(f"usage: fedsim {command}")
