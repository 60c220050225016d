"""The head of the report: what a maintainer asks about a machine first."""

import os
import platform
import shutil
from collections.abc import Mapping

import fedsim
from fedsim.doctor.advice import spell
from fedsim.process import machine

_PREFIXES = ("NCCL_", "GLOO_", "TORCH_", "PYTORCH_", "CUDA_", "CUBLAS_", "CUDNN_")
# Named one by one, since other variables that start with NVIDIA_ hold keys to its services.
_NAMES = {
    "NVIDIA_VISIBLE_DEVICES",
    "NVIDIA_TF32_OVERRIDE",
    "LD_PRELOAD",
    "LD_LIBRARY_PATH",
    "OMP_NUM_THREADS",
}
_SECRET_WORDS = ("KEY", "TOKEN", "SECRET", "PASS", "AUTH", "CRED")


def describe() -> list[str]:
    memory = f"{machine.memory() / 2**30:.0f} GiB of memory"
    shm = free_shm()
    if shm is not None:
        memory += f", {shm / 2**20:,.0f} MiB free in /dev/shm"
    return [
        f"fedsim {fedsim.__version__}, Python {platform.python_version()}, {platform.platform()}",
        f"{machine.processor()}, {machine.cores()} cores, {memory}",
        f"Variables: {spell(relevant_variables(os.environ)) or 'none that bear on CUDA, NCCL or Gloo'}",
    ]


def free_shm() -> int | None:
    return shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else None


def relevant_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Those that bear on CUDA, NCCL or Gloo, without any value that may be a secret."""
    return {
        name: "(hidden)" if any(word in name for word in _SECRET_WORDS) else value
        for name, value in sorted(environment.items())
        if name in _NAMES or name.startswith(_PREFIXES)
    }
