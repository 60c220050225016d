"""Samples that are text: with labels, for classification or regression, and without, for next tokens."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedsim.data.dataset import IGNORED
from fedsim.data.pieces import Lazy
from fedsim.data.readers import blocks, tokenizers
from fedsim.data.readers.arrays import Arrays, Samples, flat_ids, note, number_owners
from fedsim.data.readers.tidy import tidy
from fedsim.data.readers.tokenizers import Tokenizer, id_type
from fedsim.data.readers.tree import is_image
from fedsim.data.settings import CUSTOM, DataSettings
from fedsim.data.subsets import sorted_by
from fedsim.errors import require

LONGEST_CONTEXT = 128
"""For labelled text, unless --context says otherwise."""
_BATCH = 4096


def tidy_texts(train: Samples, test: Samples, settings: DataSettings) -> Arrays:
    """As `tidy`, for samples whose inputs are strings. Without labels, each token's target is the next."""
    texts = [_strings("training", train), _strings("test", test)]
    task = settings.targets
    settings = replace(settings, context=settings.context or settings.earlier.get("context"))
    if train.labels is not None and task in (None, "language") and _are_windows(texts[0], train):
        return _windows(train, test, texts, settings)
    if train.labels is None or task == "language":
        require(task in (None, "language", CUSTOM), f"--task {task} needs labels; give --label")
        return _running(train, test, texts, settings)
    require(task != "segmentation", "--task segmentation needs images, and this is text")
    tokenizer = tokenizers.build(settings, texts[0], texts[1], pads=True)
    limit = settings.context or LONGEST_CONTEXT
    encoded = [encode(tokenizer, each, limit) for each in texts]
    context = settings.context or min(limit, max(1, *(int(lengths.max()) for _, lengths in encoded)))
    distinct_sets = encoded[1:] if settings.scores_all else encoded
    too_long = sum(int((lengths > context).sum()) for _, lengths in distinct_sets)
    if too_long:
        note(f"Note: {too_long:,} texts are cut to {context} tokens; --context changes that.")
    train, test = (
        _with_tokens(samples, ids[:, :context], lengths)
        for samples, (ids, lengths) in zip((train, test), encoded, strict=True)
    )
    arrays = tidy(train, test, task, are_tokens=True)
    facts = tokenizer.facts | {"pad_id": tokenizer.pad_id, "context": context}
    return replace(arrays, vocabulary=tokenizer.vocabulary, preprocessing=arrays.preprocessing | facts)


def _strings(which: str, samples: Samples) -> list[str]:
    texts = np.asarray(samples.inputs[:]).tolist()
    require(texts, f"the {which} set is empty")
    wrong = next((row for row, text in enumerate(texts) if not isinstance(text, str)), None)
    require(wrong is None, f"{which} sample {wrong} has no text; drop or fill it")
    require(
        not all(is_image(Path(text)) for text in texts[:_BATCH]),
        f"the input names image files, such as {texts[0]}; load the images in a function",
    )
    return texts


def encode(tokenizer: Tokenizer, texts: list[str], context: int) -> tuple[np.ndarray, np.ndarray]:
    """The ids, padded on the right, and how many tokens each whole text has."""
    ids: np.ndarray = np.full((len(texts), context), tokenizer.pad_id, id_type(tokenizer.vocabulary))
    lengths = np.empty(len(texts), np.int64)
    for start in range(0, len(texts), _BATCH):
        for row, tokens in enumerate(tokenizer.separately(texts[start : start + _BATCH]), start):
            lengths[row] = len(tokens)
            ids[row, : len(tokens)] = tokenizer.cut(tokens, context) if len(tokens) > context else tokens
    return ids, lengths


def attention_mask(lengths: np.ndarray, context: int) -> np.ndarray:
    # An empty text keeps one place, because attention over nothing divides by zero.
    return (np.arange(context) < np.maximum(lengths, 1)[:, None]).astype(np.int8)


def _with_tokens(samples: Samples, ids: np.ndarray, lengths: np.ndarray) -> Samples:
    mask = Lazy(lengths, lambda piece: attention_mask(piece, ids.shape[1]))
    return replace(samples, inputs=ids, extras=samples.extras | {"attention_mask": mask})


def _running(train: Samples, test: Samples, texts: list[list[str]], settings: DataSettings) -> Arrays:
    """Each client's documents are joined, so that short ones need no padding and no block has two owners."""
    tokenizer = tokenizers.build(settings, texts[0], texts[1], pads=False)
    both = []
    for clients, documents in zip(_clients(train, test), texts, strict=True):
        owners = np.zeros(len(documents), np.int64) if clients is None else clients
        shares = np.split(sorted_by(owners), np.cumsum(np.bincount(owners))[:-1])
        streams = [tokenizer.running([documents[row] for row in rows] or [""]) for rows in shares]
        lengths = [len(stream) for stream in streams]
        context = settings.context or blocks.CONTEXT
        cut = blocks.cut(np.concatenate(streams), lengths, context, tokenizer.vocabulary, tokenizer.pad_id)
        both.append(replace(cut, owners=None) if clients is None else cut)
    # A client whose text is too short for any block leaves a gap.
    numbered = number_owners(both[0].owners, both[1].owners)
    train, test = (replace(each, owners=owners) for each, owners in zip(both, numbered, strict=True))
    return blocks.language(train, test, tokenizer.vocabulary, tokenizer.facts | {"pad_id": tokenizer.pad_id})


def _are_windows(texts: list[str], samples: Samples) -> bool:
    """Whether the texts have one length and each label is a character of them, as in LEAF's Shakespeare."""
    if samples.labels is None or samples.labels.dtype.kind not in "UO" or len(set(map(len, texts))) > 1:
        return False
    labels = set(np.asarray(samples.labels[:]).reshape(-1).tolist())
    # Classes may be letters too, but a space is no class's name.
    return " " in labels and all(isinstance(label, str) and len(label) == 1 for label in labels)


def _windows(train: Samples, test: Samples, texts: list[list[str]], settings: DataSettings) -> Arrays:
    """Only the character after each window is a target, because the windows overlap."""
    width = len(texts[0][0])
    require(
        settings.tokenizer in (None, "characters") and settings.context in (None, width),
        f"each sample is {width} characters and the next one, so --tokenizer and --context cannot change",
    )
    require(set(map(len, texts[1])) == {width}, f"the test texts must have {width} characters too")
    nexts = [
        "".join(np.asarray(each.labels[:]).tolist()) for each in (train, test) if each.labels is not None
    ]
    require(list(map(len, nexts)) == list(map(len, texts)), "each text needs one character as its label")
    tokenizer = tokenizers.build(settings, [*texts[0], *nexts], texts[1], pads=False)

    def windows(documents: list[str], following: str, owners: np.ndarray | None) -> Samples:
        inputs = Lazy(
            np.array(documents, object), lambda piece: tokenizer.running(["".join(piece)]).reshape(-1, width)
        )
        before = ((0, 0), (width - 1, 0))
        targets = Lazy(
            tokenizer.running([following]), lambda ids: np.pad(ids[:, None], before, constant_values=IGNORED)
        )
        return Samples(
            inputs, targets, owners, groups=np.arange(len(documents)) * blocks.PARTS // len(documents)
        )

    train, test = map(windows, texts, nexts, _clients(train, test))
    return blocks.language(train, test, tokenizer.vocabulary, tokenizer.facts | {"pad_id": tokenizer.pad_id})


def _clients(train: Samples, test: Samples) -> list[np.ndarray | None]:
    return number_owners(
        None if train.owners is None else flat_ids("client", train.owners),
        None if test.owners is None else flat_ids("client_test", test.owners),
    )
