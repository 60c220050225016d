"""Every task's steps, on both engines, against an ordinary PyTorch loop."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from choosing import Chosen, table
from own_tasks import CASES, dense, next_token, pixels, trained_in_pytorch, write_case
from torch import nn
from torch.nn import functional as F

import fedsim
from fedsim.errors import BadInput
from fedsim.startup.memory import evaluation_batch


def chosen(folder, name, model=None, **settings):
    data = write_case(folder, name)
    return Chosen(folder, model or data["model"], data, clip_grad=0, optimizer="sgd", **settings)


def assert_trains_as(rig, build, loss):
    rows = rig.train(type(rig.engine), 4 if rig.engine.name == "tuned" else 1)
    dataset = rig.experiment.dataset
    for client in range(4):
        expected = trained_in_pytorch(rig, build(dataset.input_shape, dataset.outputs), client, loss)
        torch.testing.assert_close(rig.state_dict(rows, client), expected)


@pytest.mark.parametrize("engine", ["tuned", "plain"])
@pytest.mark.parametrize("name", CASES)
def test_clients_of_unequal_size_train_as_in_pytorch(tmp_path, name, engine):
    rig = chosen(tmp_path, name, engine=engine)
    assert rig.facts.ignores_filler == (name != "centred")
    assert_trains_as(rig, CASES[name].model, CASES[name].loss)


def weighted(weights):
    def loss(z, x, y):
        total = F.cross_entropy(z, y, torch.tensor(weights), reduction="sum")
        return total / (y >= 0).sum()

    return loss


@pytest.mark.parametrize(
    ("name", "flags", "loss"),
    [
        ("classification", {"class_weights": "1,5,0.5"}, weighted([1, 5, 0.5])),
        ("segmentation", {"class_weights": "1:5:0.5"}, weighted([1, 5, 0.5])),
        ("language", {"label_smoothing": 0.2}, lambda z, x, y: F.cross_entropy(z.mT, y, label_smoothing=0.2)),
        (
            "multilabel",
            {"class_weights": "2:3:4"},
            lambda z, x, y: F.binary_cross_entropy_with_logits(z, y, pos_weight=torch.tensor([2, 3, 4])),
        ),
        (
            "multilabel",
            {"label_smoothing": 0.2},
            lambda z, x, y: F.binary_cross_entropy_with_logits(z, 0.1 + 0.8 * y),
        ),
    ],
)
def test_class_weights_and_label_smoothing_shape_the_loss(tmp_path, name, flags, loss):
    assert_trains_as(chosen(tmp_path, name, **flags), CASES[name].model, loss)


def test_balanced_weights_are_scikit_learns(tmp_path):
    class_weight = pytest.importorskip("sklearn.utils.class_weight")
    rig = chosen(tmp_path, "classification", class_weights="balanced")
    y = rig.experiment.dataset.train.labels
    weights = class_weight.compute_class_weight("balanced", classes=np.arange(3), y=y)
    assert_trains_as(rig, dense, weighted(weights.tolist()))


def wrapped(build, finish):
    def make(shape, outputs):
        net = build(shape, outputs)
        net.register_forward_hook(lambda net, inputs, output: finish(output))
        return net

    return make


@pytest.mark.parametrize(
    ("name", "finish"),
    [
        ("multilabel", lambda z: z.sigmoid()),
        ("language", lambda z: (z, z.mean(1))),
        ("language", lambda z: z.softmax(2)),
        ("segmentation", lambda z: {"aux": 2 * z, "out": z}),
        ("segmentation", lambda z: z.softmax(1)),
        ("regression", lambda z: (z.mean(), z)),
    ],
)
def test_the_scores_are_found_in_whatever_the_model_returns(tmp_path, name, finish):
    case = CASES[name]
    assert_trains_as(chosen(tmp_path, name, wrapped(case.model, finish)), case.model, case.loss)


def test_scores_at_a_lower_resolution_are_scaled_up(tmp_path):
    halved = wrapped(pixels, lambda z: F.avg_pool2d(z, 2))

    def loss(z, x, y):
        return F.cross_entropy(F.interpolate(z, (8, 8), mode="bilinear"), y)

    assert_trains_as(chosen(tmp_path, "segmentation", halved), halved, loss)


def test_a_single_target_needs_no_axis_of_its_own(tmp_path):
    data = write_case(tmp_path, "regression")
    arrays = dict(np.load(data["dataset"]))
    np.savez(data["dataset"], **arrays | {key: arrays[key][:, 0] for key in ("y_train", "y_test")})
    rig = Chosen(tmp_path, wrapped(dense, lambda z: z.squeeze()), data, clip_grad=0)
    assert_trains_as(rig, dense, CASES["regression"].loss)


def test_a_hugging_face_model_needs_no_wrapper(tmp_path):
    transformers = pytest.importorskip("transformers")

    def build(shape, outputs):
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=outputs + 3, **sizes))

    class Own(fedsim.Task):
        def loss(self, output, batch):
            losses = F.cross_entropy(output.logits.mT, batch["y"], reduction="none")
            return fedsim.Ratio(losses.sum(1), (batch["y"] >= 0).sum(1))

    Own.targets = "language"
    for task in ("language", Own):
        rig = chosen(tmp_path, "language", build, task=task, engine="tuned")
        assert_trains_as(rig, build, lambda output, x, y: F.cross_entropy(output.logits.mT, y))


@dataclass
class Parts:
    scores: torch.Tensor
    penalty: torch.Tensor
    constant: torch.Tensor
    note: str = "no tensor"


class Twice(fedsim.Task):
    def predict(self, model, batch):
        scores = model(batch["x"]) + model(-batch["x"])
        return Parts(scores, model[0].weight.square().sum(), torch.ones(3))

    def loss(self, output, batch):
        return F.cross_entropy(output.scores + output.constant, batch["y"], reduction="none") + output.penalty


def test_predict_may_call_the_model_twice_and_read_its_weights(tmp_path):
    rig = chosen(tmp_path, "classification", task=Twice, engine="tuned")
    net = dense([6], 3)

    def loss(z, x, y):
        return F.cross_entropy(z + net(-x), y) + net[0].weight.square().sum()

    assert_trains_as(rig, lambda shape, outputs: net, loss)


def test_a_loss_that_cannot_be_batched_runs_on_the_plain_engine(tmp_path):
    class Branching(fedsim.Task):
        def loss(self, output, batch):
            scale = 2 if output.max().item() < 100 else 1
            return scale * F.cross_entropy(output, batch["y"], reduction="none")

    rig = chosen(tmp_path, "classification", task=Branching)
    assert rig.engine.name == "plain"
    assert_trains_as(rig, dense, lambda z, x, y: 2 * F.cross_entropy(z, y))


def test_a_loss_may_need_its_inputs_within_the_range_of_the_data(tmp_path):
    class Reconstruct(fedsim.Task):
        def loss(self, output, batch):
            return F.binary_cross_entropy(output.sigmoid(), batch["x"], reduction="none").mean(1)

    def build(shape, outputs):
        return dense(shape, 6)

    data = table(tmp_path, np.random.default_rng(0).random((24, 6)))
    rig = Chosen(tmp_path, build, data, task=Reconstruct, engine="tuned")
    assert rig.facts.ignores_filler


def test_accumulation_keeps_the_mean_over_tokens(tmp_path):
    rig = chosen(tmp_path, "language", micro_batch=1)
    assert_trains_as(rig, next_token, CASES["language"].loss)


class Masked(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.head = nn.Linear(shape[0], classes)

    def forward(self, x, attention_mask=None):
        return self.head(x * attention_mask)


@pytest.mark.parametrize("engine", ["tuned", "plain"])
def test_a_further_field_reaches_the_model_that_names_it(tmp_path, engine):
    x = np.random.default_rng(0).normal(size=(24, 6)).astype(np.float32)
    rows = [{"x": own, "y": place % 3, "attention_mask": (own > 0) * 1} for place, own in enumerate(x)]
    rig = Chosen(
        tmp_path,
        Masked,
        {"dataset": lambda: (rows, rows), "clients": 4},
        task="classification",
        engine=engine,
    )
    unmasked = Masked([6], 3)
    unmasked.forward = lambda x: unmasked.head(x.relu())
    assert_trains_as(rig, lambda shape, outputs: unmasked, CASES["classification"].loss)


def test_masks_are_cropped_and_flipped_with_their_images(tmp_path):
    rig = chosen(tmp_path, "segmentation", augment=True, normalize=False)
    batch = rig.feed.batch(torch.arange(24)[None], 5 * torch.arange(24)[None], None).fields
    x, y = batch["x"][0], batch["y"][0]
    assert not torch.equal(y, rig.feed[np.arange(24)]["y"])
    assert torch.equal(y, x.argmax(1).where(x[:, 0] > 39.5 / 255, -100))


def test_a_large_vocabulary_is_evaluated_a_few_samples_at_a_time(tmp_path):
    rig = chosen(tmp_path, "language", lambda shape, outputs: next_token(shape, 150_000))
    output_bytes = rig.layout.forward.output_bytes
    assert output_bytes == 6 * 150_000 * 4
    assert evaluation_batch(rig.facts, output_bytes, None) * output_bytes <= 2**24


@pytest.mark.parametrize(
    ("name", "model", "message"),
    [
        (
            "language",
            wrapped(next_token, lambda z: z[:, -1]),
            r"is \[3, 7\], but this data needs \[3, 6, 7\]",
        ),
        ("segmentation", wrapped(pixels, lambda z: z.mean((2, 3))), r"needs \[3, 3, 8, 8\]"),
        ("segmentation", wrapped(pixels, lambda z: z.movedim(1, 3)), r"is \[3, 8, 8, 3\], but"),
        ("segmentation", wrapped(pixels, lambda z: z[..., 1:-1, 1:-1]), r"is \[3, 3, 6, 6\], but"),
        ("regression", lambda shape, outputs: dense(shape, 3), r"needs \[3, 2\]: a score per target"),
    ],
)
def test_a_model_for_another_task_is_refused(tmp_path, name, model, message):
    with pytest.raises(BadInput, match=message):
        chosen(tmp_path, name, model)
