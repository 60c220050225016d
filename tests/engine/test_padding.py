"""The tuned engine skips the padding of texts on a CPU, and only for models that do not depend on it."""

from functools import partial

import numpy as np
import pytest
import torch
from choosing import Chosen
from torch import nn
from torch.nn import functional as F

from fedsim.adapter.repeatable import NoDropout
from fedsim.engine.engines import Plain, Tuned
from fedsim.engine.stacked import padding, tokens

CONTEXT = 12


def texts(folder):
    """Two clients. Some batches of four are four tokens long, and so have their transpose's shape."""
    random = np.random.default_rng(0)
    lengths = np.r_[random.integers(1, 5, size=20), random.integers(1, CONTEXT + 1, size=17)]
    rows = [
        f"{' '.join(random.choice(list('abcdefg'), length))},{number % 3},{int(number >= 20)}"
        for number, length in enumerate(lengths)
    ]
    (folder / "texts.csv").write_text("\n".join(["text,kind,writer", *rows]))
    columns = {"text_column": "text", "label": "kind", "client_column": "writer"}
    return {"dataset": str(folder / "texts.csv"), "context": CONTEXT} | columns


class Net(nn.Module):
    """An embedding, then `middle(self, vectors, real)`, which gives one vector for each text."""

    def __init__(self, middle):
        super().__init__()
        self.words = nn.Embedding(10, 6)
        self.positions = nn.Parameter(torch.randn(CONTEXT, 6))
        self.dense = nn.Linear(6, 6)
        self.norm = nn.LayerNorm(6)
        self.layer = nn.TransformerEncoderLayer(6, 2, 8)
        self.gate = nn.Parameter(torch.zeros(()))
        self.head = nn.Linear(6, 3)
        self.middle = middle

    def forward(self, x, attention_mask):
        vectors = self.words(x) + self.positions[: x.shape[1]]
        return self.head(self.middle(self, vectors, attention_mask[..., None]))


def mean_of_real(net, x, real):
    return (F.gelu(net.dense(net.norm(x))) * real).sum(1) / real.sum(1)


def tokens_first(net, x, real):
    return net.layer(x.transpose(0, 1), src_key_padding_mask=real[..., 0] == 0)[0]


def changes_in_place(net, x, real):
    hidden = net.dense(x)
    hidden += x
    F.relu(hidden, inplace=True)
    return mean_of_real(net, hidden, real)


def without_gradient(net, x, real):
    with torch.no_grad():
        first = x[:, :1]
        fixed = x.tanh()
    return mean_of_real(net, x * first + fixed, real)


def assert_same_steps(rig):
    skipping = partial(Tuned, skips_padding=True)
    with NoDropout():
        plain = rig.train(Plain, 1)
        for wave in (1, 2):
            rig.assert_close(rig.train(skipping, wave), plain, 1e-4)


@pytest.mark.parametrize("middle", [mean_of_real, tokens_first, changes_in_place, without_gradient])
def test_a_model_that_masks_its_padding_takes_the_same_steps_without_it(tmp_path, monkeypatch, middle):
    monkeypatch.setattr(padding, "_GRAIN", 4)
    rig = Chosen(tmp_path, lambda shape, classes: Net(middle), texts(tmp_path), optimizer="sgd")
    assert rig.engine.skips_padding
    assert_same_steps(rig)


@pytest.mark.parametrize("model", ["gpt", "lstm"])
def test_the_built_in_models_skip_it(tmp_path, model):
    rig = Chosen(tmp_path, model, texts(tmp_path), model_width=8, model_layers=2, optimizer="sgd")
    assert rig.engine.skips_padding
    assert_same_steps(rig)


DEPENDENT = {
    "a mean over all places": lambda net, x, real: x.mean(1),
    "the last place": lambda net, x, real: x[:, -1],
    "each token's neighbour": lambda net, x, real: mean_of_real(net, x + F.pad(x, (0, 0, -1, 1)), real),
    "behind a gate that starts shut": lambda net, x, real: x[:, 0] + net.gate * x.amax(1),
    "a fixed length": lambda net, x, real: mean_of_real(net, x + net.positions, real),
    "a division by a vector's length": lambda net, x, real: (x / x.norm(dim=2, keepdim=True) * real).sum(1),
}


@pytest.mark.parametrize("name", DEPENDENT)
def test_a_model_that_reads_its_padding_keeps_it(tmp_path, name):
    rig = Chosen(tmp_path, lambda shape, classes: Net(DEPENDENT[name]), texts(tmp_path))
    assert rig.engine.name == "tuned"
    assert not rig.engine.skips_padding


def test_dense_layers_see_little_more_than_the_real_tokens(monkeypatch):
    seen = []
    product = tokens.product
    monkeypatch.setattr(
        tokens, "product", lambda left, *rest: seen.append(left.shape) or product(left, *rest)
    )
    mask = torch.arange(100) < torch.tensor([[3, 50, 7], [9, 9, 9]])[..., None]
    ids = padding.stacked_without_padding({"x": mask.long(), "attention_mask": mask})["x"]
    output = nn.Sequential(nn.Embedding(2, 4), nn.LayerNorm(4), nn.Linear(4, 5)).requires_grad_(False)(ids)
    assert seen == [(1, 2 * 64, 4)]
    assert torch.equal(output.rows.any(3), mask[..., :50])
