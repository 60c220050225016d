"""What the doctor's children do. Each imports torch itself, so that the doctor never touches a driver."""

import ctypes
import shutil
import statistics
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path

from fedsim.doctor.isolation import Announce

SUM_BYTES = 32 * 2**20
"""Near the size of a ResNet-18, and large enough for NCCL to use the transports that training uses."""
_TIMED_SUMS = 5


@dataclass(frozen=True)
class Build:
    """The installed torch."""

    torch: str
    cuda: str | None
    """The CUDA (or ROCm) version that it was built for; None in a CPU-only build."""
    nccl: str | None = None


@dataclass(frozen=True)
class Driver:
    """What NVIDIA's own tools say, whatever torch makes of it."""

    cuda: tuple[int, int] | None = None
    """The newest CUDA that it supports; None if its library is not there."""
    cards: list[str] = field(default_factory=list)
    """A line for each GPU that nvidia-smi lists, hidden ones included."""
    complaint: str = ""
    """What nvidia-smi said, if it failed."""


@dataclass(frozen=True)
class Visible:
    """The GPUs as torch finds them."""

    count: int
    complaint: str = ""


def read_build(announce: Announce, folder: Path) -> Build:
    import torch
    import torch.distributed as dist

    nccl = ".".join(map(str, torch.cuda.nccl.version())) if dist.is_nccl_available() else None
    return Build(str(torch.__version__), torch.version.cuda or torch.version.hip, nccl)


def read_driver(seconds: float, announce: Announce, folder: Path) -> Driver:
    announce("asking nvidia-smi")
    cuda = _newest_cuda()
    if not shutil.which("nvidia-smi"):
        return Driver(cuda)
    command = ["nvidia-smi", "--query-gpu=index,name,driver_version,compute_mode", "--format=csv,noheader"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=seconds)
    if done.returncode:
        return Driver(cuda, complaint=(done.stdout + done.stderr).strip())
    return Driver(cuda, cards=done.stdout.splitlines())


def _newest_cuda() -> tuple[int, int] | None:
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return version.value // 1000, version.value % 1000 // 10


def count_gpus(announce: Announce, folder: Path) -> Visible:
    import torch

    announce("starting CUDA")
    try:
        # Unlike `is_available`, this says what is wrong.
        torch.cuda.init()
    except Exception as error:
        return Visible(0, str(error))
    return Visible(torch.cuda.device_count())


def try_gpu(index: int, announce: Announce, folder: Path) -> str:
    """Check a matrix product on one GPU, and describe the card."""
    import torch

    announce("opening it")
    torch.cuda.set_device(index)
    card = torch.cuda.get_device_properties(index)
    free, total = torch.cuda.mem_get_info(index)
    announce(f"multiplying matrices on {card.name}")
    # Small whole numbers are exact in any precision, and in any order of summing.
    matrix = torch.randint(-4, 5, (256, 256), generator=torch.Generator().manual_seed(0)).float()
    if not torch.equal((matrix.cuda() @ matrix.cuda()).cpu(), matrix @ matrix):
        raise ArithmeticError("the product differs from the CPU's")
    memory = f"{free / 2**30:.1f} of {total / 2**30:.1f} GiB free"
    return f"{card.name}, compute capability {card.major}.{card.minor}, {memory}"


def sum_in_group(backend: str, devices: list[str], rank: int, announce: Announce, folder: Path) -> float:
    """Join a group as a run's workers do, and check its all-reduce. Returns the seconds that one takes."""
    import torch
    import torch.distributed as dist

    from fedsim.process.environment import keep_to_loopback

    announce("forming the group")
    size = len(devices)
    device = torch.device(devices[rank])
    torch.set_num_threads(1)
    keep_to_loopback()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store = dist.FileStore(str(folder / "group"), size)
    device_id = device if backend == "nccl" else None
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, device_id=device_id)

    announce("summing")
    # Whole numbers add up exactly. These differ by rank and by place, so a lost or misplaced piece shows.
    pattern = (torch.arange(SUM_BYTES // 4, dtype=torch.int32, device=device) % 1021).float()
    expected = pattern.cpu() * sum(range(1, size + 1))
    times = []
    for _ in range(1 + _TIMED_SUMS):
        tensor = pattern * (rank + 1)
        # The ranks start together, or the time would include the wait for the slowest.
        together = torch.zeros(1, device=device)
        dist.all_reduce(together)
        together.item()
        start = time.perf_counter()
        dist.all_reduce(tensor)
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
        wrong = int((tensor.cpu() != expected).count_nonzero())
        if wrong:
            raise ArithmeticError(f"the sum is wrong in {wrong:,} of {len(expected):,} places")
    # The first also opens the connections.
    return statistics.median(times[1:])
