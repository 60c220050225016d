"""The server's tensors, and what a client receives of them."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from fedsim.algorithm import Algorithm
from fedsim.state.hooks import Dry, Hooks
from fedsim.state.layout import KINDS, STATISTICS, Layout
from fedsim.state.rehearsal import rehearse
from fedsim.util.tensors import Rows


@dataclass(frozen=True)
class Download:
    """What a client starts a round from. This is the only way in which it gets the server's model."""

    model: Rows
    """The shared columns of each kind: one row for all clients, or a row for each."""


class ServerState:
    """One process's copy of the server.

    It owns the global model's row. The `server.x` that hooks see is a view of that row's shared weights.
    Every process advances its copy with the same mean, so the copies stay equal without being sent.
    """

    def __init__(
        self,
        layout: Layout,
        algorithm: Algorithm,
        clients: int,
        seed: int,
        averages_statistics: bool,
        dry: Dry | None = None,
        redraw: Callable[[int], Tensor] | None = None,
    ) -> None:
        self.model = layout.read()
        """One row of each kind. Its personal columns keep their first values."""
        parts = layout.parts(self.model)
        self.shared = {kind: parts[kind] for kind in KINDS if kind in parts}
        """Views of the columns that all clients have in common."""
        self.personal = {key: part for key, part in parts.items() if key not in KINDS}
        """Views of the others, which each client starts from once."""
        travelling = STATISTICS if averages_statistics else ()
        self.statistics = {kind: parts[kind] for kind in travelling if kind in parts}
        """Those of the shared columns that travel beside each message, and move by their mean change."""
        self.optimizer: Rows = {}
        """The one optimizer state of clients in lockstep."""
        self.stages: Rows = {}
        """What an aggregation rule carries from one round to the next."""
        self._algorithm = algorithm
        self._clients = clients
        self._seed = seed
        self._dry = dry
        self._redraw = redraw
        self.start_algorithm()
        self.hook_facts = rehearse(self.hooks)

    def start_algorithm(self) -> None:
        """Call the algorithm's `init` on the model as it is now."""
        self.hooks = Hooks(
            self._algorithm, self.shared["weights"][0], self._clients, self._seed, self._dry, self._redraw
        )

    def download(self, with_statistics: bool) -> Download:
        """Clients that keep their models take statistics only once, since the server's never move."""
        if with_statistics:
            return Download(self.shared)
        return Download({kind: row for kind, row in self.shared.items() if kind not in STATISTICS})

    @property
    def statistics_bytes(self) -> int:
        """Of the running statistics that travel with a message, either way."""
        buffers = self.statistics.get("buffers")
        return 0 if buffers is None else buffers.nbytes

    @property
    def download_bytes(self) -> int:
        """Of the model. Each entry of the server's state that clients read comes on top."""
        weights = self.hooks.server.x.nbytes if self.hook_facts.downloads_x else 0
        return weights + self.statistics_bytes

    def state_read_by_clients(self) -> Rows:
        """The entries that the rehearsal saw them read."""
        reads = self.hook_facts.client_reads
        return {name: value for name, value in self.hooks.server.state.items() if f"state/{name}" in reads}

    def trip_bytes(self, message: int) -> tuple[int, int]:
        """Up and down, for a client whose message has so many bytes, as far as the rehearsal can tell."""
        state = sum(value.nbytes for value in self.state_read_by_clients().values())
        return message + self.statistics_bytes, self.download_bytes + state

    def tensors(self) -> Rows:
        """All that a round may change, under the names that a message to the user gives."""
        model = {f"global model's {kind}": row for kind, row in self.model.items()}
        state = {f"server.state[{name!r}]": value for name, value in self.hooks.server.state.items()}
        return model | state | self.optimizer | self.stages
