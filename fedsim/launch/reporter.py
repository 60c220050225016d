"""The one place where a run's events become run.json, tracker entries and lines on the screen."""

from contextlib import suppress
from typing import Any

from fedsim.errors import BadInput, FolderLost
from fedsim.launch import advice
from fedsim.launch.display import Display
from fedsim.process import events
from fedsim.process.spec import WorkerSpec
from fedsim.runs import checkpoint
from fedsim.runs.folder import FORMAT, RunFolder
from fedsim.runs.trackers import Trackers


class Reporter:
    """Records and shows a run. It takes over the claim on `folder`, until `close`."""

    def __init__(self, spec: WorkerSpec, folder: RunFolder, workers: int) -> None:
        """`workers` counts those on all machines."""
        self.path = folder.path
        """Where the folder was last seen."""
        self._spec = spec
        self._backend = spec.preflight.placement.backend if workers > 1 else None
        self._folder = folder
        self._display = None if spec.experiment.settings.output.quiet else Display(spec, folder.path)
        self._trackers: Trackers | None = None
        self._first_round = 0

    def show(self, event: events.Event) -> None:
        in_place = self._follow_folder()
        match event:
            case events.Started():
                self._start(event, in_place)
            case events.Facts(values):
                self._record(**values)
            case events.Evaluated(row) if self._trackers:
                self._trackers.log(row)
        if self._display:
            self._display.show(event)

    def finish(self, ended: events.Ended) -> tuple[str, str]:
        """Record the end. Returns the status, and the message for a run that is not done."""
        self._follow_folder()
        status = "failed" if ended.status in ("refused", "lost") else ended.status
        has_saved_rounds = self._first_round > 0 or self._folder.claim.exists(checkpoint.PREVIOUS)
        resumable = advice.can_resume(ended, has_saved_rounds)
        try:
            # The disk may be what failed, and the cause must still reach the user.
            with suppress(OSError):
                self._folder.update_info(status=status, error=ended.cause or None, resumable=resumable)
                self._write_traceback(ended.details)
        except FolderLost as lost:
            # A worker that noticed the loss has said so, and where it saved the run.
            causes = [ended.cause] if str(lost) in ended.cause else [ended.cause, str(lost)]
            return "failed", "\n".join(filter(None, causes))
        if ended.status == "refused":
            raise BadInput(ended.cause)
        if self._display:
            self._display.show(ended)
        settings = self._spec.experiment.settings
        return status, advice.message(ended, settings, self._backend, self.path, resumable)

    def close(self) -> None:
        try:
            if self._display:
                self._display.close()
            self._close_trackers()
        finally:
            self._folder.release()

    def _start(self, event: events.Started, in_place: bool) -> None:
        settings = self._spec.experiment.settings
        self._first_round = event.round
        # Only now has the metrics.csv of an older folder been written in the present format.
        self._record(
            format=FORMAT,
            workers=event.workers,
            engine=event.engine,
            precision=event.precision,
            wave=event.wave,
        )
        if in_place:
            self._trackers = Trackers(settings.trackers, self.path, settings.flat(), event.round)

    def _record(self, **values: Any) -> None:
        # The first worker notices a lost folder too, and needs to go on until it has saved the run.
        with suppress(FolderLost):
            self._folder.update_info(**values)

    def _write_traceback(self, details: str) -> None:
        if not details:
            self._folder.claim.remove("error.txt")
            return
        with self._folder.claim.replacing("error.txt") as file:
            file.write(details.encode(errors="backslashreplace"))

    def _follow_folder(self) -> bool:
        """Look where the folder is now. Returns whether it still exists."""
        claim = self._folder.claim
        try:
            found = claim.locate()
        except FolderLost:
            self._close_trackers()
            return False
        if found == claim.ticket.path:
            found = self._folder.path
        if found != self.path:
            # Trackers write by path, which may soon be another run's.
            tracked = self._trackers and any(vars(self._spec.experiment.settings.trackers).values())
            self._close_trackers()
            self.path = found
            if self._display:
                self._display.folder = found
                without = ", without its trackers" if tracked else ""
                self._display.show(events.Note(f"The folder was moved; the run goes on in {found}{without}"))
        return True

    def _close_trackers(self) -> None:
        if self._trackers:
            self._trackers.close()
            self._trackers = None
