"""Reads new rows for a trained model, from a file or from memory, by its stored schema.

If that says `tokenised`, the caller has added the pretrained model's `tokenizer` to it.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from dfl_dist.data.dataset import Samples
from dfl_dist.data.inputs import Inputs
from dfl_dist.data.sources.arrays import to_numpy
from dfl_dist.data.tables.column import Column
from dfl_dist.data.tables.folders import TEST, VAL, Source
from dfl_dist.data.tables.formats import arrow_column, typed_sheet
from dfl_dist.data.tables.inputs import encode_column, input_specs, stack_inputs
from dfl_dist.data.tables.placeholders import check_new_placeholders
from dfl_dist.data.tables.roles import read_splits
from dfl_dist.data.tables.schema import Schema, load_schema
from dfl_dist.data.tables.sheet import Request, heading_key
from dfl_dist.data.tables.table import Table, listing, open_table
from dfl_dist.data.tables.targets import read_targets
from dfl_dist.data.text.samples import text_prompts, text_samples
from dfl_dist.errors import InputError, some

log = logging.getLogger(__name__)
_FAR = 3.0  # scales


@dataclass(frozen=True)
class NewRows:
    """A sample for each row of a file, and the columns that say whose row it is. A language model gets the cells."""

    x: Inputs
    identity: dict[str, list[str]]

    def __len__(self) -> int:
        return len(self.identity["row"])

    def __getitem__(self, span: slice) -> Inputs:
        return self.x[span]


def with_layout(encoding: Schema | None, schema_file: str) -> Schema:
    """The stored schema, with what a user's one says of how new files and their cells are written."""
    if not encoding:
        raise InputError("--schema is for tables, and the model was not trained on one. Leave it out.")
    declared, columns = load_schema(schema_file), dict(encoding["columns"])
    specs = {heading_key(name): spec for name, spec in declared["columns"].items()}
    for name in columns:
        own = specs.get(heading_key(name), {})
        columns[name] = columns[name] | {
            key: own[key] for key in ("format", "last_year", "missing") if key in own
        }
        if own.get("type") == columns[name]["type"] and "from_data" in columns[name]:  # its 9999 is a value
            columns[name]["from_data"] = own.get("from_data", [])
    file = {
        key: value for key, value in encoding["file"].items() if key in ("missing", "percent")
    } | declared["file"]
    return encoding | {"file": file, "files": declared["files"], "columns": columns, "is_declared": True}


def read_new_rows(path: Path, encoding: Schema) -> NewRows:
    table = _open(path, encoding, every_row=True)
    read = _cells if encoding["task"] == "next-token" else _inputs
    return NewRows(read(table, encoding), identify(table, encoding))


def encode_rows(rows: Any, encoding: Schema) -> Inputs:
    """The inputs for a data frame, a mapping of columns, a list of mappings, or an array of numbers or texts."""
    return _inputs(_in_memory(rows, encoding), encoding)


def read_cells(source: Any, encoding: Schema) -> dict[str, list[Any]]:
    """The texts and prompts of a file or of rows in memory, for data/text/."""
    is_file = isinstance(source, Path)
    return _cells(
        _open(source, encoding, every_row=True) if is_file else _in_memory(source, encoding), encoding
    )


def encode_sets(path: Path, encoding: Schema, split_column: str | None) -> dict[str, Samples]:
    """The test and validation rows of a table with a split, or else all its rows, as "test"."""
    table = _open(path, encoding, every_row=False)
    splits = read_splits(table, split_column if split_column and table.has(split_column) else None)
    if not (splits == TEST).any():
        log.warning(
            "%s names no test set, so all its rows count, also any that the model has trained on", path
        )
        splits = np.full(len(table), TEST)
    if encoding["targets"]:
        specs, task, rows = encoding["columns"], encoding["task"], np.arange(len(table))
        targets = [table.column(name, specs[name]) for name in encoding["targets"]]
        amounts = {} if task == "classification" else {t.name: _amounts(t, encoding) for t in targets}
        x, y = (
            _inputs(table, encoding),
            torch.from_numpy(read_targets(targets, task, encoding["classes"], amounts)),
        )
    else:
        x, tokens, rows = text_samples(
            _cells(table, encoding), *_of_text(encoding), False, np.flatnonzero(splits == TEST)
        )
        if tokens is None or not len(rows):
            raise InputError(f"column {encoding['text_column']} holds no text.")
        y = tokens
    sets = {"test": splits[rows] == TEST, "val": splits[rows] == VAL}
    return {name: Samples(x, y).take(members) for name, members in sets.items() if members.any()}


def _needed(encoding: Schema) -> list[str]:
    if "text" in encoding:
        return encoding["prompt_columns"] or [encoding["text_column"]]
    return list(input_specs(encoding))


def _open(path: Path, encoding: Schema, every_row: bool) -> Table:
    wanted = [*(() if every_row else encoding["targets"]), *_needed(encoding)]
    table = open_table(path, encoding | {"is_for_new_rows": True}, wanted, every_row)
    for message in (*table.notes, *table.warnings):
        log.warning("%s: %s", path, message)
    return table


def _of_text(encoding: Schema) -> tuple[Any, Any, Any]:
    return encoding["text"], encoding["classes"], encoding.get("tokenizer")


def _cells(table: Table, encoding: Schema) -> dict[str, list[Any]]:
    if not any(map(table.has, needed := _needed(encoding))):
        raise InputError(f"the model takes the column {some(needed)}. {listing(table.names)}")
    names = [encoding["text_column"], *encoding["prompt_columns"]]
    text, *prompts = (table.column(name).texts() if table.has(name) else [""] * len(table) for name in names)
    return {"text": text, "prompt": prompts}


def _inputs(table: Table, encoding: Schema) -> Inputs:
    if "text" in encoding:
        cells = _cells(table, encoding)
        if encoding["targets"]:
            return text_samples(cells, *_of_text(encoding), True)[0]
        return text_prompts(cells, *_of_text(encoding))
    specs = input_specs(encoding)
    columns = {}
    for name, spec in specs.items():
        column = table.column(name, spec)
        columns[name] = encode_column(column, spec, None if "values" in spec else _amounts(column, encoding))
    _warn_of_strange_values(columns, specs)
    return torch.from_numpy(stack_inputs(list(specs.values()), list(columns.values()), np.arange(len(table))))


def _amounts(column: Column, encoding: Schema) -> np.ndarray:
    values = column.amounts(spec := encoding["columns"][column.name])
    if "real_values" in encoding:
        check_new_placeholders(column, values, spec, encoding["real_values"].get(column.name, []))
    return values


def _warn_of_strange_values(columns: dict[str, np.ndarray], specs: Schema) -> None:
    """The model cannot have learnt to read them."""
    unknown, gaps, far, is_small, rows = [], [], [], True, 0
    for name, values in columns.items():
        spec, known, rows = specs[name], values[~np.isnan(values)].astype(np.float64), len(values)
        if spec["type"] == "category":
            if count := np.count_nonzero(known == -1):
                unknown.append(f"{name} ({count:,} of {rows:,} rows)")
            continue
        if len(known) < rows and not spec.get("gaps"):
            gaps.append(f"{name} ({rows - len(known):,} of {rows:,} rows)")
        if len(known):
            middle = float(np.sort(known)[len(known) // 2])
            is_small &= abs(middle * spec["scale"] + spec["mean"]) < _FAR
            far += [name] if abs(middle) > _FAR else []
    if unknown:
        log.warning(
            "categories that training has not seen count as none of the known ones, in %s", some(unknown)
        )
    if gaps:
        log.warning("missing values, of which training has seen none, get the mean, in %s", some(gaps))
    if far and (is_small or rows >= 10):
        log.warning(
            "most values of %s are far from those of the training rows. Give raw values, in the same units and "
            "not standardised: the model scales them itself",
            some(far),
        )


def identify(table: Table, encoding: Schema) -> dict[str, list[str]]:
    """Each row's number, and its cells in the columns that the model does not read, such as its id."""
    specs = encoding["columns"].items()
    read = {heading_key(n) for n, spec in specs if spec["type"] != "id" and spec != {"type": "ignore"}}
    identity = {"row": list(map(str, range(1, len(table) + 1)))}
    for name in table.names:
        if heading_key(name) not in read:
            identity["row (input)" if name == "row" else name] = list(map(str, table.column(name).texts()))
    return identity


def _in_memory(rows: Any, encoding: Schema) -> Table:
    needed = _needed(encoding)
    if isinstance(rows, pa.Table):
        rows = rows.to_pydict()
    elif isinstance(rows, list | tuple) and rows and all(isinstance(row, Mapping) for row in rows):
        rows = {
            name: [row.get(name) for row in rows] for name in dict.fromkeys(n for row in rows for n in row)
        }
    elif not (isinstance(rows, Mapping) or hasattr(rows, "columns")):
        rows = {needed[0]: rows} if "text" in encoding else _named(to_numpy(rows, "the input"), encoding)
    wanted = set(map(heading_key, [*needed, encoding.get("text_column", "")]))
    names = list(rows if isinstance(rows, Mapping) else rows.columns)
    columns = {str(name): _listed(rows[name]) for name in names if heading_key(str(name)) in wanted}
    if not columns:
        raise InputError(f"the model takes none of the columns {some(names)}. Name them as in its table.")
    if len(sizes := set(map(len, columns.values()))) != 1 or not (size := sizes.pop()):
        raise InputError("the columns must all have one length, of at least one row.")
    cells = pa.table({name: arrow_column(values) for name, values in columns.items()})
    layout = {key: value for key, value in encoding["file"].items() if key in ("missing", "percent")}
    sheet = typed_sheet(cells, np.arange(size), Request(layout, needed, every_row=True))
    sheet.layout.setdefault("decimal", encoding["file"].get("decimal"))
    return Table([Source(Path(), "")], [sheet])


def _listed(column: Any) -> list[Any]:
    column = column.tolist() if hasattr(column, "tolist") else column
    return list(column) if hasattr(column, "__iter__") and not isinstance(column, str) else [column]


def _named(x: np.ndarray, encoding: Schema) -> dict[str, np.ndarray]:
    """An array has the columns of the training file in that file's order, with or without the unused ones."""
    specs, by_name = input_specs(encoding), "Give the rows as a mapping of columns, or as a data frame."
    if others := [name for name, spec in specs.items() if spec["type"] not in ("number", "boolean")]:
        raise InputError(f"an array cannot hold the categories or dates of {some(others)}. {by_name}")
    used = [name for name in encoding["order"] if name in specs]
    for names in (used, encoding["order"]):
        if x.shape[1:] == (len(names),) or (x.ndim, len(names)) == (1, 1):
            return dict(zip(names, x.reshape(len(x), -1).T, strict=True))
    raise InputError(
        f"the inputs have the shape {x.shape}, but the model takes (N, {len(used)}): {some(used)}. {by_name}"
    )
