"""The one place where a run's events become run.json, tracker entries and lines on the screen."""

from contextlib import suppress
from shlex import quote

from fedsim.errors import BadInput
from fedsim.results.folder import RunFolder
from fedsim.results.trackers import Trackers
from fedsim.runtime import events
from fedsim.runtime.display import Display
from fedsim.runtime.job import Job


class Reporter:
    def __init__(self, job: Job, folder: RunFolder) -> None:
        """It takes over the claim on `folder`, until `close`."""
        self._job, self._folder = job, folder
        self._display = None if job.experiment.settings.output.quiet else Display(job, folder.path)
        self._trackers: Trackers | None = None

    def show(self, event: events.Event) -> None:
        settings = self._job.experiment.settings
        if isinstance(event, events.Started):
            self._folder.update_info(
                workers=event.workers, engine=event.engine, precision=event.precision, wave=event.wave
            )
            self._trackers = Trackers(settings.trackers, self._folder.path, settings.flat(), event.round)
        elif isinstance(event, events.Facts):
            self._folder.update_info(**event.values)
        elif isinstance(event, events.Evaluated) and self._trackers:
            self._trackers.log(event.row)
        if self._display:
            self._display.show(event)

    def finish(self, ended: events.Ended) -> tuple[str, str]:
        """Record the end. Returns the status, and the message for a run that is not done."""
        status = "failed" if ended.status in ("refused", "lost") else ended.status
        path = quote(str(self._folder.path))
        # The disk may be what failed, and the cause must still reach the user.
        with suppress(OSError):
            self._folder.update_info(status=status, error=ended.cause or None)
            if ended.details:
                (self._folder.path / "error.txt").write_text(ended.details, encoding="utf-8")
            else:
                (self._folder.path / "error.txt").unlink(missing_ok=True)
        if ended.status == "refused":
            raise BadInput(ended.cause)
        if self._display:
            self._display.show(ended)
        again = f"Go on with: fedsim run --resume {path}"
        details = f"The traceback is in {self._folder.path / 'error.txt'}. " if ended.details else ""
        return status, {
            "done": "",
            "interrupted": f"interrupted{f' after round {ended.round}' if ended.round else ''}. {again}",
            "diverged": f"diverged: {ended.cause}. Try a lower --lr or --clip-grad; the logs are in {path}",
            "failed": f"{ended.cause}\n{details}{again}",
        }[status]

    def close(self) -> None:
        try:
            for part in (self._display, self._trackers):
                if part:
                    part.close()
        finally:
            self._folder.release()
