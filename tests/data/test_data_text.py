"""Text files, labelled text, token ids and LEAF's JSON."""

import gzip
import json

import numpy as np
import pytest
from data_samples import load, pictures

from fedsim.data.readers import corpus, tokenizers
from fedsim.data.settings import DataSettings
from fedsim.errors import BadInput

TEXT = "".join(f"Line {number}: to be, or not to bé?\n" for number in range(40))
REVIEWS = ["A good film.", "bad, BAD film", "good", ""] * 5
STARS = [1, 0, 1, 0] * 5


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def spell(dataset, ids):
    return "".join(dataset.preprocessing["tokens"][each] for each in np.ravel(ids) if each != -100)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] a good bad film . , to be or not line"
    folder = tmp_path_factory.mktemp("bert")
    write(folder / "vocab.txt", "\n".join(words.split()))
    transformers.BertTokenizer.from_pretrained(folder).save_pretrained(folder)
    return f"hf:{folder}"


def test_every_character_but_the_first_is_a_target_once(tmp_path):
    dataset = load(tmp_path, write(tmp_path / "input.txt", TEXT), context=16)
    assert (dataset.task, dataset.input_shape, dataset.vocabulary) == ("language", (16,), len(set(TEXT)))
    assert dataset.preprocessing["tokens"] == sorted(set(TEXT))
    cut = int(0.9 * len(TEXT))
    for split, text in ((dataset.train, TEXT[:cut]), (dataset.test, TEXT[cut:])):
        x, y = split.fields().values()
        assert spell(dataset, y) == text[1:]
        assert spell(dataset, x[y != -100]) == text[:-1]
    assert (np.diff(dataset.train.groups) >= 0).all()
    assert len(set(dataset.train.groups)) == 10


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.TXT", TEXT.encode("utf-8-sig")),
        ("a.txt", TEXT.replace("\n", "\r\n")),
        ("a.txt.gz", gzip.compress(TEXT.encode(), mtime=0)),
    ],
    ids=["mark", "windows", "zipped"],
)
def test_text_as_people_save_it(tmp_path, name, content):
    clean = load(tmp_path, write(tmp_path / "clean.txt", TEXT))
    assert load(tmp_path, write(tmp_path / name, content)).fingerprint == clean.fingerprint


@pytest.mark.parametrize(
    ("name", "content", "flags", "cause"),
    [
        ("a.txt", "", {}, "is empty"),
        ("a.txt", "ab", {}, "at least two tokens"),
        ("a.txt", TEXT.encode("utf-16"), {}, "not UTF-8"),
        ("a.txt", TEXT.encode("latin-1"), {}, "not UTF-8"),
        ("a.txt.xz", TEXT, {}, "not supported"),
        ("a.txt.gz", gzip.compress(TEXT.encode() * 9, mtime=0), {}, "more than 5,000 characters"),
        ("a.txt", TEXT, {"task": "regression"}, "without labels"),
    ],
    ids=range(7),
)
def test_bad_text_is_refused(tmp_path, monkeypatch, name, content, flags, cause):
    monkeypatch.setattr(corpus, "MOST_CHARACTERS", 5000)
    with pytest.raises(BadInput, match=f"a.txt.*{cause}"):
        load(tmp_path, write(tmp_path / name, content), **flags)


def test_class_folders_of_text_are_told_the_way(tmp_path):
    for name in ("pos", "neg"):
        write(tmp_path / "reviews" / "train" / name / "1.txt", TEXT)
    with pytest.raises(BadInput, match=r"folders of text files.*--text-column"):
        load(tmp_path, tmp_path / "reviews")


def test_each_file_of_a_folder_is_a_client(tmp_path):
    for name in ("a" * 100, "b" * 200, "README"):
        write(tmp_path / "texts" / f"{name[:6]}.txt", name)
    dataset = load(tmp_path, tmp_path / "texts", context=8)
    for split, lengths in ((dataset.train, (89, 179)), (dataset.test, (9, 19))):
        texts = [spell(dataset, split.labels[split.owners == client]) for client in (0, 1)]
        assert texts == ["a" * lengths[0], "b" * lengths[1]]


def test_files_named_as_splits_are_not_clients(tmp_path):
    for name in ("train", "valid", "test"):
        write(tmp_path / "wiki" / f"wiki.{name}.txt", name * 9)
    dataset = load(tmp_path, tmp_path / "wiki")
    assert spell(dataset, dataset.test.labels) == ("test" * 9)[1:]
    assert dataset.train.owners is None
    named = load(tmp_path, tmp_path / "wiki/wiki.train.txt", test_file=str(tmp_path / "wiki/wiki.test.txt"))
    assert named.fingerprint == dataset.fingerprint


def test_streams_of_ids(tmp_path):
    ids = np.arange(40_000, 40_100, dtype=np.uint16)
    write(tmp_path / "ids/train.bin", ids[:80].tobytes())
    write(tmp_path / "ids/val.bin", ids[80:].tobytes())
    dataset = load(tmp_path, tmp_path / "ids", context=10)
    assert dataset.vocabulary == 40_100
    assert dataset.train.labels.ravel().tolist() == [*ids[1:80], -100]
    same = load(tmp_path, {"x_train": ids[:80], "x_test": ids[80:]}, task="language", context=10)
    assert same.fingerprint == dataset.fingerprint


def test_labelled_text_knows_only_the_training_words(tmp_path):
    dataset = load(tmp_path, lambda: ((REVIEWS, STARS), (["Good plot", "bad"], [1, 0])))
    fields = dataset.test.fields()
    assert (dataset.task, dataset.outputs, dataset.input_shape) == ("classification", 2, (4,))
    assert spell(dataset, fields["x"][0]) == "good<unknown><pad><pad>"
    assert fields["attention_mask"].tolist() == [[1, 1, 0, 0], [1, 0, 0, 0]]
    assert dataset.train.fields()["attention_mask"].any(axis=1).all()


def test_a_models_tokenizer_gives_what_transformers_does(tmp_path, bert):
    from transformers import AutoTokenizer

    assert DataSettings().for_model(bert).tokenizer == bert
    assert DataSettings(tokenizer="words").for_model(bert).tokenizer == "words"
    samples = list(zip(REVIEWS, STARS, strict=True))
    fields = load(tmp_path, lambda: (samples, samples), tokenizer=bert, context=5).train.fields()
    expected = AutoTokenizer.from_pretrained(bert[3:])(REVIEWS, max_length=5, truncation=True, padding=True)
    assert fields["x"].tolist() == expected["input_ids"]
    assert fields["attention_mask"].tolist() == expected["attention_mask"]


@pytest.mark.parametrize("tokenizer", ["characters", "words", "bert"])
def test_long_text_is_cut_between_words(tmp_path, monkeypatch, request, tokenizer):
    tokenizer = request.getfixturevalue("bert") if tokenizer == "bert" else tokenizer
    path = write(tmp_path / "input.txt", TEXT)
    whole = load(tmp_path, path, tokenizer=tokenizer)
    monkeypatch.setattr(tokenizers, "_PIECE", 50)
    assert load(tmp_path, path, tokenizer=tokenizer).fingerprint == whole.fingerprint


def test_a_tokenizers_own_code_is_not_run(tmp_path, bert):
    write(tmp_path / "own/code.py", f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["code.Own", None]}}
    write(tmp_path / "own/tokenizer_config.json", json.dumps(config))
    with pytest.raises(BadInput, match="cannot load the tokenizer"):
        load(tmp_path, write(tmp_path / "a.txt", TEXT), tokenizer=f"hf:{tmp_path / 'own'}")
    assert not (tmp_path / "ran").exists()


def leaf(**users):
    return json.dumps(
        {"users": list(users), "user_data": {name: {"x": x, "y": y} for name, (x, y) in users.items()}}
    )


def test_leafs_images(tmp_path):
    images = pictures(6, 784)
    x = (images / 255).tolist()
    write(tmp_path / "femnist/data/train/all_data_0.json", leaf(zoe=(x[:2], [0, 61])))
    write(tmp_path / "femnist/data/train/all_data_1.json", leaf(ann=(x[2:4], [61, 0]), nobody=([], [])))
    write(tmp_path / "femnist/data/test/all_data_0.json", leaf(ann=(x[4:5], [0]), zoe=(x[5:], [61])))
    dataset = load(tmp_path, tmp_path / "femnist")
    np.testing.assert_array_equal(dataset.train.inputs(), images[:4].reshape(4, 1, 28, 28), strict=True)
    assert (dataset.train.owners.tolist(), dataset.test.owners.tolist()) == ([1, 1, 0, 0], [0, 1])
    assert dataset.label_values == (0, 61)


def test_leafs_windows_have_one_target_each(tmp_path):
    windows = ([TEXT[start : start + 8] for start in range(30)], list(TEXT[8:38]))
    write(tmp_path / "test.json", leaf(hamlet=(["not to b"], ["é"])))
    dataset = load(tmp_path, write(tmp_path / "train.json", leaf(hamlet=windows)))
    assert (dataset.task, spell(dataset, dataset.train.inputs()[3])) == ("language", TEXT[3:11])
    assert spell(dataset, dataset.train.labels) == spell(dataset, dataset.train.labels[:, -1]) == TEXT[8:38]
    assert spell(dataset, dataset.test.labels) == "é"


def test_leafs_tweets_without_a_test_file(tmp_path):
    tweets = [["1", "Mon", "NO_QUERY", "ann", text] for text in REVIEWS]
    dataset = load(tmp_path, write(tmp_path / "all.json", leaf(ann=(tweets, STARS), bob=(tweets, STARS))))
    assert "mon" not in dataset.preprocessing["tokens"]
    assert np.bincount(dataset.test.owners).tolist() == [4, 4]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not one JSON object"),
        ("[" * 100_000, "not one JSON object"),
        ('[{"x": 1}]', "no user_data"),
        ('{"users": ["a"], "user_data": {}}', "not in user_data"),
        ('{"user_data": {"a": []}}', "user a: x or y is missing"),
        (leaf(a=([[1], [2]], [0])), "user a: x has 2 samples but y has 1"),
        (leaf(a=([[1], [2, 3]], [0, 1])), "differ in length"),
        (leaf(a=([[1], [None]], [0, 1])), "missing"),
        (leaf(a=([[1]], [0]), b=([[1, 2]], [1])), "samples of b are not of the same"),
        (leaf(a=(["0001.jpg"] * 6, [0, 1] * 3)), "names image files"),
        (leaf(), "no samples"),
    ],
    ids=range(11),
)
def test_bad_json_is_refused(tmp_path, content, cause):
    with pytest.raises(BadInput, match=f"all.json.*{cause}"):
        load(tmp_path, write(tmp_path / "all.json", content))
