"""Cohorts that depend on the model: --select, and an algorithm's `select`."""

import numpy as np
import torch
from torch import Tensor

from fedsim.engine.client_data import ClientData
from fedsim.errors import require
from fedsim.exchange.collectives import Group
from fedsim.experiment.plan import Plan
from fedsim.state.server import ServerState
from fedsim.util.seeding import stream


class Selector:
    """Chooses each round's cohort, alike on every worker. It is the `fedsim.Candidates` that a hook gets."""

    def __init__(self, plan: Plan, server: ServerState, data: ClientData, group: Group) -> None:
        self._plan = plan
        self._server = server
        self._data = data
        self._group = group
        self.count = plan.cohort_size
        self.samples = torch.tensor(plan.sizes, device=server.hooks.server.x.device)
        self.polled: set[int] = set()
        """The clients that were asked for their loss in the latest round."""

    def cohort(self, round_index: int) -> np.ndarray:
        """In rising order, and without those that then drop out."""
        self.polled = set()
        settings = self._plan.settings
        random = stream(settings.seed, "cohort", round_index)
        if settings.candidates:
            chosen = self._power_of_choice(settings.candidates, random)
        else:
            chosen = self._checked(self._server.hooks.select(self), "`select` must return")
            require(
                len(chosen) <= self.count, f"`select` returns {len(chosen)} clients; --cohort is {self.count}"
            )
        return np.sort(chosen)[random.random(len(chosen)) >= settings.client_dropout]

    def losses(self, ids: Tensor) -> Tensor:
        require(
            not self._server.personal,
            "candidates.losses scores the server's model, which lacks the layers that stay on the clients",
        )
        asked = self._checked(ids, "candidates.losses takes")
        self.polled.update(asked.tolist())
        losses = torch.zeros(self._plan.clients, dtype=torch.float64)
        mine = asked[self._group.rank :: self._group.size]
        if len(mine):
            losses[mine] = self._data.losses(mine, self._server.model)[:, 0].to(losses)
        return self._group.sum_on_host(losses)[asked].to(self._server.hooks.server.x)

    def _power_of_choice(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Cho, Wang and Joshi (2022): of candidates drawn by their size, those with the highest loss."""
        sizes = self._plan.sizes
        candidates = random.choice(len(sizes), count, replace=False, p=sizes / sizes.sum())
        losses = self.losses(torch.from_numpy(candidates)).cpu().numpy()
        return candidates[(-losses).argsort(kind="stable")[: self.count]]

    def _checked(self, ids: object, subject: str) -> np.ndarray:
        found = np.asarray(ids.cpu() if isinstance(ids, Tensor) else ids)
        if found.shape == (0,):
            return np.arange(0)
        known = np.arange(self._plan.clients)
        is_list = found.ndim == 1 and found.dtype.kind in "iu"
        require(
            is_list and len(np.intersect1d(found, known)) == len(found),
            f"{subject} distinct ids of clients, from 0 to {known[-1]}, not {found}",
        )
        return found.astype(int)
