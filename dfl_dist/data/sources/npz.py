"""Finds arrays by their names, however those are spelled, and reads them from a .npz file."""

import re
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from dfl_dist.data.dataset import require_memory
from dfl_dist.errors import InputError, some

PARTS = ("train", "test")
_REQUIRED = ("x_train", "y_train", "x_test", "y_test")
_WORDS = {"x": ("x", "images"), "y": ("y", "labels"), "client": ("client", "clients")}
_SPELLINGS = {
    spelling: f"{role}_{part}"
    for role, words in _WORDS.items()
    for word in words
    for part in PARTS
    for spelling in (word + part, part + word)
}
# What is raised on a file that is cut short, overwritten, encrypted or not an array.
ZIP_ERRORS = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)
NUMPY_ERRORS = (ValueError, SyntaxError, TokenError, MemoryError)


def read_npz(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
            used = {key: members[name] for key, name in find_names(members).items()}
            require_memory(sum(member.file_size for member in used.values()))
            return {key: _read_member(archive, member, key) for key, member in used.items()}
    except InputError:
        raise
    except (*ZIP_ERRORS, *NUMPY_ERRORS) as error:
        raise InputError(
            f"it cannot be read as a .npz file ({error}). Copy it again, or save it with "
            "numpy.savez(file, x_train=..., y_train=..., x_test=..., y_test=...)."
        ) from error


def find_names(names: Iterable[Any]) -> dict[str, Any]:
    """Each of our keys with the user's spelling of it, such as X_train, XTrain or train_images."""
    names = list(names)
    found: dict[str, Any] = {}
    for name in names:
        if key := key_of(name):
            if key in found:
                raise InputError(f"{found[key]} and {name} could both be {key}. Keep one.")
            found[key] = name
    # A test set may be left out whole, and so may the targets, which tokens give themselves.
    parts = {"train", *(key.partition("_")[2] for key in found)} if found else PARTS
    roles = {"x", *(key.partition("_")[0] for key in found)} if found else "xy"
    needed = [f"{role}_{part}" for part in PARTS if part in parts for role in "xy" if role in roles]
    if missing := [key for key in needed if key not in found]:
        raise InputError(
            f"it lacks {', '.join(missing)}, and holds {some(names) or 'nothing'}. "
            f"Name the arrays {', '.join(_REQUIRED)}."
        )
    return found


def key_of(name: Any) -> str | None:
    return _SPELLINGS.get(re.sub(r"[-_\s]", "", str(name).lower()))


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, key: str) -> np.ndarray:
    try:
        with archive.open(member) as stream:
            array = np.lib.format.read_array(stream, allow_pickle=False)
            if stream.read(1):  # numpy.load stops early on a damaged header, and so skips the checksum
                raise ValueError(f"{key} is longer than its header says")
        return array
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise InputError(
            f"{key} holds Python objects, which could run code if loaded. Save it as a plain array: "
            "samples of one shape with numpy.stack, and text with .astype(str)."
        ) from None
