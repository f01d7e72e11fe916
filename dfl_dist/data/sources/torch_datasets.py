"""Reads the torch data sets that a user's data function returns into named arrays."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils import data

from dfl_dist.config.plugins import is_pretrained
from dfl_dist.data.dataset import Dataset
from dfl_dist.data.inputs import Inputs, concatenate, example_of
from dfl_dist.data.settings import DataSettings
from dfl_dist.data.sources.arrays import to_numpy
from dfl_dist.data.sources.folder import TEST_NAMES
from dfl_dist.data.sources.one_by_one import TARGET_NAMES, SampleReader, check_alike
from dfl_dist.errors import InputError


def read_parts(given: Any, settings: DataSettings) -> Mapping[str, Any]:
    """The arrays of a .npz file, from such a mapping or from (train, test)."""
    if (
        isinstance(given, Mapping) and "train" in given and not hasattr(given["train"], "dtype")
    ):  # a DatasetDict
        given = given["train"], next((given[name] for name in TEST_NAMES if name in given), None)
    elif isinstance(given, Mapping):
        return given
    elif hasattr(given, "column_names"):  # one of Hugging Face's, which has no test set
        given = given, None
    if not isinstance(given, tuple | list) or len(given) != 2:
        size = f" of {len(given)}" if isinstance(given, tuple | list) else ""
        raise InputError(
            "expected the pair (train, test), or a dict of x_train, y_train, x_test and y_test, "
            f"but got a {type(given).__name__}{size}."
        )
    train, test = given
    arrays = _read_part(train, "train", _is_list_of_clients(train), settings)
    if test is None:
        return {key: value for key, value in arrays.items() if value is not None}
    arrays |= _read_part(test, "test", _is_list_of_clients(test, arrays["x_train"].ndim), settings)
    if "client_train" not in arrays:
        arrays.pop("client_test", None)
    elif "client_test" in arrays and len(train) != len(test):
        raise InputError(
            f"train has {len(train)} clients but test has {len(test)}. "
            "Give a test set for each client, or one for all."
        )
    return {key: value for key, value in arrays.items() if value is not None}


def with_label_names(dataset: Dataset, given: Any, settings: DataSettings) -> Dataset:
    """Gives the classes the names of a Hugging Face data set's ClassLabel. Each stays the output that it was."""
    source = given.get("train") if isinstance(given, Mapping) else given
    while isinstance(source, tuple | list) and source:
        source = source[0]
    if not hasattr(source, "column_names") or dataset.task not in ("classification", "per-position"):
        return dataset
    features = getattr(source, "features", None) or {}
    target = next((features[key] for key in TARGET_NAMES if key in features), None)
    names = {str(n): name for n, name in enumerate(getattr(getattr(target, "feature", target), "names", ()))}
    if set(dataset.classes) - names.keys():
        return dataset
    named = [names[number] for number in dataset.classes]
    # Labels that are numbers pick the outputs of a user's model, so a gap or a number as a name would move those.
    may_move = dataset.classes != list(names)[: len(named)] or all(n.lstrip("-").isdecimal() for n in named)
    return dataset if may_move and not is_pretrained(settings.model) else replace(dataset, classes=named)


def _is_list_of_clients(part: Any, axes: int | None = None) -> bool:
    """Tells a list of clients' data sets from a list of (input, label) pairs, which is one data set.

    `axes` is the number of axes of the training inputs, once they are read.
    """
    if not isinstance(part, list | tuple) or not part:
        return False
    if all(_is_pair_of_arrays(item) and item[0].shape and item[1].shape for item in part):
        return len(part[0][0].shape) == axes if axes else _hold_many_samples(part)
    first = part[0]
    is_list_of_pairs = isinstance(first, list) and all(isinstance(item, tuple | Mapping) for item in first)
    return is_list_of_pairs or not isinstance(first, list | tuple | Mapping | np.ndarray | torch.Tensor)


def _is_pair_of_arrays(item: Any) -> bool:
    return isinstance(item, tuple | list) and [hasattr(half, "shape") for half in item[:3]] == [True, True]


def _hold_many_samples(pairs: Sequence[Any]) -> bool:
    """Whether each (x, y) is a client's samples. One sample's y would be a single label, or one-hot."""
    if not any(len(x) == len(y) for x, y in pairs):
        return False
    if len({tuple(y.shape) for _, y in pairs}) > 1:
        return True
    labels = (to_numpy(y, "a label").ravel() for _, y in pairs)
    return len(pairs[0][0].shape) > 1 and not all(y.size == 1 or y[y != 0].tolist() == [1] for y in labels)


def _read_part(part: Any, name: str, by_client: bool, settings: DataSettings) -> dict[str, Any]:
    count = sum(len(source) for source in (part if by_client else [part]) if hasattr(source, "__len__"))
    reader = SampleReader(settings, count)
    if not by_client:
        x, y = _read(part, name, reader)
        return {f"x_{name}": x, f"y_{name}": y}
    clients = [_read(source, f"{name}[{client}]", reader) for client, source in enumerate(part)]
    for client, (x, y) in enumerate(clients):
        if y is not None and x.shape[:1] != y.shape[:1]:
            raise InputError(
                f"{name}[{client}] has inputs of shape {x.shape} but labels of shape {y.shape}. "
                "Give one label for each sample."
            )
    sizes = [len(x) for x, _ in clients]
    if 0 in sizes and (name == "train" or not any(sizes)):
        raise InputError(f"{name}[{sizes.index(0)}] has no samples. Leave that client out.")
    inputs = {f"{name}[{client}]": x for client, (x, _) in enumerate(clients) if len(x)}
    first = next(iter(inputs))
    for other, x in inputs.items():
        check_alike(example_of(inputs[first]), first, example_of(x), other)
    labels = [y for x, y in clients if len(x)]
    if len({None if y is None else y.shape[1:] for y in labels}) > 1:
        raise InputError(f"the clients of {name} hold labels of several shapes. Give them one.")
    return {
        f"x_{name}": concatenate(list(inputs.values())),
        f"y_{name}": None if labels[0] is None else np.concatenate(labels),
        f"client_{name}": np.repeat(np.arange(len(sizes)), sizes),
    }


def _labelled(source: Any, name: str) -> Any:
    """A Hugging Face data set without the rows whose ClassLabel is -1, which means that they have none."""
    features = getattr(source, "features", None) if hasattr(source, "select") else None
    key = next((key for key in TARGET_NAMES if hasattr((features or {}).get(key), "names")), None)
    if key is None or (is_labelled := source.with_format("numpy", [key])[:][key] >= 0).all():
        return source
    if not is_labelled.any():
        raise InputError(f"every label of {name} is -1, which means none. Leave that set out.")
    logging.getLogger(__name__).info(
        f"{(~is_labelled).sum():,} rows of {name} have no label (-1), and are left out."
    )
    return source.select(np.flatnonzero(is_labelled))


def _read(source: Any, name: str, reader: SampleReader) -> tuple[Inputs, Any]:
    if (
        type(source) is data.TensorDataset and len(source.tensors) == 2
    ):  # a subclass may transform its samples
        source = source.tensors
    source = _labelled(source, name)
    if _is_pair_of_arrays(source):
        return to_numpy(source[0], name), to_numpy(source[1], name)
    if isinstance(source, data.DataLoader):
        raise InputError(f"{name} is a DataLoader. Give its .dataset: batches are made by dfl_dist.")
    has_length = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    if isinstance(source, Mapping) or not (has_length or isinstance(source, data.IterableDataset)):
        raise InputError(
            f"{name} must be a torch Dataset with a length, or a list with one for each client, "
            f"but is a {type(source).__name__}."
        )
    return reader.read(source, name)
