"""Writes a text workload's made-up data and model into a folder, and prints their flags as JSON.

Speed depends on the sizes alone, so nothing need be downloaded.
"""

import json
import string
import sys
from pathlib import Path

import numpy as np

_SYMBOLS = list(string.ascii_letters + string.digits + ".,")
_WORDS = 5_000
_SENTENCES = 7_000


def _words(count: int, random: np.random.Generator) -> np.ndarray:
    """Numbers of words, a few of them common and most rare."""
    chances = 1 / np.arange(1, _WORDS + 1)
    return random.choice(_WORDS, count, p=chances / chances.sum())


def running_text(folder: Path) -> dict[str, str]:
    """About 500,000 characters of 65 kinds."""
    random = np.random.default_rng(0)
    spelt = ["".join(random.choice(_SYMBOLS, random.integers(2, 7))) for _ in range(_WORDS)]
    path = folder / "text.txt"
    path.write_text(" ".join(spelt[word] for word in _words(100_000, random)))
    return {"dataset": str(path)}


def sentences(folder: Path) -> dict[str, str]:
    """As long as SST-2's under BERT's tokenizer, which have 23 tokens on average, with a deviation of 11."""
    random = np.random.default_rng(0)
    lines = ["sentence,label"]
    for length in 3 + np.rint(66 * random.beta(2.2, 4.9, _SENTENCES)).astype(int):
        label = random.integers(2)
        words = [f"w{word}" for word in _words(length, random)]
        words[random.integers(length)] = ("bad", "good")[label]
        lines.append(f"{' '.join(words)},{label}")
    path = folder / "sentences.csv"
    path.write_text("\n".join(lines))
    return {"dataset": str(path)}


def encoder(folder: Path) -> dict[str, str]:
    """A BERT of MiniLM-L6's size, 23 million weights, drawn at random."""
    import transformers

    transformers.set_seed(0)
    size = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
    transformers.BertModel(transformers.BertConfig(**size)).save_pretrained(folder / "encoder")
    return {"model": f"hf:{folder / 'encoder'}"}


if __name__ == "__main__":
    workload = sys.argv[1]
    folder = Path(sys.argv[2])
    print(json.dumps(sentences(folder) | encoder(folder) if workload == "lora" else running_text(folder)))
