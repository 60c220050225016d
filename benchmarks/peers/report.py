"""The table of medians and ratios, as Markdown."""

from statistics import median
from typing import Any

Run = dict[str, Any]


def spread(values: list[float], form: str) -> str:
    """The median, with the lowest and highest value."""
    if len(values) < 2:
        return format(values[0], form) if values else ""
    return f"{median(values):{form}} ({min(values):{form}}–{max(values):{form}})"


def ratios(ours: list[Run], theirs: list[Run]) -> list[float]:
    """Runs are paired within a repeat, so that a slow spell of the machine hits both."""
    return [a["rate"] / b["rate"] for a in ours for b in theirs if a["repeat"] == b["repeat"]]


def label(run: Run) -> str:
    name = f"{run['contender']} {run['precision']}"
    return f"{name} x{run['processes']}" if run["processes"] else name


def table(runs: list[Run]) -> str:
    """One workload's runs."""
    groups: dict[str, list[Run]] = {}
    for run in runs:
        if "rate" in run:
            groups.setdefault(label(run), []).append(run)
    ours = [name for name in groups if name.startswith("fedsim")]
    peers = [name for name in groups if name not in ours]

    def column(name: str, key: str) -> list[Any]:
        return [run[key] for run in groups[name]]

    fastest = max(peers, key=lambda name: median(column(name, "rate")), default=None)
    head = ["contender", "samples/s", "process s", "peak MB", "samples", "loss, first → last"]
    rows = [head + [f"{name} ÷ this" for name in ours]]
    for name in ours + peers:
        first, last = (median(losses[end] for losses in column(name, "losses")) for end in (0, -1))
        rows.append(
            [
                name + (" (fastest peer)" if name == fastest else ""),
                spread(column(name, "rate"), ",.0f"),
                spread(column(name, "process_s"), ".1f"),
                f"{median(column(name, 'peak_mb')):,.0f}",
                f"{median(column(name, 'samples')):,.0f}",
                f"{first:.3f} → {last:.3f}",
                *(spread(ratios(groups[us], groups[name]), ".2f") if us != name else "" for us in ours),
            ]
        )
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows] + [""]
    for name in peers:
        if shares := [share for share in column(name, "overhead") if share is not None]:
            ceiling = median(run["rate"] / (1 - run["overhead"]) for run in groups[name])
            lines.append(
                f"{name} spent {median(shares):.0%} of its steady time outside the clients' code; "
                f"without that it would reach {ceiling:,.0f} samples/s."
            )
    if len({run["samples"] for group in groups.values() for run in group}) > 1:
        lines.append("The contenders trained on different numbers of samples: the work was not the same.")
    lines += [f"{label(run)} failed: {run['error']}" for run in runs if "error" in run]
    return "\n".join(lines).rstrip()
