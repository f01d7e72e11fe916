"""One column's cells as numbers, dates, words or texts. Each file's part is read by that file's conventions."""

import json
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dfl_dist.data.tables.dates import Dates, is_future, read_dates, read_times
from dfl_dist.data.tables.formats import JSON_CELLS
from dfl_dist.data.tables.numbers import MISSING, Numbers, plain_text, read_numbers
from dfl_dist.data.tables.schema import Spec, column_line, file_line, settle
from dfl_dist.data.tables.sheet import Sheet
from dfl_dist.data.tables.words import Words, positions
from dfl_dist.errors import InputError

_NEAR = 4  # the factor by which the size of one file's percentages may differ from the others'


class Part(NamedTuple):
    """The cells of a column that one file has."""

    file: str  # its name in a folder
    sheet: Sheet
    heading: str


class Column:
    """`missing` are the marks for a missing value that the schema gives this column."""

    def __init__(self, name: str, parts: list[Part], missing: Sequence[str]) -> None:
        self.name, self.parts, self._own_missing = name, parts, missing
        self._missing = [[*part.sheet.layout.get("missing", ()), *missing] for part in parts]
        self._cells = [part.sheet.columns[part.heading] for part in parts]
        self._starts = [0, *accumulate(map(len, self._cells))]
        self._dates: dict[tuple[Any, ...], list[Dates]] = {}

    @cached_property
    def cells(self) -> list[pa.ChunkedArray]:
        """Each file's cells, as numbers or text, less those that the schema calls missing."""
        parts = []
        for cells, missing in zip(self._cells, self._missing, strict=True):
            is_text = pa.types.is_string(cells.type)
            if not (is_text or pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)):
                raise InputError(
                    f"column {self.name} holds {'lists or bytes' if cells.type == JSON_CELLS else cells.type} in its "
                    "cells. Give each value a column of its own, or name it in drop_columns."
                )
            if missing:
                texts = pc.utf8_trim_whitespace(cells.cast(pa.string()))
                marks = [mark + ending for mark in missing for ending in ("", ".0", ".00", ",0", ",00")]
                cells = pc.if_else(pc.is_in(texts, pa.array(marks)), None, cells)
            parts.append(cells)
        return parts

    @cached_property
    def names(self) -> Words:
        """The cells as they were typed, less the spaces around them."""
        chunks = [chunk for part in self.cells for chunk in _as_text(part).chunks]
        encoded = pa.chunked_array(chunks, pa.large_string()).combine_chunks().dictionary_encode()
        texts = [
            unicodedata.normalize("NFC", text.strip().rstrip("\0")) for text in encoded.dictionary.to_pylist()
        ]
        return Words(texts, encoded.indices.to_numpy())

    @cached_property
    def words(self) -> Words:
        """The same, with "" for a word that means a missing value."""
        return Words(["" if text.lower() in MISSING else text for text in self.names.texts], self.names.codes)

    def places(self, values: list[str]) -> np.ndarray:
        """Each row's place among these values, from 1. It is 0 for a missing cell, and -1 for any other."""
        listed = MISSING.intersection(value.lower() for value in values)  # a schema may list NA as a value
        texts = [
            name if name.lower() in listed else word
            for name, word in zip(self.names.texts, self.words.texts, strict=True)
        ]
        return positions(Words(texts, self.names.codes), ["", *values])

    def texts(self) -> list[Any]:
        """Each row's text as it was typed, or the list that its cell holds."""
        values: list[Any] = []
        for cells in self._cells:
            if cells.type == JSON_CELLS:
                values += [json.loads(cell or '""') for cell in cells.to_pylist()]
            else:
                values += (cells if pa.types.is_nested(cells.type) else _as_text(cells)).to_pylist()
        return ["" if value is None else value for value in values]

    @cached_property
    def numbers(self) -> Numbers:
        found = []
        for part, cells in zip(self.parts, self.cells, strict=True):
            decimal = part.sheet.layout.get("decimal")
            if not decimal and "separator" not in part.sheet.layout and pa.types.is_string(cells.type):
                # In a typed format, text without commas was written by a program.
                decimal = None if pc.any(pc.match_substring(cells, ",")).as_py() else "."
            numbers = read_numbers(cells, decimal)
            if not numbers.units and (unit := part.sheet.units.get(part.heading)):
                numbers.units[unit] = ~np.isnan(numbers.values)
            found.append(numbers)
        if len(found) == 1:
            return found[0]
        kinds, units = (
            self._joined([each.kinds for each in found]),
            self._joined([each.units for each in found]),
        )
        return Numbers(np.concatenate([each.values for each in found]), kinds, units)

    def dates(self, spec: Spec) -> list[Dates]:
        """Each file's dates, or times of day."""
        # Training that met two-digit years has stored a format if they came first.
        is_year_last = spec.keys() >= {"mean", "last_year"} and "format" not in spec
        key = spec["type"], spec.get("format"), spec.get("last_year", 2068), is_year_last
        if key not in self._dates:
            self._dates[key] = []
            for span in self.spans:
                used, codes = np.unique(self.names.codes[span], return_inverse=True)
                words = Words([self.names.texts[n] for n in used.tolist()], codes)
                self._dates[key].append(
                    read_times(words) if key[0] == "time" else read_dates(words, *key[1:])
                )
        return self._dates[key]

    @property
    def spans(self) -> list[slice]:
        return list(map(slice, self._starts, self._starts[1:]))

    def _joined(self, marks: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        joined: dict[str, np.ndarray] = {}
        for span, of_part in zip(self.spans, marks, strict=True):
            for name, rows in of_part.items():
                joined.setdefault(name, np.zeros(self._starts[-1], bool))[span] = rows
        return joined

    def amounts(self, spec: Spec, size: float | None = None) -> np.ndarray:
        """The numbers that the cells must be, with NaN for a missing one. `size` is that of a usual percentage."""
        if spec["type"] in ("date", "time"):
            return self._days(spec)
        values, kinds, units = self.numbers
        if not (kinds or units or spec["type"] == "boolean" or "unit" in spec):
            return values
        as_category = column_line(self.name, type="category")
        if (stray := kinds.get("stray")) is not None:
            missing = self.missing_line(self._text(int(stray.argmax())))
            what = "yes or no" if spec["type"] == "boolean" else "a number"
            self.refuse(
                stray, f"which is not {what}. Correct it. Or is it meant? {settle(missing, as_category)}"
            )
        if (doubtful := kinds.get("doubtful")) is not None:
            lines = (file_line(self.parts[self._part(doubtful)].file, decimal=mark) for mark in ".,")
            self.refuse(
                doubtful, f"which can be read in two ways. Which is the decimal mark? {settle(*lines)}"
            )
        if spec["type"] == "boolean" or "flag" in kinds:
            beyond = (values != 0) & (values != 1) & ~np.isnan(values)
            if spec["type"] == "boolean":
                self.refuse(beyond, "but the column takes only yes or no, or 1 or 0. Correct it.")
            elif beyond.any() or not 0 <= spec.get("mean", 0) <= 1:
                self.refuse(
                    kinds["flag"], f"which is not a number. Correct it. Or is it meant? {settle(as_category)}"
                )
        unit = plain_text(spec.get("unit", "")) or next(iter(units), "")
        for other in units.keys() - {unit}:
            cure = f"Convert it to one unit. Or are these codes? {settle(as_category)}"
            self.refuse(units[other], f"which is in {other}, but the column is in {unit}. {cure}")
        return self._percentages(spec, size) if unit == "%" else values

    def _percentages(self, spec: Spec, size: float | None) -> np.ndarray:
        """Reconciles 55% with a bare 0.55, as a spreadsheet stores it, or a bare 55."""
        values = self.numbers.values.copy()
        signed = self.numbers.units.get("%", np.zeros(len(values), bool))
        if not size and "mean" in spec:
            size = float(np.hypot(spec["mean"], spec.get("scale", 0)))
        # The cells that are not written as the schema's column is, and their factor if that means fractions.
        others, factor = (~signed & ~np.isnan(values), 100.0) if spec.get("unit") else (signed, 0.01)
        for part, span in zip(self.parts, self.spans, strict=True):
            rows = span.start + np.flatnonzero(others[span])
            meaning = part.sheet.layout.get("percent")
            if not meaning and size and values[rows].any():
                own = np.sqrt(np.mean(values[rows] ** 2)) / size
                fits = {"points": 1 / _NEAR < own < _NEAR, "fractions": 1 / _NEAR < own * factor < _NEAR}
                if not (meaning := next((name for name in fits if fits[name]), None)):
                    lines = (file_line(part.file, percent=name) for name in fits)
                    self.refuse(
                        np.isin(np.arange(len(values)), rows),
                        f"and only some of the column's values have a percent sign. Write all alike. Or does a bare "
                        f"number count points, as 55, or fractions, as 0.55? {settle(*lines)}",
                    )
            if meaning == "fractions":
                values[rows] = (values[rows] * factor).round(12)  # 0.55 * 100 is not 55
        return values

    def _days(self, spec: Spec) -> np.ndarray:
        parts = self.dates(spec)
        kinds, name = self._joined([part.kinds for part in parts]), self.name
        years = np.concatenate([part.years for part in parts])
        if kinds["stray"].any():
            cures = settle(
                self.missing_line(self._text(int(kinds["stray"].argmax()))),
                column_line(name, type="date", format="%Y%m%d"),
                column_line(name, type="category"),
            )
            self.refuse(kinds["stray"], f"which is not a {spec['type']}. Correct it. Or is it meant? {cures}")
        if "doubtful" in kinds:
            forms = ("%d/%m/%y", "%m/%d/%y", "%y/%m/%d") if years.max() >= 0 else ("%d/%m/%Y", "%m/%d/%Y")
            orders = (column_line(name, type="date", format=form) for form in forms)
            self.refuse(
                kinds["doubtful"], f"which can be read in two ways. Which comes first? {settle(*orders)}"
            )
        if "last_year" not in spec:
            latest = (1999, np.datetime64("today", "Y").item().year)
            lines = (column_line(name, type="date", last_year=year) for year in latest)
            self.refuse(
                is_future(years), f"whose century is not clear. What is the latest year? {settle(*lines)}"
            )
        return np.concatenate([part.values for part in parts])

    def missing_line(self, *texts: str) -> str:
        """The line of schema that adds these marks for a missing value."""
        return column_line(self.name, missing=list(dict.fromkeys([*self._own_missing, *texts])))

    def refuse(self, faulty: np.ndarray, why: str) -> None:
        if faulty.any():
            raise InputError(f"{self.quote(faulty)}, {why}")

    def quote(self, marked: np.ndarray) -> str:
        """The first of the marked cells, and where a user finds it."""
        row, others, place = int(marked.argmax()), int(marked.sum()) - 1, self._part(marked)
        part, text = self.parts[place], self._text(row)
        where = f"row {part.sheet.rows[row - self._starts[place]]}" + (
            f" of {part.file}" if part.file else ""
        )
        more = f" (and the like in {others:,} more)" if others else ""
        return f"column {self.name} {f'holds {text[:40]!r}' if text else 'is empty'} in {where}{more}"

    def _part(self, marked: np.ndarray) -> int:
        return int(np.searchsorted(self._starts, marked.argmax(), side="right")) - 1

    def _text(self, row: int) -> str:
        place = int(np.searchsorted(self._starts, row, side="right")) - 1
        return _as_text(self._cells[place].slice(row - self._starts[place], 1))[0].as_py().strip()


def _as_text(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_floating(cells.type):  # pandas makes floats of whole numbers that have gaps
        is_whole = pc.and_(pc.equal(cells, pc.floor(cells)), pc.less(pc.abs(cells), 1e18))
        whole = pc.if_else(is_whole, cells, None).cast(pa.int64(), safe=False)
        cells = pc.coalesce(whole.cast(pa.string()), cells.cast(pa.string()))
    return cells.cast(pa.large_string()).fill_null("")
