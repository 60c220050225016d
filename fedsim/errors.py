"""The failures that fedsim reports in words, without a traceback."""


class BadInput(ValueError):
    """A setting or file is wrong. The message names the cause and the way out (exit status 2)."""


class RunFailed(RuntimeError):
    """A run that had started could not go on (exit status 1)."""


class Diverged(RunFailed):
    """A loss or a weight is no longer finite."""


class PeerLost(RunFailed):
    """A collective failed. The real cause is usually another worker's."""


class FolderLost(RunFailed):
    """The run's folder is gone, and whatever now has its name is someone else's."""

    def __str__(self) -> str:
        return f"the run's folder {self.args[0]} was deleted, so the run wrote nothing more there"


class Stopped(Exception):
    """A worker has been asked to stop, and leaves what it was doing."""


def require(condition: object, message: str) -> None:
    """Raise `BadInput` with `message` unless `condition` holds."""
    if not condition:
        raise BadInput(message)
