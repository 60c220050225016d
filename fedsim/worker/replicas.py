"""Each worker holds its own copy of the server. These checks keep the copies the same."""

import math
import zlib

import torch
from torch import Tensor, nn

from fedsim.errors import RunFailed
from fedsim.exchange.collectives import Group
from fedsim.state.layout import Layout
from fedsim.util.tensors import Rows

# Unlike machines may round an algorithm's `update` differently, but by no more than this.
_ROUNDING = 1e-4
_PIECE = 2**16


def start_alike(tensors: Rows, group: Group) -> None:
    """Give all workers the first one's values. Seeding cannot reach a generator that a model made itself."""
    for name in _differing(tensors, group):
        group.broadcast_on_host(tensors[name])


def require_alike(tensors: Rows, group: Group, rounds: int) -> None:
    """End the run if the workers' copies have parted. Copies that differ by rounding take the first one's."""
    for name in _differing(tensors, group):
        own = tensors[name].clone()
        group.broadcast_on_host(tensors[name])
        gaps = group.all_gather(_relative_gap(own, tensors[name]))
        for rank, gap in enumerate(gaps):
            if not gap <= _ROUNDING:
                raise RunFailed(
                    f"after round {rounds}, workers 0 and {rank} differ by {gap:.2%} in the {name}, "
                    "of which each should hold the same copy. Either the algorithm's `update` depends on its "
                    "process (a generator of its own, the time, a global), or the sum over the workers is "
                    "faulty, which `fedsim doctor` tests"
                )


def module_tensors(module: nn.Module) -> Rows:
    """All of them: weights, buffers and plain attributes."""
    found: Rows = dict(module.named_parameters()) | dict(module.named_buffers())
    for path, part in module.named_modules():
        prefix = f"{path}." if path else ""
        found |= {prefix + key: value for key, value in vars(part).items() if isinstance(value, Tensor)}
    return {name: tensor.detach() for name, tensor in found.items() if tensor.layout == torch.strided}


def fingerprint(layout: Layout) -> float:
    """A number that tells the constants in `model.pt` from others, and that rounding barely moves."""
    tracked = {name for slots in layout.slots.values() for slot in slots for name in slot.names}
    constants = layout.module.state_dict().keys() - tracked
    places = torch.arange(_PIECE, dtype=torch.float64).sin_().add_(1)
    total = 0.0
    for name, tensor in module_tensors(layout.module).items():
        if name in constants:
            for piece in tensor.flatten().split(_PIECE):
                sizes = piece.to("cpu", torch.float64).abs().nan_to_num(nan=0, posinf=0)
                total += float(sizes @ places[: len(sizes)])
    return total


def _differing(tensors: Rows, group: Group) -> list[str]:
    if group.size == 1:
        return []
    all_gather = group.all_gather({name: _checksum(tensor) for name, tensor in tensors.items()})
    return [name for name in tensors if len({checksums[name] for checksums in all_gather}) > 1]


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def _relative_gap(own: Tensor, first: Tensor) -> float:
    size = float(first.double().nan_to_num().norm())
    gap = float((own.double().nan_to_num() - first.double().nan_to_num()).norm())
    if not gap:
        return 0.0
    return gap / size if size else math.inf
