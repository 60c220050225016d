"""What a run that is not done tells its user to do next."""

from pathlib import Path
from shlex import quote

from fedsim.process import events
from fedsim.settings.run import RunSettings

_DOCTOR = "`fedsim doctor` tests whether this machine's workers can reach each other."
_NCCL = "Try --backend gloo, or NCCL_P2P_DISABLE=1; NCCL_DEBUG=WARN shows NCCL's own account."


def can_resume(ended: events.Ended, has_saved_rounds: bool) -> bool:
    """Whether going on could end any better."""
    if ended.status == "refused":
        return has_saved_rounds
    if ended.status in ("done", "diverged") or ended.trouble == "final":
        return False
    # An exception comes again until its cause is mended, which is worth it only if there is work to keep.
    return has_saved_rounds or ended.trouble != "code"


def on_collectives(ended: events.Ended, backend: str | None) -> list[str]:
    """`backend` is None for a lone worker, which makes no collective."""
    if backend == "nccl":
        # NCCL holds up the GPU and not the host, which then freezes at whatever next reads from the GPU.
        return [_DOCTOR, _NCCL] if ended.trouble in ("collective", "freeze") else []
    return [_DOCTOR] if ended.trouble == "collective" else []


def message(
    ended: events.Ended, settings: RunSettings, backend: str | None, folder: Path, resumable: bool
) -> str:
    """Why the run ended, and the ways out."""
    command = _resume_command(settings, folder)
    if ended.status == "done":
        return ""
    if ended.status == "diverged":
        way_out = "Try a lower --lr or --clip-grad"
        return f"diverged: {ended.cause}. {way_out}; the logs are in {quote(str(folder))}"
    if ended.status == "interrupted":
        when = f" after round {ended.round}" if ended.round else ""
        return f"interrupted{when}. Go on with: {command}"
    lines = [ended.cause, *on_collectives(ended, backend)]
    if ended.details:
        lines.append(f"The traceback is in {folder / 'error.txt'}.")
    if resumable:
        opening = "Once the cause is mended, go on with" if ended.trouble == "code" else "Go on with"
        lines.append(f"{opening}: {command}")
    return "\n".join(lines)


def _resume_command(settings: RunSettings, folder: Path) -> str:
    given = {"algo": settings.algo, "model": settings.model.model, "dataset": settings.data.dataset}
    given["task"] = settings.data.task or ""
    # No command line can name a class or function that was handed to `fedsim.run`.
    objects = [f"{key}=..." for key, value in given.items() if not isinstance(value, str)]
    if objects:
        return f"fedsim.run(resume={str(folder)!r}, {', '.join(objects)})"
    return f"fedsim run --resume {quote(str(folder))}"
