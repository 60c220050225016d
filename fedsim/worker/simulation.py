"""One worker's run from its first round to its last: play, meet, evaluate, checkpoint."""

import math
import time
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fedsim.errors import Diverged, Stopped
from fedsim.evaluation.swa import RunningAverage
from fedsim.exchange.collectives import Group
from fedsim.experiment.placement import assign_workers
from fedsim.network.clock import Clock
from fedsim.process import events
from fedsim.process.heartbeat import Heartbeat
from fedsim.process.spec import WorkerSpec
from fedsim.runs.history import History
from fedsim.util.tensors import Rows
from fedsim.worker import replicas
from fedsim.worker.assemble import assemble
from fedsim.worker.control import Control
from fedsim.worker.federation import Played
from fedsim.worker.saving import Saver


class Simulation:
    """Owns a run's history, its simulated clock and its logs. Every worker has one, and all go in step.

    Rounds reach the history, the clock and the logs at the meeting that follows them. Evaluations and
    checkpoints come only after a meeting.
    """

    def __init__(
        self,
        spec: WorkerSpec,
        group: Group,
        device: torch.device,
        heartbeat: Heartbeat,
        report: Callable[[events.Event], None],
    ) -> None:
        """`report` is called on every worker, and only the first worker's events are shown."""
        settings = spec.experiment.settings
        self._spec = spec
        self._experiment = spec.experiment
        self._plan = spec.experiment.plan
        self._group = group
        self._report = report
        self._notes: list[str] = []
        self._control = Control(group, heartbeat, settings.output.checkpoint_every)
        self._saver = Saver(spec, group, heartbeat)

        worker_of = assign_workers(self._plan.samples, group.size)
        earlier = self._saver.read(worker_of, self._note) if spec.resume else {}
        parts = assemble(spec, device, self._control, earlier, self._note)
        self._federation = parts.federation
        self._evaluator = parts.evaluator
        self._engine = parts.engine
        self._identity = parts.identity
        self._facts = parts.facts
        self._metrics = parts.federation.clients.metrics
        self._history = History()
        self._clock = Clock(
            settings.network, self._plan.clients, settings.rounds.seed, parts.facts["weights"]
        )
        self._average = None
        if settings.model.swa_start is not None:
            feed = parts.federation.clients.trainer.feed
            self._average = RunningAverage(
                spec.experiment, parts.engine, feed, parts.federation.reducer, heartbeat
            )
        if earlier:
            self._restore(earlier)
        self._log = self._saver.open_log(self._history.rows, self._history.round)
        self._started = time.perf_counter()

    def run(self) -> events.Ended:
        with closing(self._log) if self._log else nullcontext():
            status = "interrupted"
            try:
                with suppress(Stopped):
                    self._loop()
                    status = "done"
                self._checkpoint()
            except Diverged as error:
                return events.Ended("diverged", self._history.round, str(error))
        self._report(events.Facts({"steps": self._federation.clients.trainer.steps}))
        return events.Ended(status, self._history.round)

    def _loop(self) -> None:
        history = self._history
        self._announce()
        if not history.round:
            self._checkpoint()
        if not history.round and not history.rows:
            self._evaluate_start()
        self._started = time.perf_counter() - history.wall_s
        if self._experiment.settings.model.finetune and 0 < history.round < self._plan.rounds:
            self._score_without_finetuning()
        checkpoint_due = False
        while history.round < self._plan.rounds:
            if self._owes_row():
                self._evaluate(*self._models())
            if checkpoint_due:
                self._checkpoint()
            start = time.perf_counter()
            played = self._play_until_meeting()
            checkpoint_due = self._meet(played, start)
        model, averaged = self._models()
        if self._owes_row():
            self._evaluate(model, averaged)
        federation = self._federation
        own_models = self._evaluator.own_models
        hosted = np.flatnonzero(federation.clients.worker_of == self._group.rank)
        whole = own_models.final_states(model, hosted) if own_models.are_saved else None
        if own_models.are_whole and not own_models.are_saved:
            self._note("The clients' own models are scored but not saved: together they exceed 1 GiB")
        self._control.stop_if_asked()
        replicas.require_alike(federation.server.tensors(), self._group, history.round)
        self._saver.save_models(federation.layout, model, averaged, federation.clients.store.kept(), whole)

    def _score_without_finetuning(self) -> None:
        """In a run that has been made longer, the row that was the last still has the fine-tuned scores."""
        history = self._history
        if not history.rows or history.logged["round"] < history.round:
            return
        federation = self._federation
        figures = self._evaluator.figures(federation.global_model(), federation.clients.worker_of, last=False)
        self._control.stop_if_asked()
        history.rows[-1] = history.logged | figures
        if self._log:
            self._log.rewrite(history.rows)

    def _play_until_meeting(self) -> list[Played]:
        """Rounds that can be called off come one at a time, so a stop loses none that was finished."""
        played = []
        first = self._history.round
        for round_index in range(first, first + self._control.rounds_between_meetings):
            is_logged = self._experiment.is_logged(round_index + 1)
            with self._group.stopwatch.running():
                played.append(self._federation.play(round_index, measure_drift=is_logged))
            if self._average and self._average.includes(round_index):
                self._average.add(self._federation.global_model())
            if is_logged:
                break
        return played

    def _meet(self, played: list[Played], start: float) -> bool:
        """Book these rounds, and take the decisions that follow. Returns whether a checkpoint is due."""
        with self._group.reading_device():
            scores, failed = self._metrics.peek()
        reads = np.array([round.reads for round in played], bool)
        with self._group.stopwatch.running():
            decisions = self._control.meet(self._saver.is_due(), failed, reads, time.perf_counter() - start)
        entry_bytes = [value.nbytes for value in self._federation.server.hooks.server.state.values()]
        history = self._history
        for round, was_read in zip(played, decisions.reads, strict=True):
            booked = replace(round.for_clock, down=round.for_clock.down + int(was_read @ entry_bytes))
            history.round += 1
            history.samples += int(self._plan.samples[booked.clients].sum())
            history.drift = round.drift
            self._clock.advance(booked)
            if self._log:
                self._log.round(booked)
        history.algorithm = self._federation.server.hooks.logged.read()
        self._report(events.Progress(history.round, history.samples, scores))
        if decisions.any_failed:
            self._collect()
        if decisions.stop:
            raise Stopped
        return decisions.checkpoint

    def _collect(self) -> None:
        """Add what the workers have measured to the history."""
        totals, failed = self._metrics.collect(self._group)
        if failed is not None:
            raise Diverged(f"a loss or a weight is not finite in round {failed}")
        self._history.add_scores(totals)
        seconds = self._group.stopwatch.read()
        self._history.compute_s += seconds["compute"]
        self._history.comm_s += seconds["comm"]

    def _owes_row(self) -> bool:
        """A checkpoint may have been written before its round's evaluation, or after it."""
        history = self._history
        return history.logged["round"] < history.round and self._experiment.is_logged(history.round)

    def _models(self) -> tuple[Rows, Rows | None]:
        """The global model, and its running average once that has begun."""
        model = self._federation.global_model()
        return model, self._average.model(model) if self._average else None

    def _evaluate_start(self) -> None:
        """The row of round 0. Nothing is trained or timed yet, and no score can count as divergence."""
        self._collect()
        figures = self._evaluator.start_figures(self._federation.server.model)
        if self._average:
            figures |= self._evaluator.swa_figures(None, last=False)
        self._control.stop_if_asked()
        self._add_row(figures | {"drift": None, "wall_s": 0.0})

    def _evaluate(self, model: Rows, averaged: Rows | None) -> None:
        history = self._history
        self._collect()
        last = history.round == self._plan.rounds
        figures: dict[str, Any] = self._evaluator.figures(model, self._federation.clients.worker_of, last)
        if self._average:
            figures |= self._evaluator.swa_figures(averaged, last)
        self._control.stop_if_asked()
        if not math.isfinite(figures["test_loss"]):
            raise Diverged(f"the test loss is not finite in round {history.round}")
        self._add_row(figures)

    def _add_row(self, figures: dict[str, Any]) -> None:
        history = self._history
        row = {
            "round": history.round,
            "epoch": history.samples / len(self._experiment.dataset.train),
            "samples": history.samples,
            "lr": self._plan.last_rate(history.round - 1) if history.round else None,
            **{f"train_{name}": mean for name, mean in history.mean_scores().items()},
            "drift": history.drift,
            "bytes_up": self._clock.bytes_up,
            "bytes_down": self._clock.bytes_down,
            "compute_s": round(history.compute_s, 4),
            "comm_s": round(history.comm_s, 4),
            "wall_s": round(time.perf_counter() - self._started, 4),
            "sim_s": self._clock.seconds,
            **self._clock.take_figures(),
            **figures,
            **history.algorithm,
        }
        if self._spec.preflight.privacy:
            row["epsilon"] = self._spec.preflight.privacy.epsilon[history.round] if history.round else 0.0
        history.add_row(row)
        if self._log:
            self._log.metrics(row)
        self._report(events.Evaluated(row))

    def _checkpoint(self) -> None:
        federation = self._federation
        history = self._history
        self._collect()
        replicas.require_alike(federation.server.tensors(), self._group, history.round)
        self._pass_notes_on()
        if history.round:
            history.wall_s = time.perf_counter() - self._started
        if self._log:
            self._log.sync()
        state = federation.state_dict() | self._identity
        state["history"] = vars(history)
        state["clock"] = self._clock.state_dict()
        state["swa"] = self._average.weights if self._average else None
        self._saver.save(state, federation.clients.store.kept())

    def _restore(self, state: dict[str, Any]) -> None:
        is_natural = self._experiment.settings.data.partition == "natural"
        lacks_test_ids = is_natural and self._experiment.dataset.test.owners is None
        has_personal = self._federation.layout.has_personal
        self._history = History.restore(state["history"], has_personal, lacks_test_ids)
        self._federation.load_state_dict(state, self._history.round)
        self._clock.load_state_dict(state["clock"])
        if self._average:
            self._average.restore(state["swa"], self._history.round)

    def _announce(self) -> None:
        clients = self._federation.clients
        layout = self._federation.layout
        rank = self._group.rank
        hosted = np.flatnonzero(clients.worker_of == rank).tolist()
        started = events.Started(
            workers=self._group.all_gather(events.describe_worker(rank, str(layout.device), hosted)),
            stateless=clients.stateless,
            engine=self._engine.name,
            precision="bf16" if self._engine.bf16 else f"fp{8 * layout.dtype.itemsize}",
            wave=clients.store.shape.clients,
            round=self._history.round,
            samples=self._history.samples,
        )
        self._report(started)
        self._report(events.Facts(self._facts))

    def _note(self, text: str) -> None:
        self._notes.append(text)
        self._report(events.Note(text))

    def _pass_notes_on(self) -> None:
        """Only the first worker is heard, so it tells what the others alone have noted."""
        for rank, notes in enumerate(self._group.all_gather(self._notes)):
            for text in notes:
                if text not in self._notes:
                    self._notes.append(text)
                    self._report(events.Note(f"On worker {rank}: {text}"))
