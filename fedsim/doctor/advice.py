"""From symptoms to their causes and ways out. These are pure functions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from fedsim.doctor.probes import Build, Driver

SMALL_SHM = 2**30
"""NVIDIA advises this much for NCCL. Docker's default is 64 MiB."""
ENLARGE_SHM = (
    "Enlarge /dev/shm: docker run --shm-size=1g, or in Kubernetes mount an emptyDir of medium Memory there."
)
CHOOSE_TORCH = "pytorch.org/get-started/locally gives the command"
STUCK_DRIVER = (
    "The driver or a GPU is stuck. Look for Xid lines in `dmesg`, end the processes that hold the GPUs, "
    "or reboot. --device cpu works meanwhile."
)


@dataclass(frozen=True)
class Finding:
    """One entry of the doctor's report."""

    verdict: Literal["ok", "note", "FAILED"]
    summary: str
    evidence: list[str] = field(default_factory=list)
    way_out: str = ""


def why_no_gpu(build: Build, driver: Driver, complaint: str, selection: str | None) -> Finding:
    """It is a failure if the machine has a GPU that the user has not hidden on purpose.

    `complaint` is torch's error, and `selection` is the value of CUDA_VISIBLE_DEVICES.
    """
    if selection is not None and selection.strip() in ("", "-1"):
        way_out = "To use GPUs, unset it; under a scheduler, ask for one (Slurm: --gpus 1)."
        if build.cuda is None:
            way_out += f" This torch is also a CPU-only build; {CHOOSE_TORCH} for one with CUDA."
        return Finding("note", f"no GPU: CUDA_VISIBLE_DEVICES={selection!r} hides them all", [], way_out)
    if build.cuda is None:
        return Finding(
            "FAILED" if driver.cards else "note",
            f"no GPU: torch {build.torch} is a CPU-only build",
            [],
            f"To use an NVIDIA GPU, install a CUDA build of torch; {CHOOSE_TORCH}.",
        )
    evidence = [text for text in (driver.complaint, complaint) if text]
    if "version mismatch" in driver.complaint or "Error 803" in complaint or "Error 804" in complaint:
        summary = "no GPU: the driver's libraries and its kernel module are of different versions"
        return Finding("FAILED", summary, evidence, "Reboot: the driver was updated while it was loaded.")
    if "Error 802" in complaint:
        way_out = "GPUs on an NVSwitch need the nvidia-fabricmanager service, in the driver's version."
        return Finding("FAILED", "no GPU: the links between the GPUs are not set up", evidence, way_out)
    needed = int(build.cuda.split(".")[0])
    if "too old" in complaint or (driver.cuda and driver.cards and driver.cuda[0] < needed):
        supported = "CUDA {}.{}".format(*driver.cuda) if driver.cuda else "an older CUDA"
        return Finding(
            "FAILED",
            f"no GPU: the driver is too old for this torch, which needs CUDA {needed}",
            evidence,
            f"Update the driver, or install a torch built for {supported}; {CHOOSE_TORCH}.",
        )
    if driver.cards and selection is not None and "No CUDA GPUs" in complaint:
        return Finding(
            "FAILED",
            f"no GPU: CUDA_VISIBLE_DEVICES={selection!r} names none of this machine's",
            evidence,
            f"Unset it, or list numbers from 0 to {len(driver.cards) - 1}, with commas between them.",
        )
    if driver.cards:
        return Finding(
            "FAILED", "no GPU: nvidia-smi lists some, but CUDA does not start", evidence, STUCK_DRIVER
        )
    return Finding(
        "note",
        "no GPU: no NVIDIA driver answers" if driver.cuda is None else "no GPU: the driver finds none",
        [driver.complaint] if driver.complaint else [],
        "If this machine has one: install its driver, start the container with --gpus all, "
        "or leave the cluster's login node.",
    )


def way_around_gpu(error: str, hung: bool, working: str) -> str:
    """`working` is a value of CUDA_VISIBLE_DEVICES that leaves only the good GPUs, or empty."""
    if "no kernel image" in error:
        cure = f"This torch has no kernels for this GPU. Install a build that has; {CHOOSE_TORCH}."
    elif not hung and ("out of memory" in error or "busy or unavailable" in error):
        cure = "Another process holds this GPU; `nvidia-smi` shows which."
    else:
        cure = STUCK_DRIVER
    return cure + (f" To use the others, set CUDA_VISIBLE_DEVICES={working}." if working else "")


def select(indices: list[int], selection: str | None) -> str:
    """The value of CUDA_VISIBLE_DEVICES that keeps these of the GPUs that `selection` shows."""
    names = selection.split(",") if selection else None
    return ",".join(names[index].strip() if names else str(index) for index in indices)


def nccl_retries(symptoms: str, environment: Mapping[str, str]) -> list[dict[str, str]]:
    """Settings that each take a transport away from NCCL, the likeliest cure first."""
    without_p2p = {"NCCL_P2P_DISABLE": "1"}
    without_shm = {"NCCL_SHM_DISABLE": "1"}
    # InfiniBand would be NCCL's next choice, and with it off only plain sockets are left.
    sockets_only = without_p2p | without_shm | {"NCCL_IB_DISABLE": "1"}
    first = without_shm if "/dev/shm" in symptoms or "SIGBUS" in symptoms else without_p2p
    return [retry for retry in (first, sockets_only) if not retry.items() <= environment.items()]


def way_around_nccl(cure: Mapping[str, str]) -> str:
    """`cure` is the one of `nccl_retries` that worked."""
    way_out = f"Put `export {spell(cure)}` before fedsim, or before any other script that uses NCCL."
    if "NCCL_SHM_DISABLE" in cure:
        return f"{way_out} That is slower than shared memory, which is often just too small. {ENLARGE_SHM}"
    return f"{way_out} Direct copies between GPUs are usually broken by PCIe ACS or the IOMMU, in the BIOS."


def spell(variables: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in variables.items())
