"""From samples as a user holds them to the tensors that a run's model was trained on."""

import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from fedsim.data import scaling
from fedsim.data.readers import folders, table, texts, tokenizers
from fedsim.data.readers.arrays import channels_last
from fedsim.data.readers.pictures import Converter
from fedsim.data.readers.table_files import spelling
from fedsim.errors import BadInput, require
from fedsim.tasks.task import Fields

_OVERSHOOT = 0.25
"""Resizing or noise may take a pixel this far beyond 0 and 1. Normalising takes it further."""


class Inputs:
    """Prepares samples as a run's preprocessing.json says."""

    def __init__(self, described: Mapping[str, Any]) -> None:
        self._described = described
        self._shape = tuple(described["fields"]["x"]["shape"])

    def prepare(self, samples: Any, fields: Mapping[str, Any]) -> Fields:
        """`fields` are any beside the input, which only change their type."""
        further = {name: _as_field(values) for name, values in fields.items()}
        if "pixel_mean" in self._described:
            return {"x": self._images(samples)} | further
        if "columns" in self._described:
            return {"x": self._rows(samples)} | further
        strings = self._strings(samples) if "tokenizer" in self._described else []
        return (self._tokens(strings) if strings else {"x": self._arrays(samples)}) | further

    def _images(self, samples: Any) -> Tensor:
        pictures = [samples] if _is_picture(samples) else samples
        if isinstance(pictures, list | tuple | pd.Series) and all(map(_is_picture, pictures)):
            samples = self._decoded(list(pictures))
        pixels = _tensor(samples)
        given = list(pixels.shape)
        if pixels.ndim == 3:
            pixels = pixels[:, None]
        elif pixels.ndim == 4 and pixels.shape[1:] != self._shape and channels_last(pixels.shape[1:]):
            pixels = pixels.permute(0, 3, 1, 2)
        self._require_shape(pixels, given)
        lowest, highest = (value.item() for value in pixels.detach().aminmax())
        if pixels.is_floating_point():
            fits = lowest >= -_OVERSHOOT and highest <= 1 + _OVERSHOOT
        else:
            fits = lowest >= 0 and highest <= 255
            pixels = pixels / 255
        require(
            fits,
            f"these pixels run from {lowest:.4g} to {highest:.4g}; give floats from 0 to 1 or whole numbers "
            "from 0 to 255, and do not normalise them, which the model does itself",
        )
        pixels = pixels.to(torch.promote_types(pixels.dtype, torch.float32))
        mean = pixels.new_tensor(self._described["pixel_mean"])[:, None, None]
        std = pixels.new_tensor(self._described["pixel_std"])[:, None, None]
        return (pixels - mean) / std

    def _decoded(self, pictures: list[Any]) -> np.ndarray:
        require(pictures, "there are no samples")
        _, height, width = self._shape
        converter = Converter(self._described)
        if not isinstance(pictures[0], Image.Image):
            return folders.read_images([Path(each) for each in pictures], (width, height), converter)[0][:]
        for picture in pictures:
            converter.survey(picture)
        return np.stack([converter.pixels(picture, (width, height)) for picture in pictures])

    def _rows(self, frame: Any) -> Tensor:
        described = self._described
        if not isinstance(frame, pd.DataFrame):
            raise BadInput("this model was trained on a table; give it a DataFrame with that table's columns")
        rows = table.inputs_of(frame, described)
        if "standardised_columns" in described:
            columns = described["standardised_columns"]
            rows = scaling.standardised(rows, columns, described["input_mean"], described["input_std"])
        return torch.from_numpy(rows)

    def _strings(self, samples: Any) -> list[str]:
        """Empty if the samples are token ids."""
        if isinstance(samples, pd.DataFrame):
            wanted = self._described.get("text_column", "text")
            found = [name for name in samples.columns if spelling(str(name)) == spelling(wanted)]
            require(found, f"the table has no column {wanted}; give the texts themselves")
            samples = samples[found[0]]
        if isinstance(samples, Tensor):
            return []
        values = [samples] if isinstance(samples, str) else list(samples)
        is_text = [isinstance(value, str) for value in values]
        if any(is_text) and not all(is_text):
            raise BadInput(f"sample {is_text.index(False)} has no text; drop or fill it")
        return values if any(is_text) else []

    def _tokens(self, strings: list[str]) -> Fields:
        """Texts are padded on the right."""
        context = self._shape[0]
        if self._described["task"] != "language" and "attention_mask" in self._described["fields"]:
            ids, lengths = texts.encode(self._tokenizer, strings, context)
            return {"x": _as_field(ids), "attention_mask": _as_field(texts.attention_mask(lengths, context))}
        require(all(strings), "an empty text has no token to go on from")
        streams = [_as_field(self._tokenizer.running([text])) for text in strings]
        longest = max(map(len, streams))
        require(
            longest <= context, f"a text has {longest:,} tokens, and the model was trained on {context:,}"
        )
        return {"x": torch.nn.utils.rnn.pad_sequence(streams, True, self._tokenizer.pad_id)}

    @cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        return tokenizers.restore(self._described)

    def _arrays(self, samples: Any) -> Tensor:
        inputs = _as_field(samples)
        given = list(inputs.shape)
        if inputs.ndim == 1 and self._shape == (1,):
            inputs = inputs[:, None]
        is_text = self._described["vocabulary"] and inputs.ndim == 2
        if not is_text:
            self._require_shape(inputs, given)
        if self._described["fields"]["x"]["type"].startswith("float"):
            return inputs if inputs.is_floating_point() else inputs.double()
        require((inputs == inputs.long()).all(), "this model was trained on whole numbers, and these are not")
        return inputs.long()

    def _require_shape(self, inputs: Tensor, given: list[int]) -> None:
        require(
            inputs.shape[1:] == self._shape,
            f"the model takes a batch of samples of shape {list(self._shape)}, and this has shape {given}",
        )
        require(len(inputs), "there are no samples")


def _is_picture(value: Any) -> bool:
    return isinstance(value, Image.Image | str | os.PathLike)


def _tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        return torch.stack(list(values))
    array = np.array(values, order="C")
    require(array.dtype.kind in "biuf", f"this model takes numbers, and these are {array.dtype.name}")
    return torch.from_numpy(array.astype(np.int64) if array.dtype in (np.uint16, np.uint32) else array)


def _as_field(values: Any) -> Tensor:
    """Whole numbers are int64, as in a run."""
    tensor = _tensor(values)
    return tensor if tensor.is_floating_point() or tensor.dtype == torch.bool else tensor.long()
