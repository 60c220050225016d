"""All that a cached timing or verdict depends on."""

import hashlib
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import fedsim
from fedsim.adapter.snapshot import places_of, undone
from fedsim.engine.stacked import cpu
from fedsim.experiment.experiment import Experiment
from fedsim.process import machine
from fedsim.startup.build import Problem
from fedsim.util import usercode
from fedsim.util.seeding import reseeded

_KERNEL_VARIABLES = (
    "ATEN_",
    "CUBLAS",
    "CUDNN_",
    "DNNL_",
    "MKL_",
    "NUMBA_",
    "NVIDIA_TF32",
    "ONEDNN_",
    "TORCH_",
)
# Of fedsim, the source itself, as it was when it was imported: a clone changes without a new version.
_SOURCE = b"".join(path.read_bytes() for path in sorted(Path(fedsim.__file__).parent.rglob("*.py")))
_LIBRARIES = [
    hashlib.sha256(_SOURCE).hexdigest(),
    torch.__version__,
    torch.version.git_version,
    torch.version.cuda,
]


def for_timing(experiment: Experiment, problem: Problem) -> list[Any]:
    """The card, the code and the model's shapes. Runs that differ in seed or rate share their timings."""
    shapes = [[slot.shape for slot in slots] for slots in problem.layout.slots.values()]
    return [_device(problem.layout.device), _LIBRARIES, _model_code(experiment), problem.layout.dtype, shapes]


def for_checks(experiment: Experiment, problem: Problem) -> list[Any]:
    """Whatever could change a bit of a step that the checks take, but for its batch size."""
    dataset = experiment.dataset
    layout = problem.layout
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_KERNEL_VARIABLES))
    return [
        for_timing(experiment, problem),
        [torch.get_num_threads(), cpu.is_enabled(), variables, _switches(), _installed_packages()],
        [dataset.fingerprint, len(dataset.train), dataset.input_shape, dataset.mean, dataset.std],
        [dataset.classes, dataset.label_values, dataset.images],
        [experiment.settings.rounds.seed, [slot.names for slots in layout.slots.values() for slot in slots]],
        experiment.settings.code.digests.get("init"),
        _users_model(problem) if problem.is_users_model else None,
    ]


def _device(device: torch.device) -> list[Any]:
    if device.type != "cuda":
        return [machine.processor(), sorted(torch.cpu.get_capabilities().items())]
    card = torch.cuda.get_device_properties(device)
    cudnn = torch.backends.cudnn.version()
    return [card.name, card.major, card.minor, card.multi_processor_count, card.total_memory, cudnn]


def _model_code(experiment: Experiment) -> list[Any]:
    settings = experiment.settings
    name = usercode.describe(settings.model.model)
    digests = settings.code.digests
    task = [experiment.task_name, digests.get("task"), settings.task_values, vars(settings.loss)]
    return [name, digests.get("model"), vars(settings.size), vars(settings.pretrained), task]


def _switches() -> list[Any]:
    """Those that a user's file may have set for the whole process."""
    backends = torch.backends
    return [
        [backends.mkldnn.enabled, backends.cudnn.enabled, backends.fp32_precision],  # type: ignore[attr-defined]
        [torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()],
    ]


def _installed_packages() -> list[str]:
    """Each one's name and version, since a model may call into any of them."""
    found = {entry.name for place in sys.path for entry in Path(place).glob("*-info")}
    return [sys.version, *sorted(found)]


def _users_model(problem: Problem) -> str:
    """The model as it was built and as it runs: its code may read any file or variable."""
    layout = problem.layout
    trace = _Trace()
    for name, place in places_of(layout.module).items():
        trace.add(name)
        trace.add(place.get())
    for module in layout.module.modules():
        trace.add(type(module))
        trace.add(module in layout.frozen_modules)
    samples = problem.feed.spread(3)
    failure = f"the model fails on a batch of shape {list(samples['x'].shape)}"
    with usercode.user_errors(failure), undone(layout.module), reseeded(0), torch.enable_grad():
        for training in (False, True):
            layout.set_training(training)
            with trace:
                logits = layout.forward.logits(samples)
            trace.add(logits)
    return trace.hash.hexdigest()


class _Trace(TorchFunctionMode):
    """A hash of the values that it is given, and of the torch functions that are called within it."""

    def __init__(self) -> None:
        super().__init__()
        self.hash = hashlib.sha256()

    def add(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self.add(f"{value.shape} {value.dtype} {value.requires_grad} {len(value._backward_hooks or ())}")
            dense = value.detach().dequantize() if value.is_quantized else value.detach().to_dense()
            flat = torch.empty(dense.shape, dtype=dense.dtype).copy_(dense).flatten()
            self.hash.update(flat.view(torch.uint8).numpy().data)
        elif isinstance(value, np.ndarray):
            self.hash.update(value.tobytes())
        elif isinstance(value, int | float | str | bytes | np.generic | None):
            self.hash.update(repr(value).encode())
        else:
            # What such an object holds has places of its own.
            self.add(str(getattr(value, "__qualname__", type(value).__qualname__)))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.add(function)
        return function(*args, **(kwargs or {}))
