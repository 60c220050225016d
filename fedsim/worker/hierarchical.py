"""A worker's part in a hierarchical round."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import torch

from fedsim.errors import require
from fedsim.exchange.exchange import Exchange
from fedsim.exchange.message import MessageLayout
from fedsim.exchange.uplink import When
from fedsim.network.round import Groups, Round
from fedsim.orders import Hierarchical
from fedsim.orders.guard import Guard
from fedsim.orders.hierarchical import GroupGuard
from fedsim.state.layout import add_flat_
from fedsim.state.wave import RowViews, Wave
from fedsim.util.tensors import Rows, copy_rows, shapes_of, upload
from fedsim.worker.rounds import RoundWorker


@dataclass(frozen=True)
class _Members(Wave):
    """Consecutive clients of a wave that are in one group."""

    first_row: int

    @property
    def views(self) -> RowViews:
        return self.rows.views(self.first_row, self.first_row + len(self))


class HierarchicalWorker(RoundWorker):
    """Every worker holds a copy of each group's server. The shared server has the latest mean of the groups.

    A wave may hold clients of any groups, so small groups do not make small waves.
    """

    order: Hierarchical

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        count = self.order.groups
        self._group_of = self.order.group_of(self._plan.clients)
        self._models = {kind: row.repeat(count, 1) for kind, row in self._server.shared.items()}
        """[group, ...] the shared columns of each kind."""
        first_state = self._server.hooks.server.state
        self._states = {name: torch.stack([value] * count) for name, value in first_state.items()}
        self._trained = np.zeros(count)
        """The weight of each group's cohorts since the groups were last merged."""
        self._sent: set[int] = set()
        """The groups for which this worker has added messages to the next mean."""
        self._has_merged = False
        """In the latest round."""

    @cached_property
    def _exchanges(self) -> list[Exchange]:
        uplink = self.exchange.uplink
        cohort = self._plan.cohort_size // self.order.groups
        exchanges = []
        for group in range(self.order.groups):
            statistics = {kind: self._models[kind][group : group + 1] for kind in self._server.statistics}
            layout = MessageLayout(uplink.layout.shapes, statistics)
            own = replace(uplink, layout=layout, cohort=cohort)
            exchanges.append(self.exchange.another(own))
        return exchanges

    def play(self, *arguments: Any) -> None:
        self._has_merged = False
        super().play(*arguments)

    def _guard(self) -> Guard[Wave]:
        return GroupGuard(self.order, self, lambda: any(each.wait() is not None for each in self._exchanges))

    def download(self, wave: Wave) -> None:
        groups = upload(self._group_of[wave.ids], self.exchange.reducer.like.device)
        for kind, rows in self._models.items():
            wave.views.parts[kind].copy_(rows[groups])
        for key, rows in wave.views.clients.received.items():
            source = self._models["weights"] if key == "x" else self._states[key.removeprefix("state/")]
            rows.copy_(source[groups].view_as(rows))

    def send(self, wave: Wave) -> None:
        message = self._server.hooks.send(wave.views.clients)
        when = When(self.round_index)
        groups = self._group_of[wave.ids]
        shares = self._plan.weights[wave.ids] / self._weights_of(self._cohort)[groups]
        shares_on_device = upload(shares, self.exchange.reducer.like.device)
        start = 0
        for group, members in groupby(groups.tolist()):
            rows = slice(start, start + len(list(members)))
            exchange = self._exchanges[group]
            if group not in self._sent:
                exchange.clear()
                self._sent.add(group)
            theirs = {name: value[rows] for name, value in message.items()}
            pieces = exchange.transmit(_Members(wave.ids[rows], shares[rows], wave.rows, start), theirs, when)
            exchange.add_pieces(wave.ids[rows], shares[rows], shares_on_device[rows], pieces)
            start = rows.stop
        self.keep(wave)

    def start_mean(self) -> None:
        for group in np.unique(self._group_of[self._cohort]).tolist():
            if group not in self._sent:
                self._exchanges[group].clear()
            self._exchanges[group].start(When(self.round_index))
        self._sent.clear()
        self._trained += self._weights_of(self._cohort)

    def update(self) -> None:
        sizes = np.bincount(self._group_of)
        cohort_sizes = np.bincount(self._group_of[self._cohort], minlength=len(sizes))
        fractions = self._weights_of(self._cohort) / self._weights_of(np.arange(self._plan.clients))
        rate = self._plan.mean_rate(self.round_index)
        for group, exchange in enumerate(self._exchanges):
            mean = exchange.take()
            if mean is None:
                continue
            hooks = self._server.hooks.with_server(
                x=self._models["weights"][group],
                state={name: rows[group] for name, rows in self._states.items()},
                clients=int(sizes[group]),
                cohort=int(cohort_sizes[group]),
                fraction=float(fractions[group]),
            )
            with hooks.same_draws(f"update {group}"):
                hooks.update(exchange.layout.unpack(mean), rate)
        self._clients.metrics.check_finite(self._models["weights"])

    def merge_groups(self) -> None:
        self._add_groups_change(self._server.shared)
        copy_rows(self._server.shared, into=self._models)
        self._trained[:] = 0
        self._has_merged = True

    def global_model(self, usual: Rows) -> Rows:
        """What the server would hold, were the groups merged now."""
        self._add_groups_change(self.exchange.uplink.model.parts(usual))
        return usual

    def _add_groups_change(self, model: Rows) -> None:
        """Add the groups' mean change since they were last merged to these rows."""
        if not self._trained.any():
            return
        like = self.exchange.reducer.like
        shares = self._trained / self._trained.sum()
        for kind, rows in self._models.items():
            start = self._server.shared[kind][0]
            change = like.new_zeros(len(start))
            for row, share in zip(rows, shares.tolist(), strict=True):
                change.add_(row - start, alpha=share)
            add_flat_([model[kind]], change)

    def _weights_of(self, clients: np.ndarray) -> np.ndarray:
        """The weight that these clients have in each group."""
        return np.bincount(self._group_of[clients], self._plan.weights[clients], minlength=self.order.groups)

    def for_the_clock(self, usual: Round) -> Round:
        """The server and the groups trade whole models, on which no stage works."""
        model = sum(row.nbytes for kind, row in self._server.shared.items() if kind != "counters")
        size = model if self._has_merged else 0
        groups = Groups(of=self._group_of[usual.clients], count=self.order.groups, up=size, down=size)
        return replace(usual, groups=groups)

    def _servers(self) -> Rows:
        tensors = self._models | {f"state/{name}": rows for name, rows in self._states.items()}
        for group, exchange in enumerate(self._exchanges):
            tensors |= {f"{group}/{name}": value for name, value in exchange.uplink.server_state.items()}
        return tensors

    def state_dict(self) -> dict[str, Any]:
        return {"servers": self._servers(), "trained": self._trained.tolist()}

    def load_state_dict(self, state: dict[str, Any], rounds_finished: int) -> None:
        require(
            shapes_of(state["servers"]) == shapes_of(self._servers()),
            "the checkpoint does not fit the algorithm as its file is now; put that back",
        )
        copy_rows(state["servers"], into=self._servers())
        self._trained[:] = state["trained"]
