"""What a run records of its data for later users of its model, and how they read that back."""

import tempfile
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

from fedsim.data.dataset import Dataset, is_same_data
from fedsim.data.load import prepare
from fedsim.data.settings import DataSettings, ForTrained
from fedsim.errors import BadInput, require
from fedsim.models import catalog
from fedsim.models.samples import Samples
from fedsim.runs.folder import RunFolder
from fedsim.settings import init
from fedsim.settings.run import RunSettings

Description = dict[str, Any]
"""What preprocessing.json holds."""
Group = TypeVar("Group")


def describe(dataset: Dataset, model: Any) -> Description:
    """All that it takes to build this model, and to prepare samples for it, without the data."""
    forms = {
        name: {"shape": list(values.shape[1:]), "type": values.dtype.name}
        for name, values in dataset.train.fields().items()
    }
    return {
        "task": dataset.task,
        "outputs": dataset.outputs,
        "fields": forms,
        "vocabulary": Samples.of(dataset, catalog.wants_tokens(model)).vocabulary,
        "label_values": dataset.label_values and list(dataset.label_values),
        **dataset.preprocessing,
    }


def description_of(folder: RunFolder, dataset: Any = None) -> Description:
    """A run of fedsim 0.1.0 stored none, so its data is read again: from its old place, or from `dataset`."""
    stored = folder.read_preprocessing()
    if "fields" in stored:
        return stored
    own = stored_group(folder, DataSettings)
    if dataset is not None:
        with suppress(BadInput):
            return _worked_out(folder, replace(own, dataset=dataset))
    try:
        return _worked_out(folder, own)
    except BadInput as error:
        raise BadInput(
            f"{folder.path} is from a fedsim that stored no preprocessing, which must therefore be worked "
            f"out from the data that it trained on, but: {error}. Give that data as the dataset"
        ) from error


def stored_group(folder: RunFolder, group: type[Group]) -> Group:
    """One group of a run's settings. Unlike `resolve`, this does not need the run's algorithm."""
    config = folder.read_config()
    hidden = folder.read_info().get("algo_flags", ())
    names = {field.name for field in fields(group)} - set(hidden)  # type: ignore[arg-type]
    return group(**{name: config[name] for name in names & config.keys()})


def data_settings(settings: RunSettings) -> DataSettings:
    """How a run reads its data: with its model's tokenizer, and as the run that it starts from did."""
    data = settings.data.for_model(settings.model.model)
    earlier = settings.first_weights and init.run_of(settings.first_weights)
    if not earlier:
        return data
    return ForTrained(**vars(data), description=description_of(RunFolder(earlier), data.dataset))


def _worked_out(folder: RunFolder, data: DataSettings) -> Description:
    model = folder.read_config()["model"]
    with tempfile.TemporaryDirectory(prefix="fedsim-") as scratch:
        dataset = prepare(data.for_model(model), Path(scratch))
        require(is_same_data(dataset.identity, folder.read_info()), "its samples have changed since")
        return describe(dataset, model)
