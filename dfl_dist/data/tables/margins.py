"""Finds the rows at a table's edges that are no samples: units above, and totals and notes below.

They are known by their values, so their language does not matter.
"""

import re
from functools import cache

import numpy as np
import pyarrow as pa

from dfl_dist.data.tables.numbers import is_number, plain_text, read_numbers

_COLUMNS, _ROWS = 40, 100  # that are looked at, at each edge
_ABOVE, _BELOW = 3, 30  # the most rows of units, and of totals and notes
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)


class Margins:
    """Rows are counted among `filled`, the table's rows that hold something."""

    def __init__(self, table: pa.Table, filled: np.ndarray, decimal: str | None) -> None:
        self._filled, self._decimal, self._columns = filled, decimal, table.columns[:_COLUMNS]
        self.texts: dict[int, list[str]] = {}
        for rows in (range(len(filled))[:_ROWS], range(len(filled))[-_ROWS:]):
            places = filled[rows.start : rows.stop]
            near = (cells[places[0] : places[-1] + 1].take(places - places[0]) for cells in self._columns)
            for row, *cells in zip(rows, *(cells.to_pylist() for cells in near), strict=True):
                self.texts[row] = ["" if cell is None else str(cell).strip() for cell in cells]
        self._by_column = [list(filter(None, texts)) for texts in zip(*self.texts.values(), strict=True)]
        head = ([text for text in texts[:40] if plain_text(text)] for texts in self._by_column)
        self._numeric = [n for n, texts in enumerate(head) if 3 * sum(map(is_number, texts)) > 2 * len(texts)]
        self._numbers = cache(self._read_numbers)

    def first_sample(self, least: int) -> int:
        """Below the rows that have words over at least so many columns of numbers, and nothing that another row has."""
        for row in range(min(_ABOVE, len(self._filled) - 1)):
            cells = self.texts[row]
            if re.fullmatch(r"[-=+:| ]*", "".join(cells)) and re.search("---|===", " ".join(cells)):
                continue  # the rule below the headings of a database's export
            over = [cells[n] for n in self._numeric if plain_text(cells[n])]
            others = [n for n, cell in enumerate(cells) if plain_text(cell) and n not in self._numeric]
            if len(over) < (2 if others else least) or any(map(is_number, over)):
                return row
            if not all(self._is_unique(n, cells[n]) for n in others):
                return row
        return min(_ABOVE, len(self._filled) - 1)

    def last_sample(self, first: int, is_apart: np.ndarray, may_be_sparse: bool) -> int:
        """`is_apart` marks the rows that follow an empty one or have their own width."""
        count = len(self._filled)
        labelled = count
        while labelled > max(first + 1, count - _BELOW) and self._label(labelled - 1) is not None:
            labelled -= 1
        end = count
        for row in reversed(range(labelled, count)):
            if not self._is_note(row, bool(is_apart[labelled : row + 1].any()), may_be_sparse):
                break
            end = row
        # Totals may be followed by other statistics, but only by rows that have a label.
        for row in range(max(first + 2, end - 5), end):
            is_last = row == end - 1 or all(self._has_odd_label(other) for other in range(row, end))
            if is_last and self._is_summary(first, row):
                return row - 1
        return end - 1

    def _is_unique(self, column: int, text: str) -> bool:
        return self._by_column[column].count(text) == 1

    def _label(self, row: int) -> int | None:
        """The column of a row's first cell, if that is a word which no other row has there."""
        place = next((n for n, cell in enumerate(self.texts[row]) if cell), None)
        if place is None or is_number(text := self.texts[row][place]) or not plain_text(text):
            return None
        return place if self._is_unique(place, text) else None

    def _has_odd_label(self, row: int) -> bool:
        """Whether the label stands among numbers, categories or numbered ids, or beside gaps."""
        if (place := self._label(row)) is None:
            return False
        column = self._by_column[place]
        numbered = {text for text in column if re.search(r"\d", text)}
        is_unnumbered = self.texts[row][place] not in numbered and 2 * len(numbered) > len(column)
        is_sparse = any(not cell and n not in self._numeric for n, cell in enumerate(self.texts[row]))
        return place in self._numeric or 1.3 * len(set(column)) < len(column) or is_unnumbered or is_sparse

    def _is_note(self, row: int, is_apart: bool, may_be_sparse: bool) -> bool:
        cells = [cell for cell in self.texts[row] if cell]
        is_prose = bool(re.search(r"[\s:：]|[^\0-\u2e7f]{4}", cells[0]))
        if 2 * len(cells) > len(self._columns):  # as in `Exported:,2024-12-31`
            return is_apart and bool(re.search(r"[^\W\d]:( |$)", cells[0]))
        if self._label(row) in self._numeric:
            return is_apart or is_prose
        return is_apart and is_prose if may_be_sparse else is_apart or (is_prose and len(cells) == 1)

    def _is_summary(self, first: int, row: int) -> bool:
        cells, place = self.texts[row], self._label(row)
        if place is not None and _TOTAL.fullmatch(cells[place]) and self._numeric:
            return True
        columns = [n for n in self._numeric if is_number(cells[n])][:6]
        is_labelled = self._has_odd_label(row)
        if not columns or not (is_labelled or any(self._is_large(row, n) for n in columns)):
            return False
        sums = means = 0
        for column in columns:
            above, value = self._numbers(column)[first:row], self._numbers(column)[row]
            if len(above := above[~np.isnan(above)]) >= (4 if is_labelled else 9):
                is_sum = abs(value - above.sum()) <= 1e-3 * abs(value) + 1e-9
                sums += bool(is_sum and value and value not in above)
                means += bool(abs(value - above.mean()) < 0.02 * above.std())
        return 2 * (sums + means) >= len(columns) and (
            sums > 0 or (is_labelled and means == len(columns) > 1)
        )

    def _is_large(self, row: int, column: int) -> bool:
        """Whether a number is beyond those near it, which spares most tables a reading of whole columns."""
        near = pa.chunked_array([[self.texts[n][column] for n in range(max(0, row - 20), row + 1)]])
        sizes = np.nan_to_num(np.abs(read_numbers(near, self._decimal).values))
        return bool(sizes[-1] / 2 > sizes[:-1].max())

    def _read_numbers(self, column: int) -> np.ndarray:
        return read_numbers(self._columns[column], self._decimal).values[self._filled]
