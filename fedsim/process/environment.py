"""The variables that torch, OpenMP, NCCL and Gloo read in a worker. The user's own values always win."""

import os
import socket
import sys
from ipaddress import ip_address

import psutil

DEFAULTS = {
    # Idle OpenMP threads spin for milliseconds by default, which slows a run fifty-fold on a busy machine.
    "GOMP_SPINCOUNT": "3000",
    # torch would hand some products to Triton, which compiles them first and fails without a C compiler.
    "TORCH_DISABLE_NATIVE_JIT": "1",
    # Sums inside an NVSwitch can differ from call to call, and a resume must give the same bits.
    "NCCL_NVLS_ENABLE": "0",
}


def set_defaults() -> None:
    """Call it before torch is imported, which is when the first two are read."""
    for name, value in DEFAULTS.items():
        os.environ.setdefault(name, value)


def keep_to_loopback() -> None:
    """Have the back ends listen on no other interface."""
    loopback = "lo" if sys.platform == "linux" else "lo0"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
    os.environ.setdefault("NCCL_RAS_ENABLE", "0")


def address_towards(host: str) -> str | None:
    """This machine's address on the route to `host`, if there is one."""
    try:
        # A name's IPv6 address is often link-local, so IPv4 goes first.
        family, kind, _, _, target = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))
        with socket.socket(family, kind) as probe:
            # This only looks the route up. Nothing is sent.
            probe.connect(target)
            return probe.getsockname()[0]
    except OSError:
        return None


def route_gloo(hosts: list[str]) -> None:
    """Have Gloo use the interface towards the first of these hosts that is not reached by loopback.

    Left alone it offers the others whatever this machine's name resolves to, often 127.0.1.1.
    """
    for address in map(address_towards, hosts):
        if address is None or ip_address(address).is_loopback:
            continue
        for interface, entries in psutil.net_if_addrs().items():
            if any(entry.address == address for entry in entries):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
                return
