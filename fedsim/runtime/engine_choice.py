"""Choosing a run's engine and precision."""

from collections.abc import Callable

import torch

from fedsim.collectives import Group
from fedsim.errors import require
from fedsim.runtime.job import Job
from fedsim.runtime.kit import Kit
from fedsim.training import probe
from fedsim.training.engines import Engine, Plain, Tuned


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def require_tuned(why_not: str | None) -> None:
    require(why_not is None, f"--engine tuned cannot be used: {why_not}; leave out --engine")


def choose_engine(job: Job, kit: Kit, group: Group, note: Callable[[str], None]) -> Engine:
    """All workers get the same one."""
    settings = job.experiment.settings.engine
    able = all(group.everyones(has_bf16(kit.layout.device)))
    bf16 = settings.precision == "bf16" or (settings.precision == "auto" and able)
    plain = Plain(kit.layout, bf16 and kit.layout.dtype == torch.float32, job.findings.traits.channels_last)
    if settings.engine == "plain":
        return plain
    found = probe.why_not_tuned(plain, kit.model, kit.samples, job.experiment.dataset.classes)
    reason = next(filter(None, group.everyones(found)), None)
    if reason is None:
        return Tuned(plain.layout, plain.bf16)
    if settings.engine == "tuned":
        require_tuned(reason)
    note(f"The plain engine runs this model, not the tuned one: {reason}")
    return plain
