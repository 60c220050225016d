"""Trying every run of a sweep out before any starts, so that bad input does not surface hours later."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fedsim.errors import BadInput, RunFailed
from fedsim.experiment.experiment import build_experiment
from fedsim.experiment.placement import Share
from fedsim.launch import supervise
from fedsim.launch.launch import scratch_folder, warm_up_for
from fedsim.models import hub
from fedsim.process import machine
from fedsim.process.spec import Preflight
from fedsim.sweeps.grid import Point

_NEVER_REFUSED = ("seed", "dp_seed", "lr")


def try_all(points: list[Point]) -> list[Preflight]:
    """Put the runs through their preflight. One stands for all of its seeds and rates."""
    warm_up_for(point.settings for point in points)
    kinds: dict[frozenset[tuple[str, object]], Point] = {}
    for point in points:
        kind = frozenset(item for item in point.identity.items() if item[0] not in _NEVER_REFUSED)
        kinds.setdefault(kind, point)
    stop = threading.Event()
    # Each of these would hold a whole pretrained model.
    are_large = any(
        hub.is_pretrained(point.settings.model.model) or point.settings.pretrained.lora for point in points
    )
    with ThreadPoolExecutor(1 if are_large else machine.cores()) as pool:
        try:
            return list(pool.map(partial(_try, stop=stop), kinds.values()))
        finally:
            stop.set()


def _try(point: Point, stop: threading.Event) -> Preflight:
    with scratch_folder() as scratch:
        try:
            return supervise.wait_for_preflight(
                build_experiment(point.settings, scratch), Share(), scratch, stop
            )
        except (BadInput, RunFailed) as error:
            raise type(error)(f"{point.label}: {error}") from error
