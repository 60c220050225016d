"""Real transformers, with dropout and padding, get the tuned engine and train on it as on the plain one."""

import numpy as np
import pytest
import torch
from choosing import Chosen, table
from rig import images
from torch import nn

from fedsim.adapter.repeatable import NoDropout
from fedsim.engine.engines import Plain, Tuned

WORDS = 11
LENGTH = 6
SIZE = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 12}
TEXT = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
HUGGING_FACE = {
    "distilbert": ({"hidden_dim": 12} | SIZE | TEXT, ["q_lin", "v_lin"]),
    "gpt2": (SIZE | TEXT, ["c_attn"]),
    "llama": ({"num_key_value_heads": 1, "attention_dropout": 0.1} | SIZE | TEXT, "all-linear"),
    "vit": ({"image_size": 8, "patch_size": 4, "attention_probs_dropout_prob": 0.1} | SIZE, "all-linear"),
}


def sentences(folder):
    """Only the first client's are padded, so a model that looks at its mask finds that clients disagree."""
    random = np.random.default_rng(0)
    ids = random.integers(1, WORDS, size=(16, LENGTH))
    lengths = np.r_[random.integers(2, LENGTH + 1, size=8), [LENGTH] * 8]
    return table(folder, np.where(np.arange(LENGTH) < lengths[:, None], ids, 0))


class Masking(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(input_ids=x, attention_mask=(x != 0).long())


def assert_is_tuned_and_right(rig):
    assert rig.engine.name == "tuned", rig.notes
    assert rig.facts.ignores_filler
    with NoDropout():
        rig.assert_close(rig.train(Tuned, 2), rig.train(Plain, 1), 1e-3)
    assert rig.train(Tuned, 2, bf16=True)["weights"].isfinite().all()


@pytest.mark.parametrize(
    ("name", "lora", "attention"),
    [*((name, True, "sdpa") for name in HUGGING_FACE), ("gpt2", False, "eager"), ("llama", False, "sdpa")],
)
def test_hugging_face_models(tmp_path, name, lora, attention):
    transformers = pytest.importorskip("transformers")
    peft = pytest.importorskip("peft")
    options, targets = HUGGING_FACE[name]

    def model(shape, classes):
        config = transformers.AutoConfig.for_model(name, num_labels=classes, initializer_range=0.3, **options)
        kind = "AutoModelForImageClassification" if name == "vit" else "AutoModelForSequenceClassification"
        net = getattr(transformers, kind).from_config(config, attn_implementation=attention)
        if lora:
            adapter = {"r": 2, "lora_dropout": 0.1, "fan_in_fan_out": name == "gpt2"}
            task = None if name == "vit" else "SEQ_CLS"
            net = peft.get_peft_model(net, peft.LoraConfig(task_type=task, target_modules=targets, **adapter))
        return net if name == "vit" else Masking(net)

    data = images(tmp_path, 8, (8, 6)) if name == "vit" else sentences(tmp_path)
    assert_is_tuned_and_right(Chosen(tmp_path, model, data, lr=0.02))


def test_timms_vision_transformer(tmp_path):
    timm = pytest.importorskip("timm")

    def model(shape, classes):
        size = {"img_size": 8, "patch_size": 4, "embed_dim": 8, "depth": 2, "num_heads": 2}
        return timm.models.VisionTransformer(num_classes=classes, attn_drop_rate=0.1, init_values=0.5, **size)

    assert_is_tuned_and_right(Chosen(tmp_path, model, images(tmp_path, 8, (8, 6)), lr=0.02))


class Encoder(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.words = nn.Embedding(WORDS, 8, padding_idx=0)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, batch_first=True), 2)
        self.head = nn.Linear(8, classes)

    def forward(self, x):
        return self.head(self.encoder(self.words(x), src_key_padding_mask=x == 0)[:, 0])


class Recurrent(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.words = nn.Embedding(WORDS, 4)
        self.lstm = nn.LSTM(4, 5, 2, batch_first=True, dropout=0.2)
        self.gru = nn.GRU(5, classes, batch_first=True)

    def forward(self, x):
        self.lstm.flatten_parameters()
        start = torch.zeros(2, len(x), 5, device=x.device)
        _, last = self.gru(self.lstm(self.words(x), (start, start))[0])
        return last[-1]


@pytest.mark.parametrize("model", [Encoder, Recurrent])
def test_torchs_own_layers(tmp_path, model):
    assert_is_tuned_and_right(Chosen(tmp_path, model, sentences(tmp_path)))
