"""Steps of transformers and LSTMs are replayed as CUDA graphs on the tuned engine.

Heads have under four features. Else the checks would use fused attention, which the stand-in lacks.
"""

import numpy as np
import pytest
import torch
from running import weights
from torch import nn

import fedsim
from fedsim.engine.graphs import Graphs
from fedsim.engine.stacked import rules  # noqa: F401  (it registers the rules)
from fedsim.engine.stacked.tensor import Stacked

pytestmark = pytest.mark.gpu
SHORT = {"algo": "fedavg", "clients": 2, "rounds": 2, "tau": 3, "batch_size": 4, "workers": 1, "quiet": True}


def running_text(folder):
    (folder / "text.txt").write_text("".join(np.random.default_rng(0).choice(list("abcde "), 600)))
    return {"dataset": str(folder / "text.txt"), "context": 6}


def sentences(folder):
    random = np.random.default_rng(0)
    rows = [f"{' '.join(random.choice(list('abcde'), 1 + row % 6))},{row % 2}" for row in range(40)]
    (folder / "texts.csv").write_text("\n".join(["text,kind", *rows]))
    return {"dataset": str(folder / "texts.csv"), "text_column": "text", "label": "kind"}


def run_on_gpu(folder, **settings):
    found = fedsim.run(out=folder / "cuda", device="cuda", **SHORT | settings)
    assert (found.info["engine"], found.info["way"]) == ("tuned", "grouped")
    assert found.info["steps"]["replayed"] > 0
    return weights(found.path)


def test_gpt_trains_as_on_a_cpu(tmp_path):
    settings = running_text(tmp_path) | {"model": "gpt", "model_width": 8, "model_layers": 2}
    settings |= {"optimizer": "sgd", "lr": 0.1, "precision": "fp32"}
    expected = fedsim.run(out=tmp_path / "cpu", device="cpu", engine="plain", **SHORT | settings)
    torch.testing.assert_close(run_on_gpu(tmp_path, **settings), weights(expected.path), atol=1e-4, rtol=1e-3)


def test_steps_with_dropout_in_bf16_are_replayed(tmp_path):
    settings = {
        "model": "gpt",
        "model_width": 8,
        "model_dropout": 0.1,
        "model_layers": 1,
        "precision": "bf16",
    }
    found = run_on_gpu(tmp_path, **running_text(tmp_path) | settings)
    assert found.isfinite().all()


@pytest.mark.parametrize(("name", "data"), [("distilbert", sentences), ("gpt2", running_text)])
def test_a_hugging_face_models_steps_under_lora_are_replayed(tmp_path, monkeypatch, name, data):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("peft")
    size = {"hidden_size": 6, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 16}
    size |= {"bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(name, **size)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path / name)
    tokenizer = "words" if data is sentences else "characters"
    settings = {"model": f"hf:{tmp_path / name}", "tokenizer": tokenizer, "lora": 2, "precision": "bf16"}
    found = run_on_gpu(tmp_path, **data(tmp_path) | settings)
    assert found.isfinite().all()


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layers_passes_are_replayed(kind, bf16):
    """No whole run, since its checks would need cuDNN's kernels, which the stand-in lacks."""
    layer = kind(3, 4, 2, batch_first=True)
    inputs = torch.randn(2, 5, 6, 3)
    with torch.enable_grad():
        layer(inputs.flatten(0, 1))[0].sum().backward()
    expected = torch.cat([weight.grad.flatten() for weight in layer.parameters()])
    rows = [torch.stack([weight.detach()] * 2).cuda().requires_grad_() for weight in layer.parameters()]
    layer._parameters.update(zip(list(layer._parameters), map(Stacked, rows), strict=True))
    inputs = inputs.cuda()
    found = torch.zeros(2, len(expected), device="cuda")

    @torch.enable_grad()
    def work():
        with torch.autocast("cuda", torch.bfloat16, bf16, cache_enabled=False):
            output = layer(Stacked(inputs))[0].rows
        found.copy_(torch.cat([grad.flatten(1) for grad in torch.autograd.grad(output.sum(), rows)], 1))

    graphs = Graphs(pytest.fail, {}, eager=set())
    for _ in range(4):
        found.zero_()
        replayed = graphs.run(("step",), work, lambda: {"found": found})
    assert replayed
    assert torch.dist(found.sum(0).cpu(), expected) < (0.03 if bf16 else 1e-5) * expected.norm()
