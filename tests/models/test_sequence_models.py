import pytest
import torch
from torch import nn

from fedsim.errors import BadInput
from fedsim.models import catalog
from fedsim.models.attention import Block
from fedsim.models.samples import Samples
from fedsim.models.settings import SizeSettings
from fedsim.settings.run import resolve

SHAKESPEARE = Samples((64,), 65, "language", 65)
SENTENCES = Samples((6,), 3, vocabulary=11)
SMALL = SizeSettings(model_layers=2, model_width=8)


def size(model):
    return sum(weight.numel() for weight in model.parameters())


def test_gpt_has_nanogpts_size_and_start():
    model = catalog.build_for("gpt", SHAKESPEARE, 0)
    assert size(model) == 804_096
    assert model.head.weight is model.tokens.weight
    assert model.blocks[0].up.weight.std().item() == pytest.approx(0.02, rel=0.02)
    assert model.blocks[0].down.weight.std().item() == pytest.approx(0.02 / 8**0.5, rel=0.02)


@pytest.mark.parametrize(("vocabulary", "std"), [(90, 1), (5000, 0.1)])
def test_only_an_lstms_words_start_small(vocabulary, std):
    model = catalog.build_for("lstm", Samples((8,), 2, vocabulary=vocabulary), 0, SMALL)
    assert model.tokens.weight.std().item() == pytest.approx(std, rel=0.1)


def test_lstm_has_the_size_of_the_shakespeare_benchmark():
    # TensorFlow Federated's has one bias for each gate, where torch has two.
    assert size(catalog.build_for("lstm", Samples((80,), 90, "language", 90), 0)) == 820_522 + 2 * 4 * 256


@pytest.mark.parametrize("causal", [False, True])
def test_a_block_equals_torchs_encoder_layer(causal):
    ours = Block(8, 2, 0.0, causal, bias=True)
    theirs = nn.TransformerEncoderLayer(8, 2, 32, 0.0, "gelu", batch_first=True, norm_first=True)
    layers = (ours.attention, ours.up, ours.down, ours.attention_norm, ours.mlp_norm)
    weights = [weight for layer in layers for weight in layer.parameters()]
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(weights), theirs.parameters())
    x = torch.randn(3, 5, 8)
    mask = nn.Transformer.generate_square_subsequent_mask(5) if causal else None
    torch.testing.assert_close(ours(x), theirs(x, mask))


@pytest.mark.parametrize("name", ["gpt", "lstm"])
def test_a_language_model_does_not_see_ahead(name):
    model = catalog.build_for(name, SHAKESPEARE, 0, SMALL)
    tokens = torch.randint(65, (2, 64))
    scores = model(tokens)
    assert scores.shape == (2, 64, 65)
    torch.testing.assert_close(model(tokens[:, :20]), scores[:, :20])


@pytest.mark.parametrize("name", ["gpt", "lstm"])
def test_padding_does_not_change_a_sentences_scores(name):
    model = catalog.build_for(name, SENTENCES, 0, SMALL)
    tokens = torch.randint(11, (3, 6))
    lengths = [1, 4, 6]
    mask = (torch.arange(6) < torch.tensor(lengths)[:, None]).long()
    alone = torch.cat([model(row[None, :length]) for row, length in zip(tokens, lengths, strict=True)])
    assert alone.shape == (3, 3)
    torch.testing.assert_close(model(tokens, attention_mask=mask), alone)


@pytest.mark.parametrize("shape", [(9,), (9, 4)])
def test_lstm_takes_a_series_of_numbers(shape):
    assert catalog.build_for("lstm", Samples(shape, 2), 0, SMALL)(torch.randn(5, *shape)).shape == (5, 2)


@pytest.mark.parametrize(
    ("name", "samples", "cause"),
    [
        ("cnn", SHAKESPEARE, "no language model"),
        ("gpt", Samples((3, 8, 8), 2), "token ids"),
        ("lstm", Samples((3, 8, 8), 2), "tokens or a series"),
        ("vit", SENTENCES, "takes images"),
    ],
)
def test_a_model_that_does_not_suit_the_data_is_refused(name, samples, cause):
    with pytest.raises(BadInput, match=cause):
        catalog.build_for(name, samples, 0)


def test_a_size_that_cannot_apply_is_refused():
    with pytest.raises(BadInput, match="128 cannot be split over 3 heads"):
        catalog.build_for("gpt", SHAKESPEARE, 0, SizeSettings(model_heads=3))
    with pytest.raises(BadInput, match="--model-heads is only for --model gpt or vit"):
        catalog.check_size("lstm", SizeSettings(model_heads=2))


def test_a_users_model_is_told_the_vocabulary_and_the_context():
    def model(vocab_size, block_size, num_classes, max_len=512):
        layer = nn.Linear(1, 1)
        layer.given = vocab_size, block_size, num_classes, max_len
        return layer

    assert catalog.build_for(model, SENTENCES, 0).given == (11, 6, 3, 512)


@pytest.mark.parametrize("shape", [(3, 13, 18), (5, 4)])
def test_unet_scores_each_pixel_of_any_image(shape):
    with torch.device("meta"):
        model = catalog.build_for("unet", Samples(shape, 7, "segmentation"), 0)
        assert model(torch.empty(2, *shape)).shape == (2, 7, *shape[-2:])


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("fedsim.util.extras.find_spec", lambda name: None)
    with pytest.raises(BadInput, match=r"--model timm:NAME needs timm, .*: pip install -U timm$"):
        resolve({"model": "timm:resnet18"})
    with pytest.raises(BadInput, match=r"--lora needs .*: pip install -U transformers peft$"):
        resolve({"lora": 4})
