"""What a part is given, and how it adds to the report. Imports neither torch nor fedsim."""

import argparse
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

GENERATED = "generated.npz"
WORKLOADS = ("silo", "device", "default", "resnet")
"""The configs of these names, and the defaults. Those most at risk of being slow come first."""
REHEARSAL_CUTS = {
    "silo": {"clients": 2, "local_epochs": 1, "batch_size": 32},
    "device": {"clients": 16, "cohort": 2, "batch_size": 4},
    "default": {"clients": 2, "tau": 4, "batch_size": 2},
    "resnet": {"clients": 1, "batch_size": 2, "model": "cnn"},
    "gpt": {"clients": 2, "tau": 4, "batch_size": 2},
    "lora": {"clients": 2, "tau": 4, "batch_size": 2},
    "lstm": {"clients": 500, "cohort": 2},
}
"""Settings that make each workload tiny."""


@dataclass
class Task:
    output: Path
    """The part's Markdown. It is written a line at a time, so that a timeout loses nothing."""
    dataset: str
    rehearse: bool
    failures: int = 0

    @classmethod
    def from_command_line(cls) -> "Task":
        parser = argparse.ArgumentParser()
        parser.add_argument("output", type=Path)
        parser.add_argument("dataset")
        parser.add_argument("--rehearse", action="store_true")
        return cls(**vars(parser.parse_args()))

    def settings(self, workload: str) -> dict[str, object]:
        """The keywords of `fedsim.run` for a workload."""
        settings: dict[str, object] = {"dataset": self.dataset}
        if workload == "default":
            # It is on by default for CIFAR-10, which generated data stands in for.
            settings["augment"] = True
        else:
            settings["config"] = workload
        return settings | (REHEARSAL_CUTS[workload] if self.rehearse else {})

    def write(self, line: str = "") -> None:
        with self.output.open("a", encoding="utf-8") as file:
            print(line, file=file)

    def write_row(self, cells: Iterable[object]) -> None:
        self.write("| " + " | ".join(str(cell).replace("|", "\\|") for cell in cells) + " |")

    def write_heading_row(self, cells: list[str]) -> None:
        self.write_row(cells)
        self.write_row(["---"] * len(cells))

    @contextmanager
    def going_on(self, cells: list[str]) -> Iterator[None]:
        """An error inside becomes a last cell and a traceback in the log, and does not end the part."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.failures += 1
            cells.append(f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[:100]}")
