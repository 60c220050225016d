"""The `fedsim` command: it picks the subcommand, and turns errors into exit statuses."""

import importlib
import signal
import sys

import fedsim
from fedsim.errors import BadInput, RunFailed, require
from fedsim.util.names import choose
from fedsim.util.terminal import complain, discard_output

COMMANDS = {
    "run": "simulate one algorithm",
    "compare": "tables, plots and a report from finished or running runs",
    "sweep": "run every combination of some flags' values",
    "eval": "score a run's model on its own or other data",
    "partition": "show how a split deals the data out, without training",
    "list": "the algorithms, models, data sets, partitions and configs",
    "check": "test an algorithm against the contract that the built-in ones pass",
    "doctor": "test this machine's GPUs and the links between them",
}


def main(argv: list[str] | None = None) -> int:
    try:
        status = _dispatch(*(sys.argv[1:] if argv is None else argv) or ["--help"])
        sys.stdout.flush()
        return status
    except (BadInput, RunFailed) as error:
        complain(str(error))
        return 2 if isinstance(error, BadInput) else 1
    except KeyboardInterrupt:
        complain("interrupted")
        return 130
    except BrokenPipeError:
        # As after `| head`.
        discard_output()
        return 128 + signal.SIGPIPE


def _dispatch(command: str, *rest: str) -> int:
    if command in ("-h", "--help", "help"):
        print("usage: fedsim COMMAND [FLAGS]\n\nEach command takes --help.\n")
        print("\n".join(f"  {name:<11}{purpose}" for name, purpose in COMMANDS.items()))
        return 0
    if command == "--version":
        print(f"fedsim {fedsim.__version__}")
        return 0
    require(not command.startswith("-"), f"a command comes before the flags, as in: fedsim run {command} ...")
    # Each command is imported only when chosen, so that none pays for another's libraries.
    return importlib.import_module(f"fedsim.cli.{choose('command', command, COMMANDS)}").main([*rest])
