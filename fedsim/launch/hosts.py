"""Which ranks share a machine and its GPUs. They find out themselves, since only torchrun would say."""

import os
import socket
from dataclasses import dataclass

import torch

from fedsim.process import environment


@dataclass(frozen=True)
class Host:
    """What one rank sees of its machine."""

    name: str
    address: str | None
    """On the route to MASTER_ADDR. It tells containers of one name apart."""
    hardware: tuple[object, ...]
    """The GPUs that the rank may use, or else its cores. srun may give each task its own."""

    @property
    def machine(self) -> tuple[str, str | None]:
        return self.name, self.address


def look_around(use_gpus: bool) -> Host:
    address = environment.address_towards(os.environ["MASTER_ADDR"])
    if use_gpus and torch.cuda.is_available():
        # An index says nothing by itself: where each task is confined to one GPU, it is 0 in all of them.
        gpus = [str(torch.cuda.get_device_properties(gpu).uuid) for gpu in range(torch.cuda.device_count())]
        return Host(socket.gethostname(), address, (os.environ.get("CUDA_VISIBLE_DEVICES"), *gpus))
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return Host(socket.gethostname(), address, tuple(cores))


def sharers(hosts: list[Host], rank: int) -> list[int]:
    """The ranks that divide the same hardware among them as `rank` does, itself included."""
    return [other for other, host in enumerate(hosts) if host == hosts[rank]]


def choose_interfaces(hosts: list[Host], rank: int) -> None:
    others = [host for host in hosts if host.machine != hosts[rank].machine]
    if not others:
        environment.keep_to_loopback()
        return
    # The first machine may reach MASTER_ADDR by loopback, and then goes by its route to another.
    environment.route_gloo([os.environ["MASTER_ADDR"], *(host.address for host in others if host.address)])
