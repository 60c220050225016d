"""Child processes that start in milliseconds and never outlive their parent.

They are forked from a server that has imported torch once and has never touched a GPU. The parent
imports no torch, joins no group, and so can always report and end a child that is stuck.
"""

import importlib
import io
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import psutil

from fedsim.process import environment
from fedsim.process.heartbeat import INTERVAL, Heartbeat, Liveness, stop_signals
from fedsim.util import usercode

ChildWork = Callable[[Heartbeat, Callable[[Any], None]], Any]
"""Runs in the child, with its heartbeat and a way to send events. Its result is the child's last message."""

PRELOADED = ["torch", "fedsim.worker.main"]
"""What the fork server always imports."""
_CONTEXT = multiprocessing.get_context("forkserver")
_STARTING = threading.Lock()


class Alive(NamedTuple):
    """What a child sends several times a second."""

    liveness: Liveness


class Returned(NamedTuple):
    """A child's last message: what its work has returned."""

    value: Any


def warm_up(*more: str) -> None:
    """Start the server if need be. It imports torch and `more` modules while the caller goes on.

    A process has one server, so its first call decides. A child imports for itself whatever is missing.
    """
    _CONTEXT.set_forkserver_preload([*PRELOADED, *more])
    # Ctrl-C, a hang-up and a scheduler's SIGTERM reach every process. The tracker and the server inherit
    # this mask and outlast them, and so does each child until it is ready to stop in good order.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
    try:
        resource_tracker.ensure_running()
        # Starting the tracker unblocks some of them.
        signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
        with _STARTING, _surroundings_of_server():
            forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _surroundings_of_server() -> Iterator[None]:
    usual = tempfile.gettempdir()
    added = environment.DEFAULTS.keys() - os.environ.keys()
    # The server's socket lies in this folder, and a socket's path may have only about 100 bytes.
    tempfile.tempdir = usual if len(os.fsencode(usual)) < 60 else "/tmp"
    environment.set_defaults()
    try:
        yield
    finally:
        tempfile.tempdir = usual
        for name in added:
            del os.environ[name]


class _Pickler(cloudpickle.Pickler):
    """Sends every module by its name."""

    def reducer_override(self, obj: Any) -> Any:
        # Cloudpickle knows only plain modules, and `torch.backends.cudnn` is of a class of its own.
        if isinstance(obj, types.ModuleType) and type(obj) is not types.ModuleType:
            return importlib.import_module, (obj.__name__,)
        return super().reducer_override(obj)


class Child:
    """The parent's handle on a process that does one piece of work. `pipe` carries its messages."""

    def __init__(self, work: ChildWork, scratch: Path) -> None:
        # By value, so that classes from a notebook or a script arrive without running that script again.
        with usercode.user_errors("the algorithm, model or data function cannot be sent to a worker"):
            packed = io.BytesIO()
            _Pickler(packed).dump(work)
        self.pipe, theirs = _CONTEXT.Pipe()
        arguments = theirs, packed.getvalue(), dict(os.environ), scratch
        self._process = _CONTEXT.Process(target=_live, args=arguments, name="fedsim")
        with _STARTING:
            main = sys.modules["__main__"]
            sys.modules["__main__"] = types.ModuleType("__main__")
            try:
                self._process.start()
            finally:
                sys.modules["__main__"] = main
        theirs.close()

    def ask_to_stop(self) -> None:
        with suppress(OSError):
            self.pipe.send("stop")

    def receive(self) -> Any:
        """The child's next message, or None if it is gone."""
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            return None

    def cause_of_death(self) -> str:
        code = self._exit_code(1)
        if code is None or code >= 0:
            return f"exited with status {code} and no error"
        hint = "; the system does that when memory runs out" if code == -signal.SIGKILL else ""
        return f"was killed by {signal.Signals(-code).name}{hint}"

    def end(self) -> None:
        # The pipe tells whether the process is still ours even if something has killed the server.
        with suppress(psutil.Error):
            while self.pipe.poll():
                if self.receive() is None:
                    break
            else:
                psutil.Process(self._process.pid).kill()
        self._exit_code(5)
        self.pipe.close()

    def _exit_code(self, patience: float) -> int | None:
        wait([self._process.sentinel], patience)
        # Starting any child reads the others' codes, and of two threads that read one, one gets nonsense.
        with _STARTING:
            return self._process.exitcode


def next_messages(children: Mapping[int, Child], patience: float | None = None) -> dict[int, Any]:
    """Wait, and return a message from each child that has one. A child that is gone gives None."""
    ready = wait([child.pipe for child in children.values()], patience)
    return {key: child.receive() for key, child in children.items() if child.pipe in ready}


def _live(pipe: Connection, work: bytes, variables: dict[str, str], scratch: Path) -> None:
    heartbeat = Heartbeat()
    sending = threading.Lock()
    leaving = threading.Lock()

    def send(message: Any) -> None:
        with sending, suppress(OSError):
            pipe.send(message)

    def listen() -> None:
        with suppress(EOFError, OSError):
            while True:
                if pipe.poll(INTERVAL):
                    heartbeat.stop = bool(pipe.recv())
                send(Alive(heartbeat.liveness()))
        # The parent is gone. The main thread may be blocked in a collective, so it is not asked.
        with leaving:
            shutil.rmtree(scratch, ignore_errors=True)
            os._exit(1)

    for number in stop_signals():
        signal.signal(number, heartbeat.ask_to_stop)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())
    # The server's environment is as old as the first run of this parent.
    os.environ.clear()
    os.environ.update(variables)
    environment.set_defaults()
    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    try:
        result = cloudpickle.loads(work)(heartbeat, send)
    except BaseException:
        # The work may have failed because the listener is removing its files, and that should finish.
        with leaving:
            raise
    with suppress(OSError):
        sys.stdout.flush()
    send(Returned(result))
    # Leaving now would break the others' collectives, whose errors would hide the real one.
    listener.join()
