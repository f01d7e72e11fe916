"""The named data sets. Downloads go to a loopback server that holds tiny stand-ins."""

import gzip
import hashlib
import io
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import torch
from leaves import load_dataset
from torchvision import datasets

from dfl_dist.config import Config
from dfl_dist.data.sources.built_in import is_on_disk
from dfl_dist.errors import InputError

GREY = np.random.default_rng(0).integers(0, 256, (12, 28, 28), dtype=np.uint8)
COLOUR = np.random.default_rng(1).integers(0, 256, (6, 3, 32, 32), dtype=np.uint8)
FASHION_LABELS = np.array([9, 0, 0, 3, 0, 2, 7, 2, 5, 5, 1, 4], np.uint8)


def md5(content):
    return hashlib.md5(content).hexdigest()


def idx_files(labels=FASHION_LABELS):
    arrays = {
        "train-images-idx3": GREY[:9],
        "train-labels-idx1": labels[:9],
        "t10k-images-idx3": GREY[9:],
        "t10k-labels-idx1": labels[9:],
    }
    return {
        f"{name}-ubyte.gz": gzip.compress(np.array([0x800 + a.ndim, *a.shape], ">u4").tobytes() + a.tobytes())
        for name, a in arrays.items()
    }


def cifar_archive(source, monkeypatch):
    members = {
        "train": pickle.dumps({"data": COLOUR[:4].reshape(4, -1), "labels": [2, 0, 1, 2]}),
        "test": pickle.dumps({"data": COLOUR[4:].reshape(2, -1), "labels": [1, 0]}),
        "meta": pickle.dumps({"names": ["ant", "bee", "cat"]}),
    }
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:gz") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(f"{source.base_folder}/{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    monkeypatch.setattr(source, "train_list", [["train", md5(members["train"])]])
    monkeypatch.setattr(source, "test_list", [["test", md5(members["test"])]])
    monkeypatch.setattr(source, "meta", {"filename": "meta", "key": "names", "md5": md5(members["meta"])})
    monkeypatch.setattr(source, "tgz_md5", md5(archive.getvalue()))
    return archive.getvalue()


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path[1:]
        if self.headers["Method"] != "HEAD":  # torchvision first asks only whether it is redirected
            self.server.sent.append(name)
        content = self.server.files.get(name, b"")
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if self.server.ranges else 0
        self.server.starts.append(start)
        self.send_response(404 if not content else 416 if start >= len(content) else 206 if start else 200)
        self.send_header("Content-Length", str(len(content[start:])))
        self.end_headers()
        self.wfile.write(content[start:][: self.server.most])

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def mirror(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.files, server.sent = idx_files(), []
        server.ranges, server.starts, server.most = True, [], None  # most: the bytes sent before hanging up
        url = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for source in (datasets.MNIST, datasets.FashionMNIST):
            monkeypatch.setattr(source, "mirrors", [url])
            monkeypatch.setattr(
                source, "resources", [(name, md5(data)) for name, data in server.files.items()]
            )
        for source in (datasets.CIFAR10, datasets.CIFAR100):
            monkeypatch.setattr(source, "url", url + source.filename)
        for source in (datasets.CIFAR10, datasets.CIFAR100):
            server.files[source.filename] = cifar_archive(source, monkeypatch)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def check(name, data_dir):
    dataset = load_dataset(Config(dataset=name, data_dir=data_dir))
    x, y = (COLOUR, [2, 0, 1, 2, 1, 0]) if "cifar" in name else (GREY[:, None], FASHION_LABELS.tolist())
    assert np.array_equal(torch.cat([dataset.train.x, dataset.test.x]), x) and dataset.train.x.is_contiguous()
    assert dataset.train.y.tolist() + dataset.test.y.tolist() == y
    assert dataset.classes == (["ant", "bee", "cat"] if "cifar" in name else datasets.FashionMNIST.classes)


def place(files, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)


def check_together(barrier, name, data_dir):
    torch.set_num_threads(1)  # a forked process has no thread pool
    barrier.wait()
    check(name, data_dir)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of fork, which hands on the loopback mirrors
@pytest.mark.parametrize(("name", "files"), [("fashion-mnist", 4), ("cifar10", 1)])
def test_eight_processes_download_once(tmp_path, mirror, name, files):
    context = multiprocessing.get_context("fork")
    arguments = (context.Barrier(8), name, tmp_path / "new" / "data")
    processes = [context.Process(target=check_together, args=arguments, daemon=True) for _ in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0] * 8
    assert len(mirror.sent) == len(set(mirror.sent)) == files


@pytest.mark.parametrize("folder", [".", "FashionMNIST/raw"])
@pytest.mark.parametrize("unpacked", [False, True])
def test_files_placed_by_hand_need_no_network_and_no_writing(tmp_path, mirror, folder, unpacked):
    plain = {name.removesuffix(".gz"): gzip.decompress(data) for name, data in idx_files().items()}
    packed_anew = {f"{name}.gz": gzip.compress(data, 1) for name, data in plain.items()}  # as Debian does
    place(plain if unpacked else packed_anew, tmp_path / folder)
    before = sorted(tmp_path.rglob("*"))
    check("fashion-mnist", tmp_path)
    assert not mirror.sent and sorted(tmp_path.rglob("*")) == before


def test_fashion_mnist_is_never_taken_for_mnist(tmp_path):
    labels = np.array([5, 0, 4, 1, 9, 2, 1, 3, 1, 4, 3, 5], np.uint8)
    place(idx_files(labels), tmp_path)
    assert load_dataset(Config(dataset="mnist", data_dir=tmp_path)).train.y.tolist() == labels[:9].tolist()
    check("fashion-mnist", tmp_path)
    shutil.copytree(tmp_path / "FashionMNIST", tmp_path / "MNIST")
    with pytest.raises(InputError, match="are those of fashion-mnist"):
        load_dataset(Config(dataset="mnist", data_dir=tmp_path))


@pytest.mark.parametrize("writable", [True, False])
def test_a_cifar_archive_placed_by_hand(tmp_path, mirror, monkeypatch, writable):
    name = datasets.CIFAR100.filename
    place({name: mirror.files[name]}, tmp_path)
    access = os.access  # permissions do not bind root, whom tests may run as
    monkeypatch.setattr(os, "access", lambda path, mode: writable if path == tmp_path else access(path, mode))
    check("cifar100", tmp_path)
    assert not mirror.sent and (os.listdir(tmp_path) != [name]) == writable


@pytest.mark.parametrize("name", ["fashion-mnist", "cifar10"])
def test_is_on_disk_foretells_a_download(tmp_path, mirror, name):
    assert is_on_disk("digits", tmp_path) and not is_on_disk(name, tmp_path)
    place(mirror.files, tmp_path / "by hand")
    assert is_on_disk(name, tmp_path / "by hand") and not mirror.sent
    check(name, tmp_path)
    assert is_on_disk(name, tmp_path)


def test_a_changed_cifar_file_is_not_unpickled(tmp_path):
    check("cifar10", tmp_path)
    (tmp_path / datasets.CIFAR10.base_folder / "train").write_bytes(pickle.dumps("other"))
    with pytest.raises(InputError, match="cifar-10-batches-py is incomplete or damaged"):
        check("cifar10", tmp_path)


@pytest.mark.parametrize("name", ["fashion-mnist", "cifar10"])
@pytest.mark.parametrize("fault", ["missing", "cut short"])
def test_a_failed_download_is_explained_and_the_next_try_works(tmp_path, mirror, name, fault):
    files = mirror.files
    mirror.files = {} if fault == "missing" else {name: data[:2000] for name, data in files.items()}
    with pytest.raises(InputError, match=rf"dataset {name}: .*download failed.* or put .*\.gz"):
        check(name, tmp_path)
    mirror.files = files
    check(name, tmp_path)


def test_a_data_dir_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Choose another data_dir"):
        check("fashion-mnist", tmp_path / "file" / "data")


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-9],
        lambda data: data[:900] + bytes(9) + data[909:],
        lambda data: gzip.compress(gzip.decompress(data)[:-1]),
        lambda data: gzip.compress(b"<html>Not found</html>"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage):
    files, name = idx_files(), "t10k-images-idx3-ubyte.gz"
    place(files | {name: damage(files[name])}, tmp_path)
    with pytest.raises(InputError, match=f"{name} cannot be read"):
        check("fashion-mnist", tmp_path)


def test_digits_are_scikit_learns_with_a_fifth_of_each_class_held_out():
    from sklearn.datasets import load_digits

    original, dataset = load_digits(), load_dataset(Config())
    assert dataset.input_shape == (1, 8, 8) and dataset.train.x.dtype == torch.uint8
    for digit in range(10):
        train, test = (part.x[part.y == digit] / 255 * 16 for part in (dataset.train, dataset.test))
        images = original.data[original.target == digit]
        assert sorted(torch.cat([train, test]).round().flatten(1).tolist()) == sorted(images.tolist())
        assert abs(len(test) - len(images) / 5) < 0.5
    # Stored runs resume only while this stays as it is.
    assert dataset.fingerprint == load_dataset(Config(seed=5)).fingerprint
    assert dataset.fingerprint.startswith("62460f5b94f294c7")


def test_the_default_run_imports_no_slow_library_that_it_does_not_need():
    script = (
        "import sys, dfl_dist; dfl_dist.train(dfl_dist.Config(clients=3, rounds=1, local_steps=1));"
        "print(sorted({'sklearn', 'torchvision', 'matplotlib', 'wandb', 'torch._dynamo'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1] == "[]"


@pytest.mark.parametrize("ranges", [True, False])
def test_a_cifar_download_goes_on_where_it_stopped(tmp_path, mirror, caplog, ranges):
    mirror.ranges, mirror.most = ranges, 5000
    for _ in range(2):
        with pytest.raises(InputError, match=r"closed early.*Try again to go on from"):
            check("cifar10", tmp_path)
    assert f"put it in {tmp_path}" in caplog.messages[0] and "cifar-10-python.tar.gz" in caplog.messages[0]
    mirror.most = None
    check("cifar10", tmp_path)
    assert mirror.starts == ([0, 5000, 10000] if ranges else [0, 0, 0])
    assert not list(tmp_path.glob("*partial*"))


def test_a_partial_download_that_is_whole_is_used(tmp_path, mirror):
    name = datasets.CIFAR10.filename
    place({f"partial-{name}": mirror.files[name]}, tmp_path)
    check("cifar10", tmp_path)
    assert mirror.starts == [len(mirror.files[name])]


@pytest.mark.parametrize("size", [100, 100_000])
def test_a_wrong_partial_download_is_dropped_and_the_users_archive_is_not(tmp_path, caplog, size):
    name = datasets.CIFAR10.filename
    place({f"partial-{name}": bytes(size), name: b"still being copied"}, tmp_path)
    with pytest.raises(InputError, match="published checksum"):
        check("cifar10", tmp_path)
    check("cifar10", tmp_path)
    assert (tmp_path / name).read_bytes() == b"still being copied" and "damaged one" in caplog.text
