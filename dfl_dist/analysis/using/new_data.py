"""Reads data that a run has not trained on, by the run's own scaling, encoding and classes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dfl_dist.data.dataset import Dataset
from dfl_dist.data.inputs import converted
from dfl_dist.data.new_samples.arrays import InputForm
from dfl_dist.data.new_samples.files import (
    ArrayInputs,
    ImageInputs,
    class_numbers,
    holds_arrays,
    list_images,
    list_labelled_images,
    read_arrays,
)
from dfl_dist.data.sources.targets import shaped_targets
from dfl_dist.data.tables import is_table
from dfl_dist.errors import InputError
from dfl_dist.tasks.base import Task
from dfl_dist.tasks.positions import PerPosition

# By the prefix of their metrics: inputs whose slices are stored samples, and targets that are not yet encoded.
Sets = dict[str, tuple[Any, Tensor]]


def read_inputs(path: Path, form: InputForm) -> Any:
    """Something with a length, whose slices are stored samples."""
    with _blaming(path):
        if _is_table(path, form):
            from dfl_dist.data.tables.new_rows import read_new_rows

            if path.is_dir():
                raise InputError(
                    "the answers for several tables could not be told apart. Give one at a time."
                )
            return read_new_rows(path, _encoding(form))
        if holds_arrays(path):
            return ArrayInputs(read_arrays(path)["test"]["x"], form)
        return ImageInputs(list_images(path), form)


def read_sets(path: Path, form: InputForm, task: Task, split_column: str | None) -> Sets:
    with _blaming(path):
        if _is_table(path, form):
            from dfl_dist.data.tables.new_rows import encode_sets

            return {name: (s.x, s.y) for name, s in encode_sets(path, _encoding(form), split_column).items()}
        if holds_arrays(path):
            return {name: _with_targets(arrays, form, task) for name, arrays in read_arrays(path).items()}
        if not path.is_dir():
            raise InputError("give a table, a .npz file with x and y, or a folder of images.")
        files, labels = list_labelled_images(path)
        return {"test": (ImageInputs(files, form), _of_folders(labels, task))}


def sets_of(dataset: Dataset, form: InputForm, task: Task) -> Sets:
    """The held-out samples of a data set that was loaded as for training."""
    names, sets = np.array(dataset.classes), {}
    for name, part in (("test", dataset.test), ("val", dataset.val)):
        if part:
            y = names[part.y.numpy()] if dataset.task == "classification" else part.y.numpy()
            sets[name] = converted(part.x, form.read), _targets(y, len(part.x), task)
    return sets


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    if not os.path.exists(path):
        raise InputError(f"there is no file or folder {path.absolute()}. Check the path.")
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {str(error).removeprefix(f'{path}: ')}") from error.__cause__


def _is_table(path: Path, form: InputForm) -> bool:
    """As in training, a file of an unknown type is read as CSV."""
    return is_table(path) or bool(form.encoding and not holds_arrays(path))


def _encoding(form: InputForm) -> dict[str, Any]:
    if form.encoding is None:
        raise InputError("the model was not trained on a table. Give arrays or images, as in its training.")
    return form.encoding


def _with_targets(arrays: dict[str, np.ndarray], form: InputForm, task: Task) -> tuple[ArrayInputs, Tensor]:
    if "y" not in arrays and task.name == "next-token" and arrays["x"].ndim == 2:
        arrays = {"x": arrays["x"][:, :-1], "y": arrays["x"][:, 1:]}  # as in training
    if "y" not in arrays:
        raise InputError("it holds no targets. Add them as y or y_test, or use `dfl-dist predict`.")
    x, y = ArrayInputs(arrays["x"], form), np.atleast_1d(arrays["y"])
    return x, _targets(shaped_targets(y, arrays["x"], task.name, "y"), len(x), task)


def _targets(y: np.ndarray, samples: int, task: Task) -> Tensor:
    if len(y) != samples:
        raise InputError(f"it has {samples} inputs, but {len(y)} targets. Give one for each.")
    if task.name == "classification":
        return class_numbers(y, task.classes)
    needed = y.max() + 1 if isinstance(task, PerPosition) else y.shape[1]
    if needed > len(task.classes) or (needed < len(task.classes) and not isinstance(task, PerPosition)):
        raise InputError(
            f"the targets need {needed} outputs, and the model has {len(task.classes)}. Give them as in training."
        )
    return torch.from_numpy(y)


def _of_folders(names: list[str], task: Task) -> Tensor:
    """As in training, a task other than classification takes the folders' names for numbers."""
    try:
        y = np.array(names, str if task.name == "classification" else np.float64)
    except ValueError:
        raise InputError(f"the task {task.name} needs numbers, and the folders' names are none.") from None
    return _targets(shaped_targets(y, y, task.name, "the folders' names"), len(y), task)
