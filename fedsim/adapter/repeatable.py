"""Small tools that make two passes through a model comparable."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fedsim.util.seeding import host_random_state

_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout}
_ATTENTION = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}
"""Where `dropout_p` comes among the arguments."""
_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}


class NoDropout(TorchFunctionMode):
    """Engines draw different masks, so they are compared without any."""

    skipped = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _DROPOUTS:
            self.skipped = True
            return args[0]
        place = _ATTENTION.get(function)
        if function in _RECURRENT:
            # A packed sequence takes two arguments, so the place varies.
            place = next(place for place, value in enumerate(args) if isinstance(value, bool)) + 2
        if place is not None and place < len(args):
            self.skipped |= args[place] > 0
            args = (*args[:place], 0.0, *args[place + 1 :])
        elif place is not None and kwargs.get("dropout_p"):
            self.skipped = True
            kwargs = kwargs | {"dropout_p": 0.0}
        return function(*args, **kwargs)


@torch.no_grad()
def nudge(weights: Iterable[Tensor], step: int = 0) -> None:
    """Move weights by about a tenth, as training would. Weights at zero would hide what lies behind them."""
    for weight in weights:
        wave = torch.arange(weight.numel(), dtype=weight.dtype, device=weight.device).add_(step + 1).sin_()
        weight += wave.view(weight.shape).mul_((0.1 * weight).masked_fill_(weight == 0, 0.02))


def random_state(device: torch.device) -> bytes:
    """It changes whenever a number is drawn from Python's, NumPy's or torch's own generators."""
    on_gpu = torch.cuda.get_rng_state(device).tolist() if device.type == "cuda" else []
    return host_random_state() + bytes(on_gpu)
