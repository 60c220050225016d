"""What a run prints: a header, one progress bar or plain lines, and a summary."""

import math
import sys
import textwrap
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fedsim.launch.header import GLUE, describe_run
from fedsim.process import events
from fedsim.process.spec import WorkerSpec
from fedsim.util.terminal import discard_dead_output, discard_output

_QUIET_SPELL = 30.0
"""Without a bar, the most seconds between lines, rounds allowing."""
_WIDTH = 80
_OTHER_SCORES = {
    "personal_acc": "clients' own models",
    "val_acc": "validation",
    "personal_val_acc": "own models on validation",
    "swa_acc": "SWA",
    "client_acc_worst": "worst tenth of clients",
}


class Display:
    """Turns a run's events into lines on the standard output."""

    def __init__(self, spec: WorkerSpec, folder: Path) -> None:
        self.folder = folder
        self._spec = spec
        self._rounds = spec.experiment.plan.rounds
        self._bar: tqdm[Any] | None = None
        self._row: dict[str, Any] = {}
        self._first_round = 0
        self._first_samples = 0
        self._began = time.monotonic()
        self._printed = self._began
        self._notes: list[str] | None = []
        """Held back until the header is out."""

    def show(self, event: events.Event) -> None:
        match event:
            case events.Started():
                self._start(event)
            case events.Note(text) if self._notes is not None:
                self._notes.append(text)
            case events.Note(text):
                self._print(text)
            case events.Progress(number, samples, loss, accuracy):
                # A round that is evaluated is shown then, with its own test accuracy.
                if not self._spec.experiment.is_logged(number):
                    self._advance(number, samples, loss, accuracy, always=False)
            case events.Evaluated(row):
                self._row = row
                self._advance(row["round"], row["samples"], row["train_loss"], row["train_acc"], always=True)
            case events.Ended(status="done"):
                self.close()
                self._summarise()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        discard_dead_output()

    def _start(self, event: events.Started) -> None:
        for line in describe_run(self._spec, event):
            self._print_wrapped(line)
        for note in self._notes or ():
            self._print(note)
        self._notes = None
        self._first_round = event.round
        self._first_samples = event.samples
        self._began = time.monotonic()
        if sys.stdout.isatty():
            layout = "round {n}/{total} |{bar}| {desc}"
            self._bar = tqdm(
                total=self._rounds,
                initial=event.round,
                bar_format=layout,
                file=sys.stdout,
                dynamic_ncols=True,
            )

    def _advance(self, number: int, samples: int, loss: float | None, accuracy: float, always: bool) -> None:
        # There is none before the first worker has had a client, or when all clients dropped out.
        train = "no loss" if loss is None or math.isnan(loss) else f"loss {loss:.3f}, train {accuracy:.1f}%"
        elapsed = time.monotonic() - self._began
        left = elapsed / max(1, number - self._first_round) * (self._rounds - number)
        test = f", test {self._row['test_acc']:.2f}%" if self._row else ""
        speed = (samples - self._first_samples) / elapsed
        text = f"{train}{test}, {speed:,.0f}/s, {tqdm.format_interval(left)} left"
        if self._bar is not None:
            self._bar.n = number
            self._bar.set_description_str(text)
        elif always or time.monotonic() - self._printed > _QUIET_SPELL:
            epoch = samples / len(self._spec.experiment.dataset.train)
            self._print(f"round {number}/{self._rounds}, epoch {epoch:.2f}: {text}")

    def _summarise(self) -> None:
        row = self._row
        if not row:
            self._print(f"{self.folder} is already done")
            return
        more = [f"{name} {row[key]:.2f}%" for key, name in _OTHER_SCORES.items() if row.get(key) is not None]
        if "epsilon" in row:
            more.append(f"epsilon {row['epsilon']:.3g}")
        aside = f" ({', '.join(more)})" if more else ""
        self._print_wrapped(f"Done: test accuracy {row['test_acc']:.2f}%{aside}")
        speed = row["samples"] / row["wall_s"]
        self._print(f"  {row['epoch']:.3g} epochs in {row['wall_s']:,.1f} s, {speed:,.0f} samples/s")
        sent = tqdm.format_sizeof(row["bytes_up"], "B")
        received = tqdm.format_sizeof(row["bytes_down"], "B")
        self._print(f"  {sent} up, {received} down, {row['sim_s']:,.1f} simulated s")
        self._print(f"  The results are in {self.folder}")

    def _print_wrapped(self, text: str) -> None:
        wrapper = textwrap.TextWrapper(
            _WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
        )
        self._print(wrapper.fill(text).replace(GLUE, " "))

    def _print(self, text: str) -> None:
        self._printed = time.monotonic()
        try:
            tqdm.write(text, file=sys.stdout)
            sys.stdout.flush()
        except OSError:
            # A closed pipe, as after `| head`, must not end the training.
            discard_output()
