"""Knows an id by its values: they never repeat, or the rows that share one are alike.

Values are compared within each client, so that the counts of several sites add up, and each may number its own.
"""

import math
import re
from collections import Counter

import numpy as np

from dfl_dist.data.tables.inference import FEW, MAX_CATEGORIES
from dfl_dist.data.tables.leaks import row_hashes
from dfl_dist.data.tables.schema import Schema

_ROWS, _WITNESSES = 10_000, 16  # of each client that are looked at, and the columns that show likeness
_ENOUGH = 20  # distinct values, and rows
_ID_HEADING = re.compile(r"(?i:(^|[\W_])(id|index|idx|mrn)$|^id[\W_])|[a-z]I[dD]$")


class Sample:
    """The first rows of each client, client by client, with the values by which rows are alike.

    The first of `values` is the target, and `compared` are those in which copies of a row are equal.
    """

    def __init__(
        self, values: dict[str, np.ndarray], specs: Schema, clients: np.ndarray, compared: list[np.ndarray]
    ) -> None:
        order = np.argsort(clients, kind="stable")
        self.rows = rows = order[
            np.arange(len(order)) - np.searchsorted(clients[order], clients[order]) < _ROWS
        ]
        self.client, self.copy = clients[rows], row_hashes([x[rows] for x in compared])
        target, *others = values
        self.names = [target, *others[:: len(others) // _WITNESSES + 1]]
        self.witnesses = np.column_stack([values[name][rows] for name in self.names])
        types = np.array([specs[name]["type"] for name in self.names])
        self.is_code, self.has_text = np.isin(types, ("category", "text")), "text" in types
        self.least = max(
            _ENOUGH, len(specs[target].get("values", ()))
        )  # fewer values may only name the classes
        self.is_wide = (
            len(values) > 1000
        )  # then no number, such as a gene's count, is tried as a patient's id

    def closer(self, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each witness, how often a row a is nearer to its b than to its c, and how often farther."""
        near, far = (np.abs(self.witnesses[a] - self.witnesses[other]) for other in (b, c))
        near, far = (np.where(self.is_code, np.sign(gap), gap) for gap in (near, far))
        return (near < far).sum(0), (near > far).sum(0)


def count_repeats(name: str, keys: np.ndarray, is_number: bool, sample: Sample) -> dict[str, float]:
    """Counts that say whether a column is an id. `keys` has a number for each row's value, or NaN."""
    keys = keys[sample.rows]
    known = np.flatnonzero(~np.isnan(keys))
    if not len(known):
        return {}
    order = known[np.lexsort((keys[known], sample.client[known]))]
    values, clients = keys[order], sample.client[order]
    new_client = clients[1:] != clients[:-1]
    starts = np.flatnonzero(np.append(True, new_client | (values[1:] != values[:-1])))
    ends, owners = np.append(starts[1:], len(order)) - 1, clients[starts]
    sizes, distinct = np.bincount(clients), np.bincount(owners)
    counts: dict[str, float] = {"rows": len(order), "distinct": len(starts)}
    if not is_number:
        most = np.minimum(0.9 * sizes, np.maximum(MAX_CATEGORIES, sizes / 2))
        counts["rows of ids"] = int(sizes[distinct > np.maximum(FEW, most)].sum())
    elif len(starts) == len(order):
        firsts, lasts = np.append(True, new_client), np.append(new_client, True)
        pairs = sizes[sizes > 0] * (sizes[sizes > 0] - 1) / 2
        counts["repeats by chance"] = round(float((pairs / (values[lasts] - values[firsts] + 1)).sum()), 1)
        counts["steps"] = int(np.count_nonzero(~new_client))
        counts["falls"] = int(np.count_nonzero((np.diff(keys[known]) < 0) & ~new_client))
        counts["short"] = int(np.count_nonzero(values < 1e9))
    if len(starts) < len(order) and len(starts) > _ENOUGH and len(np.unique(values[starts])) > sample.least:
        counts["many"] = 1
    if counts.get("many") and not (is_number and sample.is_wide):
        # A value's first row is set against its last, the next value's last, and that of a value far away.
        place = np.flatnonzero((ends > starts)[:-1] & (owners[1:] == owners[:-1]))
        place = place[sample.copy[order[starts[place]]] != sample.copy[order[ends[place]]]]
        low, size = np.searchsorted(owners, owners[place]), distinct[owners[place]]
        first, same, near, far = (
            order[rows]
            for rows in (
                starts[place],
                ends[place],
                ends[place + 1],
                ends[low + (place - low + size // 2) % size],
            )
        )
        wins, losses = sample.closer(first, same, near)
        smooth = np.subtract(*sample.closer(first, near, far))
        for witness, *tally in zip(
            sample.names, wins.tolist(), losses.tolist(), smooth.tolist(), strict=True
        ):
            if witness != name:
                counts |= dict(
                    zip((f"{kind} {witness}" for kind in ("wins", "losses", "smooth")), tally, strict=True)
                )
    return counts


def is_id(name: str, counts: Counter[str]) -> bool:
    """Whether values repeat too seldom for a category, or less than amounts would by chance."""
    if 2 * counts["rows of ids"] > counts["rows"]:
        return True
    if counts["rows"] != counts["distinct"] or counts["steps"] < _ENOUGH:
        return False
    is_counter = not counts["falls"] and counts["steps"] >= 50
    is_long = not counts["short"]
    return bool(counts["repeats by chance"] >= 10 or is_counter or is_long or _ID_HEADING.search(name))


def likeness(name: str, counts: Counter[str], sample: Sample, tests: int, is_input: bool) -> int:
    """Above 0 if the rows that share a value are alike beyond chance, as a patient's visits are.

    An age also makes rows alike, but then those of the next age are alike too. A column that is no input does no
    harm by the target alone, as a model needs inputs to know the rows by.
    """
    if not counts["many"]:
        return 0
    leads = []
    for witness in sample.names:
        wins, losses = counts.get(f"wins {witness}", 0), counts.get(f"losses {witness}", 0)
        is_clear = wins >= (3 if is_input else 1.5) * losses and _beyond_chance(wins, losses, tests)
        leads.append(wins - losses if is_clear and 2 * counts[f"smooth {witness}"] < wins - losses else 0)
    alike = np.count_nonzero(leads[1:])
    if has_small_groups(counts) and not is_input and (alike or (leads[0] and sample.has_text)):
        return sum(leads)
    if has_small_groups(counts) and _ID_HEADING.search(name):
        return 1 + sum(leads)
    return sum(leads) if 3 * alike > len(leads) or (is_input and leads[0]) else 0


def has_small_groups(counts: Counter[str]) -> bool:
    return counts["rows"] <= _ENOUGH * counts["distinct"]


def _beyond_chance(wins: int, losses: int, tests: int) -> bool:
    """A sign test, at a level of 1 in 1,000 over all tests."""
    return wins > losses and (wins - losses) ** 2 > 2 * math.log(1000 * tests) * (wins + losses)


def is_shared_by_clients(keys: np.ndarray, sample: Sample) -> bool:
    """Whether an id means the same at two clients, where it could also be that each client counts from 1."""
    keys = keys[sample.rows]
    order = np.lexsort((sample.client, keys))
    place = np.flatnonzero((np.diff(keys[order]) == 0) & (np.diff(sample.client[order]) != 0))
    first, same = order[place], order[place + 1]
    wins, losses = sample.closer(first, same, np.random.default_rng(0).permutation(same))
    return any(map(_beyond_chance, wins, losses, [len(wins)] * len(wins)))
