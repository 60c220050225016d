"""Scoring a run's model on its own test set, or on other data."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedsim.data.dataset import Dataset, is_same_data
from fedsim.data.load import prepare
from fedsim.data.readers.arrays import note
from fedsim.data.settings import DATASETS, DataSettings, ForTrained
from fedsim.engine.streamed import StreamedFeed
from fedsim.errors import require
from fedsim.evaluation.evaluator import mixed_order
from fedsim.evaluation.samples import Figures, SampleTable
from fedsim.experiment.earlier import stored_group
from fedsim.trained.loading import StoredRun
from fedsim.trained.model import TrainedModel
from fedsim.util import usercode
from fedsim.util.fields import convert, flag, types_of
from fedsim.util.names import choose
from fedsim.util.seeding import reseeded

DATA_FLAGS = ("test_file", "label", "text_column", "test_samples", "data_dir")


def evaluate(
    run: StoredRun, flags: Mapping[str, Any], client: int | str | None, swa: bool, device: str
) -> dict[str, Any]:
    """`flags` are among `DATA_FLAGS`."""
    place = _device(device)
    settings = _data_settings(run, flags)
    model = run.model(client, swa).to(place)
    with tempfile.TemporaryDirectory(prefix="fedsim-") as scratch:
        dataset = prepare(settings, Path(scratch))
        is_as_in_run = not settings.scores_all and not flags.get("test_samples")
        if is_as_in_run and not is_same_data(dataset.identity, run.info):
            note(f"Note: the data has changed since {run.folder.path} ran, so its log has other scores.")
        if dataset.task == "classification":
            dataset = replace(dataset, trained_sizes=tuple(run.folder.read_clients()[0].sum(0)))
        figures = _score(run, model, dataset, place)
        return {"samples": len(dataset.test)} | {f"test_{name}": value for name, value in figures.items()}


def _device(name: str) -> torch.device:
    name = choose("device", name, ("auto", "cpu", "cuda"))
    has_gpu = name != "cpu" and torch.cuda.is_available()
    require(has_gpu or name != "cuda", "--device cuda needs a GPU, and torch finds none")
    return torch.device("cuda:0" if has_gpu else "cpu")


def _data_settings(run: StoredRun, flags: Mapping[str, Any]) -> ForTrained:
    kinds = types_of(DataSettings)
    given: dict[str, Any] = {}
    for key, value in flags.items():
        require(
            key in DATA_FLAGS, f"unknown setting {flag(key)}; eval takes {', '.join(map(flag, DATA_FLAGS))}"
        )
        if value is not None:
            given[key] = convert(key, kinds[key], value)
    own = replace(stored_group(run.folder, DataSettings), task=run.task_spec, augment=False)
    source = given.pop("test_file", None) or run.given_dataset
    other = None if source is None else DataSettings(dataset=source).dataset
    values: dict[str, Any]
    if other is None or (other == own.dataset and not flags.get("test_file")):
        values = vars(own) | {"dataset": other or run.own_dataset}
        return ForTrained(**values | given, description=run.description, purpose="own test")
    values = {"dataset": other, "task": own.task, "context": own.context, "data_dir": own.data_dir}
    if _may_have_columns(other):
        values |= {"label": own.label, "text_column": own.text_column}
    return ForTrained(**values | given, augment=False, description=run.description, purpose="other test")


def _may_have_columns(dataset: Any) -> bool:
    return not isinstance(dataset, str) or not (dataset in DATASETS or dataset.endswith(".npz"))


@torch.no_grad()
def _score(run: StoredRun, model: TrainedModel, dataset: Dataset, device: torch.device) -> Figures:
    """As a run's last evaluation does it."""
    dtype = torch.promote_types(next(model.parameters()).dtype, torch.float32)
    feed = StreamedFeed(dataset, dataset.test, device, dtype)
    order = mixed_order(dataset.test)
    table = SampleTable(run.task(dataset, device), len(order))
    with usercode.user_errors("cannot score the model"), reseeded(0):
        for samples in np.array_split(order, -(-len(order) // model.batch_size)):
            batch = feed[samples]
            table.add(samples, model.output(batch), batch)
    return table.scored([table.on_host()], len(order)).figures()
