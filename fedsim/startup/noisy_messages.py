"""Refusing a private run whose server divides by a number that has privacy noise on it."""

from fedsim.errors import require
from fedsim.startup.stale_messages import made_up_mean, step_length
from fedsim.state.server import ServerState

_MOST_GROWTH = 1e4
"""Of the server's step. A divisor that has a floor stays below it."""


def check_noisy_messages(server: ServerState, name: str) -> None:
    """Noise can bring the mean of a single number to 0, and does so when few clients join a round."""
    hooks = server.hooks
    numbers = [entry for entry, shape in server.hook_facts.shapes.items() if shape.numel() == 1]
    if not numbers:
        return
    mean = made_up_mean(hooks)
    zeroed = mean | {entry: 0 * mean[entry] for entry in numbers}
    require(
        step_length(hooks, zeroed) <= _MOST_GROWTH * step_length(hooks, mean),
        f"{name}'s server divides by a number that its clients send ({', '.join(numbers)}), which privacy "
        "noise can bring to 0 or below; use another algorithm, such as fedavg",
    )
