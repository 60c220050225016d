"""Telling a model's scores from its other outputs of the same width, by the weights behind each."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

Weights = frozenset[str]
"""Names of trainable weights."""


def weights_behind(output: Tensor, module: nn.Module) -> Weights:
    """The weights that this output was computed from."""
    names = {id(weight): name for name, weight in module.named_parameters()}
    nodes: list[Any] = [output.grad_fn]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
    leaves = {id(node.variable) for node in seen if hasattr(node, "variable")}
    return frozenset(names[leaf] for leaf in leaves & names.keys())


def main_key(outputs: Mapping[Any, Weights], evaluated: Weights) -> Any:
    """The key of the scores. `evaluated` is behind the scores in evaluation mode, or empty if not known."""
    if evaluated:
        # What is trained must be what is scored, wherever `return aux1, aux2, x` puts it.
        return min(outputs, key=lambda key: len(outputs[key] ^ evaluated))
    main = {key: own for key, own in outputs.items() if not _is_auxiliary(key, own)} or outputs
    # Features lead on to the scores through further weights.
    final = [key for key, own in main.items() if not any(own < other for other in main.values())]
    return final[0]


def _is_auxiliary(key: Any, weights: Weights) -> bool:
    return any("aux" in str(name).lower() for name in (key, *weights))
