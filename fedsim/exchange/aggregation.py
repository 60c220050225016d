"""From a round's inbox to the one message that `update` gets."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fedsim.algorithm import Message
from fedsim.errors import require
from fedsim.exchange import faults, robust
from fedsim.exchange.collectives import Channel
from fedsim.exchange.inbox import SpreadInbox
from fedsim.exchange.uplink import Uplink, When
from fedsim.settings.stages import load_rule, parse
from fedsim.util import usercode
from fedsim.util.seeding import derive, reseeded

AggregateHook = Callable[[SpreadInbox], Message]


class Piece(NamedTuple):
    """Columns of the flat aggregate. Each column comes from exactly one worker."""

    start: int
    values: Tensor


@dataclass(frozen=True)
class Aggregation:
    """Forges what colluding clients send, and then applies --aggregate or the algorithm's own hook.

    A rule sees the model's running statistics apart from the message. They are on another scale, and
    together the one would hide a lie about the other.
    """

    uplink: Uplink
    channel: Channel
    hook: AggregateHook | None

    def pieces(self, inbox: SpreadInbox, when: When) -> Iterator[Piece]:
        layout = self.uplink.layout
        rule = self.uplink.settings.aggregate
        if self.uplink.settings.colluding:
            self._forge(inbox)
        if self.hook:
            yield from self._by_hook(self.hook, inbox)
        else:
            yield self._by_rule(rule, inbox, slice(0, layout.entries_length), when)
        if "buffers" in layout.statistics_spans:
            yield self._by_rule(rule, inbox, layout.statistics_spans["buffers"], when, are_statistics=True)
        if "counters" in layout.statistics_spans:
            yield self._by_rule("mean", inbox, layout.statistics_spans["counters"], when)

    def _forge(self, inbox: SpreadInbox) -> None:
        uplink = self.uplink
        faulty = uplink.is_faulty[inbox.senders]
        if not faulty.any():
            return
        fault = uplink.settings.fault
        scale = uplink.settings.scale_of_fault(uplink.cohort or uplink.clients)
        for entry in uplink.vectors:
            # A change of the weights points against the gradient, on which the attack is defined.
            sign = -1 if fault == "alie" and uplink.name == "lockstep" else 1
            faults.collude_(inbox.own_columns(uplink.layout.spans[entry]), faulty, fault, sign * scale)
        if "buffers" in uplink.layout.statistics_spans:
            faults.collude_(
                inbox.own_columns(uplink.layout.statistics_spans["buffers"]), faulty, fault, scale
            )

    def _by_hook(self, hook: AggregateHook, inbox: SpreadInbox) -> Iterator[Piece]:
        layout = self.uplink.layout
        message = hook(inbox)
        expected = {name: list(shape) for name, shape in layout.shapes.items()}
        entries = message.items() if isinstance(message, dict) else ()
        found = {name: list(getattr(value, "shape", ())) for name, value in entries}
        require(
            found == expected,
            f"`aggregate` must return the names and shapes of one client's message, {expected}, not {found}; "
            "keep anything else in server.state",
        )
        if self.channel.rank == 0:
            for name, span in layout.spans.items():
                yield Piece(span.start, message[name].flatten().to(inbox.weights))

    def _by_rule(
        self, rule: str, inbox: SpreadInbox, span: slice, when: When, are_statistics: bool = False
    ) -> Piece:
        own = inbox.own_span(span)
        rows = inbox.own_columns(span)
        if usercode.is_reference(rule):
            return Piece(own.start, self._by_users_rule(rule, rows, inbox.weights, when))
        kind, radius = parse(rule)
        if kind != "clip":
            return Piece(own.start, robust.combine(rule, rows, inbox.shares, self.channel.sum))
        if are_statistics:
            # Centred on no change, the result lies between valid statistics, so a variance stays positive.
            # The radius was chosen for the weights, and must not hold honest statistics back.
            center = torch.zeros_like(rows[0])
            return Piece(own.start, robust.centered_clip(rows, center, radius, True, self.channel.sum))
        center = self.uplink.center[own]
        return Piece(own.start, robust.centered_clip(rows, center, radius, not radius, self.channel.sum))

    def _by_users_rule(self, rule: str, rows: list[Tensor], weights: Tensor, when: When) -> Tensor:
        """The first worker has all columns, and the others none."""
        if not len(rows[0]):
            return rows[0]
        with usercode.user_errors("--aggregate"), reseeded(derive(self.uplink.seed, "aggregate", *when)):
            result = load_rule(rule)(torch.stack(rows), weights)
        found = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
        require(
            found == [len(rows[0])],
            f"--aggregate {rule} must turn [{len(rows)}, {len(rows[0])}] messages into one tensor of "
            f"[{len(rows[0])}], not {found}",
        )
        return result.to(rows[0])
