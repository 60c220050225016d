"""Runs a command with telemetry off, inside the empty network namespace that `UNSHARE` makes."""

import fcntl
import os
import socket
import struct
import sys

UNSHARE = ["unshare", "--map-root-user", "--net"]
QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name this holds on Linux too: Ray uses loopback, and does not look for an outside address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
SIOCSIFFLAGS, IFF_UP = 0x8914, 0x1

if __name__ == "__main__":
    # A new namespace's loopback is down. This is `ip link set lo up`, which slim images lack.
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    os.execve(sys.argv[1], sys.argv[1:], os.environ | QUIET)
