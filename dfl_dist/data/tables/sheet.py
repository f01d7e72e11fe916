"""Finds the table among a file's rows: its headings, and the rows that are samples."""

import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dfl_dist.data.tables.margins import Margins
from dfl_dist.data.tables.numbers import UNIT, is_number, plain_text
from dfl_dist.data.tables.schema import Layout, file_line, settle
from dfl_dist.errors import InputError, some

HEAD = 200  # the rows that a file's layout is judged by
_JUDGED = 40  # columns
_DECIMAL = r"^\s*[<>]?\s*[-+]?(\d+[{0}](\d\d?|\d{{4,}})|(0|\d{{4,}})[{0}]\d+)\s*%?\s*$"


@dataclass(frozen=True)
class Request:
    """How one file is to be read."""

    layout: Layout  # what the schema says
    wanted: Sequence[str]  # headings, the target's first, which tell the table from titles and other sheets
    file: str = ""  # its name in a folder
    every_row: bool = False  # whether a row of empty cells is a sample

    def settle(self, *layouts: Layout) -> str:
        return settle(*(file_line(self.file, **layout) for layout in layouts))


@dataclass
class Sheet:
    """The columns of one file."""

    columns: dict[str, pa.ChunkedArray]
    rows: np.ndarray  # the number of each row, as an editor or a spreadsheet shows it
    layout: Layout  # the schema's, and what was inferred
    categorical: set[str] = field(default_factory=set)  # by the file's own word
    units: dict[str, str] = field(default_factory=dict)  # from a row of units
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@lru_cache(1 << 16)
def heading_key(name: str) -> str:
    """What two spellings of a heading share, such as `Chest Pain` and `chest_pain`."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())


def holds_wanted(cells: Sequence[str], wanted: Sequence[str]) -> bool:
    """NumPy writes # before its headings."""
    keys = map(heading_key, [*cells, *(cell.lstrip("# ") for cell in cells[:1])])
    return not set(map(heading_key, wanted)).isdisjoint(keys)


def find_header(head: Sequence[Sequence[str]], request: Request) -> int:
    """The number of the row of headings: the first that is as full as most, and has a wanted heading if any does."""
    counts = [sum(map(bool, map(str.strip, row))) for row in head]
    if not any(counts):
        raise InputError("it is empty. Give a row of headings, and a row for each sample.")
    if (declared := request.layout.get("header_row")) is not None:
        if declared and not any(counts[declared - 1 : declared]):
            raise InputError(f"the schema's header_row is {declared}, and there are no headings in that row.")
        return declared
    usual = statistics.median_high([count for count in counts if count][-HEAD // 2 :])
    full = [n for n, row in enumerate(head) if counts[n] and counts[n] + (not row[0].strip()) >= usual]
    full.sort(key=lambda n: head[n][0].startswith("#"))  # a comment may repeat the headings in other words
    wide = [n for n, count in enumerate(counts) if 2 * count > usual]
    header = next((n for n in full[:20] + wide[:20] if holds_wanted(head[n], request.wanted)), full[0])
    if _is_a_sample(head[header], [row for row in head[header + 1 :] if row != head[header]]):
        raise InputError(
            f"row {header + 1} looks like a sample, so the file may have no headings. Its columns are then named 0, "
            f"1, 2 and so on. {request.settle({'header_row': 0}, {'header_row': header + 1})}"
        )
    return header + 1


def _is_a_sample(row: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Whether all cells but an id are numbers or recur in their columns. Years and wavelengths count up."""
    cells = [(place, cell) for place, cell in enumerate(row[:_JUDGED]) if cell.strip()]
    numbers = [int(cell) for _, cell in cells if cell.isdecimal()]
    if len(numbers) >= len(cells) - 1 > 0 and len(set(np.diff(numbers))) == 1 and numbers[0] < numbers[-1]:
        return False
    odd = [
        place
        for place, cell in cells
        if not (is_number(cell) and not re.search("[a-df-z]", cell.lower()))
        and not any(other[place : place + 1] == [cell] for other in below)
    ]
    if len(odd) == 1 and len(cells) > 2 and all(len(other) == len(row) for other in below[:1]):
        return bool(below) and bool(re.search(r"\d", row[odd[0]])) and not is_number(below[0][odd[0]])
    return not odd and bool(below)


def find_table(
    names: Sequence[str], table: pa.Table, rows: np.ndarray, request: Request, ragged: Sequence[int] = ()
) -> Sheet:
    """The samples among the rows below the headings of a file that a person may have laid out.

    `ragged` are the numbers of the rows that had another number of cells, and were cut or filled to fit.
    """
    layout = dict(request.layout)
    count = int(np.searchsorted(rows, layout.get("last_row") or np.inf, side="right"))
    table, rows = table.slice(0, count), rows[:count]
    empty, is_text = empty_rows(table), holds_wanted(names[:1], request.wanted)
    is_row = np.ones(len(rows), bool)
    if len(names) > 1:  # comments that were filled up to the width, and the headings once more
        for row in empty_rows(table.remove_column(0)).tolist() if not is_text else ():
            is_row[row] = not str(table[0][row].as_py()).startswith(("# ", "```"))
        is_row[_rows_where(table, lambda cells, place: _is_text(cells, names[place]))] = False
    is_row[empty] = False
    sheet, filled = Sheet({}, rows, layout), np.flatnonzero(is_row)
    if request.every_row and len(
        empty
    ):  # unless all samples have an id or the like, so that it is only a gap
        others = (table[n] for n, name in enumerate(names) if not holds_wanted([name], request.wanted))
        is_row[empty] = all(is_blank(cells)[filled].mean() > 0.1 for cells in others if len(filled))
    if len(filled):
        if decimal := layout.get("decimal") or decimal_mark(table):
            layout["decimal"] = decimal
        margins = Margins(table, filled, decimal)
        first, last = margins.first_sample(2 if request.every_row and len(names) < 3 else 1), len(filled) - 1
        if "last_row" not in layout:
            is_apart = np.isin(rows[filled], ragged) | np.append(False, np.diff(rows[filled]) > 1)
            last = margins.last_sample(first, is_apart, may_be_sparse=request.every_row or is_text)
        if first:
            for name, text in zip(names, margins.texts[first - 1], strict=False):
                if re.fullmatch(UNIT, unit := plain_text(text).strip("[]()")) and unit != "%":
                    sheet.units[name.strip()] = unit
            sheet.notes.append(
                f"left out, as units or descriptions: row {some(rows[filled[:first]].tolist())}"
            )
            is_row[: filled[first]] = False
        if below := rows[filled[last + 1 :]].tolist():
            sheet.notes.append(f"left out, as totals or notes: row {some(below)}")
            is_row[filled[last] + 1 :] = False
    return name_columns(sheet, names, table, np.flatnonzero(is_row), request.every_row)


def name_columns(
    sheet: Sheet, names: Sequence[str], table: pa.Table, kept: np.ndarray, every_row: bool
) -> Sheet:
    """Fills a sheet with these rows. A repeated heading gets a number, as pandas gives it."""
    if not len(kept):
        raise InputError("it has no rows below its headings. Give a row for each sample.")
    is_block = kept[-1] - kept[0] == len(kept) - 1
    table, sheet.rows = table.slice(kept[0], len(kept)) if is_block else table.take(kept), sheet.rows[kept]
    seen: Counter[str] = Counter()
    for place, (heading, column) in enumerate(zip(names, table.columns, strict=True)):
        name = " ".join(unicodedata.normalize("NFC", heading).split())
        if not name or re.fullmatch(r"Unnamed: 0|__index_level_\d+__", name):
            is_filled = not is_blank(column).all()
            if is_filled and place and not name:
                sheet.warnings.append(f"column {place + 1} is left out, as it has no heading")
            if not (is_filled and (name or not place) and every_row):
                continue
            name = "row_name"  # as R and pandas write it; it is no input, but says whose row an answer is for
        sheet.columns[f"{name}.{seen[name]}" if seen[name] else name] = column
        seen[name] += 1
    return sheet


def is_blank(cells: pa.ChunkedArray, *_: int) -> np.ndarray:
    if pa.types.is_string(cells.type):
        return _is_text(pc.utf8_trim_whitespace(cells), "")
    return cells.is_null(nan_is_null=True).to_numpy()


def empty_rows(table: pa.Table) -> np.ndarray:
    return _rows_where(table, is_blank)


def _is_text(cells: pa.ChunkedArray, text: str) -> np.ndarray:
    if not pa.types.is_string(cells.type):
        return np.zeros(len(cells), bool)
    return pc.equal(cells, text).fill_null(not text).to_numpy()


def _rows_where(table: pa.Table, test: Callable[[pa.ChunkedArray, int], np.ndarray]) -> np.ndarray:
    """The rows in which the cells of every column, with its place, pass a test."""
    passes = np.ones(len(table), bool)
    for place in range(table.num_columns):
        if passes.any():
            passes[passes] = test(table[place].filter(passes) if place else table[0], place)
    return np.flatnonzero(passes)


def decimal_mark(table: pa.Table) -> str | None:
    """The mark that the first rows show, if they show only one."""
    head = table.select(range(min(HEAD, table.num_columns))).slice(0, HEAD)
    texts = [chunk for column in head.columns if pa.types.is_string(column.type) for chunk in column.chunks]
    cells = pa.chunked_array(texts, pa.string()).combine_chunks()
    seen = [mark for mark in ".," if pc.any(pc.match_substring_regex(cells, _DECIMAL.format(mark))).as_py()]
    return seen[0] if len(seen) == 1 else None
