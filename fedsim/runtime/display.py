"""What a run prints: where its clients are, one progress bar or plain lines, and a summary."""

import math
import sys
import time
from itertools import groupby
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fedsim.complaints import discard_output
from fedsim.runtime import events
from fedsim.runtime.job import Job

_QUIET_SPELL = 30.0
"""Without a bar, the most seconds between lines, rounds allowing."""


class Display:
    def __init__(self, job: Job, folder: Path) -> None:
        self._job, self._folder, self._rounds = job, folder, job.experiment.plan.rounds
        self._bar: tqdm[Any] | None = None
        self._row: dict[str, Any] = {}
        self._origin = 0, 0
        self._began = self._printed = time.monotonic()
        self._notes: list[str] | None = []
        """Held back until the lines about placement are out."""

    def show(self, event: events.Event) -> None:
        match event:
            case events.Started():
                self._start(event)
            case events.Note(text) if self._notes is not None:
                self._notes.append(text)
            case events.Note(text):
                self._print(text)
            # A round that is evaluated is shown then, with its own test accuracy.
            case events.Progress(number, samples, loss, accuracy) if not self._job.experiment.is_logged(
                number
            ):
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

    def _start(self, event: events.Started) -> None:
        experiment, findings = self._job.experiment, self._job.findings
        values, plan, workers = experiment.settings.flat(), experiment.plan, event.workers
        self._print(
            f"{experiment.settings.label}: {_count(plan.clients, 'client')} "
            f"on {_count(len(workers), 'worker')} over {findings.placement.backend}; "
            f"{event.engine} engine, {event.precision}"
        )
        hosts = len({worker["host"] for worker in workers}) > 1
        for worker in workers:
            clients = "a share of each round's clients" if event.roaming else _name_clients(worker["clients"])
            where = f"{worker['host']} " * hosts + worker["device"]
            self._print(f"  worker {worker['rank']} on {where} (pid {worker['pid']}): {clients}")
        work = (
            _count(values["tau"], "step")
            if "tau" in values
            else _count(values["local_epochs"], "local epoch")
        )
        self._print(
            f"{Path(values['model']).name} ({findings.weights:,} weights) on {Path(values['dataset']).name}, "
            f"{values['partition']}; {_count(plan.rounds, 'round')} of {work}"
            + (f"; going on after round {event.round:,}" if event.round else "")
        )
        for note in self._notes or ():
            self._print(note)
        self._notes, self._origin, self._began = None, (event.round, event.samples), time.monotonic()
        if sys.stdout.isatty():
            layout = "round {n}/{total} |{bar}| {desc}"
            self._bar = tqdm(
                total=plan.rounds, initial=event.round, bar_format=layout, file=sys.stdout, dynamic_ncols=True
            )

    def _advance(self, number: int, samples: int, loss: float | None, accuracy: float, always: bool) -> None:
        # There is none before the first worker has had a client, or when all clients dropped out.
        train = "no loss" if loss is None or math.isnan(loss) else f"loss {loss:.3f}, train {accuracy:.1f}%"
        elapsed = time.monotonic() - self._began
        left = elapsed / max(1, number - self._origin[0]) * (self._rounds - number)
        test = f", test {self._row['test_acc']:.2f}%" if self._row else ""
        speed = (samples - self._origin[1]) / elapsed
        text = f"{train}{test}, {speed:,.0f}/s, {tqdm.format_interval(left)} left"
        if self._bar is not None:
            self._bar.n = number
            self._bar.set_description_str(text)
        elif always or time.monotonic() - self._printed > _QUIET_SPELL:
            epoch = samples / len(self._job.experiment.dataset.train)
            self._print(f"round {number}/{self._rounds}, epoch {epoch:.2f}: {text}")

    def _summarise(self) -> None:
        if row := self._row:
            names = {"val_acc": "validation", "swa_acc": "SWA", "client_acc_worst": "worst tenth of clients"}
            more = [f"{name} {row[key]:.2f}%" for key, name in names.items() if row.get(key) is not None]
            more += [f"epsilon {row['epsilon']:.3g}"] if "epsilon" in row else []
            self._print(f"Done: test accuracy {row['test_acc']:.2f}%" + f" ({', '.join(more)})" * bool(more))
            sent, received = (tqdm.format_sizeof(row[key], "B") for key in ("bytes_up", "bytes_down"))
            self._print(
                f"  {row['epoch']:.3g} epochs in {row['wall_s']:,.1f} s, "
                f"{row['samples'] / row['wall_s']:,.0f} samples/s; "
                f"{sent} up, {received} down, {row['sim_s']:,.1f} simulated s"
            )
        self._print(f"  The results are in {self._folder}" if row else f"{self._folder} is already done")

    def _print(self, text: str) -> None:
        self._printed = time.monotonic()
        try:
            tqdm.write(text, file=sys.stdout)
            sys.stdout.flush()
        except OSError:
            # A closed pipe, as after `| head`, must not end the training.
            discard_output()


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _name_clients(clients: list[int]) -> str:
    runs = [[c for _, c in run] for _, run in groupby(enumerate(clients), lambda pair: pair[1] - pair[0])]
    if not runs or len(runs) > 12:
        return _count(len(clients), "client")
    spans = (f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
    return f"client{'s' * (len(clients) > 1)} {', '.join(spans)}"
