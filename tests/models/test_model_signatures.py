"""A user's model is called as it is written."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torchvision import models

from fedsim.errors import BadInput
from fedsim.models import catalog

TABLE, IMAGE, SERIES = (20,), (1, 28, 28), (12, 6)


def recorder(parameters):
    """A function with this signature, whose model remembers the arguments."""

    def remember(given):
        model = nn.Linear(1, 1)
        model.given = tuple(given.values())
        return model

    return eval(f"lambda {parameters}: remember(locals())", {"remember": remember})


@pytest.mark.parametrize(
    ("parameters", "shape", "given"),
    [
        ("", TABLE, ()),
        ("input_shape, classes", TABLE, (TABLE, 7)),
        ("s, c", TABLE, (TABLE, 7)),
        ("dims, k=10, width=8", TABLE, (TABLE, 7, 8)),
        ("shape, vocab_size", TABLE, (TABLE, 7)),
        ("*args, scale=0.5", TABLE, (0.5, (TABLE, 7))),
        ("in_channels=3, out_channels=64", IMAGE, (1, 64)),
        ("sizes=(64, 32), num_classes=10", TABLE, ((64, 32), 7)),
        ("sampleSize, c", TABLE, (TABLE, 7)),
        ("_anything, classes", TABLE, (TABLE, 7)),
        ("s=None, c=None", TABLE, (TABLE, 7)),
        ("s=(20,), c=2", TABLE, (TABLE, 7)),
        ("input_size=(3, 32, 32), n=10", IMAGE, (IMAGE, 7)),
        ("*args", TABLE, ((TABLE, 7),)),
        ("s, *rest", TABLE, (TABLE, (7,))),
        ("num_classes, input_shape", TABLE, (7, TABLE)),
        ("num_classes, /", TABLE, (7,)),
        ("n_classes, hidden=64", TABLE, (7, 64)),
        ("shape, hidden=64", TABLE, (TABLE, 64)),
        ("shape, p=0.5", TABLE, (TABLE, 0.5)),
        ("shape, k=5, numClasses=10", TABLE, (TABLE, 5, 7)),
        ("h=64, n=2", TABLE, (64, 2)),
        ("act=None, num_classes=10", TABLE, (None, 7)),
        ("pretrained=False, progress=True, num_classes=1000", IMAGE, (False, True, 7)),
        ("weights=None, num_classes=1000", IMAGE, (None, 7)),
        ("*, weights=None, **kwargs", IMAGE, (None, {"num_classes": 7})),
        ("*args, **kwargs", IMAGE, ((), {"num_classes": 7})),
        ("hidden_sizes=(64, 32), num_classes=10", TABLE, ((64, 32), 7)),
        ("in_channels=3, num_classes=10", IMAGE, (1, 7)),
        ("in_channels=3, num_classes=10", (8, 8, 2), (2, 7)),
        ("in_channels=1, num_classes=10", TABLE, (1, 7)),
        ("channels=64, num_classes=10", IMAGE, (64, 7)),
        ("num_classes=10, out_dim=128", TABLE, (7, 128)),
        ("input_dim=784, hidden_dim=64, output_dim=10", TABLE, (20, 64, 7)),
        ("input_size=28, num_classes=10", IMAGE, (28, 7)),
        ("*, input_size, num_classes", IMAGE, (784, 7)),
        ("num_classes, img_size, in_chans=3", IMAGE, (7, 28, 1)),
    ],
)
def test_arguments_follow_the_signature(parameters, shape, given):
    assert catalog.build(recorder(parameters), shape, 7, 0).given == given


@pytest.mark.parametrize(
    ("parameters", "shape", "cause"),
    [
        ("n", TABLE, "what to pass as n "),
        ("pretrained, num_classes", IMAGE, "what to pass as pretrained"),
        ("hidden_sizes, num_classes", TABLE, "what to pass as hidden_sizes"),
        ("input_dim, hidden_dim", TABLE, "what to pass as hidden_dim"),
        ("input_dim, h, output_dim", TABLE, "what to pass as h "),
        ("num_classes, input_size", SERIES, "what to pass as input_size"),
        ("dims=(64, 32), num_classes=10", TABLE, r"whether dims=\(64, 32\) is the shape"),
        ("sizes, num_classes", TABLE, "what to pass as sizes"),
        ("neurons, num_classes=10", TABLE, "what to pass as neurons"),
        ("shape, width", TABLE, "what to pass as width"),
        ("num_classes=2, num_labels=5", TABLE, "which of num_classes and num_labels"),
    ],
)
def test_what_is_ambiguous_is_refused_with_the_way_out(parameters, shape, cause):
    with pytest.raises(BadInput, match=rf"{cause}.*function\(input_shape, classes\)"):
        catalog.build(recorder(parameters), shape, 7, 0)


def test_a_size_may_be_meant_as_a_number_or_as_a_shape():
    def as_number(input_size, num_classes):
        return nn.Sequential(nn.Linear(2, 2), nn.Linear(input_size, num_classes))

    def as_shape(input_size, num_classes):
        return as_number(math.prod(input_size), num_classes)

    one, other = (catalog.build(function, IMAGE, 7, 0)[1].weight for function in (as_number, as_shape))
    assert one.shape == (7, 784)
    assert torch.equal(one, other)


@pytest.mark.parametrize("scores", [7, 10])
def test_a_second_number_gets_the_classes_only_if_it_sets_the_scores(scores):
    def with_width(shape, w=32):
        return nn.Sequential(nn.Linear(shape[0], w), nn.Linear(w, scores))

    def with_classes(shape, k=10):
        return nn.Sequential(nn.Linear(shape[0], 32), nn.Linear(32, k))

    assert catalog.build(with_width, TABLE, 7, 0)[1].weight.shape == (scores, 32)
    assert catalog.build(with_classes, TABLE, 7, 0)[1].weight.shape == (7, 32)


def test_what_a_partial_binds_stays_and_goes_to_no_other_parameter():
    function = recorder("num_classes=10, out_dim=128, in_features=5")
    for spec in (partial(function, 12), partial(function, num_classes=12)):
        assert catalog.build(spec, TABLE, 7, 0).given == (12, 128, 20)


def test_classes_and_wrappers():
    class Fixed(nn.Linear):
        def __init__(self, **options):
            super().__init__(20, 7, **options)

    def wrapper(*args, **kwargs):
        return (lambda s, c: nn.Linear(s[0], c))(*args, **kwargs)

    for spec in (Fixed, wrapper, nn.Linear, partial(nn.Linear, 20), partial(nn.Linear, bias=False)):
        assert catalog.build(spec, TABLE, 7, 0).weight.shape == (7, 20)


@pytest.mark.parametrize(
    ("spec", "scores"),
    [
        ("torchvision.models:resnet18", 7),
        (lambda *args, **kwargs: models.resnet18(*args, **kwargs), 7),
        (partial(models.resnet18, num_classes=12), 12),
    ],
)
def test_torchvision_builders_load_no_weights(monkeypatch, spec, scores):
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: pytest.fail("a download"))
    with torch.device("meta"):
        assert catalog.build(spec, (3, 32, 32), 7, 0).fc.out_features == scores


def test_lazy_layers_are_sized_where_the_model_is():
    model = catalog.build(lambda num_classes: nn.LazyLinear(num_classes, device="meta"), TABLE, 7, 0)
    assert model.weight.shape == (7, 20)
