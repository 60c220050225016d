"""Keeping the best value of a hyper-parameter, judged on validation data alone."""

from collections.abc import Sequence

import numpy as np

from fedsim.compare.grouping import Comparison, Group, by, natural, split
from fedsim.errors import require


def pick(comparison: Comparison, typed: Sequence[str], notes: list[str]) -> None:
    """Of groups that differ only in the `typed` settings, keep the best by final validation accuracy."""
    keys = [comparison.find_key(key) for key in typed]
    # Defaults that follow from the picked settings, as the rate does from the optimizer, go with them.
    fixed = [key for key in comparison.chosen if key not in keys]
    kept = []
    for rivals in split(comparison.groups, by(fixed)).values():
        # A value at which any seed diverged is no candidate, however well the others did.
        candidates = [group for group in rivals if len(group.done) == len(group.runs)]
        if len(rivals) == 1 or not candidates:
            kept += rivals
            continue
        column = _common_column(candidates)
        best = max(candidates, key=lambda group: np.mean([run.final(column) for run in group.runs]))
        kept.append(best)

        remarks = [f"{best.describe(fixed)}: picked {best.describe(keys)} of {len(rivals)} by {column}"]
        remarks += [
            f"{key} is at the edge of the values tried" for key in keys if _at_edge(best, rivals, key)
        ]
        remarks += [_passed_over(group, keys) for group in rivals if group not in candidates]
        notes.append("; ".join(remarks))
    comparison.groups = kept


def _common_column(candidates: list[Group]) -> str:
    """The one column that judges all candidates: the clients' own models if all have them."""
    runs = [run for group in candidates for run in group.runs]
    if all(run.has("personal_val_acc") for run in runs):
        return "personal_val_acc"
    for run in runs:
        require(
            run.has("val_acc") or not run.has("personal_val_acc"),
            f"--pick cannot weigh the personal_val_acc of {run.path} against other runs' val_acc; "
            "train it again, which records both, or leave it out",
        )
        require(
            run.has("val_acc"),
            f"--pick never looks at test data, and {run.path} has no val_acc; "
            "train with --val-fraction 0.1, or leave out --pick",
        )
    return "val_acc"


def _at_edge(best: Group, rivals: list[Group], key: str) -> bool:
    tried = sorted({group.settings.get(key) for group in rivals}, key=natural)
    is_range = len(tried) > 2 and isinstance(tried[-1], float)
    return is_range and best.settings.get(key) in (tried[0], tried[-1])


def _passed_over(group: Group, keys: list[str]) -> str:
    states = sorted({run.status for run in group.runs} - {"done"})
    return f"{group.describe(keys)} was passed over ({', '.join(states)})"
