"""Whether a run's data lies on its device or is streamed. The choice changes no result."""

import math

import torch

from fedsim.data.dataset import Dataset
from fedsim.engine.feed import Feed, ResidentFeed
from fedsim.engine.streamed import StreamedFeed
from fedsim.experiment.experiment import Experiment
from fedsim.process import machine


def training_feed(experiment: Experiment, device: torch.device, dtype: torch.dtype) -> Feed:
    kind = StreamedFeed if is_streamed(experiment, device) else ResidentFeed
    return kind(experiment.dataset, experiment.dataset.train, device, dtype)


def is_streamed(experiment: Experiment, device: torch.device) -> bool:
    """Whether the data would take over half of the memory, or of this worker's part of its GPU."""
    settings = experiment.settings
    if settings.engine.stream_data is not None:
        return settings.engine.stream_data
    room = machine.memory()
    if device.type == "cuda":
        sharers = math.ceil((settings.placement.workers or 1) / torch.cuda.device_count())
        room = min(room, torch.cuda.get_device_properties(device).total_memory // sharers)
    return data_bytes(experiment.dataset) > room // 2


def data_bytes(dataset: Dataset) -> int:
    splits = [split for split in (dataset.train, dataset.test, dataset.val) if split]
    return sum(values.nbytes for split in splits for values in split.fields().values())
