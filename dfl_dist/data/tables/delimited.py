"""Reads CSV and TSV, whatever their separator."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from dfl_dist.data.tables.sheet import HEAD, Request, Sheet, find_header, find_table, holds_wanted
from dfl_dist.errors import InputError

_SEPARATORS = ",\t;| "
_BLOCK, _LONGEST = 1 << 20, 1 << 26  # bytes that stay in the cache, and of the longest row
_RAGGED = 10_000  # rows of another width; more are no notes or comments


def read_delimited(data: bytes, request: Request) -> Sheet:
    """`data` are UTF-8. Every cell is read as text, so that a name such as 007 or NA stays as it was typed."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST))
    layout, saved = request.layout, data
    separator = layout.get("separator")
    if not separator or not (layout.get("header_row") == 0 or _fit(data, separator, request.wanted)[0]):
        marks = (separator or "") + _SEPARATORS
        found = max(marks, key=lambda mark: _fit(data, mark, request.wanted)[: 1 if separator else None])
        if separator and found != separator:  # a schema that sites share was written for another site's file
            layout = {key: value for key, value in layout.items() if key not in ("decimal", "quote")}
        separator = found
    if separator == "\t" and "quote" not in layout and _stray_quote(data, separator):
        layout = layout | {"quote": ""}  # a TSV of sentences quotes no cell
    quote = layout.get("quote", '"')
    # Arrow takes no space before a quote, and no runs of spaces.
    if separator == " " or (quote and f"{separator} {quote}".encode() in data[: 1 << 20]):
        tidy = io.StringIO()
        csv.writer(tidy, delimiter=separator).writerows(_records(data, separator, quote))
        data, quote = tidy.getvalue().encode(), '"'
    head = list(islice(_records(data, separator, quote), max(HEAD, layout.get("header_row", 0) + HEAD // 2)))
    header = find_header(head, request)
    names = _headings(head, header)
    request = replace(request, layout=layout | {"separator": separator, "header_row": header})
    try:
        table, rows, ragged = _parse(
            data, separator, quote, len(names), header, _BLOCK * (1 + len(names) // 200)
        )
    except pa.ArrowInvalid:  # a row did not fit into a block
        table, rows, ragged = _parse(data, separator, quote, len(names), header, _LONGEST)
    spans_lines = "quote" not in layout and (not len(rows) or rows[-1] < saved.count(b"\n"))
    if spans_lines and (row := _stray_quote(saved, separator)):
        raise InputError(
            f"a quote in row {row} is not closed at the end of its cell. Put the cell in quotes, and double the "
            f"quotes inside it. Or are quotes plain characters here? {request.settle({'quote': ''})}"
        )
    if request.every_row and len(names) > 1 and re.search(rb"\n\s*\n|\r\r|\n *\Z", data):
        records = enumerate(_records(data, separator, quote), 1)  # Arrow gives an empty line empty cells
        is_line = ~np.isin(rows, [n for n, cells in records if len(cells) < 2 and not "".join(cells).strip()])
        table, rows = table.filter(is_line), rows[is_line]
    sheet = find_table(names, table, rows, request, list(ragged))
    if faults := sheet.rows[np.isin(sheet.rows, list(ragged))].tolist():
        cells = ragged[faults[0]]
        raise InputError(
            f"row {faults[0]} has {len(cells)} cell(s), but the table has {len(names)} columns: "
            f"{separator.join(cells)!r:.80}. Give each row a cell for each column, and put a cell that holds "
            f"{separator!r} in quotes. Or does the table end above it? {request.settle({'last_row': faults[0] - 1})}"
        )
    return sheet


def _records(data: bytes, separator: str, quote: str, strict: bool = False) -> Iterator[list[str]]:
    lines = io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")
    return csv.reader(
        lines, delimiter=separator, quotechar=quote or None, skipinitialspace=True, strict=strict
    )


def _fit(data: bytes, separator: str, wanted: Sequence[str]) -> tuple[bool, int, bool]:
    """Whether a separator cuts out a wanted heading, how many rows it cuts alike, and whether it cuts none.

    csv.Sniffer fails on titles and decimal commas.
    """
    lines = data[: 1 << 20].rpartition(b"\n")[0] or data
    head = list(filter(None, islice(_records(lines, separator, '"'), HEAD)))
    header = next((row for row in head[: HEAD // 10] if holds_wanted(row, wanted)), None)
    widths = Counter(map(len, head))
    width, count = max(widths.items(), key=lambda item: item[::-1], default=(0, 0))
    cuts = width > 1 and (len(header) > 1 if header else separator != " ")
    return header is not None, count if cuts else 0, max(widths, default=0) < 2


def _stray_quote(data: bytes, separator: str) -> int | None:
    """The line of a quote that would take in the rows below it, which Arrow lets it do without a word."""
    mark = re.escape(separator).encode()
    opening = rb'"(?<![^\r\n' + mark + rb']")'
    # The first branch passes over the cells that are closed on their own line.
    cells = re.finditer(opening + rb'(?:(?:[^"\r\n]++|"")*+" *(?=[\r\n' + mark + rb"]|\Z)|())", data)
    if not (opened := next((cell for cell in cells if cell[1] is not None), None)):
        return None
    line = len(data[: opened.start() + 1].splitlines())
    counts = [text.count(separator.encode()) for text in data.splitlines()[line - 1 :] if text.strip()]
    if counts[0] and len(set(counts[:-HEAD] or counts)) == 1:  # every line is a whole row
        return line
    row = 1
    try:
        for _ in _records(data, separator, '"', strict=True):
            row += 1
    except csv.Error:
        return row
    return None


def _headings(head: list[list[str]], header: int) -> list[str]:
    """As many as the rows have cells."""
    body = [row for row in head[header:] if "".join(row).strip() and not row[0].startswith("# ")]
    width = Counter(map(len, body or head[header - 1 :])).most_common(1)[0][0]
    if not header:
        return list(map(str, range(width)))
    names = [re.sub(r"^#\s*(?=\w)(?!of )", "", head[header - 1][0]), *head[header - 1][1:]]
    if any(cell.strip() for row in [names, *body] for cell in row[min(width, len(names)) :]):
        # They differ by more than separators at the ends of lines. R gives its row names no heading.
        firsts = [row[0] for row in body] or [""]
        are_names = len(body) >= 10 or not firsts[0].isdigit() or firsts[:3] == ["1", "2", "3"]
        has_row_names = 2 < width == len(names) + 1 and are_names and len(set(firsts)) == len(body)
        return ["", *names] if has_row_names else names
    return (names + [""] * width)[:width]


def _parse(
    data: bytes, separator: str, quote: str, width: int, header: int, block: int
) -> tuple[pa.Table, np.ndarray, dict[int, list[str]]]:
    """The rows below the headings, their numbers, and the cells of those that were cut or filled to the width."""
    skipped: dict[int, str] = {}

    def on_other_width(row: arrow_csv.InvalidRow) -> str:
        skipped[row.number] = row.text
        return "skip"

    names = list(map(str, range(width)))
    table = arrow_csv.read_csv(
        pa.BufferReader(data),
        # With threads, Arrow does not know the number of a row.
        arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=block),
        arrow_csv.ParseOptions(
            delimiter=separator,
            quote_char=quote or False,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=on_other_width,
        ),
        arrow_csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            check_utf8=False,
        ),
    )
    rows = np.delete(np.arange(1, len(table) + len(skipped) + 1), np.array(list(skipped), int) - 1)
    first = int(np.searchsorted(rows, header, side="right"))
    table, rows = table.slice(first), rows[first:]
    odd = (n for n, text in skipped.items() if n > header and text.strip(f" \t{separator}"))
    odd = (n for n in odd if not re.match(r"#(\s|\D*$)|```", skipped[n]))  # comments
    ragged = {n: next(_records(skipped[n].encode(), separator, quote)) for n in islice(odd, _RAGGED)}
    if ragged:
        fitted = zip(*((cells + [""] * width)[:width] for cells in ragged.values()), strict=True)
        table = pa.concat_tables([table, pa.table([pa.array(cells, pa.string()) for cells in fitted], names)])
        rows = np.append(rows, list(ragged))
        if (np.diff(rows) < 0).any():
            table, rows = table.take(np.argsort(rows)), np.sort(rows)
    return table, rows, ragged
