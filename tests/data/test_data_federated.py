"""The built-in sets with natural clients. Their publisher is a loopback server with files generated here."""

import hashlib
import http.server
import tarfile
import threading
from functools import partial

import numpy as np
import pytest
from data_samples import load, pictures

from fedsim.data.readers import downloads, tff
from fedsim.errors import BadInput
from fedsim.settings.run import resolve

h5py = pytest.importorskip("h5py")

IMAGES = pictures(4, 28, 28)
WRITERS = {
    "f0002": {"pixels": IMAGES[2:] / np.float32(255), "label": np.int32([10, 61])},
    "f0001": {"pixels": IMAGES[:2] / np.float32(255), "label": np.int32([0, 10])},
}
ROLES = {
    "HAMLET": {"snippets": np.array(["To be", "or not"], h5py.string_dtype())},
    "GHOST": {"snippets": np.array([], h5py.string_dtype())},
    "LEAR": {"snippets": np.array([b"Never, never"])},
}


def unpacked(folder, stem, clients):
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{stem}_{split}.h5" for split in ("train", "test")]
    for path in paths:
        with h5py.File(path, "w") as file:
            for client, arrays in clients.items():
                for key, array in arrays.items():
                    file[f"examples/{client}/{key}"] = array
    return paths


@pytest.fixture(autouse=True)
def published(tmp_path, monkeypatch):
    folder = tmp_path / "published"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("FEDSIM_DATA", str(tmp_path / "root"))
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        for name, stem, clients in (
            ("femnist", "fed_emnist", WRITERS),
            ("shakespeare", "shakespeare", ROLES),
        ):
            paths = unpacked(folder, stem, clients)
            archive = folder / f"{stem}.tar.bz2"
            with tarfile.open(archive, "w:bz2") as members:
                for path in paths:
                    members.add(path, path.name)
            url = f"http://127.0.0.1:{server.server_port}/{archive.name}"
            checksum = f"sha256:{hashlib.sha256(archive.read_bytes()).hexdigest()}"
            monkeypatch.setitem(tff.ARCHIVES, name, downloads.Archive(archive.name, [url], checksum))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield folder
        server.shutdown()


def test_femnist_is_downloaded_once_and_keeps_its_writers(tmp_path, published):
    dataset = load(tmp_path, "FEMNIST", partition="natural")
    np.testing.assert_array_equal(dataset.train.inputs()[:, 0], IMAGES, strict=True)
    assert (dataset.class_names, dataset.test.owners.tolist()) == (["0", "A", "z"], [0, 0, 1, 1])
    (published / "fed_emnist.tar.bz2").unlink()
    assert load(tmp_path, "femnist").fingerprint == dataset.fingerprint


def test_each_role_has_blocks_of_its_own(tmp_path):
    dataset = load(tmp_path, "shakespeare")
    tokens = dataset.preprocessing["tokens"]
    said = ["".join(tokens[each] for each in row if each >= 0) for row in dataset.train.labels]
    assert (said, dataset.train.owners.tolist()) == (["o be\nor not", "ever, never"], [0, 1])
    assert dataset.input_shape == (80,)
    assert load(tmp_path, "shakespeare", context=4).train.owners.tolist() == [0, 0, 0, 1, 1, 1]


def test_a_download_with_another_checksum_is_not_kept(tmp_path, published):
    (published / "shakespeare.tar.bz2").write_bytes(b"Please log in")
    with pytest.raises(BadInput, match="incomplete or damaged"):
        load(tmp_path, "shakespeare")
    assert not list((tmp_path / "root").iterdir())


def test_unpacked_files_are_used_and_checked(tmp_path):
    paths = unpacked(tmp_path / "root", "fed_emnist", {"f0001": WRITERS["f0001"]})
    assert len(load(tmp_path, "femnist").train) == 2
    paths[0].write_bytes(paths[0].read_bytes()[:999])
    with pytest.raises(BadInput, match=r"fed_emnist_train\.h5 is damaged"):
        load(tmp_path, "femnist")


def test_the_natural_partition_is_the_default():
    settings = resolve({"dataset": "FEMNIST"})
    assert (settings.data.partition, settings.rounds.clients) == ("natural", None)
    assert resolve({"dataset": "femnist", "partition": "iid"}).rounds.clients == 4
