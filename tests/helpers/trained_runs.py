"""Short runs on images, a table and text, for the tests of what is done with a run's model."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fedsim

BRIEF = {"algo": "fedavg", "clients": 2, "rounds": 2, "local_epochs": 1, "batch_size": 8, "eval_every": 2}
HERE = {"workers": 1, "device": "cpu", "precision": "fp32", "engine": "plain", "quiet": True}
ANIMALS = ("ant", "bee", "cat")


def train(out, **settings):
    return fedsim.run(**BRIEF | HERE | settings, out=out)


def last(run, column):
    return pytest.approx(run.metrics[column].iloc[-1], rel=1e-4)


def pictures(count, seed, brightness=0):
    """Each class is brighter in one channel. Returns [sample, height, width, channel] and classes."""
    labels = np.arange(count) % 3
    noise = np.random.default_rng(seed).integers(100, 140, (count, 6, 8, 3))
    return (noise + 6 * np.eye(3)[labels][:, None, None] + brightness).astype(np.uint8), labels


def write_pictures(folder, pixels, labels, names=ANIMALS):
    paths = [folder / names[label] / f"{row}.png" for row, label in enumerate(labels)]
    for path, picture in zip(paths, pixels, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(path)
    return paths


def houses(count, seed):
    random = np.random.default_rng(seed)
    area = random.normal(120, 30, count).round(1)
    town = random.choice(["Leeds", "York", "Hull"], count)
    age = np.where(random.random(count) < 0.2, np.nan, random.integers(0, 80, count))
    price = 2000 * area + 50_000 * (town == "York") + random.normal(0, 5000, count)
    return pd.DataFrame({"Floor area": area, "town": town, "age": age, "price": price})


def reviews(count, seed):
    random = np.random.default_rng(seed)
    moods = random.choice(["bad", "good"], count, p=[0.25, 0.75])
    filler = [" ".join(random.choice(["a", "film", "so", "very"], random.integers(1, 6))) for _ in moods]
    return pd.DataFrame({"review": [f"{a} {b}!" for a, b in zip(filler, moods, strict=True)], "mood": moods})


def write_tables(folder, train, test):
    train.to_csv(folder / "train.csv", index=False)
    test.to_csv(folder / "test.csv", index=False)
    return {"dataset": folder / "train.csv", "test_file": folder / "test.csv"}
