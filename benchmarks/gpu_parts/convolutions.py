"""Times each way of batching the clients' convolutions, on every layer of the workloads' models."""

import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedsim.models import catalog
from fedsim.settings.run import resolve
from gpu_parts.task import WORKLOADS, Task
from gpu_parts.ways import BlockDiagonal, Grouped, Patches, Separate, Way

# Each with whether cuDNN may pick its kernel by timing, among those that add in any order too.
COLUMNS: dict[str, tuple[type[Way], bool]] = {
    "grouped": (Grouped, False),
    "separate": (Separate, False),
    "patches": (Patches, False),
    "block-diagonal": (BlockDiagonal, False),
    "grouped, autotuned": (Grouped, True),
}
_IMAGE = (3, 32, 32)
_DEFAULT_CLIENTS = 4
_MOST_ERROR = 0.03
"""Several times the rounding of bf16. A mixed-up layout gives about 1.4."""
_SPAN_MS = 15.0
_MOST_CALLS = 200
_SPANS = 3


@dataclass(frozen=True)
class Layer:
    clients: int
    batch: int
    side: int
    inputs: int
    outputs: int
    kernel: int
    stride: int
    padding: int
    is_first: bool
    """The first layer needs no gradient for its images."""

    def __str__(self) -> str:
        stride = f" stride {self.stride}" if self.stride > 1 else ""
        return f"{self.inputs}→{self.outputs}, {self.kernel}×{self.kernel}{stride} on {self.side}²"


class Problem:
    """Random operands for one layer, and its results from one ordinary fp32 convolution for each client."""

    def __init__(self, layer: Layer, dtype: torch.dtype) -> None:
        self.layer = layer
        self.dtype = dtype
        side = (layer.side + 2 * layer.padding - layer.kernel) // layer.stride + 1
        self.images = self._draw(layer.batch, layer.side, layer.side, layer.inputs)
        self.kernels = self._draw(layer.outputs, layer.kernel, layer.kernel, layer.inputs)
        self.upstream = self._draw(layer.batch, side, side, layer.outputs)
        self.expected = self._solve()

    def _draw(self, *shape: int) -> Tensor:
        return torch.randn(self.layer.clients, *shape, device="cuda").to(self.dtype)

    def _solve(self) -> list[Tensor]:
        images = self.images.float().clone().requires_grad_()
        kernels = self.kernels.float().clone().requires_grad_()
        outputs = [
            nn.functional.conv2d(own, kernel, None, self.layer.stride, self.layer.padding)
            for own, kernel in zip(images.movedim(4, 2), kernels.movedim(4, 2), strict=True)
        ]
        output = torch.stack(outputs).movedim(2, 4)
        gradients = torch.autograd.grad(output, [kernels, images], self.upstream.float())
        return [result.detach().contiguous() for result in (output, *gradients)]


class Attempt:
    """One way's operands for a problem, and the calls that are timed."""

    def __init__(self, problem: Problem, kind: type[Way]) -> None:
        layer = problem.layer
        self._problem = problem
        self._way = kind(layer.clients, layer.stride, layer.padding)
        self._images = [own.detach() for own in self._way.lay_out(problem.images)]
        self._kernels = [own.detach() for own in self._way.lay_out_kernels(problem.kernels)]
        self._upstream = self._way.lay_out(problem.upstream)
        self._leaves = self._kernels if layer.is_first else self._kernels + self._images
        for leaf in self._leaves:
            leaf.requires_grad_()

    def forward(self) -> list[Tensor]:
        with torch.no_grad():
            return self._way.convolve(self._images, self._kernels)

    def forward_and_backward(self) -> tuple[Tensor, ...]:
        outputs = self._way.convolve(self._images, self._kernels)
        return torch.autograd.grad(outputs, self._leaves, self._upstream)

    def check(self) -> None:
        output, kernel_gradient, image_gradient = self._problem.expected
        expected = self._way.lay_out(output) + self._way.lay_out_kernels(kernel_gradient)
        if not self._problem.layer.is_first:
            expected += self._way.lay_out(image_gradient)
        for found, right in zip([*self.forward(), *self.forward_and_backward()], expected, strict=True):
            error = float((found.float() - right).norm() / right.norm())
            if not error <= _MOST_ERROR:
                raise ArithmeticError(f"off by {error:.0%}")


def layers_of(settings: dict[str, object]) -> list[Layer]:
    """The distinct convolutions of a workload's model, with all of a round's clients in one wave."""
    values = resolve(settings).flat()
    clients = values.get("cohort") or values.get("clients") or _DEFAULT_CLIENTS
    layers: list[Layer] = []

    def record(conv: nn.Conv2d, arguments: tuple[Tensor, ...]) -> None:
        layer = Layer(
            clients=clients,
            batch=values["batch_size"],
            side=arguments[0].shape[-1],
            inputs=conv.in_channels,
            outputs=conv.out_channels,
            kernel=conv.kernel_size[0],
            stride=conv.stride[0],
            padding=int(conv.padding[0]),
            is_first=not layers,
        )
        layers.append(layer)

    model = catalog.build(values["model"], _IMAGE, 10, 0).eval()
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.register_forward_pre_hook(record)
    model(torch.zeros(1, *_IMAGE))
    return list(dict.fromkeys(layers))


def microseconds(call: Callable[[], object], rehearse: bool) -> float:
    """The median of a few spans of calls. One call's time decides how many make a span."""
    once = _milliseconds(call, 1)
    calls = 1 if rehearse else min(_MOST_CALLS, max(1, int(_SPAN_MS / max(once, 0.001))))
    spans = [_milliseconds(call, calls) for _ in range(1 if rehearse else _SPANS)]
    return 1000 * statistics.median(spans) / calls


def _milliseconds(call: Callable[[], object], calls: int) -> float:
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(calls):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def measure(attempt: Attempt, rehearse: bool) -> str:
    # This is also the warm-up that a capture needs.
    attempt.check()
    eager = []
    replayed = []
    for call in (attempt.forward, attempt.forward_and_backward):
        eager.append(microseconds(call, rehearse))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"):
            call()
        replayed.append(microseconds(graph.replay, rehearse))
    return "{:,.0f} / **{:,.0f}** ({:,.0f} / {:,.0f})".format(*replayed, *eager)


def cases(task: Task) -> Iterator[tuple[str, Layer, torch.dtype]]:
    """All of bf16 comes first: it is the default, and a timeout should cost the rest."""
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    for dtype in [torch.bfloat16, torch.float32] if has_bf16 else [torch.float32]:
        for workload in WORKLOADS:
            layers = layers_of(task.settings(workload))
            for layer in layers[:2] if task.rehearse else layers:
                yield workload, layer, dtype


def set_autotuning(on: bool) -> None:
    torch.backends.cudnn.benchmark = on
    torch.backends.cudnn.deterministic = not on


def main(task: Task) -> None:
    task.write(
        "Microseconds in a CUDA graph, for forward / **forward and backward**; in brackets, eagerly.\n"
    )
    task.write_heading_row(["workload, clients × batch", "layer", "type", *COLUMNS])
    for workload, layer, dtype in cases(task):
        precision = "bf16" if dtype == torch.bfloat16 else "fp32"
        cells = [f"{workload}, {layer.clients} × {layer.batch}", str(layer), precision]
        with task.going_on(cells):
            set_autotuning(False)
            problem = Problem(layer, dtype)
            for kind, autotuned in COLUMNS.values():
                set_autotuning(autotuned)
                with task.going_on(cells):
                    cells.append(measure(Attempt(problem, kind), task.rehearse))
        task.write_row(cells)


if __name__ == "__main__":
    task = Task.from_command_line()
    torch.cuda.set_device(0)
    torch.manual_seed(0)
    # As in a run.
    torch.backends.cudnn.allow_tf32 = False
    # The default stream cannot be captured, and a backward pass stays on the stream of its forward pass.
    with torch.cuda.stream(torch.cuda.Stream()):
        main(task)
    sys.exit(bool(task.failures))
