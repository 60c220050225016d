"""The public data sets and their cache. Every source is a loopback server with files generated here."""

import gzip
import hashlib
import http.server
import io
import os
import pickle
import shutil
import socket
import struct
import subprocess
import sys
import tarfile
import threading
import zipfile

import numpy as np
import pytest
from data_samples import load, pictures
from torchvision import datasets

from fedsim.data import cache, store
from fedsim.data.readers import downloads, synthetic
from fedsim.errors import BadInput

COLOUR, GREY = pictures(100, 3, 32, 32), pictures(47, 28, 28)
WAY_OUT = "(?s)--data-dir.*--dataset synthetic"


def md5(content):
    return hashlib.md5(content).hexdigest()


def idx(array):
    return (
        struct.pack(f">{1 + array.ndim}i", 0x800 + array.ndim, *array.shape)
        + array.astype(np.uint8).tobytes()
    )


def mnist_files(images, classes, train="train", test="t10k"):
    """The test set is the training set backwards."""
    arrays = {"images-idx3": images, "labels-idx1": np.arange(len(images)) % classes}
    return {
        f"{part}-{kind}-ubyte.gz": gzip.compress(idx(array[::step]), mtime=0)
        for part, step in ((train, 1), (test, -1))
        for kind, array in arrays.items()
    }


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        if self.server.fault == "silent":
            self.server.released.wait()
            return
        self.send_response(405 if self.server.fault == "no HEAD" else 200)
        self.end_headers()

    def do_GET(self):
        content, fault = self.server.files.get(self.path), self.server.fault
        self.server.served.append(self.path)
        if content is None:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(
            {"cut": content[:999], "stall": content[:999], "portal": bytes(len(content))}.get(fault, content)
        )
        if fault == "stall":
            self.server.released.wait()

    def log_message(self, *args):
        pass


class Publisher(http.server.ThreadingHTTPServer):
    def __init__(self, patch):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.served, self.fault, self.released = {}, [], None, threading.Event()
        self.url, self.patch = f"http://127.0.0.1:{self.server_port}", patch
        self.add_cifar(datasets.CIFAR10, 10, "labels")
        self.add_cifar(datasets.CIFAR100, 100, "fine_labels")
        self.add_mnist(datasets.MNIST, GREY)
        self.add_mnist(datasets.FashionMNIST, 255 - GREY)
        self.add_emnist()

    def handle_error(self, *args):
        """torchvision drops its first connection on purpose."""

    def publish(self, source, **attributes):
        for name, value in attributes.items():
            self.patch.setattr(source, name, value)

    def add_cifar(self, source, classes, key):
        batch = pickle.dumps({"data": COLOUR.reshape(100, -1), key: [row % classes for row in range(100)]})
        meta = pickle.dumps({source.meta["key"]: [f"kind {label}" for label in range(classes)]})
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz", compresslevel=0) as archive:
            for name, content in {"train": batch, "test": batch, source.meta["filename"]: meta}.items():
                member = tarfile.TarInfo(f"{source.base_folder}/{name}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
        self.files[f"/{source.filename}"] = buffer.getvalue()
        self.publish(source, url=f"{self.url}/{source.filename}", tgz_md5=md5(buffer.getvalue()))
        self.publish(source, train_list=[["train", md5(batch)]], test_list=[["test", md5(batch)]])
        self.publish(source, meta=source.meta | {"md5": md5(meta)})

    def add_mnist(self, source, images):
        files = mnist_files(images, 10)
        self.files |= {f"/{source.__name__}/{name}": content for name, content in files.items()}
        mirrors = [f"{self.url}/gone/", f"{self.url}/{source.__name__}/"]
        self.publish(
            source, mirrors=mirrors, resources=[(name, md5(content)) for name, content in files.items()]
        )

    def add_emnist(self):
        files = mnist_files(GREY.swapaxes(1, 2), 47, "emnist-balanced-train", "emnist-balanced-test")
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, content in files.items():
                archive.writestr(f"gzip/{name}", content)
        self.files["/gzip.zip"] = buffer.getvalue()
        self.publish(datasets.EMNIST, url=f"{self.url}/gzip.zip", md5=md5(buffer.getvalue()))


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("FEDSIM_DATA", str(tmp_path / "root"))
    with Publisher(monkeypatch) as publisher:
        threading.Thread(target=publisher.serve_forever, args=(0.01,)).start()
        yield publisher
        publisher.released.set()
        publisher.shutdown()


@pytest.fixture
def root(tmp_path):
    """A torchvision root with CIFAR-10 and MNIST, as torchvision itself leaves it but without archives."""
    for source in (datasets.CIFAR10, datasets.MNIST):
        source(tmp_path / "root", download=True)
    for archive in (tmp_path / "root").rglob("*.gz"):
        archive.unlink()
    return tmp_path / "root"


@pytest.mark.parametrize(
    ("name", "images", "classes", "last"),
    [
        ("cifar10", COLOUR, 10, "kind 9"),
        ("cifar100", COLOUR, 100, "kind 99"),
        ("mnist", GREY[:, None], 10, "9"),
        ("fashion-mnist", 255 - GREY[:, None], 10, "Ankle boot"),
        ("emnist", GREY[:, None], 47, "t"),
    ],
)
def test_a_set_is_downloaded_once_with_a_progress_bar(tmp_path, server, capsys, name, images, classes, last):
    dataset = load(tmp_path, name)
    assert "100%" in capsys.readouterr().err
    assert np.array_equal(dataset.train.inputs(), images)
    assert np.array_equal(dataset.test.inputs(), images if "cifar" in name else images[::-1])
    assert np.array_equal(dataset.train.labels, np.arange(len(images)) % classes)
    assert (dataset.class_names[-1], dataset.augment) == (last, "cifar" in name)
    server.served.clear()
    assert load(tmp_path, name).fingerprint == dataset.fingerprint
    assert (server.served, capsys.readouterr().err) == ([], "")


@pytest.mark.parametrize(
    ("name", "inside"),
    [
        ("cifar10", ""),
        ("cifar10", "cifar-10-batches-py"),
        ("mnist", ""),
        ("mnist", "MNIST"),
        ("mnist", "MNIST/raw"),
    ],
)
def test_a_torchvision_folder_is_reused_even_if_given_too_deep(tmp_path, server, root, name, inside):
    server.served.clear()
    dataset = load(tmp_path, name, data_dir=str(root / inside))
    assert np.array_equal(dataset.train.inputs(), COLOUR if name == "cifar10" else GREY[:, None])
    assert not server.served


@pytest.mark.parametrize("zipped", [True, False])
def test_repacked_files_count_only_for_the_set_that_their_folder_names(tmp_path, server, zipped):
    (folder := tmp_path / "fashion-mnist").mkdir()
    for name, content in mnist_files(255 - GREY, 10).items():
        plain = gzip.decompress(content)
        (folder / (name if zipped else name[:-3])).write_bytes(gzip.compress(plain, 1) if zipped else plain)
    assert np.array_equal(
        load(tmp_path, "fashion-mnist", data_dir=str(folder)).train.inputs()[:, 0], 255 - GREY
    )
    assert not server.served
    assert np.array_equal(load(tmp_path, "mnist", data_dir=str(folder)).train.inputs()[:, 0], GREY)


def test_the_cache_follows_files_that_have_no_published_checksum(tmp_path, root):
    assert np.array_equal(load(tmp_path, "mnist").train.inputs()[:, 0], GREY)
    (root / "MNIST/raw/train-images-idx3-ubyte").write_bytes(idx(GREY // 2))
    assert np.array_equal(load(tmp_path, "mnist").train.inputs()[:, 0], GREY // 2)
    shutil.rmtree(root / "MNIST")
    assert np.array_equal(load(tmp_path, "mnist").train.inputs()[:, 0], GREY)


@pytest.mark.parametrize("fault", ["cut", "stall", "portal", "silent"])
def test_a_failed_download_is_named_leaves_nothing_and_heals(tmp_path, server, monkeypatch, fault):
    with monkeypatch.context() as patch:
        if limit := {"stall": "STALL_SECONDS", "silent": "ANSWER_SECONDS"}.get(fault):
            patch.setattr(downloads, limit, 0.3)
        server.fault = fault
        with pytest.raises(BadInput, match=WAY_OUT):
            load(tmp_path, "cifar10")
    assert not list((tmp_path / "root").glob("cifar*"))
    assert socket.getdefaulttimeout() is None
    server.fault = None
    assert np.array_equal(load(tmp_path, "cifar10").train.inputs(), COLOUR)


def test_an_unreachable_source_names_the_ways_out(tmp_path, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setattr(datasets.CIFAR10, "url", f"http://127.0.0.1:{deaf.getsockname()[1]}/cifar.tar.gz")
        with pytest.raises(BadInput, match=WAY_OUT) as refusal:
            load(tmp_path, "cifar10")
    assert "refused" in str(refusal.value)


def test_a_server_that_refuses_head_still_serves(tmp_path, server):
    server.fault = "no HEAD"
    assert np.array_equal(load(tmp_path, "cifar10").train.inputs(), COLOUR)


@pytest.mark.parametrize(
    "left", ["cifar-10-python.tar.gz.part", "cifar-10-python.tar.gz", "cifar-10-batches-py/train"]
)
def test_what_a_killed_download_left_does_no_harm(tmp_path, left):
    (path := tmp_path / "root" / left).parent.mkdir(parents=True)
    path.write_bytes(b"half")
    assert np.array_equal(load(tmp_path, "cifar10").train.inputs(), COLOUR)


@pytest.mark.parametrize("name", ["train-inputs.npy", "test-labels.npy", store.MANIFEST])
@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-40] + b"7" + old[-39:], None])
def test_a_damaged_cache_heals_without_a_download(tmp_path, server, name, damage):
    file = load(tmp_path, "cifar10").train.folder / name
    whole = file.read_bytes()
    file.write_bytes(damage(whole)) if damage else file.unlink()
    server.served.clear()
    load(tmp_path, "cifar10")
    assert (file.read_bytes() == whole, server.served) == (True, [])


def test_a_data_folder_that_takes_no_cache_is_still_read(tmp_path, root, capsys):
    # Permissions do not bind root, so a file in the cache's place is what refuses the write.
    (root / cache.FOLDER).touch()
    assert load(tmp_path, "cifar10").train.folder.is_relative_to(tmp_path / "home")
    assert "cannot cache cifar10" in capsys.readouterr().err
    assert np.array_equal(load(tmp_path, "cifar10").train.inputs(), COLOUR)
    assert not capsys.readouterr().err


def test_a_data_folder_that_cannot_be_made_names_the_ways_out(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BadInput, match=WAY_OUT):
        load(tmp_path, "cifar10", data_dir=str(tmp_path / "file/data"))
    with pytest.raises(BadInput, match="is a file"):
        load(tmp_path, "cifar10", data_dir=str(tmp_path / "file"))


needs_full_device = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


@needs_full_device
def test_a_full_disk_under_the_download(tmp_path):
    (tmp_path / "root").mkdir()
    (tmp_path / "root/cifar-10-python.tar.gz.part").symlink_to("/dev/full")
    with pytest.raises(BadInput, match="the disk is full"):
        load(tmp_path, "cifar10")


@needs_full_device
def test_a_full_disk_under_the_cache_gets_its_space_back(tmp_path, root, capsys):
    (place := root / cache.FOLDER / f"cifar10-v{cache.VERSION}").mkdir(parents=True)
    (place / "test-inputs.npy.part").symlink_to("/dev/full")
    assert np.array_equal(load(tmp_path, "cifar10").test.inputs(), COLOUR)
    assert "No space left" in capsys.readouterr().err
    assert {file.name for file in place.iterdir()} <= {"lock"}


_RACER = """
import sys, time
from pathlib import Path
import numpy as np
from fedsim.data.readers import arrays
from fedsim.data.readers.tidy import tidy
from fedsim.data import cache

def make():
    print("made")
    time.sleep(0.5)
    samples = arrays.Samples(np.arange(1e5), np.arange(100_000) % 2)
    return tidy(samples, samples)

print("ready", flush=True)
sys.stdin.read()
print(cache.cached("set", Path("root"), Path("scratch"), make).train.inputs().sum(dtype=float))
"""


def test_many_processes_on_an_empty_cache_fill_it_once(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    racers = [subprocess.Popen([sys.executable, "-c", _RACER], cwd=tmp_path, **pipes) for _ in range(5)]
    assert [racer.stdout.readline() for racer in racers] == ["ready\n"] * 5
    for racer in racers:
        racer.stdin.close()
    words = []
    for racer in racers:
        with racer:
            words += racer.stdout.read().split()
    assert sorted(words) == ["4999950000.0"] * 5 + ["made"]


def test_synthetic_is_shaped_like_cifar_and_defeats_a_linear_model(tmp_path, server):
    dataset = load(tmp_path, "synthetic")
    assert (dataset.input_shape, dataset.augment, server.served) == ((3, 32, 32), False, [])
    assert dataset.fingerprint == "6a3351c8", "other images need a new cache.VERSION, and strand stored runs"
    assert np.bincount(dataset.train.labels).tolist() == [synthetic.TRAIN // 10] * 10
    train, test = (
        split.inputs().reshape(-1, 3, 8, 4, 8, 4).mean((3, 5)).reshape(-1, 192) - 128
        for split in (dataset.train, dataset.test)
    )
    weights = np.linalg.lstsq(train, np.eye(10)[dataset.train.labels])[0]
    assert 0.2 < np.mean((test @ weights).argmax(1) == dataset.test.labels) < 0.55
