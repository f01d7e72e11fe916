"""Reads one file of any format, or a table in memory, into a sheet."""

import base64
import csv
import io
import json
import lzma
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dfl_dist.data.dataset import require_memory
from dfl_dist.data.tables.delimited import read_delimited
from dfl_dist.data.tables.folders import COMPRESSIONS, WORKBOOKS, is_document, suffix_of
from dfl_dist.data.tables.sheet import (
    HEAD,
    Request,
    Sheet,
    decimal_mark,
    empty_rows,
    find_header,
    find_table,
    heading_key,
    holds_wanted,
    name_columns,
)
from dfl_dist.errors import InputError, brief, did_you_mean, some

_PARSED = 3  # a file and its cells take about this many times its size
_UNREADABLE = (OSError, EOFError, csv.Error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)
JSON_CELLS = pa.binary()  # the type of a column whose cells are lists or objects, each held as its JSON


def read_sheet(path: Path, request: Request) -> Sheet:
    try:
        require_memory(_PARSED * path.stat().st_size)
        data, suffix = _unpack(path)
        if suffix == ".parquet":
            return _read_parquet(data, request)
        if suffix in WORKBOOKS:
            return _read_workbook(data, request, has_merged_cells=suffix != ".ods")
        request = replace(request, layout={"encoding": "utf-8"} | request.layout)
        read = _read_json if suffix in (".json", ".jsonl", ".ndjson") else read_delimited
        return read(_as_utf8(data, request), request)
    except _UNREADABLE as error:
        raise InputError(
            f"it cannot be read as a {path.suffix} file ({brief(error)}). Check its path and permissions, "
            "or save it again."
        ) from error


def _unpack(path: Path) -> tuple[bytes, str]:
    """A file's content, and its type."""
    packing = path.suffix.lower()
    if packing not in COMPRESSIONS:
        return path.read_bytes(), packing
    if packing == ".zip":
        with zipfile.ZipFile(path) as archive:
            names = [
                name for name in archive.namelist() if not name.startswith("__MACOSX") and name[-1] != "/"
            ]
            names = [name for name in names if not is_document(Path(name))] or names
            if len(names) != 1:
                raise InputError(
                    f"it holds {some(names) or 'nothing'}. Unpack it, and name a table or the folder."
                )
            require_memory(_PARSED * archive.getinfo(names[0]).file_size)
            return archive.read(names[0]), Path(names[0]).suffix.lower()
    codec = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}.get(packing)
    with pa.input_stream(path, codec) if codec else lzma.open(path) as stream:
        return stream.read(), suffix_of(path)


def _as_utf8(data: bytes, request: Request) -> bytes:
    encoding = request.layout["encoding"]
    try:
        return (
            data
            if encoding == "utf-8" and data.isascii()
            else data.decode(encoding).lstrip("\ufeff").encode()
        )
    except LookupError:
        raise InputError(f"the schema's encoding {encoding} is unknown. Give one such as cp1252.") from None
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(
            f"line {line} is not {encoding.upper()}. Save the file as UTF-8. Or does it have another encoding? "
            + request.settle({"encoding": "cp1252"}, {"encoding": "utf-16"})
        ) from None


def _read_parquet(data: bytes, request: Request) -> Sheet:
    from pyarrow import parquet

    file = parquet.ParquetFile(pa.BufferReader(data))
    require_memory(8 * file.metadata.num_rows * file.metadata.num_columns)
    table = file.read()
    sheet = typed_sheet(table, np.arange(1, len(table) + 1), request)
    if written := (file.metadata.metadata or {}).get(
        b"ARROW:schema"
    ):  # Arrow restores only categories of text
        fields = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(written)))
        sheet.categorical |= {field.name for field in fields if pa.types.is_dictionary(field.type)}
    return sheet


def _read_json(data: bytes, request: Request) -> Sheet:
    """A list of objects, or an object on each line."""
    from pyarrow import json as arrow_json

    if data.lstrip().startswith(b"["):
        records = _parse_json(data, "it")
        if not all(isinstance(record, dict) for record in records):
            raise InputError('it is a list, but not of objects such as {"age": 63}. Give one for each row.')
        return records_sheet(records, np.arange(1, len(records) + 1), request)
    lines = {number: line for number, line in enumerate(data.splitlines(), 1) if line.strip()}
    # Arrow is quick, but takes one type for each key, rewrites text that looks like a date, and rounds large ids.
    with suppress(pa.ArrowInvalid):
        table = arrow_json.read_json(pa.BufferReader(data))
        floats = [column for column in table.columns if pa.types.is_floating(column.type)]
        if (
            len(set(map(heading_key, table.column_names))) == table.num_columns
            and len(table) == len(lines)
            and not any(map(pa.types.is_timestamp, table.schema.types))
            and not any(pc.any(pc.greater_equal(pc.abs(column), 2.0**53)).as_py() for column in floats)
        ):
            return typed_sheet(table, np.array(list(lines)), request)
    records = [_parse_json(line, f"row {number}") for number, line in lines.items()]
    if odd := [number for number, record in zip(lines, records, strict=True) if not isinstance(record, dict)]:
        raise InputError(f'row {odd[0]} is not a JSON object. Give one on each line, such as {{"age": 63}}.')
    return records_sheet(records, np.array(list(lines)), request)


def _parse_json(text: bytes, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{what} is not a JSON object or a list of them ({error}). Give a list, or one object on each line."
        ) from None


def records_sheet(records: list[Mapping[Any, Any]], rows: np.ndarray, request: Request) -> Sheet:
    """Keys that are spelled in two ways make one column, unless a record has both."""
    records = list(map(_flattened, records))
    keys = list(dict.fromkeys(key for record in records for key in record))
    names = {key: str(key) for key in keys}
    if all(len({heading_key(str(key)) for key in own}) == len(own) for own in set(map(tuple, records))):
        first = {heading_key(str(key)): str(key) for key in reversed(keys)}
        names = {key: first[heading_key(str(key))] for key in keys}
    columns: dict[str, list[Any]] = {name: [None] * len(records) for name in names.values()}
    for row, record in enumerate(records):
        for key, value in record.items():
            columns[names[key]][row] = value
    return typed_sheet(
        pa.table({name: arrow_column(cells) for name, cells in columns.items()}), rows, request
    )


def _flattened(record: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """An object in a cell gives a column for each of its keys, as it does in Arrow."""
    if not any(isinstance(value, dict) for value in record.values()):
        return record
    inner = {
        f"{key}.{k}": v for key, value in record.items() if isinstance(value, dict) for k, v in value.items()
    }
    return {key: value for key, value in record.items() if not isinstance(value, dict)} | inner


def _read_workbook(data: bytes, request: Request, has_merged_cells: bool) -> Sheet:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        if named := request.layout.get("sheet"):
            if named not in book.sheet_names:
                nearest = did_you_mean(named, book.sheet_names)
                raise InputError(f"it has no sheet {named}, only {some(book.sheet_names)}.{nearest}")
            names = [named]
        grids = {name: _grid(book, name, has_merged_cells) for name in names}
    except CalamineError as error:
        raise InputError(f"it cannot be read as a workbook ({error}). Save it again, as .xlsx.") from error
    size = max(HEAD, request.layout.get("header_row", 0))
    heads = {name: [list(map(_text, row)) for row in grid[:size]] for name, grid in grids.items() if grid}
    name = _choose_sheet(heads, request)
    header = find_header(heads[name], request)
    body, width = grids[name][header:], len(heads[name][0])
    table = pa.table({str(n): arrow_column([row[n] for row in body]) for n in range(width)})
    request = replace(request, layout=request.layout | {"header_row": header, "sheet": name})
    headings = heads[name][header - 1] if header else table.column_names
    return find_table(headings, table, np.arange(len(body)) + header + 1, request)


def _grid(book: Any, name: str, has_merged_cells: bool) -> list[list[Any]]:
    """A cell that is merged over several rows belongs to each of them."""
    sheet = book.get_sheet_by_name(name, load_merged_cells=has_merged_cells)
    grid = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merged_cells else ():
        for row in grid[top + 1 : bottom + 1]:
            if left < len(row):
                row[left] = grid[top][left]
    return grid


def _choose_sheet(heads: dict[str, list[list[str]]], request: Request) -> str:
    """The one with a wanted heading. A sheet that describes the columns has them below its own headings."""
    if not heads:
        raise InputError("it is empty. Give a row of headings, and a row for each sample.")
    fitting = []
    for name, head in heads.items():
        widths = [sum(map(bool, row)) for row in head]
        top = widths.index(max(widths))
        if any(holds_wanted(head[n], request.wanted) and 2 * widths[n] > widths[top] for n in range(top + 1)):
            fitting.append(name)
    if len(fitting) > 1:
        raise InputError(
            f"the sheets {some(fitting)} could each be the table. To use all, save each as a file in one folder. "
            f"Is one of them meant? {request.settle({'sheet': fitting[0]})}"
        )
    return fitting[0] if fitting else max(heads, key=lambda name: len(heads[name]))


def arrow_column(values: list[Any]) -> pa.Array:
    """Python's values as numbers, as text, or as JSON if some are lists."""
    values = [None if isinstance(value, str) and not value else value for value in values]
    types = set(map(type, values)) - {type(None)}
    if types & {list, dict}:
        return pa.array(
            [None if cell is None else json.dumps(cell, default=str) for cell in values], JSON_CELLS
        )
    if types == {float}:
        return pa.array(values)
    return pa.array([None if value is None else _text(value) for value in values], pa.string())


def _text(value: Any) -> str:
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if not isinstance(value, float):
        return str(value)
    text = str(value).removesuffix(".0")
    return f"{text}0" if text[-4:-3] == "." and "e" not in text else text  # 1.125 must not pass for thousands


def typed_sheet(table: pa.Table, rows: np.ndarray, request: Request) -> Sheet:
    """Keeps numbers and lists. All else, such as dates and booleans, becomes the text that a CSV would hold."""
    described = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features") or {}
    table, categorical = table.flatten(), set()
    columns, unlabelled = table.columns, np.zeros(len(table), bool)
    for place, (name, kind) in enumerate(zip(table.column_names, table.schema.types, strict=True)):
        feature = features.get(name)
        if isinstance(feature, dict) and (classes := feature.get("names")) and pa.types.is_integer(kind):
            is_unlabelled = pc.less(columns[place], 0)  # Hugging Face's classes are numbers, and -1 is none
            columns[place] = pa.chunked_array([classes]).take(pc.if_else(is_unlabelled, None, columns[place]))
            categorical.add(name)
            if not request.every_row and holds_wanted([name], request.wanted[:1]):
                unlabelled |= is_unlabelled.fill_null(False).to_numpy()
        elif pa.types.is_decimal(kind):
            columns[place] = columns[place].cast(pa.string() if not kind.scale else pa.float64())
        elif pa.types.is_duration(kind):
            columns[place] = pa.chunked_array([arrow_column(columns[place].to_pylist())])
        elif not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_nested(kind)):
            if kind != JSON_CELLS:
                with suppress(pa.ArrowException):  # bytes, which are refused if they are used
                    columns[place] = columns[place].cast(pa.string())
            if pa.types.is_dictionary(kind):
                categorical.add(name)
    table = pa.table(columns, table.column_names)
    decimal = decimal_mark(table)
    sheet = Sheet({}, rows, ({"decimal": decimal} if decimal else {}) | request.layout, categorical)
    if unlabelled.any():
        sheet.notes.append(f"left out, as their label is -1, which means none: {unlabelled.sum():,} rows")
    if not request.every_row:
        unlabelled[empty_rows(table)] = True
    return name_columns(sheet, table.column_names, table, np.flatnonzero(~unlabelled), request.every_row)


def frame_sheet(frame: Any, request: Request) -> Sheet:
    """A data frame, an Arrow table, a Hugging Face data set, or a mapping of columns."""
    try:
        if hasattr(frame, "with_format"):
            table = frame.with_format("arrow")[:].replace_schema_metadata(
                frame.features.arrow_schema.metadata
            )
        else:
            table = pa.table(frame.reset_index(drop=True) if hasattr(frame, "reset_index") else frame)
    except (pa.ArrowException, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(
            f"the keys name columns, but these data are no table ({brief(error)}). Give a data frame or a Hugging "
            "Face Dataset, whose columns each hold one type, or leave the column keys out."
        ) from error
    return typed_sheet(table, np.arange(len(table)), request)
