"""Reads the JSON files of the LEAF benchmark (Caldas et al. 2018), which hold each user's x and y."""

import json
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from dfl_dist.data.dataset import Dataset, require_memory
from dfl_dist.data.settings import TEST_FRACTION, DataSettings
from dfl_dist.data.sources.arrays import from_arrays
from dfl_dist.data.splits.holdout import hold_out
from dfl_dist.errors import InputError

_log = logging.getLogger(__name__)
_LAYOUT = 'LEAF\'s layout is {"user_data": {"<user>": {"x": [...], "y": [...]}}}.'
_PARSED = 8  # Python's lists of floats take about this many times the room of their text
_FEMNIST = (1, 28, 28)

_User = tuple[str, np.ndarray, np.ndarray]


def read_leaf(train_files: list[Path], test_files: list[Path], settings: DataSettings) -> Dataset:
    arrays = _read_arrays(train_files, test_files, settings)
    return from_arrays(arrays, settings if test_files else replace(settings, test_fraction=TEST_FRACTION))


def _read_arrays(
    train_files: list[Path], test_files: list[Path], settings: DataSettings
) -> dict[str, np.ndarray]:
    """The arrays of a .npz file. Without test files, a share of each user's samples is held out."""
    try:
        sizes = [file.stat().st_size for file in train_files + test_files]
        require_memory(_PARSED * max(sizes) + sum(sizes))
        train, test = ([user for file in part for user in _users(file)] for part in (train_files, test_files))
    except OSError as error:
        raise InputError(f"it cannot be read ({error}). Check its permissions.") from error
    for users in (train, test):
        users.sort(key=lambda user: user[0])  # the order of a JSON object's keys means nothing
    if train and not test_files:
        share = f"{100 * settings.test_fraction:g}%"
        _log.warning(f"The data name no test set, so {share} of each user's samples are held out as one.")
        held = [(*user, out) for user, out in zip(train, _held_out(train, settings), strict=True)]
        train = [(name, x[~out], y[~out]) for name, x, y, out in held]
        test = [(name, x[out], y[out]) for name, x, y, out in held if out.any()]
    arrays = {}
    for part, users in (("train", train), ("test", test)):
        if not users:
            raise InputError(
                f"no user has {part} samples. Give train/ and test/ folders that both hold some."
            )
        for name, x, y in users:
            if _form(x, y) != _form(*train[0][1:]):
                raise InputError(
                    f"user {name} has {_form(x, y)}, but user {train[0][0]} has {_form(*train[0][1:])}. "
                    "Give all samples one shape."
                )
        names, inputs, labels = zip(*users, strict=True)
        arrays[f"x_{part}"], arrays[f"y_{part}"] = np.concatenate(inputs), np.concatenate(labels)
        arrays[f"client_{part}"] = np.repeat(names, list(map(len, labels)))
    if arrays["x_train"].dtype.kind == "U" and settings.data_access == "own":
        raise InputError(
            "each site would number the characters in its own way. Give tokens, or a table of texts."
        )
    return _as_tokens(arrays) if arrays["x_train"].dtype.kind == "U" else arrays


def _form(x: np.ndarray, y: np.ndarray) -> str:
    inputs = f"texts of {len(x[0])} characters" if x.dtype.kind == "U" else f"inputs of shape {x.shape[1:]}"
    return f"{inputs} and labels of shape {y.shape[1:]}"


def _users(file: Path) -> Iterator[_User]:
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON ({error}). Copy it again. {_LAYOUT}") from None
    if not isinstance(content, dict) or not isinstance(content.get("user_data"), dict):
        raise InputError(f"{file} has no user_data. {_LAYOUT}")
    for name, samples in content["user_data"].items():
        x, y = (samples.get(key) if isinstance(samples, dict) else None for key in "xy")
        if not (isinstance(x, list) and isinstance(y, list) and len(x) == len(y)):
            raise InputError(f"user {name} of {file} needs lists x and y of one length. {_LAYOUT}")
        if x:
            yield name, *_arrays(x, y, f"user {name} of {file}")


def _arrays(x: list, y: list, owner: str) -> tuple[np.ndarray, np.ndarray]:
    is_text = all(isinstance(item, str) for item in x + y)
    if is_text and set(map(len, y)) == {1} and set(map(len, x)) == {len(x[0] or " ")}:
        return np.array(x), np.array(y)
    try:
        inputs, labels = np.array(x, np.float32), np.array(y)
    except (ValueError, TypeError, OverflowError):
        raise InputError(
            f"the samples of {owner} are neither numbers of one shape, nor texts of one length with their next "
            f"character: the first is {x[0]!r:.60}. Encode them in a data function."
        ) from None
    return inputs.reshape(-1, *_FEMNIST) if inputs.shape[1:] == (784,) else inputs, labels


def _held_out(users: list[_User], settings: DataSettings) -> list[np.ndarray]:
    """By label; but the end of a text, whose samples overlap."""
    names, inputs, labels = zip(*users, strict=True)
    sizes = list(map(len, labels))
    if inputs[0].dtype.kind == "U":
        return [np.arange(size) >= max(1, size - int(size * settings.test_fraction + 1e-6)) for size in sizes]
    is_sortable = all(y.ndim == 1 and y.dtype != object for y in labels)
    ranks = [
        np.unique(y, return_inverse=True)[1] if is_sortable else np.zeros(len(y), np.int64) for y in labels
    ]
    held = hold_out(np.concatenate(ranks), "leaf", np.repeat(range(len(users)), sizes), settings, names)
    return np.split(held, np.cumsum(sizes)[:-1])


def _as_tokens(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Numbers the characters of inputs and labels alike, in the order of their code points."""
    codes = {key: array.view(np.uint32) for key, array in arrays.items() if not key.startswith("client")}
    require_memory(3 * sum(array.nbytes for array in codes.values()))
    alphabet = np.unique(np.concatenate([np.unique(array) for array in codes.values()]))
    _log.info(f"The text has {len(alphabet)} characters, which become tokens 0 to {len(alphabet) - 1}.")
    tokens = {key: alphabet.searchsorted(array).reshape(len(arrays[key]), -1) for key, array in codes.items()}
    return arrays | tokens
