"""What the workers have in common whose rounds are timed before they are played."""

from dataclasses import replace
from functools import cached_property

from fedsim.network.round import Mode, Round, Timing
from fedsim.state.received import CLIENT_HOOKS
from fedsim.worker.rounds import RoundWorker


class TimedWorker(RoundWorker):
    """Arrivals depend on the sizes of messages, so those are settled before the first round."""

    @cached_property
    def _statistics_bytes(self) -> int:
        buffers = self._server.statistics.get("buffers")
        return 0 if buffers is None else buffers.nbytes

    @cached_property
    def _message_bytes(self) -> tuple[int, int]:
        """Up and down. A download has those entries of the server's state that the rehearsal saw read."""
        server = self._server.hooks.server
        state = sum(value.nbytes for name, value in server.state.items() if f"state/{name}" in self._reads)
        up = self.exchange.uplink.nbytes + self._statistics_bytes
        weights = server.x.nbytes if self._server.hook_facts.downloads_x else 0
        return up, weights + self._statistics_bytes + state

    @cached_property
    def _reads(self) -> set[str]:
        return set().union(*(self._server.hook_facts.reads[hook] for hook in CLIENT_HOOKS))

    def _timed(self, usual: Round, mode: Mode, timing: Timing) -> Round:
        # Clients download these entries in a round in which nobody happens to be trained, too.
        self._server.hooks.reads |= self._reads
        return replace(usual, mode=mode, timing=timing)
