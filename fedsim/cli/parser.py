"""The argument parser that every command uses."""

import argparse
from typing import Any, NoReturn

from fedsim.errors import BadInput


class Parser(argparse.ArgumentParser):
    """Refuses bad arguments in one line, and never guesses a flag from its first letters."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.setdefault("allow_abbrev", False)
        super().__init__(*args, **kwargs)

    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message} (see {self.prog} --help)")
