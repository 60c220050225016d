"""Text files, and files of token ids, for next-token training."""

from pathlib import Path

import numpy as np

from fedsim.data.readers import blocks, files
from fedsim.data.readers.arrays import Arrays, Samples, naming, note
from fedsim.data.readers.texts import tidy_texts
from fedsim.data.settings import CUSTOM, DataSettings
from fedsim.errors import require

SUFFIXES = (".txt", ".text", ".md", ".raw", ".tokens")
TRAIN_SHARE = 0.9
MOST_CHARACTERS = 500_000_000
_ADVICE = "tokenise it yourself, and give a folder with train.bin and val.bin"


def read(path: Path, settings: DataSettings) -> Arrays:
    """One text, whose last tenth is the test set unless --test-file names one."""
    tests = [Path(settings.test_file)] if settings.test_file else []
    return _arrays(path, [path], tests, settings)


def read_folder(folder: Path, paths: list[Path], settings: DataSettings) -> Arrays:
    """Files such as train.txt and test.txt, or else one file for each client."""
    train, test = files.by_split(paths)
    unused = [path.name for path in paths if path not in train + test]
    if train and unused:
        note(f"Note: not read from {folder}: {', '.join(unused)}.")
    require(train or not test, f"{folder} has {[path.name for path in test]}, but no file named train")
    return _arrays(folder, train or paths, test, settings)


def read_ids(folder: Path, paths: list[Path], settings: DataSettings) -> Arrays:
    """train.bin and val.bin as nanoGPT writes them: token ids of 16 bits, with no header."""
    _check_task(folder, settings)
    train, test = files.by_split(paths)
    require(len(train) == len(test) == 1, f"{folder} must hold one train.bin, and one val.bin or test.bin")
    for path in (*train, *test):
        size = path.stat().st_size
        require(size >= 4 and size % 2 == 0, f"{path} has {size:,} bytes, so it is no series of 16-bit ids")
    return blocks.from_ids(np.memmap(train[0], "<u2", "r"), np.memmap(test[0], "<u2", "r"), settings.context)


def _arrays(source: Path, paths: list[Path], tests: list[Path], settings: DataSettings) -> Arrays:
    _check_task(source, settings)
    texts = _texts(source, paths + tests)
    train = texts[: len(paths)]
    test = texts[len(paths) :]
    owners = np.arange(len(paths)) if len(paths) > 1 else None
    if not tests and settings.scores_all:
        test = train
    elif not tests:
        test = [text[int(TRAIN_SHARE * len(text)) :] for text in train]
        train = [text[: int(TRAIN_SHARE * len(text))] for text in train]
    with naming(source):
        return tidy_texts(
            Samples(np.array(train, object), None, owners),
            Samples(np.array(test, object), None, None if tests else owners),
            settings,
        )


def _texts(source: Path, paths: list[Path]) -> list[str]:
    texts = []
    total = 0
    for path in paths:
        texts.append(files.read_text(path, MOST_CHARACTERS, _ADVICE))
        require(texts[-1] and not texts[-1].isspace(), f"{path} is empty")
        total += len(texts[-1])
        require(total <= MOST_CHARACTERS, f"{source} has more than {MOST_CHARACTERS:,} characters; {_ADVICE}")
    return texts


def _check_task(source: Path, settings: DataSettings) -> None:
    require(
        settings.targets in (None, "language", CUSTOM),
        f"{source} is text without labels, so it cannot be used for {settings.targets}. "
        "If it is a table, give --label",
    )
