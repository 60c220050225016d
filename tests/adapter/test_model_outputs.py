"""A model's output is read as its author meant it."""

from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from choosing import Chosen, table
from torch import nn
from torch.nn import functional as F

from fedsim.errors import BadInput
from fedsim.tasks.batch import Batch

Outputs = namedtuple("Outputs", "aux_logits logits")


def ending_in(finish, width=3):
    class Net(nn.Module):
        def __init__(self, shape, classes):
            super().__init__()
            self.head, self.aux = nn.Linear(shape[0], width), nn.Linear(shape[0], width)

        def forward(self, x):
            return finish(self, self.head(x), x)

    return Net


OUTPUTS = {
    "probabilities": lambda net, z, x: z.softmax(1),
    "probabilities by hand": lambda net, z, x: z.exp() / z.exp().sum(1, keepdim=True),
    "probabilities in evaluation": lambda net, z, x: z if net.training else z.softmax(1),
    "log-probabilities": lambda net, z, x: z.log_softmax(1),
    "sigmoids": lambda net, z, x: z.sigmoid(),
    "auxiliary head": lambda net, z, x: (z, net.aux(x)) if net.training else z,
    "auxiliary head first": lambda net, z, x: (net.aux(x), z) if net.training else z,
    "auxiliary head first in both modes": lambda net, z, x: (net.aux(x), z),
    "logits and probabilities": lambda net, z, x: (z, z.softmax(1)),
    "features first": lambda net, z, x: (x, z),
    "named tuple": lambda net, z, x: Outputs(net.aux(x), z) if net.training else z,
    "dict": lambda net, z, x: {"aux": net.aux(x), "logits": z, "loss": None},
    "object": lambda net, z, x: SimpleNamespace(logits=z),
    "squeezed": lambda net, z, x: z[:, :, None].squeeze(),
}


@pytest.mark.parametrize("engine", ["tuned", "plain"])
@pytest.mark.parametrize("name", OUTPUTS)
def test_it_trains_and_scores_as_its_bare_logits_do(tmp_path, name, engine):
    rig = Chosen(tmp_path, ending_in(OUTPUTS[name]), engine=engine)
    rig.assert_trains_as_in_pytorch(ending_in(lambda net, z, x: z))
    layout = rig.layout
    layout.set_training(False)
    for fields in (rig.feed.spread(8), rig.feed.spread(1)):
        found = rig.engine.output(layout.views(rig.start), Batch.of(fields))[0]
        torch.testing.assert_close(found.log_softmax(1), layout.module.head(fields["x"]).log_softmax(1))


def two_layers(finish):
    class Net(nn.Module):
        def __init__(self, shape, classes):
            super().__init__()
            self.body = nn.Linear(shape[0], classes)
            self.early = nn.Linear(classes, classes)
            self.head = nn.Linear(classes, classes)

        def forward(self, x):
            features = self.body(x)
            return finish(self, features, self.head(features))

    return Net


@pytest.mark.parametrize(
    "finish",
    [
        lambda net, features, z: (features, z),
        lambda net, features, z: {"feature": features, "output": z},
        lambda net, features, z: (net.early(features), z) if net.training else z,
    ],
)
def test_other_outputs_as_wide_as_the_scores_are_not_taken_for_them(tmp_path, finish):
    Chosen(tmp_path, two_layers(finish)).assert_trains_as_in_pytorch(two_layers(lambda net, features, z: z))


def test_a_head_that_starts_at_the_prior_gives_logits(tmp_path):
    def build(shape, classes):
        head = nn.Linear(shape[0], classes)
        nn.init.zeros_(head.weight)
        nn.init.constant_(head.bias, 1 / classes)
        return head

    Chosen(tmp_path, build).assert_trains_as_in_pytorch(build)


def test_a_legacy_tensor_type_names_the_workers_device(tmp_path):
    rig = Chosen(tmp_path, ending_in(lambda net, z, x: z.type(torch.cuda.FloatTensor)))
    rig.assert_trains_as_in_pytorch(ending_in(lambda net, z, x: z))


def test_a_compiled_part_runs_as_it_is_written(tmp_path):
    def never(graph, inputs):
        pytest.fail("it was compiled")

    doubled = torch.compile(lambda z: 2 * z, backend=never)
    rig = Chosen(tmp_path, ending_in(lambda net, z, x: doubled(z)))
    rig.assert_trains_as_in_pytorch(ending_in(lambda net, z, x: 2 * z))


@pytest.mark.parametrize("engine", ["tuned", "plain"])
@pytest.mark.parametrize("labels", [[0, 1, 2], [1, 4, 6]])
def test_in_a_wider_head_label_k_is_score_k(tmp_path, labels, engine):
    model, data = ending_in(lambda net, z, x: z, width=8), table(tmp_path, y=np.tile(labels, 8))
    rig = Chosen(tmp_path, model, data, engine=engine)
    rig.assert_trains_as_in_pytorch(model, lambda z, number: F.cross_entropy(z, torch.tensor(labels)[number]))


@pytest.mark.parametrize("finish", [lambda net, z, x: z, lambda net, z, x: z.sigmoid().squeeze()])
def test_a_single_score_for_two_classes_is_logistic_regression(tmp_path, finish):
    rig = Chosen(tmp_path, ending_in(finish, width=1), table(tmp_path, y=np.arange(24) % 2))
    rig.assert_trains_as_in_pytorch(
        ending_in(lambda net, z, x: z[:, 0], width=1),
        lambda z, labels: F.binary_cross_entropy_with_logits(z, labels.float()),
    )


@pytest.mark.parametrize(
    ("model", "labels", "message"),
    [
        (ending_in(lambda net, z, x: z, 5), [1, 4, 6], "gives 5 scores.*labels from 1 to 6"),
        (ending_in(lambda net, z, x: (x, z), 5), [0, 1, 2], 'any of them could be the scores.*"logits"'),
        (ending_in(lambda net, z, x: z.argmax(1)), [0, 1, 2], r"is \[3\], but this data needs \[3, 3\]"),
        (ending_in(lambda net, z, x: z.detach()), [0, 1, 2], "does not depend on any trainable weight"),
    ],
)
def test_an_output_that_cannot_be_read_is_refused(tmp_path, model, labels, message):
    with pytest.raises(BadInput, match=message):
        Chosen(tmp_path, model, table(tmp_path, y=np.tile(labels, 8)))


def test_a_model_that_fails_on_one_sample_is_never_given_one(tmp_path):
    model = ending_in(lambda net, z, x: z.squeeze().log_softmax(1))
    rig = Chosen(tmp_path, model, table(tmp_path, samples=18))
    assert rig.facts.smallest_batch == 2
    assert rig.train(type(rig.engine), 1)["weights"].isfinite().all()
