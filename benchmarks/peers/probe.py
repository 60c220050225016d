"""Prints this interpreter's hardware and peers as JSON, and caches the data so that no timed run must."""

import json
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import torch

from fedsim.data.load import prepare
from fedsim.data.settings import DataSettings
from fedsim.startup.choice.engine_choice import has_bf16


def probe(device: str, dataset: str) -> dict[str, object]:
    if dataset:
        with tempfile.TemporaryDirectory() as scratch:
            prepare(DataSettings(dataset=dataset), Path(scratch))
    gpus = torch.cuda.device_count() if device != "cpu" else 0
    names = ("torch", "numpy", "pfl", "flwr", "ray", "transformers", "peft")
    return {
        "gpus": gpus,
        "hardware": torch.cuda.get_device_name() if gpus else torch.backends.cpu.get_cpu_capability(),
        "bf16": has_bf16(torch.device("cuda" if gpus else "cpu")),
        "versions": {n: metadata.version(n) for n in names if any(metadata.distributions(name=n))},
    }


if __name__ == "__main__":
    print(json.dumps(probe(*sys.argv[1:])))
