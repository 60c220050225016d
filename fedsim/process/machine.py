"""What this process may use of the machine. A container's limits count, where it has any."""

import math
import os
import platform
import re
from pathlib import Path

import psutil


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _limit("cpu.max")
    return min(allowed, math.ceil(quota[0] / quota[1])) if quota else allowed


def memory() -> int:
    return min([psutil.virtual_memory().total, *_limit("memory.max")])


def processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.machine()


def seems_to_have_gpus() -> bool:
    """Whether NVIDIA's driver offers a GPU, and none is hidden. Only torch can tell for certain."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(Path("/dev").glob("nvidia[0-9]*"))


def _limit(name: str) -> list[int]:
    path = Path("/sys/fs/cgroup", name)
    words = path.read_text().split() if path.exists() else ["max"]
    return [] if "max" in words else [int(word) for word in words]
