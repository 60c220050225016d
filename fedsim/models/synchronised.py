"""Refusing models that do their own averaging."""

from typing import TYPE_CHECKING

from fedsim.errors import require

if TYPE_CHECKING:
    from torch import nn


def refuse_synchronised(model: "nn.Module") -> None:
    """Refuse parts that communicate at every step, under which local steps would silently not be local."""
    from torch import nn

    for module in model.modules():
        require(
            not isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel),
            f"the model is wrapped in {type(module).__name__}, which averages gradients at every step; "
            "use the bare model, as fedsim does the averaging",
        )
        require(
            not isinstance(module, nn.SyncBatchNorm),
            "the model uses SyncBatchNorm, which mixes the clients' batches at every step; "
            "use BatchNorm or GroupNorm",
        )
