"""Checks named arrays, from a .npz file or from Python, and converts them to one layout."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dfl_dist.data.dataset import Dataset, Samples, require_memory
from dfl_dist.data.inputs import (
    Bundle,
    Inputs,
    Source,
    converted,
    each,
    example_of,
    some_values,
    tensors_in,
    with_first,
)
from dfl_dist.data.labels import name_clients, number_classes, number_clients
from dfl_dist.data.settings import DataSettings
from dfl_dist.data.sources.bundles import check_bundle, repeats_tokens, shifted, with_bundles
from dfl_dist.data.sources.in_memory import held_dataset
from dfl_dist.data.sources.npy_files import unmapped
from dfl_dist.data.sources.npz import PARTS, find_names
from dfl_dist.data.sources.targets import as_tokens, choose_task, shaped_targets, target_names
from dfl_dist.data.splits.holdout import held_out_note, hold_out
from dfl_dist.errors import InputError, some


def from_arrays(given: Mapping[Any, Any], settings: DataSettings, origin: Any = None) -> Dataset:
    """`origin` tells the files that the arrays are from, as for `held_dataset`."""
    named = with_bundles({key: given[name] for key, name in find_names(given).items()}, settings)
    arrays = {key: _as_arrays(value, key) for key, value in named.items()}
    for key, array in arrays.items():
        if math.prod(array.shape) == 0 or array.ndim == 0:
            raise InputError(
                f"{key} holds no samples: its shape is {array.shape}. Give a dense array of them."
            )
    if _may_be_own_targets(arrays, settings.task):
        arrays = {key: _whole(array) for key, array in arrays.items()}
    if "client_test" in arrays and "client_train" not in arrays:
        raise InputError("it has client_test but no client_train. Add that, or leave both out.")
    if has_test := "x_test" in arrays:
        settings.warn_if_fraction_is_set()
    else:  # the training samples stand in for the checks, and are then divided
        arrays |= {key.replace("train", "test"): array for key, array in arrays.items()}
    if "y_train" in arrays and settings.task in ("auto", "next-token") and repeats_tokens(arrays):
        for part in PARTS:
            arrays[f"x_{part}"], arrays[f"y_{part}"] = shifted(arrays[f"x_{part}"], arrays[f"y_{part}"])
    task = choose_task(arrays) if settings.task == "auto" or "y_train" not in arrays else settings.task
    if settings.task not in ("auto", task):
        raise InputError(f"it lacks y_train, which task={settings.task} needs. Add it.")
    train, test, classes, names = _samples(as_tokens(arrays) if task == "next-token" else arrays, task)
    notes = []
    if not has_test:
        held = hold_out(train.y.numpy(), task, train.client, settings, names)
        train, test = train.take(~held), train.take(held)
        notes.append(held_out_note(settings.test_fraction, names is not None))
    if settings.task == "auto" and task == "classification" and len(classes) > max(20, len(train.y) / 4):
        logging.getLogger(__name__).warning(
            f"The labels make {len(classes):,} classes for {len(train.y):,} training samples. "
            "If they are amounts, set task=regression."
        )
    dataset = held_dataset(train, test, classes, task, settings, origin)
    return replace(dataset, client_names=names, notes=tuple(notes))


def from_classes(
    train: Samples, test: Samples, classes: list[str], settings: DataSettings, origin: Any = None
) -> Dataset:
    """A data set of images in classes. Another task takes the classes' names for numbers, if they are."""
    if settings.task in ("auto", "classification"):
        settings.warn_if_fraction_is_set()
        return held_dataset(train, test, classes, "classification", settings, origin)
    try:
        numbers = torch.tensor(list(map(float, classes)), dtype=torch.float64)
    except ValueError:
        raise InputError(
            f"task={settings.task} needs numbers, but the labels are {some(classes)}. Leave task out."
        ) from None
    x_train, x_test = (converted(part.x, torch.Tensor.numpy) for part in (train, test))
    arrays = {"x_train": x_train, "y_train": numbers[train.y], "x_test": x_test, "y_test": numbers[test.y]}
    return from_arrays(arrays, settings, origin)


def _samples(arrays: dict[str, Inputs], task: str) -> tuple[Samples, Samples, list[str], list[str] | None]:
    """The training samples, the test samples, and the names of the classes and of the clients."""
    for part in PARTS:
        arrays[f"y_{part}"] = shaped_targets(arrays[f"y_{part}"], arrays[f"x_{part}"], task, f"y_{part}")
    x_train, x_test = _inputs(arrays)
    if task == "classification":
        y_train, y_test, classes = number_classes(arrays["y_train"], arrays["y_test"])
    else:
        y_train, y_test, classes = arrays["y_train"], arrays["y_test"], target_names(arrays, task)
    client_train = client_test = names = None
    if "client_train" in arrays:
        client_train, client_test = number_clients(arrays["client_train"], arrays.get("client_test"))
        names = name_clients(arrays["client_train"], client_train)
    train = Samples(x_train, torch.from_numpy(y_train), client_train)
    return train, Samples(x_test, torch.from_numpy(y_test), client_test), classes, names


def _as_arrays(value: Any, key: str) -> Inputs:
    """NumPy's form of a value. Inputs that are in files stay there."""
    if not key.startswith("x"):
        return to_numpy(value, key)
    x = each(each(value, unmapped), lambda part: part if isinstance(part, Source) else to_numpy(part, key))
    if isinstance(bundle := x.example if isinstance(x, Source) else x, Bundle):
        check_bundle(bundle, key)
    if isinstance(x, Bundle) and any(isinstance(part, Source) for part in x.tensors):
        return Source(x.__getitem__, len(x))
    return x


def _may_be_own_targets(arrays: dict[str, Inputs], task: str) -> bool:
    """Such tokens are no larger than their targets, which are always in memory."""
    x, y = arrays["x_train"], arrays.get("y_train")
    return x.ndim == 2 and x.dtype.kind in "iu" and (y is None or y.shape == x.shape or task == "next-token")


def _whole(x: Inputs) -> Inputs:
    if not isinstance(x, Source):
        return x
    require_memory(2 * x.nbytes)
    return x[:]


def to_numpy(value: Any, key: str) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    try:
        array = np.asarray(value)
        return np.array(array.tolist()) if array.dtype == object else array  # as pandas holds text
    except ValueError:
        raise InputError(f"{key} has samples of several shapes. Pad or resize them to one.") from None


def has_channels_last(shape: tuple[int, ...]) -> bool:
    """Whether an image of three axes is H×W×C and not C×H×W."""
    if (answer := _channels_last(shape)) is None:
        raise InputError(
            f"images of {'×'.join(map(str, shape))} could have their channels first or last. "
            "Give them as floats, which are used as they are, to mlp or a model of your own."
        )
    return answer


def _channels_last(shape: tuple[int, ...]) -> bool | None:
    first, middle, last = shape
    clues = (first in (1, 3), last in (1, 3)), (middle == last, first == middle), (first <= 4, last <= 4)
    return next((says_last for says_first, says_last in clues if says_first != says_last), None)


def _inputs(arrays: dict[str, Inputs]) -> tuple[Inputs, Inputs]:
    inputs = [arrays[f"x_{part}"] for part in PARTS]
    counts = [len(arrays[f"y_{part}"]) for part in PARTS]
    may_turn = [len(x) for x in inputs] != counts and not isinstance(example_of(inputs[0]), Bundle)
    if may_turn and [x.shape[-1] for x in inputs] == counts:
        inputs = [np.moveaxis(_whole(x), -1, 0) for x in inputs]  # MATLAB counts samples along the last axis
    for part, x in zip(PARTS, inputs, strict=True):
        for key in (f"y_{part}", f"client_{part}"):
            if key in arrays and _count(arrays[key], key) != len(x):
                raise InputError(
                    f"x_{part} has {len(x)} samples (its shape is {x.shape}), but {key} has the shape "
                    f"{arrays[key].shape}. Give one value for each sample."
                )
    train, test = (_stored(x, f"x_{part}") for part, x in zip(PARTS, inputs, strict=True))
    for of_train, of_test, ours, theirs in zip(
        *(tensors_in(example_of(x)) for x in (*inputs, train, test)), strict=True
    ):
        if ours.dtype != theirs.dtype and not (ours.is_floating_point() and theirs.is_floating_point()):
            raise InputError(
                f"x_train is {of_train.dtype} but x_test is {of_test.dtype}, so they would be scaled "
                "differently. Give both one type."
            )
        if ours.shape[1:] != theirs.shape[1:]:
            raise InputError(
                f"a sample of x_train has the shape {of_train.shape[1:]}, but one of x_test has "
                f"{of_test.shape[1:]}. Give both one shape."
            )
    if train.is_floating_point() and train.ndim > 2 and some_values(train).max() == 255:
        logging.getLogger(__name__).warning(
            "The inputs are floats up to 255, and floats are not scaled. Give pixels as uint8."
        )
    return train, converted(test, lambda x: with_first(x, lambda first: first.to(train.dtype)))


def _stored(x: Inputs, key: str) -> Inputs:
    """The samples in the types and the layout in which they are stored."""
    if isinstance(x, Source):
        return Source(lambda rows: _checked(_tensors(x.read(rows), key), key, rows), len(x))
    return _checked(_tensors(x, key), key, np.arange(len(x)))


def _tensors(x: Inputs, key: str) -> Inputs:
    """A single input is passed alone. Of several, only images are rearranged."""
    if len(arrays := tensors_in(x)) == 1:
        return _tensor(arrays[0][:, None] if x.ndim == 1 else arrays[0], key)

    def convert(array: np.ndarray) -> torch.Tensor:
        if array.dtype == bool:
            return torch.from_numpy(array.copy())
        return _tensor(array.astype(np.int64) if array.dtype == np.uint8 and array.ndim < 3 else array, key)

    return x.map(convert)


def _checked(x: Inputs, key: str, rows: np.ndarray) -> Inputs:
    for array in (tensor.numpy() for tensor in tensors_in(x) if tensor.is_floating_point()):
        if not (np.isfinite(array.min()) and np.isfinite(array.max())):
            bad = rows[~np.isfinite(array).reshape(len(array), -1).all(1)]
            raise InputError(
                f"{key} holds NaN or infinity, in sample {some(bad.tolist())}. Fill or drop them."
            )
    return x


def _count(values: np.ndarray, key: str) -> int:
    """The samples that targets or clients are for. Clients may be a row or a column."""
    if key.startswith("y"):
        return len(values)
    return values.size if values.size == max(values.shape) else -1


def _tensor(x: np.ndarray, key: str) -> torch.Tensor:
    dtype: type
    if x.dtype == np.uint8:
        dtype = np.uint8
        is_volume = x.ndim == 4 and x.shape[1] > 4 and _channels_last(x.shape[1:]) is None
        if x.ndim == 3 or is_volume:
            x = x[:, None]
        elif x.ndim == 4 and has_channels_last(x.shape[1:]):
            x = x.transpose(0, 3, 1, 2)
    elif x.dtype.kind in "iu":
        dtype = np.int64
    elif x.dtype.kind in "bf":
        dtype = np.float32 if x.dtype.itemsize <= 4 else np.float64
    else:
        raise InputError(f"{key} must hold real numbers, but holds {x.dtype} values. Encode them as numbers.")
    x = np.require(x, dtype, ["C_CONTIGUOUS", "WRITEABLE"])
    # Flattening first gives an axis of length 1 the usual stride, whatever it had before.
    return torch.from_numpy(x.reshape(-1)).view(x.shape)
