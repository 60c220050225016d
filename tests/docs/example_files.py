"""Small made-up files under the names that the manual's examples use."""

import numpy as np
import pandas as pd
from PIL import Image

from fedsim.data.readers.arrays import Arrays, Samples

ROWS = 400
WORDS = ["a", "film", "good", "bad", "plot", "fine", "dull", "the", "was", "not"]
SHAPES = {"cifar10": (3, 32, 32), "fashion-mnist": (1, 28, 28)}


def write_all(folder):
    rng = np.random.default_rng(0)
    _write_tables(folder, rng)
    _write_images(folder, rng)
    (folder / "input.txt").write_text(" ".join(rng.choice(WORDS, 2000)))
    _write_pretrained(folder)


def public_set(name, *folders):
    """Noise in the shape of a set that would be downloaded."""
    rng = np.random.default_rng(0)

    def split(count):
        return Samples(rng.integers(256, size=(count, *SHAPES[name]), dtype=np.uint8), np.arange(count) % 10)

    return Arrays(split(1000), split(100), [str(label) for label in range(10)])


def _write_tables(folder, rng):
    patients = {
        "hospital": rng.choice(["north", "south", "east"], ROWS),
        "age": rng.integers(20, 90, ROWS),
        "smoker": rng.choice(["yes", "no"], ROWS),
        "sick": rng.integers(2, size=ROWS),
    }
    pd.DataFrame(patients).to_csv(folder / "patients.csv", index=False)
    pd.DataFrame(patients).tail(50).to_csv(folder / "new_patients.csv", index=False)
    area = rng.uniform(30, 200, ROWS)
    houses = {"area": area, "price": 3000 * area + rng.normal(0, 20_000, ROWS)}
    pd.DataFrame(houses).to_csv(folder / "houses.csv", index=False)
    reviews = {
        "text": [" ".join(words) for words in rng.choice(WORDS, (ROWS, 6))],
        "sentiment": rng.choice(["negative", "positive"], ROWS),
    }
    pd.DataFrame(reviews).to_csv(folder / "reviews.csv", index=False)


def _write_images(folder, rng):
    def save(path, pixels):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(path)

    for number in range(20):
        for place in ("train/cat", "train/dog", "test/cat", "test/dog"):
            save(folder / f"pets/{place}/{number}.jpg", rng.integers(256, size=(40, 48, 3)))
        save(folder / f"roads/images/{number:04}.jpg", rng.integers(256, size=(16, 16, 3)))
        save(folder / f"roads/masks/{number:04}.png", rng.integers(2, size=(16, 16)))


def _write_pretrained(folder):
    """Tiny untrained models. A folder with a hub model's name is taken in its place."""
    import transformers

    size = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    bert = folder / "distilbert/distilbert-base-uncased"
    config = transformers.DistilBertConfig(**size, hidden_dim=32, vocab_size=len(tokens))
    transformers.AutoModel.from_config(config).save_pretrained(bert)
    (bert / "vocab.txt").write_text("\n".join(tokens))
    transformers.BertTokenizer.from_pretrained(bert).save_pretrained(bert)

    vit = folder / "google/vit-base-patch16-224"
    config = transformers.ViTConfig(**size, intermediate_size=32, image_size=24, patch_size=8)
    transformers.AutoModel.from_config(config).save_pretrained(vit)
    transformers.ViTImageProcessor(size=24).save_pretrained(vit)
