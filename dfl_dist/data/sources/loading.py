"""Loads the data set that the `dataset` key names, or that train() was given."""

import logging
import os
import unicodedata
from dataclasses import replace
from glob import escape, glob
from pathlib import Path
from typing import Any

import torch

from dfl_dist.config import plugins
from dfl_dist.config.keys import BUILT_IN, FROM_PYTHON
from dfl_dist.data.dataset import Dataset
from dfl_dist.data.images.scaling import for_model
from dfl_dist.data.inputs import Bundle, Source, example_of
from dfl_dist.data.settings import COLUMN_KEYS, DataSettings
from dfl_dist.data.sources.arrays import from_arrays, from_classes
from dfl_dist.data.sources.built_in import read_built_in
from dfl_dist.data.sources.folder import array_files, read_folder
from dfl_dist.data.sources.leaf import read_leaf
from dfl_dist.data.sources.npz import read_npz
from dfl_dist.data.sources.token_files import read_token_files, token_files
from dfl_dist.data.sources.torch_datasets import read_parts, with_label_names
from dfl_dist.data.tables import is_table, read_table
from dfl_dist.data.tables.folders import SUFFIXES
from dfl_dist.errors import InputError, did_you_mean
from dfl_dist.randomness import seeded

_log = logging.getLogger(__name__)


def load_dataset(config: DataSettings, given: Any = None) -> Dataset:
    """`given` is a mapping with the keys of a .npz file, or (train, test) as a data function returns them."""
    if not config.dataset:  # as an unset shell variable leaves it; Path would take it for "."
        raise InputError("dataset is empty. Give a name, a file, a folder or module:function.")
    try:
        dataset = for_model(_read(config, given), config)
        if config.max_length and not (
            "max_length" in (dataset.encoding or ()) or token_files(Path(config.dataset).expanduser())
        ):
            _log.warning("max_length is not used: it cuts a table's text_column, and there is none.")
        if dataset.encoding and config.normalize != "auto":
            _log.warning(
                f"normalize={config.normalize} is not used: a table's numbers are always standardised."
            )
        if config.in_memory is False and not isinstance(dataset.train.x, Source):
            _log.warning("in_memory=false is not used: a table is always held in memory.")
        if isinstance(example_of(dataset.train.x), Bundle) and config.model in BUILT_IN["model"]:
            raise InputError(
                f"a sample has several inputs, and {config.model} takes one. Give samples as (input, label), "
                "or name your own model."
            )
        if (
            dataset.train.x.dtype == torch.int64
            and config.model in BUILT_IN["model"]
            and dataset.task != "next-token"
        ):
            raise InputError(
                f"the inputs are integers other than uint8, which are taken as tokens, and {config.model} "
                "has no embedding. Give pixels as uint8 and measurements as floats, or name your own model."
            )
        return replace(dataset, test_rows=config.splits.test_rows)
    except InputError as error:
        name = "" if given is not None or config.dataset == FROM_PYTHON else f" {config.dataset}"
        raise InputError(f"dataset{name}: {error}") from error.__cause__


def _read(config: DataSettings, given: Any) -> Dataset:
    columns = [key for key in (*COLUMN_KEYS, "schema") if getattr(config, key)]
    is_code = given is not None or plugins.is_reference(config.dataset)
    path = None if is_code or config.dataset in BUILT_IN["dataset"] else _find(config)
    if path and not columns and token_files(path):
        return read_token_files(path, config)
    if path and ((is_table(path) and not _holds_arrays(path)) or (columns and path.suffix.lower() != ".npz")):
        return read_table(path, config)
    if is_code:
        with seeded(config.seed):
            parts = plugins.bind("dataset", config.dataset, config.part_keys)() if given is None else given
            if columns:
                return read_table(parts, config)
            arrays = read_parts(parts, config)
        return with_label_names(from_arrays(arrays, config), parts, config)
    if columns:
        raise InputError(
            f"{columns[0]} is for tables, and these data are not one. Leave it out, or give as dataset a file "
            f"of one of the types {', '.join(SUFFIXES)}."
        )
    if not path:
        return from_classes(*read_built_in(config.dataset, Path(config.data_dir).expanduser()), config)
    if path.is_dir():
        return read_folder(path, config)
    return (
        read_leaf([path], [], config)
        if path.suffix.lower() == ".json"
        else from_arrays(read_npz(path), config)
    )


def _holds_arrays(path: Path) -> bool:
    """A table beside them only describes them, unless the keys name its columns."""
    return path.is_dir() and bool(array_files(path))


def _find(config: DataSettings) -> Path:
    if config.dataset == FROM_PYTHON:
        raise InputError(
            "this run's data were given from Python. Give them again as train(config, dataset=...), "
            "or name a file, a folder or a function with --dataset."
        )
    # A name that was copied from macOS keeps its accents apart from their letters, and a typed one does not.
    forms = [config.dataset, *(unicodedata.normalize(form, config.dataset) for form in ("NFC", "NFD"))]
    paths = [Path(form).expanduser() for form in forms]
    path = next(filter(os.path.exists, paths), paths[0])
    if os.path.isfile(path) or os.path.isdir(path):
        return path
    neighbours = [file for file in glob(str(Path(escape(str(path.parent)), "*"))) if file != str(path)]
    raise InputError(
        f"there is no file or folder {path.absolute()} that can be read."
        + did_you_mean(config.dataset, [*neighbours, *BUILT_IN["dataset"]])
        + f" Give one of {', '.join(BUILT_IN['dataset'])}, a table, a .npz file, a folder of tables, images "
        "or .npy files, LEAF's JSON, or module:function."
    )
