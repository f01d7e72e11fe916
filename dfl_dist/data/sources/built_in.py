"""Loads the data sets that have a name: scikit-learn's digits, and those that are downloaded.

Importing torchvision or scikit-learn takes seconds on every rank, so MNIST's and the digits' files are read directly.
"""

import gzip
import http.client
import logging
import math
import os
import shutil
import socket
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from importlib.metadata import distribution
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from dfl_dist.data.dataset import Samples
from dfl_dist.data.sources.download import continue_download
from dfl_dist.errors import InputError

_log = logging.getLogger(__name__)
_TORCHVISION_NAMES = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
}
_IDX_FILES = [f"{part}-{kind}-ubyte" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]
# The two sets use the same file names, so their first training labels tell them apart.
_FIRST_LABELS = {(5, 0, 4, 1, 9, 2, 1, 3): "mnist", (9, 0, 0, 3, 0, 2, 7, 2): "fashion-mnist"}
_DIGITS = [str(digit) for digit in range(10)]
_GARMENTS = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"
_SILENCE_SECONDS = 30


def read_built_in(name: str, data_dir: Path) -> tuple[Samples, Samples, list[str]]:
    """The training samples, the test samples and the classes' names."""
    if name == "digits":
        return _digits()
    return _cifar(name, data_dir) if name.startswith("cifar") else _mnist(name, data_dir)


def is_on_disk(name: str, data_dir: Path) -> bool:
    """Whether a named data set can be read with no download."""
    if name.startswith("cifar"):
        source = _torchvision_class(name)
        return (data_dir / source.base_folder).is_dir() or _has_archive(source, data_dir)
    return name == "digits" or bool(_find_idx(name, data_dir))


def _torchvision_class(name: str) -> Any:
    from torchvision import datasets

    return getattr(datasets, _TORCHVISION_NAMES[name])


def _samples(x: np.ndarray, y: np.ndarray | list[int]) -> Samples:
    return Samples(torch.from_numpy(np.require(x, np.uint8, ["C", "W"])), torch.tensor(y, dtype=torch.int64))


def _digits() -> tuple[Samples, Samples, list[str]]:
    file = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    rows = np.loadtxt(str(file), np.int64, delimiter=",")
    pixels, y = rows[:, :-1], rows[:, -1]
    x = ((pixels * 255 + 8) // 16).astype(np.uint8).reshape(-1, 1, 8, 8)  # from 0..16 to 0..255
    held_out = np.zeros(len(y), bool)
    for digit in range(10):
        held_out[np.flatnonzero(y == digit)[2::5]] = True
    return _samples(x[~held_out], y[~held_out]), _samples(x[held_out], y[held_out]), list(_DIGITS)


def _mnist(name: str, data_dir: Path) -> tuple[Samples, Samples, list[str]]:
    if not is_on_disk(name, data_dir):
        _fetch(name, data_dir, _raw(name), lambda: is_on_disk(name, data_dir))
    files = _find_idx(name, data_dir)
    parts = []
    for images, labels in (files[:2], files[2:]):
        x, y = _read_idx(images, 3), _read_idx(labels, 1)
        if len(x) != len(y) or y.max() > 9:
            raise InputError(f"{labels} does not hold a label from 0 to 9 for each image. Replace it.")
        parts.append(_samples(x[:, None], y))
    return parts[0], parts[1], list(_DIGITS) if name == "mnist" else _GARMENTS.split(",")


def _raw(name: str) -> Path:
    return Path(_TORCHVISION_NAMES[name], "raw")


def _find_idx(name: str, data_dir: Path) -> list[Path]:
    """The four files, packed or not, in torchvision's folder or loose in `data_dir`; or else none."""
    for folder in (data_dir / _raw(name), data_dir):
        forms = [[folder / file, folder / f"{file}.gz"] for file in _IDX_FILES]
        if all(any(map(os.path.isfile, pair)) for pair in forms):
            files = [next(filter(os.path.isfile, pair)) for pair in forms]
            holds = _FIRST_LABELS.get(tuple(_read_idx(files[1], 1)[:8].tolist()), name)
            if holds == name:
                return files
            if folder != data_dir:
                raise InputError(f"the files in {folder} are those of {holds}. Move them away.")
    return []


def _read_idx(file: Path, axes: int) -> np.ndarray:
    try:
        with gzip.open(file) if file.suffix == ".gz" else file.open("rb") as stream:
            magic, *shape = np.frombuffer(stream.read(4 + 4 * axes), ">u4", count=1 + axes).tolist()
            if magic != 0x800 + axes or 0 in shape:
                raise ValueError("it is not an IDX file of bytes")
            values = np.empty(math.prod(shape), np.uint8)
            # In pieces, because gzip would make a second copy of the whole. It checks its sum at the end.
            pieces = np.array_split(values, 256)
            if sum(stream.readinto(piece.data) for piece in pieces) != values.size or stream.read(1):
                raise ValueError("its length is not what its header says")
        return values.reshape(shape)
    except (OSError, EOFError, ValueError, MemoryError, zlib.error) as error:
        raise InputError(f"{file} cannot be read ({error}). Replace it, or delete it.") from error


def _cifar(name: str, data_dir: Path) -> tuple[Samples, Samples, list[str]]:
    source = _torchvision_class(name)
    folder = data_dir / source.base_folder
    if not os.path.isdir(folder):
        if not os.access(data_dir, os.W_OK) and _has_archive(source, data_dir):
            with TemporaryDirectory() as scratch:
                _download(name, data_dir, Path(scratch))
                return _cifar(name, Path(scratch))
        if not _has_archive(source, data_dir):  # before the lock, so that the rank that prints says it too
            is_damaged = os.path.exists(data_dir / source.filename)
            _log.warning(
                f"{name} is not in {data_dir}, and its one source can take an hour. If you can get "
                f"{source.filename} (MD5 {source.tgz_md5}) faster, stop and put it in {data_dir.absolute()}"
                f"{', in place of the incomplete or damaged one there' * is_damaged}. "
                f"Downloading {source.url}; if that is stopped, the next run goes on with it."
            )
        _fetch(name, data_dir, Path(source.base_folder), folder.is_dir)
    try:
        # These files are pickles, which torchvision opens only if their checksums are the published ones.
        parts = [source(data_dir, train=train) for train in (True, False)]
    except (RuntimeError, OSError) as error:
        raise InputError(f"{folder} is incomplete or damaged. Delete it, and it is fetched again.") from error
    train, test = (_samples(part.data.transpose(0, 3, 1, 2), part.targets) for part in parts)
    return train, test, list(parts[0].classes)


def _has_archive(source: Any, data_dir: Path) -> bool:
    from torchvision.datasets.utils import check_integrity

    return check_integrity(data_dir / source.filename, source.tgz_md5)


def _fetch(name: str, data_dir: Path, folder: Path, is_there: Callable[[], bool]) -> None:
    """Fill `data_dir / folder`, once for all processes. Readers take no lock, so files appear whole."""
    staging = data_dir / f".{name}.partial"
    try:
        data_dir.mkdir(parents=True, exist_ok=True)
        with FileLock(data_dir / f".{name}.lock"), ExitStack() as at_exit:
            shutil.rmtree(staging, ignore_errors=True)  # what a killed process left
            at_exit.callback(shutil.rmtree, staging, ignore_errors=True)
            if is_there():
                return
            _download(name, data_dir, staging)
            target = data_dir / folder
            if target.is_dir():
                for file in (staging / folder).iterdir():
                    file.replace(target / file.name)
            else:
                target.parent.mkdir(exist_ok=True)
                (staging / folder).replace(target)
    except OSError as error:
        raise InputError(
            f"it is not in {data_dir}, which cannot be written ({error}). Choose another data_dir."
        ) from error


def _download(name: str, data_dir: Path, staging: Path) -> None:
    """Lay the data out in `staging` as torchvision does, from an archive in `data_dir` if there is one."""
    from torchvision.datasets.utils import extract_archive

    source, is_cifar = _torchvision_class(name), name.startswith("cifar")
    if is_cifar and _has_archive(source, data_dir):
        extract_archive(data_dir / source.filename, staging)
        return
    partial = data_dir / f"partial-{source.filename}" if is_cifar else None
    patience = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_SILENCE_SECONDS)  # torchvision sets none, and a firewall may never answer
    try:
        if partial:
            continue_download(source.url, partial, source.tgz_md5)
            extract_archive(partial, staging)
            partial.unlink()
        else:
            _log.info(f"Downloading {name} to {data_dir}")
            source(staging, download=True)
    except (OSError, RuntimeError, http.client.HTTPException) as error:
        files = source.url if is_cifar else ", ".join(file for file, _ in source.resources)
        kept = f" to go on from {partial}" if partial and partial.exists() else ""
        raise InputError(
            f"it is not in {data_dir}, and the download failed ({' '.join(str(error).split())}). "
            f"Try again{kept}, or put {files} in {data_dir if is_cifar else data_dir / _raw(name)}."
        ) from error
    finally:
        socket.setdefaulttimeout(patience)
