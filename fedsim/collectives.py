"""Every collective that fedsim makes. Callers make each on all ranks, never under a rank condition."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fedsim.errors import PeerLost

# Telling a frozen worker from a long round is the watcher's job, so the group itself never gives up.
_PATIENCE = timedelta(days=14)


class Channel:
    """Sums over the default process group, and the time spent waiting for them."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.waiting = False
        self._seconds = 0.0
        self._spans: deque[list[torch.cuda.Event]] = deque()

    def start_sum(self, tensor: Tensor) -> dist.Work:
        """Begin summing in place. Nothing may touch `tensor` until `finish`."""
        # Gloo would silently reduce the wrong memory of a strided view.
        assert tensor.is_contiguous()
        with self._waiting():
            return dist.all_reduce(tensor, async_op=True)

    def finish(self, work: dist.Work) -> None:
        with self._waiting(on_stream=dist.get_backend() == "nccl"):
            work.wait()

    def sum(self, tensor: Tensor) -> Tensor:
        self.finish(self.start_sum(tensor))
        return tensor

    def broadcast(self, tensor: Tensor) -> None:
        dense = tensor.contiguous()
        with self._waiting():
            dist.broadcast(dense, 0)
        tensor.copy_(dense)

    def seconds(self) -> float:
        while self._spans and self._spans[0][1].query():
            start, end = self._spans.popleft()
            self._seconds += start.elapsed_time(end) / 1000
        return self._seconds

    @contextmanager
    def _waiting(self, on_stream: bool = False) -> Iterator[None]:
        # NCCL's wait holds up the stream and not the host, so only events can time it.
        span = [torch.cuda.current_stream().record_event(torch.cuda.Event(True))] if on_stream else []
        self.waiting, start = True, time.perf_counter()
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise PeerLost(f"a collective failed: {error}") from error
        finally:
            self.waiting = False
        if on_stream:
            self._spans.append([*span, torch.cuda.current_stream().record_event(torch.cuda.Event(True))])
        self._seconds += time.perf_counter() - start
        self.seconds()


class Group(Channel):
    """The simulator's workers. Decisions and small objects go over Gloo, so they never wait for a GPU."""

    def __init__(self, store: dist.Store, rank: int, size: int, backend: str, device: torch.device) -> None:
        device_id = device if backend == "nccl" else None
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=_PATIENCE, device_id=device_id
        )
        super().__init__()
        self._control: Any = dist.new_group(backend="gloo", timeout=_PATIENCE)

    def any(self, *flags: bool) -> list[bool]:
        """Whether any worker raised each flag."""
        return [bool(count) for count in self.sum_on_host(torch.tensor(flags, dtype=torch.int32)).tolist()]

    def sum_on_host(self, tensor: Tensor) -> Tensor:
        with self._waiting():
            dist.all_reduce(tensor, group=self._control)
        return tensor

    def everyones(self, value: Any) -> list[Any]:
        values = [None] * self.size
        with self._waiting():
            dist.all_gather_object(values, value, group=self._control)
        return values

    def gather(self, value: Any) -> list[Any]:
        """All workers' values on rank 0, and nothing elsewhere."""
        values = [None] * self.size if self.rank == 0 else None
        with self._waiting():
            dist.gather_object(value if self.rank else None, values, dst=0, group=self._control)
        return [value, *values[1:]] if values else []

    def scatter(self, values: list[Any] | None) -> Any:
        """Each worker's entry of the list that rank 0 gives."""
        received: list[Any] = [None]
        with self._waiting():
            others = [None, *values[1:]] if values else None
            dist.scatter_object_list(received, others, src=0, group=self._control)
        return values[0] if values else received[0]

    def swap(self, outgoing: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send consecutive pieces of these lengths to each rank, and join what each rank sends here."""
        incoming = outgoing.new_empty(sum(received))
        with self._waiting():
            dist.all_to_all_single(incoming, outgoing, received, sent)
        return incoming
