"""New rows for a trained model: in memory, or in a file that may have a split."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dfl_dist.data.dataset import Samples
from dfl_dist.data.inputs import Inputs
from dfl_dist.data.sources.arrays import to_numpy
from dfl_dist.data.tables import encode_file
from dfl_dist.data.tables.encoding import Encoding, text_samples
from dfl_dist.data.tables.features import Feature, feature_values, inputs, width
from dfl_dist.data.tables.formats import arrow_column
from dfl_dist.data.tables.layout import TEST, VAL
from dfl_dist.data.tables.roles import read_splits
from dfl_dist.data.tables.sheet import Sheet, heading_key
from dfl_dist.data.tables.table import Table
from dfl_dist.data.text.characters import cut, read_texts
from dfl_dist.errors import InputError, some

log = logging.getLogger(__name__)
_FAR = 3.0  # deviations


def _table_of(columns: Mapping[str, list[Any]]) -> Table:
    if len(sizes := set(map(len, columns.values()))) != 1 or not (size := sizes.pop()):
        raise InputError("the columns must all have one length, of at least one row.")
    cells = {name: pa.chunked_array([arrow_column(values)]) for name, values in columns.items()}
    return Table.of([Sheet(Path("the rows"), cells, np.arange(size))])


def encode_rows(rows: Any, encoding: Encoding) -> Inputs:
    """The inputs for a data frame, a mapping of columns, a list of mappings, or an array of numbers or texts."""
    table = _table_of(_columns(rows, encoding))
    if text := encoding.get("text_column"):
        texts, tokenizer = _texts(table, text, encoding), encoding.get("tokenizer")
        if not tokenizer:
            return _prompts(texts, encoding)
        return (tokenizer.whole if encoding["targets"] else tokenizer.prompts)(texts, encoding["max_length"])
    features = encoding["features"]
    values = [feature_values(table.column(table.find(f["name"], "the model's input")), f) for f in features]
    return doubted(torch.from_numpy(inputs(features, values, np.arange(len(table)))), features)


def encode_sets(path: Path, encoding: Encoding, split_column: str | None) -> dict[str, Samples]:
    """The test and validation rows of a table with a split, or else all its rows, as "test"."""
    text, features = encoding.get("text_column"), encoding.get("features", [])
    table = Table(path, [text] if text else [feature["name"] for feature in features])
    has_column = split_column and table.matches(split_column)
    splits = read_splits(table, table.find(split_column or "", "split_column") if has_column else None)
    if not (splits == TEST).any():
        log.warning(
            "%s names no test set, so all its rows count, also any that the model has trained on", path
        )
        splits = np.full(len(table), TEST)
    sets = {name: np.flatnonzero(splits == n) for name, n in (("test", TEST), ("val", VAL)) if n in splits}
    if text and not encoding["targets"]:
        texts = _texts(table, text, encoding)
        return {name: text_samples([texts[n] for n in rows], encoding, None) for name, rows in sets.items()}
    whole = encode_file(path, encoding, with_targets=True)
    doubted(whole.x[sets["test"]], features)
    return {name: Samples(whole.x[rows], whole.y[rows]) for name, rows in sets.items()}


def doubted(x: Tensor, features: list[Feature]) -> Tensor:
    """Warns of inputs that the model cannot have learnt to read, and returns them."""
    starts, unknown, far, small = np.cumsum([0, *map(width, features)]), [], [], True
    for feature, start, end in zip(features, starts, starts[1:], strict=False):
        if feature["kind"] == "category":
            if count := int((x[:, start:end].sum(1) == 0).sum()):
                unknown.append(f"{feature['name']} ({count:,} of {len(x):,} rows)")
        elif len(known := x[:, start][x[:, start] != 0].double()):
            small &= float((known * feature["deviation"] + feature["mean"]).abs().median()) < _FAR
            far += [feature["name"]] * (abs(float(known.median())) > _FAR)
    if unknown:
        log.warning(
            "categories that training has not seen count as none of the known ones, in %s", some(unknown)
        )
    if far and (small or len(x) >= 10):
        log.warning(
            "most values of %s are far from those of the training rows. Give raw values, in the same units and "
            "not standardised: the model scales them itself",
            some(far),
        )
    return x


def _texts(table: Table, name: str, encoding: Encoding) -> list[str]:
    return read_texts(table.column(table.find(name, "the model's text")), "tokenizer" in encoding)


def _columns(rows: Any, encoding: Encoding) -> dict[str, list[Any]]:
    text = encoding.get("text_column")
    if isinstance(rows, pa.Table):
        rows = rows.to_pydict()
    elif isinstance(rows, list | tuple) and rows and all(isinstance(row, Mapping) for row in rows):
        rows = {
            name: [row.get(name) for row in rows] for name in dict.fromkeys(n for row in rows for n in row)
        }
    elif not (isinstance(rows, Mapping) or hasattr(rows, "columns")):
        rows = {text: rows} if text else _named(to_numpy(rows, "the input"), encoding)
    wanted = {heading_key(name) for name in ([text] if text else [f["name"] for f in encoding["features"]])}
    names = list(rows if isinstance(rows, Mapping) else rows.columns)
    if not (used := [name for name in names if heading_key(str(name)) in wanted]):
        raise InputError(f"the model takes none of the columns {some(names)}. Name them as in its table.")
    return {str(name): _cells(rows[name]) for name in used}


def _cells(column: Any) -> list[Any]:
    column = column.tolist() if hasattr(column, "tolist") else column
    return list(column) if hasattr(column, "__iter__") and not isinstance(column, str) else [column]


def _named(x: np.ndarray, encoding: Encoding) -> dict[str, np.ndarray]:
    """An array has the columns of the training file in that file's order, with or without the unused ones."""
    features, by_name = encoding["features"], "Give the rows as a mapping of columns, or as a data frame."
    if others := [feature["name"] for feature in features if feature["kind"] != "number"]:
        raise InputError(f"an array cannot hold the categories or dates of {some(others)}. {by_name}")
    if "columns" not in encoding:
        raise InputError(f"this run has not stored the order of its columns. {by_name}")
    used = [name for name in encoding["columns"] if name in {feature["name"] for feature in features}]
    for names in (used, encoding["columns"]):
        if x.shape[1:] == (len(names),) or (x.ndim, len(names)) == (1, 1):
            return dict(zip(names, x.reshape(len(x), -1).T, strict=True))
    raise InputError(
        f"the inputs have the shape {x.shape}, but the model takes (N, {len(used)}): {some(used)}. {by_name}"
    )


def _prompts(texts: list[str], encoding: Encoding) -> Tensor:
    """Position n of a text's row is followed by its character n, so position len(text) by the next one."""
    if (longest := max(map(len, texts))) >= encoding["max_length"]:
        raise InputError(
            f"a text has {longest} characters, and the model takes {encoding['max_length'] - 1}. Cut it."
        )
    return torch.from_numpy(cut([f"{text} " for text in texts], encoding["classes"], longest + 1)[0])
