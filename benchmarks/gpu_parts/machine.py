"""Writes a line about the GPUs and the libraries, and makes the generated data if it is asked for."""

import sys

import numpy as np
import torch

from fedsim.data.readers import synthetic
from gpu_parts.task import GENERATED, Task

_CIFAR_10 = {"train": 50_000, "test": 10_000}
_REHEARSAL = {"train": 128, "test": 20}


def describe() -> str:
    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    gpus = ", ".join(f"{names.count(name)} × {name}" for name in dict.fromkeys(names))
    libraries = f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
    return f"{gpus}; torch {torch.__version__}, {libraries}"


def generate(path: str, sizes: dict[str, int]) -> None:
    """The synthetic images, repeated. They can be learnt, so a falling loss shows that a run trained."""
    made = synthetic.generate()
    arrays = {}
    for name, samples in (("train", made.train), ("test", made.test)):
        rows = np.arange(sizes[name]) % len(samples.labels)
        arrays[f"x_{name}"] = samples.inputs[rows]
        arrays[f"y_{name}"] = samples.labels[rows]
    np.savez(path, **arrays)


if __name__ == "__main__":
    task = Task.from_command_line()
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU")
    task.write(describe())
    if task.dataset.endswith(GENERATED):
        generate(task.dataset, _REHEARSAL if task.rehearse else _CIFAR_10)
