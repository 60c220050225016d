"""Run a command under the stand-in for the CUDA driver, such as: run.py --gpus 4 -- pytest -m gpu"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import library


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=1, help="how many devices the command sees")
    parser.add_argument("--require", action="store_true", help="fail if the stand-in is unavailable")
    parser.add_argument("command", nargs="+")
    arguments = parser.parse_args()

    # The library is built for this Python's torch, so `python` and `pytest` must be this Python's.
    prepend("PATH", Path(sys.executable).parent)
    try:
        prepend("LD_PRELOAD", library.find_or_build())
    except library.Unavailable as error:
        reason = f"the stand-in for CUDA is unavailable: {error}"
        if arguments.require:
            return reason
        print(reason, file=sys.stderr)
        os.environ["STANDIN_UNAVAILABLE"] = reason
        return run(arguments.command)

    prepend("PYTHONPATH", Path(__file__).resolve().with_name("startup"))
    with tempfile.TemporaryDirectory(prefix="standin-") as mail:
        os.environ["STANDIN_MAIL"] = mail
        os.environ["STANDIN_GPUS"] = str(arguments.gpus)
        return run(arguments.command)


def prepend(variable, path):
    others = os.environ.get(variable)
    os.environ[variable] = f"{path}{os.pathsep}{others}" if others else str(path)


def run(command):
    """The command's exit status, as a shell gives it."""
    process = subprocess.Popen(command)
    # The terminal sends Ctrl-C to the command as well.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda number, frame: process.terminate())
    status = process.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
