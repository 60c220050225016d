"""What can be asked of a comparison. These are the flags of `fedsim compare` and the keywords of its call."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fedsim.errors import require
from fedsim.util.fields import at_least, at_most, flag

LISTS = ("pick", "where", "across", "show", "columns", "names")
"""These take several items, with commas between them. From Python they may be lists or dicts."""

# Only a comma before another NAME= ends a pair, so a value may hold commas.
_BETWEEN_PAIRS = re.compile(r",(?=[^,=]+=)")


@dataclass(frozen=True)
class TableOptions:
    """The table"""

    where: str | Mapping[str, Any] | None = None
    """Take only these runs, in this order: partition=iid or algo=fedavg,scaffold."""
    pick: str | Sequence[str] | None = None
    """Keep the best value of these settings on validation data: lr or lr,mu."""
    metric: str | None = None
    """What the table, --target, --pick and the plot go by, such as auc (default: the task's goal)."""
    better: str | None = None
    """higher or lower, for a metric that does not say which way is better."""
    target: str | float | None = None
    """Give the rounds, bytes and time to this test score; accuracy is in percent."""
    across: str | Sequence[str] | None = None
    """Put the values of this setting across the top: partition."""
    show: str | Sequence[str] | None = None
    """Show only these metrics, settings and costs, in this order: acc,lr,bytes."""
    columns: str | Sequence[str] | None = None
    """Add these to the table: test_loss,drift."""
    names: str | Mapping[Any, str] | None = None
    """Your own names for algorithms, values and columns: overlap=Ours,test_acc=Top-1."""
    decimals: int | None = None
    """Of each score (default: 2 for a percentage, else four digits in all)."""
    footnotes: bool = True
    """Say under the table what its columns leave out, such as one algorithm's longer run."""
    per_client: bool = False
    """Add the mean and the worst tenth of clients' scores."""
    each: bool = False
    """Give each run its own row, folding no seeds."""

    def __post_init__(self) -> None:
        require(not (self.pick and self.each), "--pick compares means over seeds; leave out --each")
        at_least(self, 0, "decimals")
        at_most(self, 12, "decimals")


@dataclass(frozen=True)
class CurveOptions:
    """The curves"""

    x: str | None = None
    """epoch, round, bytes, time or wall (default: time with --target or re-timing, else epoch)."""
    y: str | None = None
    """The column of metrics.csv to draw (default: the metric, beside any personal one)."""
    panel: str | None = None
    """A panel for each value of this setting, or none (default: chosen for you)."""
    log_x: bool | None = None
    """A logarithmic axis (default: if lengths differ fourfold)."""


def items(given: str | Sequence[str] | None) -> list[str]:
    """Such as `lr,mu`, as a list."""
    words = given.split(",") if isinstance(given, str) else given or []
    return [str(word).strip() for word in words]


def pairs(option: str, given: str | Mapping[Any, Any] | None) -> dict[Any, Any]:
    """Such as `overlap=Ours,test_acc=Top-1`, as a dict."""
    if given is None or isinstance(given, Mapping):
        return dict(given or {})
    require(isinstance(given, str), f"{option} takes a dict, not {given!r}")
    found = {}
    for pair in _BETWEEN_PAIRS.split(given):
        key, equals, value = pair.partition("=")
        require(equals, f"{flag(option)} takes pairs such as NAME=VALUE, not {pair!r}")
        require(key.strip() not in found, f"{flag(option)} has {key.strip()} twice")
        found[key.strip()] = value.strip()
    return found
