"""Reads a text file as an edge list or a matrix, as people, spreadsheets, networkx, R and pandas write them.

Only lines that cannot be part of the graph are skipped. A file that could be read in two ways is refused.
"""

import logging
import re
import unicodedata
from collections import Counter

import numpy as np
from scipy.sparse import csr_array

from dfl_dist.errors import InputError
from dfl_dist.topology.cells import ADVICE, CELL_ERROR, Row, cell_value, split_rows
from dfl_dist.topology.custom import as_number, from_edges, from_matrix, in_order
from dfl_dist.topology.weights import check_size

log = logging.getLogger(__name__)

# The titles of an edge list's two columns of nodes, in lower case and without punctuation.
_NODE = "(node|client|vertex|peer|agent|end|endpoint|endnodes|id|site|var|v|column|col)"
_SOURCE = f"{_NODE}?(source|src|from|sender|start|origin){_NODE}?(id)?"
_TARGET = f"{_NODE}?(target|tgt|dst|dest|destination|to|receiver|end){_NODE}?(id)?"
_OTHER_TITLES = [(f"{_NODE}[1aiu]", f"{_NODE}[2bjv]"), (_NODE, "neighbou?r|peer"), ("u", "v"), ("i", "j")]
# The rows that are edges, the columns of their two nodes, and the column of their weights.
_Layout = tuple[list[Row], tuple[int, ...], int | None]


def read_table(source: str, text: str) -> csr_array:
    """The mixing matrix W that `text` describes. `source` names the file in errors."""
    check_size(text.count("\n") - 1, f"topology: {source}", "Use a sparser graph.")
    if rows := split_rows(source, text):
        if (matrix := _matrix(source, rows)) is not None:
            return matrix
        if edges := _edges(*(_under_header(rows) or _without_header(rows))):
            return from_edges(source, edges)
    raise InputError(f"topology: {source} holds no edges{' under its header' if rows else ''}. {ADVICE}")


def _matrix(source: str, rows: list[Row]) -> csr_array | None:
    """W, if the last rows are a square of weights. Names may stand above it, and in a margin beside it."""
    width = len(rows[-1].cells)
    for margin in (1, 0):
        size = width - margin
        above, body = rows[:-size], rows[-size:]
        if size < 2 or len(body) < size or any(len(row.cells) != width for row in body):
            continue
        beside = [row.cells[0] for row in body] if margin else None
        names = _names(above[-1].cells, beside, size) if above else None
        titles = [row.cells for row in (above[:-1] if names else above) if len(row.cells) > 1]
        if (margin and not names) or any(None not in map(cell_value, cells) for cells in titles):
            continue
        values = np.array([[cell_value(cell) for cell in row.cells[margin:]] for row in body], float)
        if np.isnan(values[:, 0]).all() or (size < 4 and not margin and _may_be_edges(values)):
            continue
        if np.isnan(values).any():
            row, column = np.argwhere(np.isnan(values))[0]
            cell = body[row].cells[margin + column]
            raise body[row].error(f"{cell!r} is not a number. Give every entry of the matrix, 0s too.")
        if not names:
            return from_matrix(source, values)
        ordered = in_order(names[0])
        across, down = (list(map(side.index, ordered)) for side in names)
        return from_matrix(source, values[np.ix_(down, across)], ordered)
    return None


def _names(header: list[str], beside: list[str] | None, size: int) -> tuple[list[str], list[str]] | None:
    """The nodes of a matrix's columns and of its rows, if `header` names them."""
    corner, across = header[:-size], header[-size:]
    # With a number in the corner, this is the first row and column of a symmetric matrix.
    if (
        len(set(across)) < size
        or len(corner) > bool(beside)
        or (corner and cell_value(corner[0]) is not None)
    ):
        return None
    if beside and sorted(beside) == sorted(across):
        return across, beside
    counted = [[str(first + i) for i in range(size)] for first in (0, 1)]
    # Column titles such as V1, V2, ... only count the columns.
    if [re.sub(r"^\D*", "", name) for name in across] in counted and beside in (None, *counted):
        return None if as_number(across[0]) is not None and (size < 3 or beside) else (counted[0], counted[0])
    return (across, across) if not beside and all(cell_value(name) is None for name in across) else None


def _may_be_edges(values: np.ndarray) -> bool:
    """Whether a square of two or three rows could be meant as that many edges."""
    ends = values[:, :2]
    if not np.isfinite(ends).all():
        return True
    adjacency = len(values) == 3 and (values == values.T).all() and not values.diagonal().any()
    return not ((ends % 1).any() or adjacency or (ends.max() <= 1 and (len(values) == 3 or ends.all())))


def _edges(rows: list[Row], columns: tuple[int, ...], weight: int | None) -> list[tuple]:
    """The (node, node, weight) triples. It refuses a slip or a stray line that would pass for a node."""
    ends = [_ends(row, [row.cell(column) for column in columns]) for row in rows]
    counts = Counter(node for pair in ends for node in pair)
    numbered = 2 * sum(isinstance(node, int) for node in counts) > len(counts)
    spellings: dict[str, str] = {}
    for row, pair in zip(rows, ends, strict=True):
        for name in (node for node in pair if isinstance(node, str)):
            if numbered and counts[name] == 1:
                raise row.error(f"{name!r} is not a number, as the other nodes are. {ADVICE}")
            # A typist hardly sees case, spacing, a last full stop or Unicode's forms.
            plain = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".,;\0").split())
            if (other := spellings.setdefault(plain, name)) != name:
                raise row.error(f"the nodes {other!r} and {name!r} look like one. Spell them alike.")
    return [(*pair, cell_value(row.weight or row.cell(weight))) for row, pair in zip(rows, ends, strict=True)]


def _ends(row: Row, cells: list[str]) -> list[int | str]:
    if not all(cells):
        raise row.error(f"an edge needs two nodes. {ADVICE}")
    ends: list[int | str] = []
    for cell in cells:
        if isinstance(number := as_number(cell), float) or re.fullmatch(CELL_ERROR, cell):
            fault = f"{cell} is not a node: those are names or whole numbers."
            raise row.error(f"{fault} If this is a matrix, it must have as many rows as columns.")
        ends.append(cell if number is None else number)
    return ends


def _under_header(rows: list[Row]) -> _Layout | None:
    """The layout that a header such as `source,target,weight` gives."""
    for header in rows[:20]:
        words = [re.sub(r"[\W_]", "", cell.lower()) for cell in header.cells]
        for patterns in [(_SOURCE, _TARGET), *(_OTHER_TITLES if header is not rows[-1] else [])]:
            matches = ([i for i, word in enumerate(words) if re.fullmatch(title, word)] for title in patterns)
            if len(set(columns := tuple(found[0] for found in matches if found))) < 2:
                continue
            others = [row for row in rows if row.cells != header.cells]
            if any(header.cells[column] in row.cells for row in others for column in columns):
                continue  # `u v` is an edge if those nodes have other edges.
            body = [row for row in others if row.line > header.line]
            if body and len(body[0].cells) > len(words):
                _refuse_row_numbers(header, body)
            return body, columns, words.index("weight") if "weight" in words else None
    return None


def _without_header(rows: list[Row]) -> _Layout:
    """Takes the first two columns as nodes and a third as weights. Titles and unknown headers are skipped."""
    width = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]
    numbered = None not in map(as_number, rows[-1].cells[:2])
    counts = Counter(cell for row in rows for cell in row.cells)

    def is_title(cells: list[str]) -> bool:
        unique = [as_number(cell) is None and counts[cell] == 1 for cell in cells[:2]]
        if len(cells) == width > 1:
            return not cells[0] or (numbered and all(unique))
        return len(cells) == 1 or unique[0]

    start = next((index for index, row in enumerate(rows) if not is_title(row.cells)), 0)
    if len(rows[start].cells) == width > 1 and _is_header(rows[start], rows[start + 1 :]):
        start += 1
    header, body = rows[start - 1], rows[start:]
    if len(body) == 1:
        _refuse_lone_header(body[0])
    if odd := next((row for row in body if len(row.cells) != width), None):
        fault = f"it has {len(odd.cells)} values where most lines have {width}."
        raise odd.error(f"{fault} {ADVICE} A matrix must have all of its entries.")
    if start and len(header.cells) == width > 2:
        if not header.cells[0]:  # The first column is a data frame's index.
            return body, (1, 2), 3 if width == 4 else None
        _refuse_row_numbers(header, body)
    if width > 3 and all(cell_value(cell) is not None for row in body for cell in row.cells):
        fault = f"there are {len(body)} rows of {width} numbers."
        raise body[0].error(f"{fault} A matrix must be square, and an edge list this wide needs a header.")
    if width == 3:
        _refuse_colours(body)
    return body, (0, 1), 2 if width == 3 else None


def _refuse_lone_header(row: Row) -> None:
    """A single line of words is an edge only if they are names of a series, such as `a,b` or `lab1,lab2`."""
    words = [re.sub(r"[\W_]", "", cell.lower()) for cell in row.cells]
    is_title = any(all(map(re.fullmatch, titles, words)) for titles in (*_OTHER_TITLES, ("x", "y")))
    is_series = len({*map(_series, row.cells[:2])} - {None}) == 1 and None not in map(_series, row.cells[:2])
    is_edge = is_series and not is_title and None not in map(cell_value, row.cells[2:])
    if len(words) > 1 and not is_edge and all(as_number(cell) is None for cell in row.cells):
        raise row.error(
            "this line could be a header with no edges under it. Add the edges. If it is the only edge, put "
            "`source,target` above it."
        )


def _refuse_colours(body: list[Row]) -> None:
    """A third column of whole numbers from 0 may give each edge a kind, and then 0 is an edge too."""
    thirds = {as_number(row.cells[2]) for row in body}
    zero = next((row for row in body if as_number(row.cells[2]) == 0 and row.cells[0] != row.cells[1]), None)
    if zero and all(isinstance(third, int) for third in thirds) and thirds - {0, 1}:
        raise zero.error(
            "0 could mean no edge, or be an edge's colour. Put `source,target,weight` above the edges for the "
            "first, or `source,target,colour` for the second."
        )


def _is_header(first: Row, body: list[Row]) -> bool:
    """Whether a line such as `hospital,partner` is a header, though its words could be nodes."""
    titles, nodes = first.cells[:2], {cell for row in body for cell in row.cells[:2]}
    if not body or nodes.intersection(titles) or any(as_number(title) is not None for title in titles):
        return False
    above_numbers = cell_value(first.cell(2)) is None and cell_value(body[0].cell(2)) is not None
    # As an edge it would be cut off from the graph. Names of the nodes' own series may well be one.
    if not above_numbers and {*map(_series, titles)} <= {*map(_series, nodes)} - {None}:
        raise first.error(
            f"{titles[0]!r} and {titles[1]!r} could be a header, or an edge that is disconnected from the rest. "
            "Put # before a header, or add edges that join these nodes to the others."
        )
    log.warning(
        "line %d of %s is taken as a header, since %r and %r are in no other edge. Put # before it to say so",
        *(first.line, first.source, *titles),
    )
    return True


def _series(name: str) -> str | None:
    """What a name shares with others of its kind, as `site07` does with `site12`, or `a` with `b`."""
    if len(name) == 1 and name.isalpha():
        return "A" if name.isupper() else "a"
    return re.sub(r"\d+", "0", name) if re.search(r"\d", name) else None


def _refuse_row_numbers(header: Row, body: list[Row]) -> None:
    """Refuses a table whose first column counts its rows, if its third column could hold nodes."""
    firsts = [as_number(row.cells[0]) for row in body]
    counts_up = firsts in (list(range(len(body))), list(range(1, len(body) + 1)))
    thirds = {as_number(cell) for row in body for cell in row.cells[2:3]}
    named = all(as_number(cell) is None for row in body for cell in row.cells[1:3])
    if counts_up and (named or len(thirds) > 1) and not any(isinstance(third, float) for third in thirds):
        fault = "the first column may hold nodes or row numbers."
        raise header.error(f"{fault} Name every column, and call the two ends source and target.")
