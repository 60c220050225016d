"""Reading the metrics of a run folder of format 1, two of whose figures do not mean what their names say."""

import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.runs.metrics import CLIENT_FIGURES, PERSONAL_NAMES, Metrics
from fedsim.util.names import normalise_name

# How a pickle spells a short string that starts with "own/": the key of a client's personal layers.
_PERSONAL_KEY = re.compile(rb"X.\x00\x00\x00own/", re.DOTALL)
_TEST_ID_ARRAYS = {"clienttest.npy", "clientstest.npy"}


def corrected(metrics: Metrics, folder: Path, config: Mapping[str, Any]) -> Metrics:
    """`metrics` with the names and meanings of today's format.

    Format 1 stored the scores of clients' own models as test_* and val_*, and did not score the global
    model beside them. It also estimated each client's accuracy where the data gave no ground for that.
    """
    metrics = dict(metrics)
    if "personal_acc" not in metrics and _had_personal_layers(folder, config):
        for name, personal_name in PERSONAL_NAMES.items():
            if name in metrics:
                metrics[personal_name] = metrics[name]
                metrics[name] = np.full(len(metrics[name]), np.nan)
    if config.get("partition") == "natural" and _lacks_test_ids(str(config.get("dataset"))):
        for name in CLIENT_FIGURES:
            metrics.pop(name, None)
    return metrics


def _had_personal_layers(folder: Path, config: Mapping[str, Any]) -> bool:
    if (folder / "model_personal.pt").exists():
        return True
    pickled = _checkpoint_pickle(folder / "checkpoint.pt")
    if _PERSONAL_KEY.search(pickled):
        return True
    if pickled and (folder / "model.pt").exists():
        return False
    # The models were deleted, or the only checkpoint is from before any client had trained. Where FedBN
    # finds no layer to keep, a client's model is the global one, so the personal name is never wrong.
    return config.get("algo") == "fedbn"


def _checkpoint_pickle(path: Path) -> bytes:
    """The checkpoint without its tensors, or nothing if it is missing or damaged. This needs no torch."""
    try:
        with zipfile.ZipFile(path) as archive:
            return b"".join(archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
    except (OSError, zipfile.BadZipFile):
        return b""


def _lacks_test_ids(dataset: str) -> bool:
    """Whether the test samples are known to have no client ids. Only a .npz that is still there can tell."""
    try:
        with zipfile.ZipFile(dataset) as archive:
            return not any(normalise_name(name) in _TEST_ID_ARRAYS for name in archive.namelist())
    except (OSError, zipfile.BadZipFile):
        return False
