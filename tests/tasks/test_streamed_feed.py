"""Streamed data gives the batches of resident data, and is not held in memory."""

import numpy as np
import psutil
import pytest
import torch
from own_tasks import write_case
from rig import CPU, Rig

from fedsim.data.dataset import Dataset, Split
from fedsim.engine import feed
from fedsim.engine.engines import Tuned
from fedsim.engine.streamed import StreamedFeed
from fedsim.process import machine


@pytest.mark.parametrize("name", ["segmentation", "language", "sparse"])
def test_both_feeds_train_alike(tmp_path, monkeypatch, name):
    monkeypatch.setattr(feed, "_PIECE", 4)
    found = []
    for streamed in (False, True):
        data = write_case(tmp_path, name)
        rig = Rig(tmp_path, data, stream_data=streamed, augment=name == "segmentation")
        assert isinstance(rig.feed, StreamedFeed) == streamed
        rig.feed.mislabel(np.array([20, 3, 4, 11, 0, 7]), rig.problem.task.mislabel)
        targets = rig.feed.targets(np.arange(24))
        assert (targets != rig.experiment.dataset.train.labels).any()
        found.append([rig.train(Tuned, 2), targets, rig.feed.spread(5)])
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize(("memory", "is_streamed"), [(3000, True), (5000, False)])
def test_data_of_over_half_the_memory_is_streamed(tmp_path, monkeypatch, memory, is_streamed):
    """Its 64 samples have 32 bytes each."""
    data = write_case(tmp_path, "classification")
    monkeypatch.setattr(machine, "memory", lambda: memory)
    assert isinstance(Rig(tmp_path, data).feed, StreamedFeed) == is_streamed


def test_memory_stays_flat_over_a_pass(tmp_path):
    split = Split(tmp_path, "train")
    count = 4096
    # 256 MiB that take no room on disk.
    np.lib.format.open_memmap(split.file("inputs"), "w+", np.float32, (count, 2**14))
    np.save(split.file("labels"), np.arange(count))
    dataset = Dataset(split, split, None, [], (2**14,), False, (), (), False, "")
    streamed = StreamedFeed(dataset, split, CPU, torch.float32)
    samples = np.random.default_rng(0).permutation(count).reshape(-1, 2, 8)
    resident = [psutil.Process().memory_info().rss]
    for _, drawn in zip(streamed.steps(samples, most=16), torch.tensor(samples), strict=True):
        assert torch.equal(streamed.batch(drawn, drawn, None).fields["y"], drawn)
        resident.append(psutil.Process().memory_info().rss)
    assert max(resident) - resident[0] < 2**25
