"""Reads the targets of arrays, and the task that they stand for."""

import logging

import numpy as np

from dfl_dist.data.dataset import LEFT_OUT
from dfl_dist.data.inputs import Inputs, tensors_in, with_first
from dfl_dist.data.sources.bundles import shifted
from dfl_dist.errors import InputError

_MAX_CLASSES = 1 << 21  # of positions; a larger number is a code, and would need as many outputs
_Arrays = dict[str, Inputs]


def choose_task(arrays: _Arrays) -> str:
    """Whatever can be one class for each sample is that. What is in doubt is refused."""
    if "y_train" not in arrays:
        return "next-token"
    x, y = arrays["x_train"], arrays["y_train"]
    singles = [single_labels(arrays[f"y_{part}"], arrays[f"x_{part}"]) for part in ("train", "test")]
    if all(labels is not None for labels in singles):
        return "classification" if all(_is_whole(labels) for labels in singles) else "regression"
    both = [arrays["y_train"], arrays["y_test"]]
    if any(part.dtype.kind not in "biuf" for part in both):
        return "classification"
    has_tokens = x.dtype.kind in "iu" and x.dtype != np.uint8 and x.shape == y.shape
    if not all(map(_is_whole, both)):
        if y.ndim == 2 and not ((y >= 0).all() and np.allclose(y.sum(1), 1, atol=1e-3)):  # not soft labels
            return "regression"
    elif y.ndim > 2:
        if x.shape[-2:] == y.shape[-2:] or x.shape[1:3] == y.shape[1:3]:
            return "per-position"
    else:
        is_binary = all(np.isin(part, (0, 1)).all() for part in both)
        is_sequence = has_tokens or (x.ndim == 3 and x.dtype != np.uint8 and y.shape[-1] in x.shape[1:])
        if has_tokens and _is_shifted(tensors_in(x)[0], y):
            return "next-token"
        if is_binary != is_sequence:
            return "multilabel" if is_binary else "per-position"
    raise InputError(
        f"y_train has the shape {y.shape}, and is not one-hot. Give one class for each sample, or say what "
        "the targets are with task=multilabel, task=regression or task=per-position. Soft labels are not supported."
    )


def single_labels(y: np.ndarray, x: np.ndarray) -> np.ndarray | None:
    """One label a sample, from a row, a column or a one-hot matrix."""
    if _is_vector(y, x):
        return y.ravel()
    if y.ndim == 2 and y.dtype.kind in "biuf" and ((y == 0) | (y == 1)).all():
        for axis in (1, 0):
            if (y.sum(axis) == 1).all():
                return y.argmax(axis)
    return None


def shaped_targets(y: np.ndarray, x: np.ndarray, task: str, key: str) -> np.ndarray:
    """The targets in their task's shape and type. Classes still have their own labels."""
    if task == "classification":
        if (labels := single_labels(y, x)) is None:
            raise InputError(
                f"{key} has the shape {y.shape}, and is not one-hot. task=classification needs one class for "
                "each sample."
            )
        return labels
    if y.dtype.kind not in "biuf":
        raise InputError(f"task={task} needs numbers, but {key} holds {y.dtype} values. Leave task out.")
    if task in ("regression", "multilabel"):
        y = y.reshape(-1, 1) if _is_vector(y, x) else y
        if y.ndim > 2:
            raise InputError(f"task={task} needs a row of targets for each sample, but {key} is {y.shape}.")
        if task == "regression":
            _require(np.isfinite(y), y, f"{key} must hold finite numbers", "Fill in or drop missing values.")
        else:
            _require(np.isin(y, (0, 1)), y, f"for task={task}, {key} must hold 0 or 1", "Leave task out.")
        return np.array(y, np.float64 if task == "regression" else np.float32, order="C")
    if y.ndim < 2 or (task == "next-token" and y.shape != x.shape):
        raise InputError(
            f"task={task} needs a class for each position, but {key} has the shape {y.shape}, for inputs of "
            f"{x.shape}. Give that, or leave task out."
        )
    is_class = (y >= 0) & (y < _MAX_CLASSES) & (y == np.floor(y.astype(np.float64)))
    rule = f"for task={task}, {key} must hold class numbers from 0"
    _require(is_class | (y == LEFT_OUT), y, rule, f"Give {LEFT_OUT} for a position that does not count.")
    if not is_class.any():
        raise InputError(f"no position of {key} counts, as all are {LEFT_OUT}. Give some a class.")
    return np.array(y[:, 0] if y.ndim > 3 and y.shape[1] == 1 else y, np.int64, order="C")


def as_tokens(arrays: _Arrays) -> _Arrays:
    """Gives next-token inputs one type, and targets if they have none: each position's is the token after it."""
    tokens: _Arrays = {}
    for part in ("train", "test"):
        x = arrays[f"x_{part}"]
        if x.dtype.kind not in "iu" or x.ndim != 2 or x.shape[1] < 1 + (f"y_{part}" not in arrays):
            lack = "task=next-token needs" if f"y_{part}" in arrays else f"it lacks y_{part}. Add it, or give"
            raise InputError(
                f"{lack} a row of tokens for each sample, as integers: x_{part} is {x.dtype} of shape {x.shape}."
            )
        x = with_first(x, lambda first: first.astype(np.int64))
        ids, rule = tensors_in(x)[0], f"x_{part} must hold tokens from 0"
        _require((ids >= 0) & (ids < _MAX_CLASSES), ids, rule, "Pad it with a token.")
        y = arrays.get(f"y_{part}")
        tokens[f"x_{part}"], tokens[f"y_{part}"] = shifted(x, ids) if y is None else (x, y)
    return arrays | tokens


def target_names(arrays: _Arrays, task: str) -> list[str]:
    """Arrays name neither their targets nor their tokens, so each goes by its number."""
    train, test = arrays["y_train"], arrays["y_test"]
    if train.shape[1:] != test.shape[1:]:
        raise InputError(
            f"a sample of y_train has the shape {train.shape[1:]}, but one of y_test has {test.shape[1:]}. "
            "Give both one shape."
        )
    if task in ("regression", "multilabel"):
        return list(map(str, range(train.shape[1])))
    parts = [
        train,
        test,
        *(tensors_in(arrays[key])[0] for key in ("x_train", "x_test") if task == "next-token"),
    ]
    top = max(int(part.max()) for part in parts)
    if task == "per-position" and top == 255 and not (train == 254).any():
        logging.getLogger(__name__).warning(
            f"The label 255 makes 256 classes. If it marks positions that do not count, give {LEFT_OUT} for it."
        )
    return list(map(str, range(top + 1)))


def _is_vector(y: np.ndarray, x: np.ndarray) -> bool:
    return y.size == max(y.shape) and not (y.ndim == 2 and len(y) == len(x) == 1 < y.size)


def _is_whole(y: np.ndarray | None) -> bool:
    """NaN and infinity pass, to be reported as missing values."""
    return y is None or y.dtype.kind != "f" or not (np.isfinite(y) & (y != np.floor(y))).any()


def _is_shifted(x: np.ndarray, y: np.ndarray) -> bool:
    counts = y[:, :-1] != LEFT_OUT
    # The last target before padding is not among the inputs.
    follows = (y[:, :-1] == x[:, 1:]) | (y[:, 1:] == LEFT_OUT)
    return bool((counts & (y[:, 1:] != LEFT_OUT)).any() and follows[counts].all())


def _require(is_sound: np.ndarray, values: np.ndarray, rule: str, cure: str) -> None:
    if not is_sound.all():
        place = np.unravel_index(np.argmin(is_sound), values.shape)
        raise InputError(f"{rule}, but is {values[place]} for sample {place[0]}. {cure}")
