"""Reads cells as dates and as times of day."""

import re
from contextlib import suppress
from datetime import date, datetime, timedelta
from math import nan
from typing import NamedTuple

import numpy as np

from dfl_dist.data.tables.numbers import plain_text
from dfl_dist.data.tables.words import Words

_DAY = 86_400  # seconds
_MIDNIGHT, _UNIX_EPOCH = datetime(1970, 1, 1), 25_569  # the same, in a spreadsheet's days
_MONTHS = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
]
_MONTH = {name[:size]: number for number, name in enumerate(_MONTHS, 1) for size in (3, 4, 9)}
_TIME = re.compile(r"(\d{1,3}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))? ?(?:([ap])\.?m\.?)?")
_DATE = re.compile(r"(\d{1,4}|[a-z]+)([-/. ]) ?(\d\d?|[a-z]+),?[-/. ] ?(\d{4}|\d\d?)(?:[ t,:]+(.+))?")
_SHORT = re.compile(r"(\d\d)[-/.](\d\d?)[-/.](\d\d?)(?!\d)(.*)")  # 15-08-29, where the year may come first
_SAS = re.compile(r"^(\d\d)([a-z]{3})(?=\d\d)")  # 31dec2024


class Dates(NamedTuple):
    """What cells stand for, in days as a spreadsheet counts them."""

    values: np.ndarray  # with NaN for a cell that is missing or stray
    kinds: dict[str, np.ndarray]  # stray: no date; doubtful: the order of its parts is not clear
    years: np.ndarray  # the two digits of a year that has no more, or -1
    format: str | None  # if the cells show whether the day or the month comes first


def looks_like_dates(words: Words) -> bool:
    """A quick look, which spares the columns of words a full reading."""
    texts = [_SAS.sub(r"\1 \2 ", plain_text(text)) for text in words.texts[:50]]
    return any(_DATE.match(text) or _TIME.fullmatch(text) or re.match(r"\d{4}-\d\d", text) for text in texts)


def read_times(words: Words) -> Dates:
    """Hours since midnight."""
    texts = list(map(plain_text, words.texts))
    hours = np.array([_seconds(text) for text in texts]) / 3600
    stray = np.isnan(hours) & np.array(list(map(bool, texts)))
    return Dates(hours[words.codes], {"stray": stray[words.codes]}, np.full(len(words.codes), -1), None)


def read_dates(
    words: Words, form: str | None = None, last_year: int = 2068, is_year_last: bool = False
) -> Dates:
    """Reads by `form` if that fits every cell. A year of two digits is the latest one up to `last_year`."""
    texts, shown, year_first = list(map(plain_text, words.texts)), None, None
    try:
        readings = [
            _by_format(t and raw, form or "", last_year) for t, raw in zip(texts, words.texts, strict=True)
        ]
    except (ValueError, re.error):
        readings = [_either_way(text, last_year) for text in texts]
        if not is_year_last and (form or "%y").startswith("%y"):
            year_first = _year_first(texts, last_year)
    day_first, month_first, years = np.array(readings).T
    is_filled, is_open = np.array(list(map(bool, texts))), False
    if year_first is not None:
        if form or all(np.isnan(days[is_filled]).any() for days in (day_first, month_first)):
            (day_first, month_first, years), shown = year_first, "%y/%m/%d"
        elif is_future(years).any() or not is_future(year_first[2]).any():
            is_open = True
        else:  # the days 29 to 31 would be years that have not come
            shown = "%d.%m.%y" if "." in texts[is_filled.argmax()][:3] else None
    lead = int(np.isnan(month_first).sum() - np.isnan(day_first).sum())
    if lead and not is_open:
        text = texts[int((np.isnan(day_first) != np.isnan(month_first)).argmax())]
        order = ("%d", "%m") if lead > 0 else ("%m", "%d")
        shown = ("/" if "/" in text else "-").join([*order, "%y" if years.max() >= 0 else "%Y"])
    elif form and form[:2] in ("%d", "%m"):
        lead = 1 if form[:2] == "%d" else -1
    days = month_first if lead < 0 else day_first
    is_read = ~np.isnan(days)
    kinds = {
        "stray": ~is_read & is_filled,
        "doubtful": is_read & ((day_first != month_first) & (not lead) | is_open),
    }
    by_row = {kind: rows[words.codes] for kind, rows in kinds.items()}
    return Dates(days[words.codes], by_row, years.astype(np.int64)[words.codes], shown)


def is_future(years: np.ndarray) -> np.ndarray:
    """Whether the usual reading of two digits, from 1969 to 2068, gives a year that has not come."""
    return (years > date.today().year - 2000) & (years <= 68)


def _by_format(text: str, form: str, last_year: int) -> tuple[float, float, int]:
    if not text:
        return nan, nan, -1
    moment, digits = datetime.strptime(text, form), -1
    if "%y" in form:
        digits = moment.year % 100
        moment = moment.replace(year=last_year - (last_year - digits) % 100)
    return _days(moment), _days(moment), digits


def _year_first(texts: list[str], last_year: int) -> np.ndarray | None:
    """The readings as year, month and day, if every text has one."""
    readings = []
    for text in texts:
        found = _SHORT.fullmatch(text)
        readings.append(_either_way(found.expand(r"\3.\2.\1\4") if found else "", last_year))
        if text and np.isnan(readings[-1][0]):
            return None
    return np.array(readings).T if any(texts) else None


def _either_way(text: str, last_year: int) -> tuple[float, float, int]:
    """A text's days if the day comes first and if the month does, and its year if that has two digits."""
    try:
        days = _days(datetime.fromisoformat(f"{text}-01" if len(text) == 7 else text.upper()))
        return days, days, -1
    except (ValueError, OverflowError):
        if re.fullmatch(r"\d{5}(\.\d+)?", text):  # a spreadsheet's date that has lost its format
            return float(text), float(text), -1
    if not (found := _DATE.fullmatch(_SAS.sub(r"\1 \2 ", text))):
        return nan, nan, -1
    first, mark, second, year, time = found.groups("")
    if first.isdigit() and len(first) == 4:
        year, orders = first, [(year, second)] * 2
    elif first.isalpha():
        orders = [(second, first)] * 2
    elif second.isalpha() or mark == ".":
        orders = [(first, second)] * 2
    else:
        orders = [(first, second), (second, first)]
    digits = int(year) if len(year) == 2 else -1
    readings = [nan, nan]
    for place, (day, month) in enumerate(orders):
        with suppress(ValueError):
            full = int(year) if len(year) == 4 else last_year - (last_year - int(year)) % 100
            midnight = datetime(full, _MONTH.get(month) or int(month), int(day))
            if len(year) > 1:
                readings[place] = _days(midnight + timedelta(seconds=_seconds(time) if time else 0))
    return readings[0], readings[1], digits


def _days(moment: datetime) -> float:
    seconds = moment.timestamp() if moment.tzinfo else (moment - _MIDNIGHT).total_seconds()
    return seconds / _DAY + _UNIX_EPOCH


def _seconds(text: str) -> float:
    if not (found := _TIME.fullmatch(text)):
        return nan
    hours, minutes, seconds, half = found.groups("0")
    hour = int(hours) if half == "0" else int(hours) % 12 + (12 if half == "p" else 0)
    return 3600 * hour + 60 * int(minutes) + float(seconds)
