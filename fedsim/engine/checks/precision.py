"""Whether bf16 is harmless on a model and its data."""

from dataclasses import replace

import torch
from torch import Tensor

from fedsim.adapter.snapshot import undone
from fedsim.engine.checks.compare import BF16, first_difference, gaps
from fedsim.engine.checks.engines import first_line, side_by_side
from fedsim.engine.checks.reference import Reference, Result, StepShape
from fedsim.engine.engines import Engine

_BLUR = 0.2
"""The most that rounding may be of the differences between samples."""
_BLUR_OF_A_FEATURE = 0.05
_GARBAGE = 100
"""An error of so many times the largest tensor is a faulty kernel's, not rounding's."""
_FEW_FEATURES = 256


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware has instructions for it."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def why_blurred(inputs: Tensor) -> str | None:
    """Whether bf16, with its 8 bits, would round away the differences between these samples."""
    exact = inputs.flatten(1).cpu().double()
    rounding = (exact.bfloat16().double() - exact).std(0)
    rounded = (rounding > 1e-9 * exact.abs().amax(0)).nonzero().flatten()
    if not len(rounded):
        return None
    # Each feature in units of its own rounding.
    features = (exact - exact.mean(0))[:, rounded] / rounding[rounded]
    blurred = rounded[features.std(0) < 1 / _BLUR_OF_A_FEATURE]
    if len(blurred):
        return f"it rounds away the differences in feature {int(blurred[0])} of the inputs"
    if 1 < len(rounded) <= min(_FEW_FEATURES, len(exact) // 4):
        smallest_spread = torch.linalg.svdvals(features)[-1] / len(exact) ** 0.5
        if smallest_spread < 1 / _BLUR:
            return "it rounds away the differences between some features of the inputs"
    return None


def why_not_bf16(engine: Engine, reference: Reference, batch: StepShape, forced: bool) -> str | None:
    """None if bf16 is harmless on this engine. Where the user has `forced` it, rounding is no reason."""
    layout, steps = engine.layout, reference.steps(batch)
    if not forced and any(head.activation for head in layout.forward.heads.values()):
        return "it is too coarse for the probabilities that the model gives"
    if not forced and layout.forward.task.targets == "regression":
        return "its three digits are too few for a regression's predictions"
    # That kernel reads memory that it never wrote, so a step that comes out right proves nothing.
    if layout.device.type == "cpu" and reference.strides_past_input:
        return "torch's CPU kernel gives wrong gradients for a convolution whose stride exceeds its input"
    try:
        with undone(reference.layout.module):
            pairs = side_by_side(replace(engine, bf16=True), steps)
    except Exception as error:
        return f"the model fails in it ({first_line(error)})"
    judge = _why_garbage if forced else _why_harmful
    return next(filter(None, (judge(found, expected) for found, expected in pairs)), None)


def _blur(found: Tensor, expected: Tensor) -> float:
    """An offset that all samples share can be exact while all that tells them apart is lost."""
    finite = expected.isfinite().all(0)
    error, exact = (found - expected)[:, finite], expected[:, finite]
    return float((error - error.mean(0)).norm() / (exact - exact.mean(0)).norm().clamp(min=1e-30))


def _why_harmful(found: Result, expected: Result) -> str | None:
    difference = first_difference(found, expected, BF16)
    if difference:
        return f"{difference} in it"
    blur = _blur(found.logits, expected.logits)
    return None if blur <= _BLUR else f"its rounding is {blur:.0%} of the differences between samples' scores"


def _why_garbage(found: Result, expected: Result) -> str | None:
    measured = list(gaps(found, expected, BF16))
    largest = max(gap.norm for gap in measured)
    return next((f"{gap} in it" for gap in measured if not gap.error <= _GARBAGE * largest), None)
