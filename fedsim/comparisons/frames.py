"""A comparison as DataFrames."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from fedsim.comparisons.grouping import Comparison
from fedsim.comparisons.table import Table, settings_of


def of_groups(table: Table) -> pd.DataFrame:
    return pd.DataFrame(table.values())


def of_runs(comparison: Comparison) -> pd.DataFrame:
    return pd.DataFrame(
        labels | {name: values[-1] for name, values in metrics.items() if len(values)}
        for labels, metrics in _labelled(comparison)
    )


def of_evaluations(comparison: Comparison) -> pd.DataFrame:
    frames = [pd.DataFrame(labels | metrics) for labels, metrics in _labelled(comparison)]
    return pd.concat(frames, ignore_index=True)


def _labelled(comparison: Comparison) -> Iterator[tuple[dict[str, Any], dict[str, np.ndarray]]]:
    """What tells each run from the others, and its metrics under names that no setting has."""
    settings = {key for group in comparison.groups for key in group.settings}
    for group in comparison.groups:
        for run in group.runs:
            own = {"seed": run.config.get("seed"), "status": run.status, "path": str(run.path)}
            taken = settings | own.keys()
            metrics = {
                f"{name}_logged" if name in taken else name: each for name, each in run.metrics.items()
            }
            yield settings_of(comparison, group, taken=own) | own, metrics
