import random

import numpy as np
import pytest
import torch
from torch import nn
from torchvision import models

from fedsim.errors import BadInput
from fedsim.models import catalog, layers

CIFAR = (3, 32, 32)


def build(spec, shape=CIFAR, classes=10, seed=0):
    return catalog.build(spec, shape, classes, seed)


def size(module):
    return sum(weight.numel() for weight in module.parameters())


@pytest.mark.parametrize(
    ("name", "weights"),
    [("lenet", 62_006), ("cnn2", 1_626_442), ("linear", 30_730), ("mlp", 656_810), ("wrn28-10", 36_479_194)],
)
def test_published_sizes(name, weights):
    with torch.device("meta"):
        assert size(build(name)) == weights


def test_sizes_follow_from_torchvisions():
    with torch.device("meta"):
        assert size(build("resnet18")) == size(models.resnet18(num_classes=10)) - 64 * 3 * (7 * 7 - 3 * 3)
        assert size(build("vgg11")) == size(models.vgg11_bn().features) + 5_130
        assert size(build("vgg16")) == size(models.vgg16_bn().features) + 5_130


@pytest.mark.parametrize("name", catalog.IMAGE_MODELS)
@pytest.mark.parametrize("shape", [CIFAR, (1, 28, 28), (17, 23, 3), (16, 20)])
def test_every_model_takes_a_single_image_of_any_layout(name, shape):
    with torch.device("meta"):
        assert build(name, shape, 7)(torch.empty(1, *shape)).shape == (1, 7)


def test_float_images_with_channels_last_mean_the_same():
    images = torch.randn(2, 3, 16, 20)
    expected = build("lenet", (3, 16, 20))(images)
    torch.testing.assert_close(build("lenet", (16, 20, 3))(images.permute(0, 2, 3, 1)), expected)


@pytest.mark.parametrize("name", ["cnn-gn", "resnet18-gn"])
def test_group_norm_models_keep_no_statistics(name):
    with torch.device("meta"):
        model = build(name)
    assert not list(model.buffers())
    assert {m.num_groups for m in model.modules() if isinstance(m, nn.GroupNorm)} == {layers.GROUPS}


def drawn_from_every_generator(shape, classes):
    layer = nn.Linear(shape[0], classes)
    nn.init.constant_(layer.bias, random.random() + np.random.rand())
    return layer


@pytest.mark.parametrize("spec", ["lenet", drawn_from_every_generator])
def test_the_seed_alone_decides_the_weights(spec):
    state = torch.get_rng_state()
    first, again, other = (nn.utils.parameters_to_vector(build(spec, seed=s).parameters()) for s in (1, 1, 2))
    assert torch.equal(first, again)
    assert (first != other).all()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("typed", "meant"), [("ResNet-18", "resnet18"), ("res", "resnet18"), ("CNN_GN", "cnn-gn")]
)
def test_spellings(typed, meant):
    assert catalog.resolve(typed) == meant


def with_idle_lazy_layer(shape, classes):
    model = nn.Linear(shape[0], classes)
    model.idle = nn.LazyLinear(2)
    return model


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("resnet19", "Did you mean resnet18"),
        (7, "--model takes a name"),
        ("cnn", r"takes images.*\(5,\).*--model mlp"),
        (nn.Linear(5, 10), "return it from one"),
        (lambda shape, classes: None, "must return a torch.nn.Module, not NoneType"),
        (lambda shape, classes: nn.Linear(shape, classes), r"test_models.py, line \d+: \(lambda"),
        (lambda shape, classes: nn.Linear(5, 10).requires_grad_(False), "no trainable weights"),
        (lambda shape, classes: nn.DataParallel(nn.Linear(5, 10)), "wrapped in DataParallel"),
        (lambda shape, classes: nn.Sequential(nn.SyncBatchNorm(5)), "SyncBatchNorm"),
        (with_idle_lazy_layer, "lazy layer that its forward never calls"),
    ],
)
def test_refusals(spec, cause):
    with pytest.raises(BadInput, match=cause):
        build(spec, (5,))


def test_images_that_are_too_small_are_refused():
    with pytest.raises(BadInput, match="at least 16×16, not 8×8"):
        build("lenet", (1, 8, 8))
