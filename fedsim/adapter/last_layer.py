"""Making sure that `fedsim.head`, which goes by the order of definition, finds the layer that runs last."""

from contextlib import ExitStack

import torch
from torch import nn

from fedsim.adapter.forward import Forward
from fedsim.adapter.snapshot import undone
from fedsim.algorithm import dense_layers, head
from fedsim.errors import require
from fedsim.tasks.task import Fields
from fedsim.util.seeding import reseeded


@torch.no_grad()
def require_head_runs_last(forward: Forward, samples: Fields) -> None:
    module = forward.module
    called: list[nn.Module] = []
    was_training = module.training
    with ExitStack() as stack, undone(module), reseeded(0):
        for layer in dense_layers(module):
            stack.enter_context(layer.register_forward_pre_hook(lambda layer, _: called.append(layer)))
        forward.set_training(False)
        stack.callback(forward.set_training, was_training)
        forward.output(samples)
    names = {layer: name for name, layer in module.named_modules()}
    require(
        not called or called[-1] is head(module),
        f"this algorithm takes the layer that the model defines last, {names[head(module)]}, for its head, "
        f"but {names[called[-1]] if called else ''} runs last; define the output layer after all others",
    )
