"""Keeping the best value of a hyper-parameter, judged on validation data alone."""

from collections.abc import Iterator, Sequence

import numpy as np

from fedsim.comparisons.differences import who
from fedsim.comparisons.goal import direction_of, shared_headline
from fedsim.comparisons.grouping import Comparison, Group, by, natural, split, varies
from fedsim.comparisons.records import Record
from fedsim.errors import require
from fedsim.runs.scores import Score


def pick(comparison: Comparison, typed: Sequence[str], notes: list[str], metric: str | None = None) -> None:
    """Of groups that differ only in the `typed` settings, keep the best by its final validation score.

    `metric` is the column that the user wants to be good, if it is not the runs' own goal.
    """
    keys = [comparison.find_key(key) for key in typed]
    # Defaults that follow from the picked settings, as the rate does from the optimizer, go with them.
    fixed = [key for key in comparison.chosen if key not in keys]
    kept = []
    columns = set()
    remarks: dict[str, list[Group]] = {}
    for rivals in split(comparison.groups, by(fixed)).values():
        candidates = [group for group in rivals if group.is_sound]
        if len(rivals) == 1 or not candidates:
            kept += rivals
            continue
        runs = [run for group in candidates for run in group.done]
        column = _asked_column(runs, metric) if metric else _usual_column(runs)
        if not metric and Score.of(column).name == "loss":
            _require_one_loss(candidates)
        better = max if direction_of(runs, column) == "higher" else min
        judged = _on_shared_seeds(candidates)
        best = better(candidates, key=lambda group: np.mean([run.final(column) for run in judged[group]]))
        kept.append(best)
        columns.add(column)
        for remark in _remarks(comparison, best, rivals, keys):
            remarks.setdefault(remark, []).append(best)
    comparison.groups = kept
    comparison.picked = keys
    if columns:
        notes.append(f"picked {', '.join(keys)} by {' or '.join(sorted(columns))}")
    notes += [f"{remark} for {who(comparison, groups)}" for remark, groups in sorted(remarks.items())]


def _on_shared_seeds(candidates: list[Group]) -> dict[Group, list[Record]]:
    """The runs to judge each candidate by. A lucky seed that only one has must not decide."""
    shared = set.intersection(*({run.config.get("seed") for run in group.done} for group in candidates))
    if not shared:
        return {group: group.done for group in candidates}
    return {group: [run for run in group.done if run.config.get("seed") in shared] for group in candidates}


def _usual_column(runs: list[Record]) -> str:
    """The one column that judges all candidates: the clients' own models if all have them."""
    goal = Score.of(shared_headline(runs, "--pick")).name
    shared = f"val_{goal}"
    personal = f"personal_val_{goal}"
    if all(run.shows_personal and run.has(personal) for run in runs):
        return personal
    for run in runs:
        require(
            run.has(shared) or not run.has(personal),
            f"--pick cannot weigh the {personal} of {run.path} against other runs' {shared}; "
            "train it again, which records both, or leave it out",
        )
    return _asked_column(runs, shared)


def _asked_column(runs: list[Record], metric: str) -> str:
    """`metric` itself, or its twin on validation data if it is measured on test data."""
    scope, name = Score.of(metric)
    require(
        scope not in ("swa", "client", "worst"),
        f"--pick never looks at test data, and {metric} is measured on nothing else; choose another --metric",
    )
    scope = {"test": "val", "personal": "personal_val"}.get(scope, scope)
    column = Score(scope, name).column
    for run in runs:
        require(
            run.has(column) or scope not in ("val", "personal_val"),
            f"--pick never looks at test data, and {run.path} has no {column}; "
            "train with --val-fraction 0.1, or leave out --pick",
        )
        require(run.has(column), f"--pick goes by {column}, which {run.path} lacks; leave that run out")
    return column


def _require_one_loss(rivals: list[Group]) -> None:
    """The task that defines the smallest loss would win, however bad its model was."""
    flags = [key for group in rivals for run in group.runs for key in run.info.get("task_flags", ())]
    for key in ("task", "task_code", "normalize", *flags):
        require(
            not varies(rivals, key),
            f"--pick would go by the loss, which {key} may change the meaning of; choose with --metric",
        )


def _remarks(comparison: Comparison, best: Group, rivals: list[Group], keys: list[str]) -> Iterator[str]:
    """Why a better value than the picked one may have been missed."""
    for key in keys:
        tried = sorted({group.settings.get(key) for group in rivals}, key=natural)
        is_range = len(tried) > 2 and isinstance(tried[-1], float)
        for edge, value in (("lower", tried[0]), ("upper", tried[-1])):
            if is_range and best.settings.get(key) == value:
                yield f"{key} is at the {edge} edge of the values tried"
    for group in rivals:
        if not group.is_sound:
            states = sorted({run.status for run in group.runs} - {"done"})
            yield f"{comparison.describe(group, keys)} was passed over ({', '.join(states)})"
