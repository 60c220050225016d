"""Copies of the metrics for TensorBoard and Weights & Biases. metrics.csv is the record; these follow it."""

import os
import secrets
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from fedsim.errors import BadInput
from fedsim.settings.groups import TrackerSettings


class _Tracker(Protocol):
    """One service that gets each row of metrics."""

    def log(self, round: int, values: dict[str, float]) -> None: ...

    def close(self) -> None: ...


class Trackers:
    """The chosen trackers, for one process to use. `resumed_from` is the checkpoint's round, or 0."""

    def __init__(
        self, settings: TrackerSettings, folder: Path, config: Mapping[str, Any], resumed_from: int
    ) -> None:
        self._open: dict[str, _Tracker] = {}
        if settings.tensorboard:
            self._open["tensorboard"] = _TensorBoard(folder, resumed_from)
        if settings.wandb:
            try:
                self._open["wandb"] = _WandB(folder, config)
            except BaseException:
                self.close()
                raise

    def log(self, row: Mapping[str, Any]) -> None:
        values = {key: float(value) for key, value in row.items() if value is not None and key != "round"}
        self._each(lambda tracker: tracker.log(int(row["round"]), values))

    def close(self) -> None:
        self._each(lambda tracker: tracker.close())
        self._open.clear()

    def _each(self, action: Callable[[_Tracker], None]) -> None:
        for name, tracker in list(self._open.items()):
            try:
                action(tracker)
            except Exception as error:  # a lost connection must not cost hours of training
                warnings.warn(f"--{name} stopped, and metrics.csv goes on: {error}", stacklevel=3)
                del self._open[name]


class _TensorBoard:
    """Writes event files itself, since torch's `SummaryWriter` would bring torch into the parent."""

    def __init__(self, folder: Path, resumed_from: int) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer = EventFileWriter(str(folder / "tensorboard"))
        # This makes TensorBoard drop what an earlier attempt logged after its last checkpoint.
        self._add(resumed_from + 1, session_log=SessionLog(status=SessionLog.START))

    def log(self, round: int, values: dict[str, float]) -> None:
        scalars = [{"tag": key, "simple_value": value} for key, value in values.items()]
        self._add(round, summary={"value": scalars})

    def close(self) -> None:
        self._writer.close()

    def _add(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.add_event(Event(wall_time=time.time(), step=step, **content))
        self._writer.flush()


class _WandB:
    """One Weights & Biases run, which a resume continues."""

    def __init__(self, folder: Path, config: Mapping[str, Any]) -> None:
        import wandb

        # Kept in the folder, so that a resumed run goes on under the same id.
        id_file = folder / "wandb-id.txt"
        if not id_file.exists():
            id_file.write_text(secrets.token_hex(6))
        try:
            self._run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "fedsim"),
                name=os.environ.get("WANDB_NAME", folder.absolute().name),
                id=id_file.read_text(),
                resume="allow",
                reinit="create_new",  # a sweep has several runs open in one process
                dir=folder,
                config=dict(config),
                settings=wandb.Settings(console="off"),
            )
        except wandb.Error as error:
            raise BadInput(f"--wandb: {error}\nRun `wandb login`, or set WANDB_MODE=offline.") from error
        # W&B drops rows whose step is not new, as those after a checkpoint are not; an axis has no such rule.
        self._run.define_metric("*", step_metric="round")

    def log(self, round: int, values: dict[str, float]) -> None:
        self._run.log({"round": round, **values})

    def close(self) -> None:
        self._run.finish()
