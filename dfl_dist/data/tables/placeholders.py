"""Finds values such as -999 and 9999-12-31, which may stand for one that is not known."""

from collections import Counter
from datetime import date, timedelta

import numpy as np

from dfl_dist.data.tables.column import Column
from dfl_dist.data.tables.inference import Gather, add_up
from dfl_dist.data.tables.schema import Spec, column_line, settle
from dfl_dist.errors import InputError

_DAY_0, _YEARS = date(1899, 12, 30), 5  # within which another date is near
_RUNS = [int(digit * length) for digit in "789" for length in range(3, 10)]
_NUMBERS = [-9, -99, -99.9, *_RUNS, *(10**n - less for n in range(3, 7) for less in (3, 2, 0.1, 0.01))]
_PAST = ("0001-01-01", "1753-01-01", "1800-01-01", "1899-12-30", "1899-12-31", "1900-01-01", "1970-01-01")
_FUTURE = ("2099-12-31", "2999-12-31", "9999-01-01", "9999-09-09", "9999-12-31")
_USUAL = {
    "number": np.unique([*_NUMBERS, *np.negative(_NUMBERS[3:])]),
    "date": np.array([float((date.fromisoformat(day) - _DAY_0).days) for day in (*_PAST, *_FUTURE)]),
}


def check_placeholders(
    columns: dict[str, Column], amounts: dict[str, np.ndarray], specs: dict[str, Spec], gather: Gather
) -> dict[str, list[float]]:
    """Stops at those that are far from all sites' other values. Returns the rest, which are real values."""
    own = {name: _count(x, specs[name]) for name, x in amounts.items() if _is_checked(specs[name])}
    found = {name: counts for name, counts in add_up(gather, own).items() if counts}
    around = {name: _count_others(amounts[name], specs[name], counts) for name, counts in found.items()}
    for name, others in add_up(gather, around).items():
        far = []
        for value, count in found[name].items():
            # One cell may be an outlier, and a column of mostly zeros, such as a gain, has a long tail.
            reach = 10 if count == 1 or others["zeros"] > others["rest"] else 3
            is_judged = others["rest"] >= (10 if count == 1 else 1)
            far += [float(value)] if is_judged and not others[f"{value} {reach}"] else []
        _refuse(columns[name], amounts[name], specs[name], far, "all its other values")
    return {name: sorted(map(float, counts)) for name, counts in found.items()}


def check_new_placeholders(column: Column, values: np.ndarray, spec: Spec, real: list[float]) -> None:
    """The same for new rows, by the training rows' mean and scale."""
    if _is_checked(spec) and "mean" in spec and "scale" in spec:
        usual = spec["mean"] + spec["scale"] * np.array([-2, 2])
        unseen = [value for value in map(float, _count(values, spec)) if value not in real]
        far = [value for value in unseen if not _is_near(usual, value, spec, 3).any()]
        _refuse(column, values, spec, far, "the training rows' values")


def _is_checked(spec: Spec) -> bool:
    return spec["type"] in _USUAL and "type" in spec.get("from_data", ())


def _count(values: np.ndarray, spec: Spec) -> dict[str, int]:
    usual = _USUAL[spec["type"]]
    inside = usual[(usual >= np.fmin.reduce(values)) & (usual <= np.fmax.reduce(values))].tolist()
    return {str(value): count for value in inside if (count := int(np.count_nonzero(values == value)))}


def _count_others(values: np.ndarray, spec: Spec, found: Counter[str]) -> dict[str, int]:
    others = values[~np.isnan(values) & ~np.isin(values, list(map(float, found)))]
    counts = {"zeros": int((others == 0).sum()), "rest": int((others != 0).sum())}
    return counts | {
        f"{value} {reach}": int(_is_near(others, float(value), spec, reach).any())
        for value in found
        for reach in (3, 10)
    }


def _is_near(others: np.ndarray, value: float, spec: Spec, reach: int) -> np.ndarray:
    """Near it, or beyond it. `reach` is a factor."""
    if spec["type"] == "date":
        is_past = value < _USUAL["date"][len(_PAST)]
        return (others - value if is_past else value - others) < 365 * _YEARS
    return others / value > (0 if value == -9 else 1 / reach)


def _refuse(column: Column, values: np.ndarray, spec: Spec, far: list[float], rest: str) -> None:
    if not far:
        return
    rows, is_date = np.isin(values, far), spec["type"] == "date"
    texts = [str(_DAY_0 + timedelta(value)) if is_date else f"{value:.12g}" for value in sorted(far)]
    where = column.quote(rows) if rows.any() else f"column {column.name} holds {texts[0]} at another site"
    texts += [column.names.texts[code] for code in np.unique(column.names.codes[rows])]
    lines = column.missing_line(*texts), column_line(column.name, type=spec["type"])
    raise InputError(f"{where}, far from {rest}. Is it a mark for missing ones? {settle(*lines)}")
