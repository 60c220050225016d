"""What the workers have in common whose rounds are timed before they are played."""

from dataclasses import replace
from functools import cached_property

from fedsim.network.round import Mode, Round, Timing
from fedsim.worker.rounds import RoundWorker


class TimedWorker(RoundWorker):
    """Arrivals depend on the sizes of messages, so those are settled before the first round."""

    @cached_property
    def _message_bytes(self) -> tuple[int, int]:
        """Up and down."""
        return self._server.trip_bytes(self.exchange.uplink.nbytes)

    def _timed(self, usual: Round, mode: Mode, timing: Timing) -> Round:
        # Clients download these entries in a round in which nobody happens to be trained, too.
        self._server.hooks.reads |= self._server.hook_facts.client_reads
        return replace(usual, mode=mode, timing=timing)
