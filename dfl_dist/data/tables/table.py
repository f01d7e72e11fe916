"""The one reader of tables: the rows of a file, of a folder or from memory, read as a schema says."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dfl_dist.data.tables.column import Column, Part
from dfl_dist.data.tables.folders import (
    SPLITS,
    SUFFIXES,
    TRAIN,
    Source,
    files_in,
    folder_sources,
    is_document,
    lone_source,
    name_in,
    suffix_of,
)
from dfl_dist.data.tables.formats import frame_sheet, read_sheet
from dfl_dist.data.tables.schema import Layout, Schema, file_line, layout_of, settle
from dfl_dist.data.tables.sheet import Request, Sheet, heading_key, holds_wanted
from dfl_dist.errors import InputError, did_you_mean, some

_LISTED = 40  # columns in a message
_MAY_BE_TABLES = (".txt", ".dat", ".data", ".json")


class Table:
    """The rows of some sheets, one after another."""

    def __init__(self, sources: list[Source], sheets: list[Sheet]) -> None:
        self.sources, self.sheets = sources, sheets
        self.sizes = [len(sheet.rows) for sheet in sheets]
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self._headings: list[dict[str, list[str]]] = []
        for source, sheet in zip(sources, sheets, strict=True):
            for name, value in source.partition:
                sheet.columns.setdefault(name, pa.chunked_array([pa.repeat(value, len(sheet.rows))]))
            self._headings.append(by_heading(list(sheet.columns)))
            self.notes += [f"{source.name} {note}".strip() for note in sheet.notes]
            self.warnings += [f"In {source.name or 'the table'}, {warning}." for warning in sheet.warnings]
        self.names = united([list(sheet.columns) for sheet in sheets])
        self._names = by_heading(self.names)

    def __len__(self) -> int:
        return sum(self.sizes)

    def has(self, name: str) -> bool:
        """Whether every file has such a column."""
        return all(heading_key(name) in headings for headings in self._headings)

    def column(self, name: str, spec: Mapping[str, Any] | None = None) -> Column:
        parts, key = [], heading_key(name)
        for source, sheet, headings in zip(self.sources, self.sheets, self._headings, strict=True):
            found = [name] if name in sheet.columns else headings.get(key, [])
            if len(found) != 1:
                cure = "Give all files the same columns, or name it in drop_columns."
                raise InputError(
                    f"{source.name or 'it'} has no column {name}.{did_you_mean(name, sheet.columns)} "
                    + (cure if key in self._names and not found else listing(list(sheet.columns)))
                )
            parts.append(Part(source.name, sheet, found[0]))
        return Column(name, parts, (spec or {}).get("missing", []))

    def layouts(self) -> dict[str, Layout]:
        """How each file was read."""
        return {
            source.name or source.path.name: s.layout
            for source, s in zip(self.sources, self.sheets, strict=True)
        }

    def by_file(self, values: Sequence[Any]) -> np.ndarray:
        return np.repeat(values, self.sizes)


def merged_layouts(sites: list[dict[str, Layout]]) -> tuple[Layout, dict[str, Layout]]:
    """What all files share, and what else holds for single ones. The files of several sites may have one name."""

    def common(layouts: list[Layout]) -> Layout:
        return {
            key: value for key, value in layouts[0].items() if all(own.get(key) == value for own in layouts)
        }

    shared, files = common([layout for site in sites for layout in site.values()]), {}
    for name in sorted({name for site in sites for name in site}):
        own = common([site[name] for site in sites if name in site])
        files[name] = {key: value for key, value in own.items() if key not in shared}
    return shared, {name: own for name, own in files.items() if own}


def by_heading(names: list[str]) -> dict[str, list[str]]:
    spellings: dict[str, list[str]] = {}
    for name in names:
        spellings.setdefault(heading_key(name), []).append(name)
    return spellings


def united(headings: list[list[str]]) -> list[str]:
    """The columns of several tables, each in its first spelling."""
    names, known = list(headings[0]), set(map(heading_key, headings[0]))
    for others in headings[1:]:
        added = [name for name in others if others != headings[0] and heading_key(name) not in known]
        names, known = names + added, known | set(map(heading_key, added))
    return names


def listing(names: list[str]) -> str:
    if len(names) > _LISTED:
        names = [*names[: _LISTED // 2], f"{len(names) - _LISTED} more", *names[-_LISTED // 2 :]]
    return f"The columns are {', '.join(names)}."


def open_table(source: Any, schema: Schema, wanted: Sequence[str], every_row: bool = False) -> Table:
    """`source` is a path, or tables in memory: one, a pair (train, test), or a mapping by split."""
    request = Request({}, wanted, every_row=every_row)
    if not isinstance(source, Path):
        return _from_memory(source, schema, request)
    if not source.is_dir():
        return Table([lone_source(source)], [_read(source, schema, request)])
    names = {file: name_in(source, file) for file in files_in(source)}
    files = [file for file, name in names.items() if not layout_of(schema, name).get("skip")]
    sheets: dict[Path, Sheet] = {}
    for file in files:
        if suffix_of(file) in _MAY_BE_TABLES and not re.match("(?i)readme|licen[cs]e", file.name):
            with suppress(InputError):
                sheet = _read(file, schema, replace(request, file=names[file]))
                if holds_wanted(list(sheet.columns), wanted):
                    sheets[file] = sheet
    tables = [file for file in files if suffix_of(file) in SUFFIXES or file in sheets]
    if not (tables := tables or [file for file in files if suffix_of(file) in _MAY_BE_TABLES]):
        raise InputError(f"it holds no table. Give files of one of the types {', '.join(SUFFIXES)}.")
    sources = folder_sources(source, tables)
    if has_splits := any(each.split == TRAIN for each in sources):
        sources = [each for each in sources if each.split is not None]
    used = {each.path for each in sources}
    documents = [file for file in files if file not in used and is_document(file)]
    others = [names[file] for file in files if file not in used and file not in documents]
    if others and (not has_splits or len({each.client for each in sources if each.split == TRAIN}) > 1):
        why = (
            "has none of train, val and test in its name"
            if has_splits
            else "cannot be read as a table with the target"
        )
        raise InputError(
            f"{others[0]} {why}, so a site's rows could be lost. Save it as the others are. Or is it no part of the "
            f"data? {settle(file_line(others[0], skip=True))}"
        )
    for each in sources:
        try:
            sheets[each.path] = sheets.get(each.path) or _read(
                each.path, schema, replace(request, file=each.name)
            )
        except InputError as error:
            raise InputError(f"{each.name}: {error}") from error.__cause__
    table = Table(sources, [sheets[each.path] for each in sources])
    if documents:
        table.notes.append(f"left out, as they are no tables: {some([names[file] for file in documents])}")
    if others:
        table.warnings.append(f"These files are left out, as no split's tables: {some(others)}.")
    return table


def _read(file: Path, schema: Schema, request: Request) -> Sheet:
    """A run's stored layout is tried first. A file that was saved in another way gets one of its own."""
    layout = layout_of(schema, request.file or file.name)
    sheet = None
    if "task" not in schema or schema.get("is_declared"):
        sheet = read_sheet(file, replace(request, layout=layout))
    else:
        # The last row of one file says nothing of another, and neither does its decimal mark if that shows its own.
        own = ("last_row", "decimal") if schema.get("is_for_new_rows") else ()
        with suppress(InputError):
            tried = read_sheet(
                file, replace(request, layout={k: v for k, v in layout.items() if k not in own})
            )
            headings = set(map(heading_key, tried.columns))
            sheet = tried if headings.issuperset(map(heading_key, request.wanted)) else None
        kept: Layout = {key: layout[key] for key in ("encoding", "missing", "percent") if key in layout}
        sheet = sheet or read_sheet(file, replace(request, layout=kept))
    if "decimal" in layout and sheet.layout.get("separator") == layout.get("separator"):
        sheet.layout.setdefault("decimal", layout["decimal"])
    if sheet.layout.get("separator") == ",":
        sheet.layout.setdefault("decimal", ".")
    return sheet


def _from_memory(frames: Any, schema: Schema, request: Request) -> Table:
    if isinstance(frames, tuple | list) and len(frames) == 2:
        frames = {"train": frames[0], "test": frames[1]}
    if isinstance(frames, Mapping) and "train" in frames:
        frames = {name: frames[name] for name in SPLITS if frames.get(name) is not None}
    else:
        frames = {"": frames}
    request = replace(request, layout=schema["file"])
    sources = [Source(Path(name), name, SPLITS.get(name)) for name in frames]
    return Table(sources, [frame_sheet(frame, request) for frame in frames.values()])
