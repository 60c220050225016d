"""Models from transformers and timm, and LoRA. All of them are tiny, random and made here."""

import json
import shutil
from fnmatch import fnmatch
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from rig import Rig, images
from running import info, rows, write_blobs
from torch import nn
from torch.nn import functional as F
from trained_runs import last, train

from fedsim import Run
from fedsim.engine.engines import Plain, Tuned
from fedsim.errors import BadInput
from fedsim.launch.launch import launch
from fedsim.models import catalog, weights
from fedsim.models.lora import adapter_files
from fedsim.models.samples import Samples
from fedsim.models.settings import PretrainedSettings
from fedsim.settings.run import resolve

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

VOCABULARY = 20
SENTENCES = Samples((6,), 3, vocabulary=VOCABULARY)
TEXT = Samples((6,), VOCABULARY, "language", VOCABULARY)
PICTURES = Samples((3, 16, 16), 3, mean=(0.5,) * 3, std=(0.2,) * 3)
SIZE = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MEAN = [0.2, 0.5, 0.7]
STD = [0.3, 0.2, 0.4]


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """Folders of pretrained models."""
    root = tmp_path_factory.mktemp("hub")
    torch.manual_seed(0)
    text = SIZE | {"vocab_size": VOCABULARY, "max_position_embeddings": 8, "initializer_range": 0.3}
    ends = {"bos_token_id": 1, "eos_token_id": 1}
    configs = {
        "bert": transformers.DistilBertConfig(**text, hidden_dim=32),
        "gpt2": transformers.GPT2Config(**text, **ends),
        "vit": transformers.ViTConfig(**SIZE, intermediate_size=32, image_size=24, patch_size=8),
    }
    for name, config in configs.items():
        transformers.AutoModel.from_config(config).save_pretrained(root / name)
    transformers.ViTImageProcessor(size=24, image_mean=MEAN, image_std=STD).save_pretrained(root / "vit")
    llama = transformers.LlamaConfig(**text, **ends, intermediate_size=32, tie_word_embeddings=True)
    transformers.LlamaForCausalLM(llama).bfloat16().save_pretrained(root / "llama")
    return SimpleNamespace(**{folder.name: folder for folder in root.iterdir()})


def tokens(folder, sizes=(9, 6, 2), **flags):
    x = np.random.default_rng(0).integers(1, VOCABULARY, size=(sum(sizes), 6))
    owners = np.repeat(np.arange(len(sizes)), sizes)
    np.savez(
        folder / "tokens.npz", x_train=x, y_train=x[:, 0] % 3, x_test=x, y_test=x[:, 0] % 3, client=owners
    )
    return {"dataset": str(folder / "tokens.npz"), "partition": "natural"} | flags


def write_adapter(folder, model, state):
    for name, content in adapter_files(model, state).items():
        (folder / name).write_bytes(content)


def moved(model):
    """As training would, change all that is trained. Returns what model.pt would hold of it."""
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    for weight in trained.values():
        weight.data += 0.2 * torch.randn_like(weight)
    return trained


def test_a_run_with_lora_loads_with_peft_and_scores_as_it_logged(tmp_path, hub):
    pretrained = shutil.copytree(hub.bert, tmp_path / "pretrained")
    flags = {"model": f"hf:{pretrained}", "lora": 2, "algo": "fedavg", "lr": 0.02, "rounds": 3, "tau": 2}
    where = {"workers": 1, "device": "cpu", "precision": "fp32", "out": str(tmp_path / "run")}
    folder = launch(tokens(tmp_path, **flags, **where)).folder

    base = transformers.AutoModelForSequenceClassification.from_pretrained(hub.bert, num_labels=3)
    model = peft.PeftModel.from_pretrained(base, folder).eval()
    data = np.load(tmp_path / "tokens.npz")
    loss = F.cross_entropy(model(torch.tensor(data["x_test"])).logits, torch.tensor(data["y_test"]))
    assert loss.item() == pytest.approx(float(rows(folder)[-1]["test_loss"]), rel=1e-4)
    saved = torch.load(folder / "model.pt")
    assert all("lora_" in name or "modules_to_save" in name for name in saved)
    assert all(value.any() for name, value in saved.items() if "lora_B" in name)
    # Six adapters, and the two layers of the head.
    size = 2 * (4 * (16 + 16) + 2 * (16 + 32)) + 17 * 16 + 17 * 3
    assert sum(value.numel() for value in saved.values()) == size
    assert info(folder)["engine"] == "tuned"
    torch.testing.assert_close(
        Run(folder).model()(data["x_test"]), model(torch.tensor(data["x_test"])).logits
    )

    # With other weights in its folder it is another model, to a sweep too.
    assert resolve(flags).with_code().code.digests == info(folder)["code"]
    transformers.AutoModel.from_config(base.config).save_pretrained(pretrained)
    assert resolve(flags).with_code().code.digests != info(folder)["code"]
    with pytest.raises(BadInput, match="not those that this run adapted"):
        Run(folder).model(model=flags["model"])


def test_an_adapter_names_no_base_whose_weights_were_replaced(tmp_path, hub):
    tuned = catalog.build_for(f"hf:{hub.gpt2}", TEXT, 0)
    model = catalog.build_for(f"hf:{hub.gpt2}", TEXT, 0, pretrained=PretrainedSettings(lora=2))
    for state, base in ((moved(model), str(hub.gpt2)), (moved(tuned), None)):
        weights.load(model, state, tmp_path)
        config = json.loads(adapter_files(model, {})["adapter_config.json"])
        assert config["base_model_name_or_path"] == base


def test_an_adapter_on_an_earlier_runs_weights_starts_from_them_and_saves_them(tmp_path):
    earlier = train(tmp_path / "earlier", dataset=write_blobs(tmp_path / "blobs.npz"), model="mlp")
    run = train(tmp_path / "run", init=earlier, lora=2, seed=1)
    assert run.metrics.test_loss[0] == last(earlier, "test_loss")
    shutil.rmtree(earlier.path)
    assert run.evaluate()["test_loss"] == last(run, "test_loss")


@pytest.mark.parametrize(
    ("name", "samples", "method"),
    [("gpt2", TEXT, "fedit"), ("gpt2", TEXT, "ffa"), ("llama", TEXT, "fedit"), ("bert", SENTENCES, "ffa")],
)
def test_an_adapter_reproduces_the_model(tmp_path, hub, name, samples, method):
    settings = PretrainedSettings(lora=2, lora_alpha=6, lora_method=method)
    model = catalog.build_for(f"hf:{vars(hub)[name]}", samples, 0, pretrained=settings).float().eval()
    write_adapter(tmp_path, model, moved(model))
    if samples.is_language:
        loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    else:
        base = transformers.AutoModelForSequenceClassification.from_pretrained(hub.bert, num_labels=3)
        loaded = peft.PeftModel.from_pretrained(base, tmp_path)
    x = torch.randint(VOCABULARY, (2, 6))
    torch.testing.assert_close(model(x), loaded.eval()(x).logits)


@pytest.mark.parametrize(("method", "is_exact"), [("ffa", True), ("fedit", False)])
def test_only_ffas_mean_is_the_mean_of_the_clients_updates(tmp_path, method, is_exact):
    rig = Rig(tmp_path, model="mlp", lora=2, lora_method=method)
    trained = rig.train(Tuned, 3)

    def update(state):
        return state["layers.1.lora_B.default.weight"] @ state["layers.1.lora_A.default.weight"]

    of_the_mean = update(rig.state_dict({"weights": trained["weights"].mean(0, keepdim=True)}))
    mean = torch.stack([update(rig.state_dict(trained, client)) for client in range(3)]).mean(0)
    assert (torch.dist(of_the_mean, mean) < 1e-5 * mean.norm()) == is_exact


def test_a_base_stays_in_bf16_and_trains_as_it_would_in_fp32(tmp_path, hub):
    wide = transformers.AutoModelForCausalLM.from_pretrained(hub.llama, dtype=torch.float32)
    wide.save_pretrained(tmp_path / "wide")
    wide.bfloat16().save_pretrained(tmp_path / "narrow")
    flags = {"lora": 2, "optimizer": "sgd"}
    narrow, wide = (
        Rig(tmp_path / name, tokens(tmp_path), model=f"hf:{tmp_path / name}", **flags)
        for name in ("narrow", "wide")
    )
    assert narrow.facts.frozen_bytes < 0.55 * wide.facts.frozen_bytes
    expected = wide.train(Plain, 1)
    # The new head was drawn in another type.
    narrow.start["weights"].copy_(wide.start["weights"])
    for engine, wave in ((Plain, 1), (Tuned, 3)):
        wide.assert_close(narrow.train(engine, wave), expected, 1e-3)


def test_full_fine_tuning_keeps_the_librarys_own_keys(tmp_path, hub):
    rig = Rig(tmp_path, tokens(tmp_path), model=f"hf:{hub.bert}")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(hub.bert, num_labels=3)
    pretrained = model.distilbert.embeddings.word_embeddings.weight.clone()
    model.load_state_dict(rig.state_dict())
    assert torch.equal(model.distilbert.embeddings.word_embeddings.weight, pretrained)


def smooth_pictures():
    ramps = torch.linspace(0, 1, 16)
    return (
        255 * torch.stack([ramps[:, None] * ramps, ramps.expand(16, 16), 1 - ramps.expand(16, 16)])
    ).byte()


def test_an_image_model_sees_what_its_own_processor_would_give(hub):
    model = catalog.build_for(f"hf:{hub.vit}", PICTURES, 0).eval()
    pixels = smooth_pictures()
    expected = transformers.AutoImageProcessor.from_pretrained(hub.vit)(pixels, return_tensors="pt")
    found = []
    model.vit.register_forward_pre_hook(lambda module, inputs: found.append(inputs[0]))
    assert model((pixels[None] / 255 - 0.5) / 0.2).shape == (1, 3)
    torch.testing.assert_close(found[0], expected.pixel_values, atol=0.03, rtol=0)


def test_timm_gets_its_size_and_normalisation_and_keeps_its_statistics_under_lora(tmp_path):
    timm = pytest.importorskip("timm")
    source = timm.create_model("test_resnet", num_classes=5)
    source.pretrained_cfg |= {"input_size": (3, 32, 32), "mean": MEAN, "std": STD}
    timm.models.save_for_hf(source, tmp_path / "timm", safe_serialization=True)
    rig = Rig(tmp_path, images(tmp_path) | {"augment": False}, model=f"timm:{tmp_path / 'timm'}", lora=2)
    assert rig.layout.size["buffers"] == 0
    state = rig.state_dict(rig.train(Plain, 1))
    write_adapter(tmp_path, rig.layout.module, state)

    source.reset_classifier(3)
    loaded = peft.PeftModel.from_pretrained(source, tmp_path).eval()
    pixels = F.interpolate(torch.tensor(rig.experiment.dataset.train.inputs()[:2]) / 255, 32, mode="bilinear")
    expected = loaded((pixels - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None])
    model = rig.layout.module.eval()
    model.load_state_dict(state, strict=False)
    torch.testing.assert_close(model(rig.feed[np.arange(2)]["x"]), expected, atol=1e-4, rtol=1e-4)


def own_model(folder, adapted=False):
    """A pretrained body under two new layers."""
    body = nn.Sequential(nn.Flatten(), nn.Linear(768, 8), nn.Tanh())
    torch.save(body.state_dict(), folder / "body.pt")

    def make(num_classes):
        body = nn.Sequential(nn.Flatten(), nn.Linear(768, 8), nn.Tanh())
        body.load_state_dict(torch.load(folder / "body.pt"))
        model = nn.Sequential(body, nn.Identity(), nn.Linear(8, 8), nn.Linear(8, num_classes))
        config = peft.LoraConfig(r=2, target_modules=["0.1"], modules_to_save=["3"])
        return peft.get_peft_model(model, config) if adapted else model

    return make


def test_lora_on_a_users_model_trains_its_new_layers_in_full(tmp_path):
    make = own_model(tmp_path)
    model = catalog.build_for(make, PICTURES, 0, pretrained=PretrainedSettings(lora=2))
    write_adapter(tmp_path, model, moved(model))
    x = torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(peft.PeftModel.from_pretrained(make(3), tmp_path)(x), model(x))
    with pytest.raises(BadInput, match=r"cannot tell the layer 1, which is trained in full, from 0.1"):
        catalog.build_for(
            lambda: nn.Sequential(*make(3)[::3]), PICTURES, 0, pretrained=PretrainedSettings(lora=2)
        )


def test_a_users_own_adapter_is_saved_with_what_cannot_be_loaded_again(tmp_path):
    make = own_model(tmp_path, adapted=True)
    rig = Rig(tmp_path, model=make)
    state = rig.state_dict(rig.train(Tuned, 3))
    assert not any("base_layer" in name for name in state)
    assert "adapter_config.json" in adapter_files(rig.layout.module, state)
    x = torch.randn(2, 3, 16, 16)
    fresh = make(3)
    for model in (fresh, rig.layout.module):
        model.load_state_dict(state, strict=False)
    torch.testing.assert_close(fresh(x), rig.layout.module(x))


def test_targets_go_by_the_ends_of_names(hub):
    def adapted(targets):
        settings = PretrainedSettings(lora=2, lora_targets=targets)
        model = catalog.build_for(f"hf:{hub.bert}", SENTENCES, 0, pretrained=settings)
        return [name.split(".")[-2] for name, _ in model.named_modules() if name.endswith("lora_A")]

    assert adapted("q_lin, attention.v_lin") == ["q_lin", "v_lin"]
    with pytest.raises(BadInput, match=r"unknown LoRA target 'q_proj'.*q_lin, k_lin"):
        adapted("q_proj")


@pytest.mark.parametrize(
    ("name", "samples", "cause"),
    [
        ("bert", TEXT, "cannot learn to predict the next token"),
        ("bert", PICTURES, "takes a row of token ids"),
        ("vit", SENTENCES, "takes images"),
        ("gpt2", Samples((9,), 3, vocabulary=5), "at most 8 tokens, not 9; lower --context"),
        ("gpt2", Samples((6,), 3, vocabulary=99), "99 different tokens"),
    ],
)
def test_a_model_that_does_not_suit_the_data_is_refused(hub, name, samples, cause):
    with pytest.raises(BadInput, match=cause):
        catalog.build_for(f"hf:{vars(hub)[name]}", samples, 0)


def test_pickles_remote_code_and_missing_weights_are_refused(tmp_path, hub):
    def refusal(**changes):
        config = json.loads((hub.bert / "config.json").read_text()) | changes
        (tmp_path / "config.json").write_text(json.dumps(config))
        with pytest.raises(BadInput) as caught:
            catalog.build_for(f"hf:{tmp_path}", SENTENCES, 0)
        return str(caught.value)

    torch.save({}, tmp_path / "pytorch_model.bin")
    assert "no weights in safetensors format" in refusal()
    (tmp_path / "model.safetensors").write_bytes((hub.bert / "model.safetensors").read_bytes())
    assert "names a weights file" in refusal(transformers_weights="pytorch_model.bin")
    assert "is quantised" in refusal(quantization_config={"quant_method": "mxfp4"})
    assert "do not fit its config.json" in refusal(n_layers=2)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "custom code" in refusal(model_type="own", auto_map={"AutoConfig": "own.Config"})
    assert not (tmp_path / "ran").exists()
    with pytest.raises(BadInput, match="no such folder"):
        catalog.resolve(f"hf:{tmp_path}/absent")


def test_only_json_and_safetensors_are_downloaded(monkeypatch, hub):
    offered = ["config.json", "model-1-of-2.safetensors", "pytorch_model.bin", "modeling_own.py", "a.ckpt"]
    fetched = []

    def download(repository, allow_patterns):
        if repository != "someone/bert":
            raise OSError("404: no such repository")
        fetched.extend(name for name in offered if any(fnmatch(name, each) for each in allow_patterns))
        return hub.bert

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert catalog.build_for("hf:someone/bert", SENTENCES, 0).name_or_path == "someone/bert"
    assert fetched == offered[:2]
    with pytest.raises(BadInput, match="hf:bret is no folder here, and cannot be downloaded: 404"):
        catalog.build_for("hf:bret", SENTENCES, 0)


def test_no_kernels_come_from_the_hub(tmp_path, hub):
    shutil.copytree(hub.gpt2, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"attn_implementation": "someone/kernels"}))
    model = catalog.build_for(f"hf:{tmp_path}", TEXT, 0)
    assert model.config._attn_implementation == "sdpa"
    assert not model.use_kernels
