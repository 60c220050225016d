"""What a run prints: a header, one progress bar or plain lines, and a summary."""

import math
import shutil
import sys
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fedsim.launch.header import GLUE, describe_run
from fedsim.process import events
from fedsim.process.spec import WorkerSpec
from fedsim.runs.scores import Score, Scoring, words
from fedsim.util.terminal import discard_dead_output, discard_output

_QUIET_SPELL = 30.0
"""Without a bar, the most seconds between lines, rounds allowing."""
_WIDTH = 80
_OTHER_SCOPES = {
    "personal": "clients' own models",
    "val": "validation",
    "personal_val": "own models on validation",
    "swa": "SWA",
    "worst": "worst tenth of clients",
}


class Display:
    """Turns a run's events into lines on the standard output."""

    def __init__(self, spec: WorkerSpec, folder: Path) -> None:
        self.folder = folder
        self._spec = spec
        self._rounds = spec.experiment.plan.rounds
        self._bar: tqdm[Any] | None = None
        self._row: dict[str, Any] = {}
        self._scoring = Scoring()
        self._left_out: set[str] = set()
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
                self._print_note(text)
            case events.Facts(values) if "goal" in values:
                self._scoring = Scoring.from_info(values)
            case events.Progress(number, samples, scores):
                # A round that is evaluated is shown then, with its own test score.
                if not self._spec.experiment.is_logged(number):
                    self._advance(number, samples, scores, always=False)
            case events.Evaluated(row) if not row["round"]:
                self._show_start(row)
            case events.Evaluated(row):
                self._row = row
                training = {name: row.get(f"train_{name}") for name in ("loss", self._scoring.goal)}
                self._advance(row["round"], row["samples"], training, always=True)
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
            self._print_note(note)
        self._notes = None
        self._first_round = event.round
        self._first_samples = event.samples
        self._began = time.monotonic()
        if sys.stdout.isatty():
            self._bar = tqdm(
                total=self._rounds,
                initial=event.round,
                bar_format=self._layout(),
                file=sys.stdout,
                dynamic_ncols=True,
            )

    def _layout(self) -> str:
        """Nothing in it moves as the figures change."""
        digits = len(str(self._rounds))
        return f"round {{n:{digits}}}/{{total}} |{{bar:{_bar_width()}}}| {{desc}}"

    def _advance(self, number: int, samples: int, scores: Mapping[str, float | None], always: bool) -> None:
        """`scores` are those of training."""
        elapsed = time.monotonic() - self._began
        left = elapsed / max(1, number - self._first_round) * (self._rounds - number)
        speed = (samples - self._first_samples) / elapsed
        goal = self._scoring.goal
        parts = {"loss": self._figure("loss", "loss", scores.get("loss")) or "no loss"}
        if goal != "loss":
            parts["train"] = self._figure("train", goal, scores.get(goal))
        parts["test"] = self._test_figure()
        parts["speed"] = f"{speed:,.0f}/s"
        parts["left"] = f"{tqdm.format_interval(left)} left"

        place = f"round {number}/{self._rounds}"
        if self._bar is not None:
            frame = len(f"round {self._rounds}/{self._rounds} || ") + _bar_width()
            self._bar.n = number
            self._bar.bar_format = self._layout()
            self._bar.set_description_str(self._fitted(parts, (self._bar.ncols or _WIDTH) - frame))
        elif always or time.monotonic() - self._printed > _QUIET_SPELL:
            epoch = samples / len(self._spec.experiment.dataset.train)
            head = f"{place}, epoch {epoch:.2f}: "
            self._print(head + self._fitted(parts, _WIDTH - len(head)))

    def _fitted(self, parts: dict[str, str], room: int) -> str:
        """Less the least useful parts if there is no room for all. Those stay out, or they would flicker."""

        def line() -> str:
            return ", ".join(text for name, text in parts.items() if text and name not in self._left_out)

        for name in ("train", "speed", "loss"):
            if len(line()) > room:
                self._left_out.add(name)
        return line()

    def _show_start(self, row: dict[str, Any]) -> None:
        self._row = row
        self._began = time.monotonic()
        if self._bar is not None:
            self._bar.set_description_str(self._test_figure())
        elif self._test_figure():
            self._print(f"round 0/{self._rounds}, epoch 0.00: {self._test_figure()}")

    def _test_figure(self) -> str:
        goal = self._scoring.goal
        label = "test" if goal == "acc" else f"test {words(goal)}"
        return self._figure(label, goal, self._row.get(f"test_{goal}"))

    def _figure(self, label: str, name: str, value: float | None) -> str:
        # There is none before the first worker has had a client, or when all clients dropped out.
        if value is None or math.isnan(value):
            return ""
        return f"{label} {self._scoring.text(name, value)}"

    def _summarise(self) -> None:
        if not self._row:
            self._print(f"{self.folder} is already done")
            return
        row = {column: value for column, value in self._row.items() if value is not None}
        scoring = self._scoring
        headline = f"test_{scoring.goal}"
        more = []
        for scope, label in _OTHER_SCOPES.items():
            column = Score(scope, scoring.goal).column
            # Without models of their own, the clients' score would only repeat the global one.
            is_repeat = scope.startswith("personal") and "personal_loss" not in row
            if column in row and not is_repeat:
                more.append(f"{label} {scoring.text(column, row[column])}".replace(" ", GLUE))
        if "epsilon" in row:
            more.append(f"epsilon {row['epsilon']:.3g}")
        aside = f" ({', '.join(more)})" if more else ""
        self._print_wrapped(f"Done: {scoring.phrase(headline, row.get(headline, math.nan))}{aside}")
        # One figure can mislead, as accuracy does where a class is rare.
        others = [
            f"{words(Score.of(column).name)} {scoring.text(column, value)}".replace(" ", GLUE)
            for column, value in row.items()
            if Score.of(column).scope == "test" and column not in (headline, "test_loss")
        ]
        if others:
            self._print_wrapped(f"  test {', '.join(others)}")
        speed = row["samples"] / row["wall_s"]
        epochs = round(row["epoch"], 3)
        self._print(f"  {epochs:,g} epochs in {row['wall_s']:,.1f} s, {speed:,.0f} samples/s")
        sent = tqdm.format_sizeof(row["bytes_up"], "B")
        received = tqdm.format_sizeof(row["bytes_down"], "B")
        self._print(f"  {sent} up, {received} down, {row['sim_s']:,.1f} simulated s")
        self._print(f"  The results are in {self.folder}")

    def _print_note(self, text: str) -> None:
        """In a log it stays one line, so that a search finds it."""
        if sys.stdout.isatty():
            self._print_wrapped(text)
        else:
            self._print(text)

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


def _bar_width() -> int:
    """Ten columns on a terminal of 80, and half of any further ones."""
    return max(5, 10 + (shutil.get_terminal_size().columns - _WIDTH) // 2)
