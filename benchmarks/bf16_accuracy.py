"""The default run's accuracy in bf16, on a CPU that lacks it: python benchmarks/bf16_accuracy.py.

There torch's own bf16 convolutions are too slow for a whole run. These round the operands, the result and
all gradients to bf16 and add in fp32, as the instructions do. All else is `--precision bf16` as it is.
"""

import tempfile

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import fedsim
from fedsim.models.convnets import cnn


def rounded_conv2d(*args: object) -> Tensor:
    if not torch.is_autocast_enabled("cpu") or not isinstance(args[0], Tensor):
        return torch.conv2d(*args)
    operands = [arg.bfloat16().float() if isinstance(arg, Tensor) else arg for arg in args]
    with torch.autocast("cpu", enabled=False):
        return torch.conv2d(*operands).bfloat16()


def model(shape: tuple[int, ...], classes: int) -> nn.Module:
    """Each worker calls this, and so takes the stand-in."""
    F.conv2d = rounded_conv2d
    return cnn(shape, classes)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as out:
        run = fedsim.run(model=model, device="cpu", precision="bf16", engine="tuned", out=out)
        print(f"{run.info['precision']}: {run.metrics.test_acc.iloc[-1]:.2f}%")
