"""Which tensors a client has, what each starts from, and which it keeps between rounds."""

from dataclasses import dataclass, field
from functools import cached_property

from fedsim.util.tensors import Rows


@dataclass(frozen=True)
class ClientSchema:
    """Each field has one row for each of its keys. The keys name a client's tensors in checkpoints too."""

    model: Rows
    """The shared weights and statistics, which come from the server."""
    personal: Rows
    """The layers that never leave the client."""
    algorithm: Rows
    """`clients.state`."""
    optimizer: Rows
    """In an algorithm with lockstep rounds, a client that leaves them takes the shared state with it."""
    compressors: Rows
    """What compression carries from one of the algorithm's messages to the next."""
    gradient_compressors: Rows
    """The same for the gradients that are sent in lockstep."""
    keeps_model: bool
    keeps_optimizer: bool
    received: Rows = field(default_factory=dict)
    """What hooks see as the server where a wave's clients start from different models. It is never kept."""
    trains_alone: bool = False
    """The hooks cannot take a server with a row for each client, so a wave is one client."""
    own_server: Rows = field(default_factory=dict)
    """Under gossip, where each client is its own server."""

    @cached_property
    def initial(self) -> Rows:
        """What a client has before it first trains, beside the server's model."""
        compressors = self.compressors | self.gradient_compressors
        return self.personal | self.algorithm | self.optimizer | compressors | self.own_server

    @cached_property
    def everything(self) -> Rows:
        return self.model | self.initial

    @cached_property
    def kept_after_round(self) -> list[str]:
        keys = [*self.personal, *self.algorithm, *self.compressors, *self.own_server]
        if self.keeps_optimizer:
            keys += self.optimizer
        if self.keeps_model:
            keys += self.model
        return keys

    @cached_property
    def kept_after_lockstep(self) -> list[str]:
        return [*self.algorithm, *self.gradient_compressors]

    @cached_property
    def kept(self) -> list[str]:
        """All that a client may have kept."""
        return [*self.kept_after_round, *self.gradient_compressors]

    @cached_property
    def fresh(self) -> Rows:
        """What a client starts anew from in every round."""
        return {} if self.keeps_optimizer else self.optimizer

    @cached_property
    def kept_bytes(self) -> int:
        """For each client that has trained."""
        return sum(self.everything[key].nbytes for key in self.kept)
