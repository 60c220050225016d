"""Both engines against float64 PyTorch: python benchmarks/random_models.py [COUNT] [FIRST SEED].

A seed gives a model, its input shape, a batch size and a number of clients. Each client takes a few steps
from weights of its own. Every gradient, buffer and score is compared by itself. The start-up check takes no
part, so a fault shows here even where a run would have fallen back to the plain engine.
"""

import copy
import math
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedsim.engine.engines import Engine, Plain, Tuned
from fedsim.engine.probe import may_run_channels_last
from fedsim.state.layout import Layout
from fedsim.tasks.batch import Batch

CLASSES, STEPS, WORDS = 3, 2, 11
Tensors = dict[str, Tensor]


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Gate(nn.Module):
    """Squeeze and excitation."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.mix = nn.Linear(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.mix(x.mean((2, 3))).sigmoid()[:, :, None, None]


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, 3 * width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x).chunk(3, dim=2)
        return x + (query @ key.transpose(1, 2) / x.shape[2]).softmax(2) @ value


class Swap(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2)


class Generator:
    """Draws layers that fit the shape so far. Widths of 1 are common, since kernels treat them apart."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.pick = self.random.choice

    def width(self) -> int:
        return self.pick([1, 1, 2, 3, 5, 8, 16, 24, 32])

    def flip(self) -> bool:
        return self.random.random() < 0.5

    def activation(self) -> nn.Module:
        return self.pick(
            [nn.ReLU(), nn.ReLU(True), nn.Tanh(), nn.GELU(), nn.SiLU(True), nn.LeakyReLU(0.1), nn.PReLU()]
        )

    def convolution(self, channels: int, side: int) -> nn.Module:
        window = self.pick([size for size in (1, 2, 3, 3, 3, 5) if size <= side])
        groups = self.pick([1, 1, 1, channels])
        outputs = self.width() if groups == 1 else channels * self.pick([1, 2])
        stride, padding = self.pick([1, 1, 1, 2]), self.pick([0, window // 2])
        return nn.Conv2d(channels, outputs, window, stride, padding, groups=groups, bias=self.flip())

    def image_layers(self, channels: int, height: int, width: int) -> list[nn.Module]:
        side = min(height, width)
        choices: list[Callable[[], list[nn.Module]]] = [
            lambda: [self.convolution(channels, side), self.activation()],
            lambda: [self.convolution(channels, side)],
            lambda: [Residual(nn.Conv2d(channels, channels, 3, padding="same"), self.activation())],
            lambda: [nn.ConvTranspose2d(channels, self.width(), 2)],
            lambda: [Gate(channels)],
        ]
        if side >= 3:
            choices += [
                lambda: [nn.BatchNorm2d(channels, affine=self.flip(), track_running_stats=self.flip())],
                lambda: [nn.BatchNorm2d(channels), self.activation()],
                lambda: [nn.GroupNorm(self.pick([1, channels]), channels)],
                lambda: [nn.InstanceNorm2d(channels, affine=True)],
                lambda: [nn.Conv2d(channels, self.width(), 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)],
                lambda: [self.pick([nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2)])],
            ]
        return self.pick(choices)()

    def sequence_layers(self, channels: int, length: int) -> list[nn.Module]:
        choices: list[Callable[[], list[nn.Module]]] = [
            lambda: [nn.Conv1d(channels, self.width(), 3, padding=1), self.activation()],
            lambda: [nn.Linear(length, 4 + self.width()), self.activation()],
            lambda: [nn.BatchNorm1d(channels)],
            lambda: [nn.LayerNorm(length)],
            lambda: [Swap(), nn.Linear(channels, self.width()), Swap()],
            lambda: [Attention(length)],
        ]
        return self.pick(choices)()

    def vector_layers(self, features: int, batch: int) -> list[nn.Module]:
        square = nn.Linear(features, features)
        choices: list[Callable[[], list[nn.Module]]] = [
            lambda: [nn.Linear(features, self.width(), bias=self.flip()), self.activation()],
            lambda: [Residual(square, nn.Tanh(), square)],
        ]
        if features > 3:
            choices.append(lambda: [nn.LayerNorm(features)])
        if batch > 3:
            choices.append(lambda: [nn.BatchNorm1d(features)])
        return self.pick(choices)()


@dataclass(frozen=True)
class Case:
    model: nn.Module
    inputs: Tensor
    """[step, client, batch, ...]."""
    labels: Tensor


def generate(seed: int) -> Case:
    torch.manual_seed(seed)
    draw = Generator(seed)
    lead = STEPS, draw.pick([1, 2, 3]), draw.pick([1, 2, 5, 8, 33])
    kind = draw.pick(["images", "images", "images", "tokens", "vectors"])
    model = nn.Sequential()
    if kind == "images":
        inputs = torch.randn(*lead, draw.pick([1, 3]), draw.pick([5, 8, 12, 16]), draw.pick([5, 8, 12, 16]))
    elif kind == "tokens":
        inputs = torch.randint(WORDS, (*lead, 6))
        model.extend([nn.Embedding(WORDS, draw.width(), padding_idx=draw.pick([None, 0])), Swap()])
    else:
        inputs = torch.randn(*lead, draw.width())

    @torch.no_grad()
    def shape() -> torch.Size:
        return model.eval()(inputs[0, 0].clone()).shape[1:]

    if kind != "vectors":
        for _ in range(draw.pick([2, 3, 4, 5])):
            model.extend(draw.image_layers(*shape()) if kind == "images" else draw.sequence_layers(*shape()))
        model.extend([nn.Flatten(), nn.Linear(math.prod(shape()), 4 + draw.width())])
    for _ in range(draw.pick([0, 1, 2])):
        model.extend(draw.vector_layers(*shape(), batch=lead[2]))
    if len(model) and draw.random.random() < 0.25:
        draw.pick(list(model)).requires_grad_(False)
    model.append(nn.Linear(*shape(), CLASSES))
    return Case(model.train(), inputs, torch.randint(CLASSES, lead))


def in_pytorch(model: nn.Module, inputs: Tensor, labels: Tensor, dtype: torch.dtype) -> Tensors:
    """One step's gradients and buffers, and the scores in evaluation mode, on a copy of the model."""
    model = copy.deepcopy(model).to(dtype).train()
    inputs = inputs.to(dtype) if inputs.is_floating_point() else inputs
    F.cross_entropy(model(inputs.clone()), labels).backward()
    found = {f"gradient of {name}": w.grad for name, w in model.named_parameters() if w.grad is not None}
    with torch.no_grad():
        return found | dict(model.named_buffers()) | {"scores": model.eval()(inputs.clone())}


def on_engine(engine: Engine, clients: list[nn.Module], inputs: Tensor, labels: Tensor) -> list[Tensors]:
    """The same for the clients of one wave."""
    layout = engine.layout
    each = [Layout(client, lambda module: False).read() for client in clients]
    rows = {kind: torch.cat([one[kind] for one in each]) for kind in each[0]}
    views, grad = layout.views(rows), torch.empty_like(rows["weights"])
    into = [slot.view(grad) for slot in layout.slots["weights"]]
    layout.set_training(True)
    batch = Batch({"x": inputs, "y": labels})
    engine.gradient(views, batch.clone(), into)
    layout.set_training(False)
    found = {"scores": engine.output(views, batch.clone())}
    for slot, view in zip(layout.slots["weights"], into, strict=True):
        found[f"gradient of {slot.names[0]}"] = view
    for kind in ("buffers", "counters"):
        found |= {slot.names[0]: view for slot, view in zip(layout.slots[kind], views[kind], strict=True)}
    return [{name: value[client] for name, value in found.items()} for client in range(len(clients))]


def differences(found: Tensors, exact: Tensors, rounded: Tensors) -> Iterator[str]:
    """`rounded` is PyTorch in fp32, whose own error shows how much this model magnifies rounding."""
    largest = max(float(value.norm()) for name, value in exact.items() if name.startswith("gradient"))
    for name, value in exact.items():
        size = float(value.double().norm())
        error = float((found[name] - value).double().norm())
        usual = float((rounded[name] - value).double().norm())
        if not error <= 1e-3 * size + 30 * usual + 1e-5 * largest:
            yield f"{name} is off by {error:.2g} of {size:.2g}"


@torch.no_grad()
def move_on(model: nn.Module, step: Tensors) -> None:
    """A step of SGD with some noise, so that no two clients are alike."""
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight -= 0.05 * step.get(f"gradient of {name}", torch.zeros(())).clamp(-1, 1)
            weight += 0.05 * torch.randn_like(weight)
    for name, buffer in model.named_buffers():
        buffer.copy_(step.get(name, buffer))


def faults(seed: int) -> list[str]:
    """Where an engine differs from float64 PyTorch on this seed's model."""
    # Now and then rounding flips a ReLU. A true fault stays when the weights are a little different.
    return _faults(seed, attempt=0) and _faults(seed, attempt=1) and _faults(seed, attempt=2)


def _faults(seed: int, attempt: int) -> list[str]:
    case = generate(seed)
    torch.manual_seed(attempt)
    layout = Layout(case.model, lambda module: False)
    channels_last = may_run_channels_last(layout, layout.read(), {"x": case.inputs[0, 0]})
    plain_engine = Plain(layout, bf16=False, channels_last=channels_last)
    clients = [copy.deepcopy(case.model) for _ in case.inputs[0]]
    latest: list[Tensors] = [{} for _ in clients]
    found = []
    for inputs, labels in zip(case.inputs, case.labels, strict=True):
        for client, step in zip(clients, latest, strict=True):
            move_on(client, step)
        tuned = on_engine(Tuned(layout, bf16=False), clients, inputs, labels)
        for number, client in enumerate(clients):
            latest[number] = in_pytorch(client, inputs[number], labels[number], torch.float64)
            rounded = in_pytorch(client, inputs[number], labels[number], torch.float32)
            plain = on_engine(plain_engine, [client], inputs[[number]], labels[[number]])[0]
            for name, result in (("tuned", tuned[number]), ("plain", plain)):
                found += [
                    f"{name}, client {number}: {text}"
                    for text in differences(result, latest[number], rounded)
                ]
    return found


def main(count: int = 2000, first: int = 0) -> int:
    wrong = 0
    for seed in range(first, first + count):
        try:
            found = faults(seed)
        except Exception as error:
            found = [f"{type(error).__name__}: {error}"]
        if found:
            wrong += 1
            print(f"seed {seed}: {'; '.join(found[:3])}", flush=True)
    print(f"{count - wrong} of {count} models agree with float64 PyTorch on both engines")
    return wrong


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])) > 0)
