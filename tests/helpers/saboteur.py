"""An algorithm that goes wrong on request, and small models, for the tests of failures.

The trouble comes from the environment, so that a run can be resumed without it and with the same settings.
"""

import math
import os
import signal
import sys
import time
from dataclasses import dataclass

from fedsim import Algorithm, RunFailed


@dataclass(frozen=True)
class Saboteur(Algorithm):
    """Local SGD with state on both sides. TROUBLE is `kind round rank`.

    With ROUNDS=long, every round counts as one that a stop does not wait for. Otherwise none after the
    first does, however busy the machine is.
    """

    def init(self, clients, server):
        from fedsim.worker import control

        control._LONG_ROUND = 0 if os.environ.get("ROUNDS") == "long" else math.inf
        clients.state["pull"], server.state["u"] = clients.zeros(), server.zeros()

    def correct(self, clients, server):
        import torch.distributed as dist

        kind, number, rank = os.environ.get("TROUBLE", "none -1 0").split()
        # A lone worker has no process group. Neither has the preflight, which only rehearses round 0.
        is_worker = dist.is_initialized() or server.round > 0
        own_rank = dist.get_rank() if dist.is_initialized() else 0
        if is_worker and (server.round, own_rank) == (int(number), int(rank)):
            _cause(kind, clients)
        clients.grad += 0.1 * clients.state["pull"]

    def send(self, clients, server):
        clients.state["pull"] = 0.5 * clients.state["pull"] + clients.x - server.x
        return {"delta": clients.x - server.x}

    def update(self, server, mean):
        server.x += server.state["u"].mul_(0.3).add_(mean["delta"])


def _cause(kind, clients):
    import resource

    import torch

    match kind:
        case "raise":
            raise ZeroDivisionError("the saboteur struck")
        case "give-up":
            raise RunFailed("the workers' models differ")
        case "collective":
            raise torch.distributed.DistBackendError("a link is down")
        case "pause":
            gate = os.environ["GATE"]
            if not os.path.exists(f"{gate}.open"):
                os.mkdir(f"{gate}.reached")
            while not os.path.exists(f"{gate}.open"):
                time.sleep(0.01)
        case "exit":
            os._exit(0)
        case "memory":
            torch.empty(2**55)
        case "nan":
            clients.grad.fill_(torch.nan)
        case "hang":
            if mark := os.environ.get("STRUCK"):
                os.mkdir(mark)
            time.sleep(600)
        case "slow":
            time.sleep(0.1)
        case "full":
            # Python would keep a truncated .pyc of any later import, which breaks every later process.
            sys.dont_write_bytecode = True
            resource.setrlimit(resource.RLIMIT_FSIZE, (4000, resource.RLIM_INFINITY))
        case _:
            os.kill(os.getpid(), signal.Signals[kind])


def dropout(input_shape, classes):
    from torch import nn

    layers = nn.Linear(input_shape[0], 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.3)
    return nn.Sequential(*layers, nn.Linear(32, classes))


def too_few_outputs(input_shape, classes):
    from torch import nn

    return nn.Linear(input_shape[0], classes - 1)
