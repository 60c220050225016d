"""Running a tracker or a browser away from the network."""

import shutil
import subprocess
import sys

import pytest
from running import ROOT


def offline():
    """The prefix that runs a command where it can reach no other host, with loopback up for the workers."""
    for flags in ("-n", "-rn") if shutil.which("unshare") else ():
        if subprocess.run(["unshare", flags, "true"], capture_output=True).returncode == 0:
            return ["unshare", flags, sys.executable, ROOT / "benchmarks/peers/offline.py"]
    pytest.skip("needs a network namespace")
