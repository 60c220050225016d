"""One worker's run from its first round to its last: play, evaluate, checkpoint."""

import math
import time
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from itertools import compress
from typing import Any

import numpy as np
import torch

from fedsim.collectives import Group
from fedsim.errors import Diverged, Stopped, require
from fedsim.network.clock import Clock
from fedsim.results.folder import Log
from fedsim.runtime import events, replicas, setup
from fedsim.runtime.engine_choice import choose_engine
from fedsim.runtime.evaluate import Evaluator
from fedsim.runtime.history import History, name_personal_figures
from fedsim.runtime.job import Job
from fedsim.runtime.kit import Kit
from fedsim.runtime.pulse import Pulse
from fedsim.runtime.rounds import Rounds
from fedsim.runtime.saving import Saver
from fedsim.runtime.tally import LOSS_UNIT
from fedsim.stages.exchange import Reducer
from fedsim.training.layout import Rows

_GLANCE = 0.2
"""Seconds between looks at the training figures, each of which makes the host wait for a GPU."""


class Simulation:
    def __init__(
        self,
        job: Job,
        group: Group,
        device: torch.device,
        pulse: Pulse,
        report: Callable[[events.Event], None],
    ) -> None:
        """`report` is called on every worker, and only the first worker's events are shown."""
        experiment, privacy = job.experiment, job.findings.privacy
        self._job, self._group, self._pulse, self._report = job, group, pulse, report
        self._experiment, self._plan, settings = experiment, experiment.plan, experiment.settings
        self._notes: list[str] = []
        self._kit = kit = Kit(experiment, device)
        setup.configure_kernels()
        initial = {f"clients.state[{name!r}]": row for name, row in kit.hooks.initial.items()}
        replicas.start_alike(self._replicated() | initial | replicas.constants(kit.layout), group)
        self._constants = replicas.fingerprint(kit.layout)
        self._engine = choose_engine(job, kit, group, self._note)
        self._trainer, store = setup.make_trainer(job, kit, self._engine, group.size, self._note)
        expected = self._plan.participation * self._plan.clients
        noise = privacy.noise * (settings.stages.dp_clip or 0) / expected if privacy else 0.0
        reducer = Reducer(group, kit.hooks.server.x, settings.engine.deterministic, noise)
        self._rounds = Rounds(job, kit, self._trainer, store, reducer, pulse, self._agree)
        self._evaluator = Evaluator(job, kit, self._engine, store, reducer, pulse)
        self._clock = Clock(settings.network, self._plan.clients, settings.rounds.seed)
        self._saver = Saver(job, group, self._rounds, pulse)
        self._history = History()
        self._average = None if settings.model.swa_start is None else torch.zeros_like(kit.model["weights"])
        self._log: Log | None = None
        self._started = self._glanced = time.perf_counter()
        self._checkpoint_due = self._saw_failure = self._failing = False

    def run(self) -> events.Ended:
        self._restore()
        history = self._history
        self._log = self._saver.open_log(history.rows, history.round)
        with closing(self._log) if self._log else nullcontext():
            status = "interrupted"
            try:
                with suppress(Stopped):
                    self._loop()
                    status = "done"
                self._checkpoint()
                self._report(events.Facts({"steps": self._trainer.count_steps()}))
            except Diverged as error:
                return events.Ended("diverged", history.round, str(error))
        return events.Ended(status, history.round)

    def _loop(self) -> None:
        history = self._history
        self._announce()
        if not history.round:
            self._checkpoint()
        self._started = time.perf_counter() - history.wall_s
        while history.round < self._plan.rounds:
            if self._owes_row():
                self._evaluate(*self._models())
            if self._checkpoint_due:
                self._checkpoint()
            self._play()
        models = self._models()
        if self._owes_row():
            self._evaluate(*models)
        self._agree()
        replicas.require_alike(self._replicated(), self._group, history.round)
        self._saver.save_models(self._kit.layout, *models)

    def _owes_row(self) -> bool:
        """A checkpoint may have been written before its round's evaluation, or after it."""
        history = self._history
        return history.logged["round"] < history.round and self._experiment.is_logged(history.round)

    def _play(self) -> None:
        history = self._history
        with self._group.stopwatch.running():
            played, history.drift = self._rounds.play(
                history.round, self._experiment.is_logged(history.round + 1)
            )
        history.round += 1
        history.samples += int(self._plan.samples[played.clients].sum())
        self._clock.advance(played)
        if self._log:
            self._log.round(played)
        swa_start = self._experiment.settings.model.swa_start
        if self._average is not None and history.round >= self._plan.rounds_in(swa_start or 0):
            history.averaged += 1
            self._average.lerp_(self._rounds.global_model()["weights"], 1 / history.averaged)
        if self._failing:
            self._collect()
        if time.perf_counter() - self._glanced > _GLANCE:
            self._glance()

    def _agree(self) -> None:
        """Take the decisions that one worker's signal, clock or loss calls for, on all workers together."""
        hooks = self._kit.hooks
        # Bytes are counted alike everywhere, though a worker sees only its own clients' reads.
        entries = [f"state/{name}" for name in hooks.server.state]
        reads = [entry in hooks.reads for entry in entries]
        flags = self._pulse.stop, self._saver.is_due(), self._saw_failure
        stop, self._checkpoint_due, self._failing, *reads = self._group.any(*flags, *reads)
        hooks.reads.update(compress(entries, reads))
        if stop:
            raise Stopped

    def _glance(self) -> None:
        loss, accuracy, self._saw_failure = self._rounds.tally.glance()
        self._glanced = time.perf_counter()
        self._report(events.Progress(self._history.round, self._history.samples, loss, accuracy))

    def _collect(self) -> None:
        (loss, right), failed = self._rounds.tally.collect(self._group)
        if failed is not None:
            raise Diverged(f"a loss or a weight is not finite in round {failed}")
        self._history.loss += loss
        self._history.right += right
        seconds = self._group.stopwatch.read()
        self._history.compute_s += seconds["compute"]
        self._history.comm_s += seconds["comm"]

    def _evaluate(self, model: Rows, averaged: Rows | None) -> None:
        history, clock, privacy = self._history, self._clock, self._job.findings.privacy
        self._collect()
        last = history.round == self._plan.rounds
        figures: dict[str, Any] = self._evaluator.figures(model, self._rounds.homes, last)
        if self._average is not None:
            figures["swa_acc"] = self._evaluator.accuracy(averaged, last) if averaged else None
        self._agree()
        if not math.isfinite(figures["test_loss"]):
            raise Diverged(f"the test loss is not finite in round {history.round}")
        samples = history.samples - history.logged["samples"]
        row = {
            "round": history.round,
            "epoch": history.samples / len(self._experiment.dataset.train),
            "samples": history.samples,
            "lr": self._plan.last_rate(history.round - 1),
            "train_loss": history.loss / LOSS_UNIT / samples if samples else None,
            "train_acc": 100 * history.right / samples if samples else None,
            "drift": history.drift,
            "bytes_up": clock.bytes_up,
            "bytes_down": clock.bytes_down,
            "compute_s": round(history.compute_s, 4),
            "comm_s": round(history.comm_s, 4),
            "wall_s": round(time.perf_counter() - self._started, 4),
            "sim_s": clock.seconds,
        }
        row |= figures | ({"epsilon": privacy.epsilon[history.round]} if privacy else {})
        history.rows.append(row)
        history.loss = history.right = 0
        if self._log:
            self._log.metrics(row)
        self._report(events.Evaluated(row))

    def _models(self) -> tuple[Rows, Rows | None]:
        """The global model, and its running average once that has begun."""
        model = self._rounds.global_model()
        if self._average is None or not self._history.averaged:
            return model, None
        return model, self._evaluator.with_fresh_statistics(model, self._average)

    def _checkpoint(self) -> None:
        self._collect()
        replicas.require_alike(self._replicated(), self._group, self._history.round)
        self._pass_notes_on()
        if self._history.round:
            self._history.wall_s = time.perf_counter() - self._started
        if self._log:
            self._log.sync()
        progress = {
            "history": vars(self._history),
            "clock": self._clock.state_dict(),
            "swa": self._average,
            "waves": self._group.everyones(self._rounds.wave_size),
            "constants": self._constants,
        }
        self._saver.save(progress)
        self._checkpoint_due = False

    def _replicated(self) -> Rows:
        """What every worker holds a copy of, under the names that a message gives."""
        kit = self._kit
        model = {f"the global model's {kind}": row for kind, row in kit.model.items()}
        state = {f"server.state[{name!r}]": value for name, value in kit.hooks.server.state.items()}
        return model | state | kit.shared_optimizer

    def _restore(self) -> None:
        state = self._saver.restore(self._note) if self._job.resume else None
        if not state:
            return
        require(
            math.isclose(state.get("constants", self._constants), self._constants, rel_tol=1e-6),
            "the model's frozen weights are not those that this run began with; "
            "put back the file that they come from, or seed the generator that draws them",
        )
        self._history = History(**state["history"])
        if self._kit.layout.has_personal:
            self._history.rows = [name_personal_figures(row) for row in self._history.rows]
        self._clock.load_state_dict(state["clock"])
        if self._average is not None:
            self._average.copy_(state["swa"])
        waves = state.get("waves", [])
        if len(waves) == self._group.size and not self._experiment.settings.engine.wave:
            # A larger card would allow larger waves, which round differently.
            self._rounds.wave_size = min(self._rounds.wave_size, waves[self._group.rank])

    def _announce(self) -> None:
        group, rounds = self._group, self._rounds
        mine = np.flatnonzero(rounds.homes == group.rank).tolist()
        workers = group.everyones(events.describe_worker(group.rank, str(self._kit.layout.device), mine))
        precision = "bf16" if self._engine.bf16 else f"fp{8 * self._kit.layout.dtype.itemsize}"
        engine = self._engine.name, precision, rounds.wave_size
        self._report(
            events.Started(workers, rounds.roaming, *engine, self._history.round, self._history.samples)
        )

    def _note(self, text: str) -> None:
        self._notes.append(text)
        self._report(events.Note(text))

    def _pass_notes_on(self) -> None:
        """Only the first worker is heard, so it tells what the others alone have noted."""
        for rank, notes in enumerate(self._group.everyones(self._notes)):
            for text in notes:
                if text not in self._notes:
                    self._notes.append(text)
                    self._report(events.Note(f"On worker {rank}: {text}"))
