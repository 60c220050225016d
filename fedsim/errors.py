"""The failures that fedsim reports in words, without a traceback."""


class BadInput(ValueError):
    """A setting or file is wrong. The message names the cause and the way out (exit status 2)."""


class RunFailed(RuntimeError):
    """A run that had started could not go on (exit status 1)."""


def require(condition: object, message: str) -> None:
    """Raise `BadInput` with `message` unless `condition` holds."""
    if not condition:
        raise BadInput(message)
