"""Pretrained models from transformers and timm, with a head that suits the data.

The library's own module is trained, unwrapped, so that model.pt has the keys that the library expects.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from fedsim.errors import require
from fedsim.models import hub
from fedsim.models.pixels import Pixels, convert_images
from fedsim.models.samples import Samples
from fedsim.util import usercode

_SAFE: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
_NO_TOKEN = -1


class Loaded(NamedTuple):
    model: nn.Module
    new: set[str]
    """The names of the weights that were drawn at random, such as those of a new head."""


def load(spec: str, samples: Samples, image_size: int | None) -> Loaded:
    require(
        samples.task != "segmentation",
        f"--model {spec} gives no score for each pixel; build that model in a file.py:function of your own",
    )
    folder = hub.folder_of(spec)
    with usercode.user_errors(f"cannot load --model {spec}"):
        if spec.startswith(hub.TIMM):
            loaded = _from_timm(spec, folder, samples, image_size)
        else:
            with _quiet_transformers():
                loaded = _from_transformers(spec, folder, samples, image_size)
    loaded.model.train()
    return loaded


def _from_timm(spec: str, folder: Path, samples: Samples, image_size: int | None) -> Loaded:
    import timm

    _require_images(spec, samples)
    # Given only other names, timm might settle for a pickle.
    require((folder / "model.safetensors").is_file(), f"--model {spec} has no model.safetensors")
    model: Any = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=samples.outputs)
    config = timm.data.resolve_model_data_config(model)
    channels, *size = config["input_size"]
    size = [image_size] * 2 if image_size else size
    convert_images(model, samples, Pixels(channels, tuple(size), config["mean"], config["std"]))
    heads = model.pretrained_cfg["classifier"]
    prefixes = tuple(f"{name}." for name in ([heads] if isinstance(heads, str) else heads))
    return Loaded(model, {name for name, _ in model.named_parameters() if name.startswith(prefixes)})


def _from_transformers(spec: str, folder: Path, samples: Samples, image_size: int | None) -> Loaded:
    # Some layers would fetch compiled code from the hub as they are built.
    os.environ["USE_HUB_KERNELS"] = "NO"
    import transformers

    config = _read_config(spec, folder)
    takes_images = type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    kind: Any
    if takes_images:
        _require_images(spec, samples)
        kind = transformers.AutoModelForImageClassification
    else:
        _require_its_tokens(spec, config.get_text_config(), samples)
        kind = transformers.AutoModelForSequenceClassification
    if samples.is_language:
        sees_ahead = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
            config, "is_decoder", False
        )
        require(
            not sees_ahead and not config.is_encoder_decoder,
            f"--model {spec} reads a whole text at once, so it cannot learn to predict the next token; "
            "use a causal model, such as hf:distilbert/distilgpt2",
        )
        kind = transformers.AutoModelForCausalLM
    else:
        config.num_labels = samples.outputs
    model, report = kind.from_pretrained(
        folder,
        config=config,
        dtype="auto",
        use_safetensors=True,
        use_kernels=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **_SAFE,
    )
    model.name_or_path = spec.removeprefix(hub.HF)
    new = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    _require_loaded(spec, model, new)
    if takes_images:
        convert_images(model, samples, _pixels_of(folder, config, image_size))
    elif not samples.is_language:
        _tell_padding(model.config.get_text_config(), samples.pad_id)
    model.register_forward_hook(_only_logits)
    return Loaded(model, new)


def _read_config(spec: str, folder: Path) -> Any:
    """The model's config, without what would lead transformers to other files or to code on the hub."""
    from transformers import AutoConfig

    require(
        not (folder / "adapter_config.json").exists(),
        f"--model {spec} holds a peft adapter; merge it into its base, and give that model",
    )
    config = AutoConfig.from_pretrained(folder, **_SAFE)
    require(not hasattr(config, "transformers_weights"), f"--model {spec} names a weights file of its own")
    require(
        not any(getattr(part, "quantization_config", None) for part in (config, config.get_text_config())),
        f"--model {spec} is quantised; give the model with floating-point weights",
    )
    # Each of these may name a repository of kernels.
    config._attn_implementation = None
    config._experts_implementation = None
    config.use_cache = False
    return config


def _require_images(spec: str, samples: Samples) -> None:
    require(
        len(samples.shape) in (2, 3) and not samples.vocabulary,
        f"--model {spec} takes images, but a sample of this data has shape {samples.shape}",
    )


def _require_its_tokens(spec: str, config: Any, samples: Samples) -> None:
    vocabulary = samples.vocabulary or 0
    require(
        vocabulary and len(samples.shape) == 1,
        f"--model {spec} takes a row of token ids, and this data has none; for a table, give --text-column",
    )
    require(
        vocabulary <= config.vocab_size,
        f"the data has {vocabulary:,} different tokens, and --model {spec} knows {config.vocab_size:,}; "
        "use the model's own tokenizer",
    )
    longest = getattr(config, "max_position_embeddings", 0)
    require(
        longest <= 0 or samples.shape[0] <= longest,
        f"--model {spec} reads at most {longest:,} tokens, not {samples.shape[0]:,}; lower --context",
    )


def _require_loaded(spec: str, model: Any, new: set[str]) -> None:
    """A head may be new, and so may the pooler that only a head uses. The rest must come from the files."""
    body = {id(weight) for weight in model.base_model.parameters()}
    lacking = [name for name, weight in model.named_parameters() if name in new and id(weight) in body]
    lacking = [name for name in lacking if "pooler" not in name]
    require(
        not lacking,
        f"the weights of --model {spec} do not fit its config.json: {len(lacking)} are missing or of another "
        f"shape, such as {next(iter(lacking), '')}",
    )


def _tell_padding(config: Any, pad_id: int | None) -> None:
    """A causal classifier finds the end of a text by this token, and refuses a batch without one."""
    if pad_id is not None:
        config.pad_token_id = pad_id
    elif getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = _NO_TOKEN


def _pixels_of(folder: Path, config: Any, image_size: int | None) -> Pixels:
    """What the model's image processor makes. A model without one takes the data's pixels as they are."""
    from transformers import AutoImageProcessor

    size = getattr(config, "image_size", None)
    mean = None
    std = None
    if (folder / "preprocessor_config.json").is_file():
        processor = AutoImageProcessor.from_pretrained(folder, **_SAFE)
        sides = processor.crop_size if getattr(processor, "do_center_crop", False) else processor.size
        size = sides.get("shortest_edge") or (sides["height"], sides["width"])
        mean = processor.image_mean if processor.do_normalize else [0.0]
        std = processor.image_std if processor.do_normalize else [1.0]
    size = image_size or size
    return Pixels(
        getattr(config, "num_channels", 3), (size, size) if isinstance(size, int) else size, mean, std
    )


def _only_logits(model: nn.Module, inputs: Any, output: Any) -> Any:
    return output.logits


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Every process would draw a bar, and warn of the new head."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
