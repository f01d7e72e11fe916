"""Reads cells as numbers, in the spellings that people and spreadsheets give them."""

import re
import unicodedata
from contextlib import suppress
from math import nan
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MISSING = frozenset(("", "na", "n/a", "nan", "null", "#n/a", "<na>", "nat", "?"))  # in every column
_NO_CELL = MISSING | {"0000-00-00", "0000-00-00 00:00:00", "00/00/0000", "00.00.0000"}  # a database's no date
# Among words, these are words.
_NO_AMOUNT = re.compile(
    r"[-–—.'?*/_ ]+|\\n|\.[a-z]|#[a-z/0]+[!?]|[nk]\. ?a\.|"
    r"[\[(]?(none|unknown|missing|not[ _](available|applicable|reported|recorded|evaluated|measured|done))[\])]?"
)
_COMMON_GAPS = pa.array(["", "NA", "N/A", "n/a", "NULL", "null", "None", "?", ".", "-"])
_FLAGS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_POWER = r"(?:[x×*] ?|(?<![\d.,])(?=10[\^*]))10[\^*e]?\d\d?"  # x10^9
UNIT = rf"[%‰$€£¥]|(?:{_POWER}|[°/]?[^\W\d_]{{1,7}}|/mm3)(?:/[\w.^]{{1,7}}(?: m\^?2)?){{0,3}}"
_NUMBER = re.compile(
    r"(?P<bound>[<>]=?|[≤≥])? ?(?P<open>\(?)(?P<sign>[-+]?)(?P<currency>[$€£¥]?) ?(?P<inner>[-(]?)"
    rf"(?P<digits>[\d.,' ]*\d\.?(?:e[-+]?\d+)?)(?P<end>[-+)]?) ?(?P<unit>{UNIT})?(?P<close>\)?)"
)
_FORMS = {
    mark: re.compile(rf"((\d+|[1-9]\d{{0,2}}([{other} ']\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?")
    for mark, other in (".,", ",.")
}
_PLAIN = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}
_TRIED = 2000  # distinct texts; if hardly any of them is a number, the column holds words
_MAX_UNITS = 3  # more kinds of letters after numbers make codes


class Numbers(NamedTuple):
    """What cells stand for. All but `values` mark rows, and are left out where they would mark none."""

    values: np.ndarray  # float64, with NaN for a cell that is missing or stray
    kinds: dict[str, np.ndarray]  # stray: no number; doubtful: two readings; flag: yes or no; bound: as <0.01
    units: dict[str, np.ndarray]


def plain_text(text: str) -> str:
    """A cell in lower case and in plain characters, or "" if it says that there is no amount."""
    text = text if text.isascii() else unicodedata.normalize("NFKC", text).replace("−", "-").replace("’", "'")
    text = text.strip().lower()
    return "" if text in _NO_CELL or (not text[0].isdigit() and _NO_AMOUNT.fullmatch(text)) else text


def is_number(text: str) -> bool:
    return _parse(plain_text(text))[2] not in ("stray", "missing")


def read_numbers(cells: pa.ChunkedArray, decimal: str | None) -> Numbers:
    """`decimal` is the mark that settles a column such as 1,250 and 2,500, whose own cells do not."""
    if (values := _cast(cells, decimal)) is not None:
        if not (infinite := np.isinf(values)).any():
            return Numbers(values, {}, {})
        return Numbers(np.where(infinite, nan, values), {"stray": infinite}, {})
    encoded = cells.fill_null("").combine_chunks().dictionary_encode()
    texts, index = encoded.dictionary, encoded.indices.to_numpy()
    parsed = [_parse(plain_text(text)) for text in texts[:_TRIED].to_pylist()]
    if sum(kind != "stray" for _, _, kind, _ in parsed) > _TRIED / 20:
        parsed += [_parse(plain_text(text)) for text in texts[_TRIED:].to_pylist()]
    if len(parsed) < len(texts):
        index, parsed = np.minimum(index, len(parsed)), [*parsed, (nan, nan, "stray", "")]
    point, comma, kinds, units = map(np.array, zip(*parsed, strict=True))
    lead = int(np.isnan(comma).sum() - np.isnan(point).sum())
    values = comma if lead < 0 or (not lead and decimal == ",") else point
    named = set(units.tolist()) - {""}
    if len(named) > _MAX_UNITS:
        values, named = np.where(units == "", values, nan), set()
    is_read = np.isfinite(values)
    marked = {
        "stray": ~is_read & (kinds != "missing"),
        "doubtful": is_read & (point != comma) & (not lead and not decimal),
        "flag": kinds == "flag",
        "bound": is_read & (kinds == "bound"),
    }
    return Numbers(
        np.where(is_read, values, nan)[index],
        {kind: rows[index] for kind, rows in marked.items() if rows.any()},
        {unit: (is_read & (units == unit))[index] for unit in sorted(named)},
    )


def _cast(cells: pa.ChunkedArray, decimal: str | None) -> np.ndarray | None:
    """The quick way, for plain numbers."""
    if not pa.types.is_string(cells.type):
        return cells.cast(pa.float64(), safe=False).to_numpy()
    for tidies in (False, True):
        with suppress(pa.ArrowInvalid):
            for part in (cells[:100], cells) if len(cells) > 1000 else (cells,):  # a cast that fails is slow
                if tidies:
                    part = pc.ascii_trim_whitespace(part)
                    part = pc.if_else(pc.is_in(part, _COMMON_GAPS), None, part)
                if decimal != ".":  # a point may stand between thousands, so it must make the cast fail
                    part = pc.replace_substring(part, ".", "_")
                    part = pc.replace_substring(part, ",", ".") if decimal else part
                values = part.cast(pa.float64())
            return values.to_numpy()
    return None


def _parse(text: str) -> tuple[float, float, str, str]:
    """A text's value with a decimal point and with a decimal comma, its kind, and its unit."""
    if not text:
        return nan, nan, "missing", ""
    if text in _FLAGS:
        return _FLAGS[text], _FLAGS[text], "flag", ""
    if not (found := _NUMBER.fullmatch(text)):
        return nan, nan, "stray", ""
    bound, opened, sign, currency, inner, digits, end, unit, closed = found.groups("")
    signs = opened + sign + inner + end.strip("+") + closed
    point, comma = (
        float(digits.translate(_PLAIN[mark])) if _FORMS[mark].fullmatch(digits) else nan for mark in ".,"
    )
    if signs not in ("", "+", "-", "()") or (point != point and comma != comma):
        return nan, nan, "stray", ""
    factor = -1 if signs in ("-", "()") else 1
    return factor * point, factor * comma, "bound" if bound or end == "+" else "number", currency + unit
