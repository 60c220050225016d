"""An LSTM's walk through time for many clients, with all that need not wait taken out of the loop."""

from typing import Any

import torch
from torch import Tensor

from fedsim.engine.stacked import tokens


def through_time(from_inputs: Tensor, hidden: Tensor, cell: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The [client, time, batch, hidden] outputs, and the last cell.

    `from_inputs` is the inputs' part of the gates, biases included. `weight` is for the last output.
    """
    outputs, cell = _Walk.apply(from_inputs.transpose(0, 1), hidden, cell, weight)
    return outputs.transpose(0, 1), cell


class _Walk(torch.autograd.Function):
    """Its tensors are [time, client, batch, ...]. Gates and cells stay in fp32 under bf16."""

    @staticmethod
    def forward(
        ctx: Any, from_inputs: Tensor, hidden: Tensor, cell: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        exact = torch.promote_types(weight.dtype, torch.float32)
        gates = from_inputs.to(exact, copy=True, memory_format=torch.contiguous_format)
        outputs = hidden.new_empty(len(gates) + 1, *hidden.shape)
        cells = torch.empty_like(outputs, dtype=exact)
        candidates = torch.empty_like(cells[1:])
        squashed = torch.empty_like(candidates)
        outputs[0] = hidden
        cells[0] = cell
        hidden, cell = outputs[0], cells[0]
        transposed = weight.mT
        steps = zip(gates, *gates.chunk(4, -1), candidates, cells[1:], squashed, outputs[1:], strict=True)
        for gate, let_in, keep, raw, let_out, candidate, new_cell, squash, output in steps:
            gate.add_(torch.bmm(hidden, transposed))
            torch.tanh(raw, out=candidate)
            gate.sigmoid_()
            cell = torch.mul(keep, cell, out=new_cell).addcmul_(let_in, candidate)
            hidden = torch.mul(let_out, torch.tanh(cell, out=squash), out=output)
        ctx.save_for_backward(gates, candidates, cells, squashed, outputs, weight)
        return outputs[1:], cell

    @staticmethod
    def backward(ctx: Any, for_outputs: Tensor, for_cell: Tensor) -> tuple[Tensor | None, ...]:
        gates, candidates, cells, squashed, outputs, weight = ctx.saved_tensors
        let_in, keep, _, let_out = gates.chunk(4, -1)
        # How each gate's input moves the cell, or for the last gate the output.
        slopes = torch.addcmul(gates, gates, gates, value=-1).unflatten(-1, (4, -1))
        slopes[..., 0, :].mul_(candidates)
        slopes[..., 1, :].mul_(cells[:-1])
        torch.addcmul(let_in, let_in * candidates, candidates, value=-1, out=slopes[..., 2, :])
        slopes[..., 3, :].mul_(squashed)
        through_output = torch.addcmul(let_out, let_out * squashed, squashed, value=-1)
        for_gates = torch.empty_like(gates, dtype=weight.dtype)
        for_hiddens = for_outputs.to(gates.dtype, copy=True, memory_format=torch.contiguous_format)
        for_cell = for_cell.clone()
        spread = for_cell.unsqueeze(-2)
        from_later = None
        columns = for_hiddens, through_output, keep, slopes.flatten(-2), slopes[..., :3, :], slopes[..., 3, :]
        steps = list(zip(*columns, for_gates, strict=True))
        for for_hidden, through, kept, slope, cell_slope, output_slope, for_gate in reversed(steps):
            if from_later is not None:
                for_hidden.add_(from_later)
            for_cell.addcmul_(for_hidden, through)
            cell_slope.mul_(spread)
            output_slope.mul_(for_hidden)
            for_cell.mul_(kept)
            from_later = torch.bmm(for_gate.copy_(slope), weight)
        by_client = for_gates.transpose(0, 1).contiguous()
        for_weight = None
        if ctx.needs_input_grad[3]:
            earlier = outputs[:-1].transpose(0, 1).flatten(1, 2)
            for_weight = tokens.product(by_client.flatten(1, 2).mT, earlier)
        return by_client.transpose(0, 1), from_later, for_cell, for_weight
