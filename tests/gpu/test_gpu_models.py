"""Models that name a device, or keep tensors outside their buffers, train wherever the run is placed."""

import device_models
import pytest
import torch
from running import small, weights

import fedsim

pytestmark = pytest.mark.gpu


def run(folder, name, engine=None, **changes):
    settings = small(
        folder, algo="fedavg", engine=engine, model=f"{device_models.__file__}:{name}", **changes
    )
    return fedsim.run(**settings, quiet=True)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return weights(run(tmp_path_factory.mktemp("portable"), "Portable", device="cpu", workers=1).path)


@pytest.mark.parametrize(
    ("name", "count"), [("ForAGpu", 1), ("ForAGpu", 2), ("ForTheFirstGpu", 2), ("ForACpu", 1)]
)
def test_it_trains_on_gpus_with_graphs_as_the_portable_model_does(tmp_path, expected, gpus, name, count):
    gpus.use(count)
    found = run(tmp_path, name, device="cuda", workers=count)
    assert found.info["engine"] == "tuned"
    assert found.info["steps"]["replayed"] > 0
    torch.testing.assert_close(weights(found.path), expected, atol=1e-4, rtol=1e-4)


def test_the_plain_engine_moves_a_model_too(tmp_path, expected):
    found = run(tmp_path, "ForACpu", device="cuda", workers=1, engine="plain")
    torch.testing.assert_close(weights(found.path), expected, atol=1e-4, rtol=1e-4)


def test_a_model_for_a_gpu_trains_on_the_cpu_beside_one(tmp_path, expected):
    found = run(tmp_path, "ForAGpu", device="cpu", workers=1)
    torch.testing.assert_close(weights(found.path), expected)
