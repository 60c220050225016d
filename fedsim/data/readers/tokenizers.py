"""Turning text into token ids: by characters, by words, or with a Hugging Face tokenizer."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, Self

import numpy as np

from fedsim.data.settings import HUB, DataSettings
from fedsim.errors import BadInput, require
from fedsim.util.extras import require_extra

MOST_WORDS = 20_000
_PAD = "<pad>"
_WORD = re.compile(r"\w+(?:'\w+)?|\S|\n")
_PIECE = 1 << 18
"""Characters that are tokenised at once."""


class Tokenizer(Protocol):
    vocabulary: int
    pad_id: int
    facts: dict[str, Any]
    """What another program needs to tokenise alike."""

    def running(self, documents: Sequence[str]) -> np.ndarray:
        """The documents as one stream of tokens, for next-token training."""

    def separately(self, texts: Sequence[str]) -> list[Sequence[int]]:
        """Each text's tokens, for a model that takes one text at a time."""

    def cut(self, tokens: Sequence[int], context: int) -> Sequence[int]:
        """A text's tokens, if there are more than `context`."""


def build(settings: DataSettings, train: Sequence[str], test: Sequence[str], pads: bool) -> Tokenizer:
    """With `pads`, which labelled texts need, the padding of short texts has an id of its own."""
    earlier = settings.earlier.get("tokenizer")
    if earlier:
        require(
            settings.tokenizer in (None, earlier),
            f"the trained model's tokenizer is {earlier}, so {settings.tokenizer} would not suit it",
        )
        return restore(settings.earlier)
    spec = settings.tokenizer or ("words" if pads else "characters")
    if spec.startswith(HUB):
        return Pretrained(spec)
    require(not settings.earlier, "this is text, and the trained model's data was not; give its --tokenizer")
    return Words.of(train) if spec == "words" else Characters.of([*train, *test], pads)


def restore(facts: Mapping[str, Any]) -> Tokenizer:
    """The tokenizer that gave these `facts`."""
    spec = facts["tokenizer"]
    if spec.startswith(HUB):
        return Pretrained(spec)
    return Words(facts["tokens"]) if spec == "words" else Characters(facts["tokens"])


class _Counted:
    """A tokenizer whose vocabulary comes from the data. A line break ends each document."""

    pad_id = 0

    def __init__(self, name: str, tokens: list[str]) -> None:
        self.vocabulary = len(tokens)
        self.facts = {"tokenizer": name, "tokens": tokens}

    def encode(self, text: str) -> np.ndarray:
        raise NotImplementedError

    def running(self, documents: Sequence[str]) -> np.ndarray:
        return np.concatenate([self.encode(piece) for piece in _pieces("\n".join(documents))])

    def separately(self, texts: Sequence[str]) -> list[Any]:
        return [self.encode(text) for text in texts]

    def cut(self, tokens: Sequence[int], context: int) -> Sequence[int]:
        return tokens[:context]


class Characters(_Counted):
    """Every character of the data, in sorted order."""

    def __init__(self, tokens: list[str]) -> None:
        self._first = 1 if tokens[0] == _PAD else 0
        self._codes = np.array([ord(character) for character in tokens[self._first :]], np.uint32)
        super().__init__("characters", tokens)

    @classmethod
    def of(cls, texts: Sequence[str], pads: bool) -> Self:
        characters = sorted({"\n"}.union(*texts))
        return cls([_PAD, *characters] if pads else characters)

    def encode(self, text: str) -> np.ndarray:
        codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
        places = np.searchsorted(self._codes, codes)
        is_new = self._codes.take(places, mode="clip") != codes
        if is_new.any():
            raise BadInput(f"the model has no token for the character {text[is_new.argmax()]!r}; replace it")
        return (self._first + places).astype(id_type(self.vocabulary))


class Words(_Counted):
    """The training set's most common words and marks, in lower case."""

    _UNKNOWN = 1

    def __init__(self, tokens: list[str]) -> None:
        self._ids = {token: place for place, token in enumerate(tokens)}
        super().__init__("words", tokens)

    @classmethod
    def of(cls, texts: Sequence[str]) -> Self:
        counts: Counter[str] = Counter()
        for text in texts:
            for piece in _pieces(text):
                counts.update(_words(piece))
        return cls([_PAD, "<unknown>", *(word for word, _ in counts.most_common(MOST_WORDS))])

    def encode(self, text: str) -> np.ndarray:
        ids = [self._ids.get(word, self._UNKNOWN) for word in _words(text)]
        return np.array(ids, id_type(self.vocabulary))


class Pretrained:
    """A tokenizer from the Hugging Face hub or a folder. Code that comes with it is never run."""

    def __init__(self, spec: str) -> None:
        require_extra("transformers", f"the tokenizer {spec}")
        from transformers import AutoTokenizer

        try:
            self._inner = AutoTokenizer.from_pretrained(spec.removeprefix(HUB), trust_remote_code=False)
        except Exception as error:  # the hub, its client and each file format have errors of their own
            reason = str(error).strip().partition("\n")[0]
            raise BadInput(f"cannot load the tokenizer {spec}: {reason}") from error
        inner = self._inner
        if len(inner) <= len(inner.all_special_ids):
            raise BadInput(f"{spec} has no tokenizer files; save them there, or choose a --tokenizer")
        self.vocabulary = len(inner)
        self.pad_id = _first_given(inner.pad_token_id, inner.eos_token_id, 0)
        self.facts = {"tokenizer": spec}
        self._end = _first_given(inner.eos_token_id, inner.sep_token_id, self.pad_id)
        plain = inner("a", add_special_tokens=False)["input_ids"]
        marked = inner("a")["input_ids"]
        self._closing = marked[marked.index(plain[0]) + len(plain) :] if plain else []

    def running(self, documents: Sequence[str]) -> np.ndarray:
        dtype = id_type(self.vocabulary)
        parts: list[np.ndarray] = []
        for document in documents:
            for piece in _pieces(document):
                ids = self._inner(piece, add_special_tokens=False, verbose=False)["input_ids"]
                parts.append(np.array(ids, dtype))
            parts.append(np.array([self._end], dtype))
        return np.concatenate(parts[:-1])

    def separately(self, texts: Sequence[str]) -> list[Any]:
        return self._inner(list(texts), verbose=False)["input_ids"]

    def cut(self, tokens: Sequence[int], context: int) -> Sequence[int]:
        """The marks that close a text, such as BERT's [SEP], stay."""
        return [*tokens[: max(0, context - len(self._closing))], *self._closing][:context]


def id_type(vocabulary: int) -> type:
    return np.int16 if vocabulary <= 2**15 else np.int32


def _words(text: str) -> list[str]:
    # Some systems write an accent as a character of its own, which would split its word.
    return _WORD.findall(unicodedata.normalize("NFC", text).lower())


def _pieces(text: str) -> list[str]:
    """The text, cut before a space or a line break that follows a word."""
    pieces = []
    start = 0
    while start + _PIECE < len(text):
        gap = re.search(r"(?<=\w)\s", text[start + _PIECE : start + 2 * _PIECE])
        end = start + _PIECE + (gap.start() if gap else 0)
        pieces.append(text[start:end])
        start = end
    return [*pieces, text[start:]]


def _first_given(*ids: int | None) -> int:
    return next(each for each in ids if each is not None)
