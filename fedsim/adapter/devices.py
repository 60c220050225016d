"""Running a model on the worker's device, whichever device its own code names."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedsim.adapter.snapshot import places_of


class Redirect(TorchFunctionMode):
    """Turns `.to("cuda")`, `.cuda()`, `device="cuda:0"` and the like into `device`. `.cpu()` stays."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.redirected = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function is Tensor.cuda:
            self.redirected = True
            return args[0].to(self._device)
        if function is Tensor.type and len(args) > 1 and isinstance(args[1], type):
            # A legacy type, such as `torch.cuda.FloatTensor`, names a device too.
            legacy: Any = args[1]
            if isinstance(getattr(legacy, "dtype", None), torch.dtype):
                return args[0].to(self._instead_of("cuda" if legacy.is_cuda else "cpu"), legacy.dtype)
        if function is Tensor.to and len(args) > 1 and isinstance(args[1], str | int | torch.device):
            args = (args[0], self._instead_of(args[1]), *args[2:])
        if kwargs.get("device") is not None:
            kwargs["device"] = self._instead_of(kwargs["device"])
        return function(*args, **kwargs)

    def _instead_of(self, named: str | int | torch.device) -> torch.device:
        device = torch.device("cuda", named) if isinstance(named, int) else torch.device(named)
        if device.type == "meta":
            return device
        self.redirected |= device != self._device
        return self._device


@contextmanager
def everything_on(device: torch.device) -> Iterator[None]:
    """Make tensors on `device`, both where the code names another device and where it names none."""
    with device, Redirect(device):
        yield


def move_other_tensors(model: nn.Module, device: torch.device) -> None:
    """Move what `model.to` leaves behind: plain tensor attributes, and tensors in globals and closures."""
    for place in places_of(model).values():
        value = place.get()
        if isinstance(value, Tensor) and value.is_leaf and value.device != device:
            # Through `data`, so that every reference to the tensor follows.
            value.data = value.data.to(device)
