"""The settings that name a file with neither code nor data in it. What it holds is part of a run."""

from collections.abc import Callable
from pathlib import Path

from fedsim.identity.syntax import digest
from fedsim.network.profiles import read_profiles
from fedsim.orders.edge_list import read_edges
from fedsim.settings import init
from fedsim.settings.groups import MAX_CLIENTS

FILES: dict[str, Callable[[str], str]] = {
    "init": init.digest,
    "graph": lambda path: digest(sorted(read_edges(Path(path), MAX_CLIENTS))),
    "profiles": lambda path: read_profiles(path).digest,
}
"""How each gets its digest. A table that is only saved again, or gains a comment, keeps it."""
