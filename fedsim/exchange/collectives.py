"""Every collective that fedsim makes. Callers make each on all ranks, never under a rank condition."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# Imported after a group is made, as torch's first optimizer would, it holds that group in default arguments.
# Gloo's threads then outlive `destroy_process_group`, and can abort Python's exit.
import torch.distributed.nn
from torch import Tensor

from fedsim.errors import PeerLost
from fedsim.util.stopwatch import Account, Stopwatch

# Telling a frozen worker from a long round is the watcher's job, so the group itself never gives up.
_PATIENCE = timedelta(days=14)


class Channel:
    """Sums over the default process group. A process that is alone makes no collective."""

    def __init__(self, rank: int, size: int, stopwatch: Stopwatch | None = None) -> None:
        self.rank = rank
        self.size = size
        self.stopwatch = stopwatch or Stopwatch(torch.device("cpu"))
        self.waiting = False

    def start_sum(self, tensor: Tensor) -> dist.Work | None:
        """Begin summing in place. Nothing may touch `tensor` until `finish`."""
        # Gloo would silently reduce the wrong memory of a strided view.
        assert tensor.is_contiguous()
        if self.size == 1:
            return None
        with self._waiting_on_host():
            return dist.all_reduce(tensor, async_op=True)

    def finish(self, work: dist.Work | None) -> None:
        if work is not None:
            with self._waiting("comm"):
                work.wait()

    def sum(self, tensor: Tensor) -> Tensor:
        self.finish(self.start_sum(tensor))
        return tensor

    def broadcast(self, tensor: Tensor) -> None:
        if self.size > 1:
            dense = tensor.contiguous()
            with self._waiting("comm"):
                dist.broadcast(dense, 0)
            tensor.copy_(dense)

    def all_to_all(self, outgoing: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send consecutive pieces of these lengths to each rank, and join what each rank sends here."""
        if self.size == 1:
            return outgoing
        incoming = outgoing.new_empty(sum(received))
        with self._waiting("comm"):
            dist.all_to_all_single(incoming, outgoing, received, sent)
        return incoming

    @contextmanager
    def _waiting(self, account: Account) -> Iterator[None]:
        self.waiting = True
        try:
            with self.stopwatch.charging(account):
                yield
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            # These are this worker's own, and merely came to light here.
            raise
        except RuntimeError as error:
            raise PeerLost(f"a collective failed: {error}") from error
        finally:
            self.waiting = False

    def _waiting_on_host(self) -> AbstractContextManager[None]:
        # A GPU's host waits here for peers that are busy with their own GPUs, and no data is on its way.
        return self._waiting("neither" if self.stopwatch.on_gpu else "comm")


class Group(Channel):
    """The simulator's workers. Decisions and small objects go over Gloo, so they never wait for a GPU."""

    def __init__(self, store: dist.Store, rank: int, size: int, backend: str, device: torch.device) -> None:
        super().__init__(rank, size, Stopwatch(device))
        if size > 1:
            device_id = device if backend == "nccl" else None
            dist.init_process_group(
                backend, store=store, rank=rank, world_size=size, timeout=_PATIENCE, device_id=device_id
            )
            self._control: Any = dist.new_group(backend="gloo", timeout=_PATIENCE)

    def reading_device(self) -> AbstractContextManager[None]:
        """For a read from the GPU after a sum. NCCL holds up the stream, so the host waits for peers here."""
        return self._waiting("neither") if self.size > 1 and self.stopwatch.on_gpu else nullcontext()

    def any(self, flag: bool) -> bool:
        """Whether any worker raised it."""
        return bool(self.sum_on_host(torch.tensor([flag], dtype=torch.int32)))

    def sum_on_host(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            with self._waiting_on_host():
                dist.all_reduce(tensor, group=self._control)
        return tensor

    def broadcast_on_host(self, tensor: Tensor) -> None:
        """Give `tensor` the first worker's values, whatever its device and type."""
        if self.size > 1:
            values = tensor.cpu().contiguous()
            with self._waiting_on_host():
                dist.broadcast(values.view(-1).view(torch.uint8), 0, group=self._control)
            tensor.copy_(values)

    def all_gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            with self._waiting_on_host():
                dist.all_gather_object(values, value, group=self._control)
        return values

    def gather(self, value: Any) -> list[Any]:
        """All workers' values on rank 0, and nothing elsewhere."""
        values = [None] * self.size if self.rank == 0 else None
        if self.size > 1:
            with self._waiting_on_host():
                # Rank 0's own value need not be pickled.
                dist.gather_object(value if self.rank else None, values, dst=0, group=self._control)
        return [value, *values[1:]] if values else []

    def scatter(self, values: list[Any] | None) -> Any:
        """Each worker's entry of the list that rank 0 gives."""
        received: list[Any] = [None]
        if self.size > 1:
            others = [None, *values[1:]] if values else None
            with self._waiting_on_host():
                dist.scatter_object_list(received, others, src=0, group=self._control)
        return values[0] if values else received[0]
