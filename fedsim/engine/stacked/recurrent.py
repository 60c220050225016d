"""The rules for `nn.LSTM` and `nn.GRU`. Only the product with the last state waits for each time step."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fedsim.engine.stacked import kernels, tokens
from fedsim.engine.stacked.lstm import through_time
from fedsim.engine.stacked.tensor import Operand, Stacked, clients_of, product_dtype, rows_of, rule

_WIDE = 128
"""From this size of the state, a CPU gains nothing from taking its clients' time steps together."""


class _Weights(NamedTuple):
    """Of one layer in one direction, each with a row for each client."""

    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None


States = list[Tensor]
"""[client, batch, hidden] each: an LSTM's output and cell, or a GRU's output."""
Layer = Callable[[Tensor, States, _Weights], tuple[Tensor, States]]
"""From [client, time, batch, feature] inputs and the first states, to such outputs and the last states."""


def _lstm_layer(inputs: Tensor, states: States, weights: _Weights) -> tuple[Tensor, States]:
    if inputs.is_cpu and (len(inputs) == 1 or weights.hidden.shape[2] >= _WIDE):
        return _lstm_in_turn(inputs, states, weights)
    dtype = product_dtype(inputs)
    bias = None
    if weights.input_bias is not None and weights.hidden_bias is not None:
        bias = (weights.input_bias + weights.hidden_bias).to(dtype)
    gates = tokens.dense(inputs.to(dtype), weights.input.to(dtype), bias)
    outputs, cell = through_time(gates, states[0].to(dtype), states[1], weights.hidden.to(dtype))
    return outputs, [outputs[:, -1], cell]


def _lstm_in_turn(inputs: Tensor, states: States, weights: _Weights) -> tuple[Tensor, States]:
    """Torch's fused kernel for each client, which keeps that client's weight in the cache."""
    has_biases = weights.input_bias is not None
    results = []
    operands = inputs, *states, *(weight for weight in weights if weight is not None)
    # The backward pass of `unbind` would copy even a lone client's gradient.
    each = [[rows.squeeze(0)] if len(rows) == 1 else rows.unbind() for rows in operands]
    for input, hidden, cell, *own in zip(*each, strict=True):
        results.append(
            torch.lstm(input, (hidden[None], cell[None]), own, has_biases, 1, 0.0, True, False, False)
        )
    outputs, hiddens, cells = zip(*results, strict=True)
    return torch.stack(outputs), [torch.cat(hiddens), torch.cat(cells)]


def _gru_layer(inputs: Tensor, states: States, weights: _Weights) -> tuple[Tensor, States]:
    dtype = product_dtype(inputs)
    matrix, recurrent, *biases = (weight if weight is None else weight.to(dtype) for weight in weights)
    assert matrix is not None and recurrent is not None
    (hidden,) = states
    outputs = []
    for from_input in tokens.dense(inputs.to(dtype), matrix, biases[0]).unbind(1):
        from_hidden = tokens.dense(hidden.to(dtype), recurrent, biases[1])
        gates, new = from_input.tensor_split([2 * hidden.shape[-1]], -1)
        hidden_gates, hidden_new = from_hidden.tensor_split([2 * hidden.shape[-1]], -1)
        reset, update = (gates + hidden_gates).sigmoid().chunk(2, -1)
        candidate = torch.addcmul(new, reset, hidden_new).tanh()
        hidden = torch.addcmul(candidate, update, hidden - candidate)
        outputs.append(hidden)
    return torch.stack(outputs, 1), [hidden]


def _recurrent(
    layer: Layer,
    input: Operand,
    hx: Operand | Sequence[Operand],
    params: Sequence[Operand],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Stacked, ...]:
    if not isinstance(has_biases, bool):
        raise NotImplementedError("a packed sequence")
    directions = 2 if bidirectional else 1
    count = 4 if has_biases else 2
    if len(params) != num_layers * directions * count:
        raise NotImplementedError("an LSTM with proj_size")
    first = hx if isinstance(hx, Sequence) else [hx]
    clients = clients_of(input, *first, *params)
    inputs = rows_of(input, clients)
    inputs = inputs.transpose(1, 2) if batch_first else inputs
    last = []
    for depth in range(num_layers):
        if depth and train and dropout:
            inputs = kernels.token_dropout(inputs, dropout)
        outputs = []
        for number in range(depth * directions, (depth + 1) * directions):
            weights = _Weights(*(rows_of(param, clients) for param in params[number * count :][:count]))
            is_reversed = number % directions == 1
            states = [rows_of(state, clients)[:, number] for state in first]
            output, states = layer(inputs.flip(1) if is_reversed else inputs, states, weights)
            outputs.append(output.flip(1) if is_reversed else output)
            last.append(states)
        inputs = torch.cat(outputs, -1) if bidirectional else outputs[0]
    output = inputs.transpose(1, 2) if batch_first else inputs
    return Stacked(output), *(Stacked(torch.stack(states, 1)) for states in zip(*last, strict=True))


rule(torch.lstm)(partial(_recurrent, _lstm_layer))
rule(torch.gru)(partial(_recurrent, _gru_layer))
