"""Every task's steps replay as graphs, from resident data and from streamed."""

import pytest
import torch
from own_tasks import write_case
from running import weights

import fedsim

pytestmark = pytest.mark.gpu


def run(folder, name, out, **changes):
    settings = {"rounds": 2, "tau": 4, "batch_size": 5, "lr": 0.05, "precision": "fp32", "workers": 1}
    return fedsim.run(**write_case(folder, name) | settings | changes, out=folder / out, quiet=True)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("classification", {"stream_data": True, "class_weights": "balanced", "label_smoothing": 0.1}),
        ("multilabel", {"class_weights": "balanced"}),
        ("regression", {"stream_data": True, "wave": 3, "faulty": 0.25, "fault": "labels"}),
        ("language", {}),
        ("segmentation", {"stream_data": True, "augment": True}),
        ("sparse", {}),
    ],
)
def test_replayed_steps_give_the_results_of_a_cpu(tmp_path, gpus, name, options):
    gpus.use(1)
    expected = run(tmp_path, name, "cpu", **options | {"device": "cpu", "stream_data": False})
    found = run(tmp_path, name, "gpu", **options, device="cuda")
    assert found.info["engine"] == "tuned"
    assert found.info["steps"]["replayed"] >= found.info["steps"]["taken"] / 2
    torch.testing.assert_close(weights(found.path), weights(expected.path), atol=1e-4, rtol=1e-4)
    for column in ("train_loss", "test_loss"):
        assert list(found.metrics[column][1:]) == pytest.approx(list(expected.metrics[column][1:]), rel=1e-3)
