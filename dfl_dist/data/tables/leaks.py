"""Finds what would make test scores too good: copies of rows, and columns that give the target away."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

_CHANCE = 0.02  # the copies that a row may expect, and still have none that chance explains
_ROWS = 10_000  # that a column is judged by
_UNEXPLAINED = 0.02  # the share of the targets' spread that a column which gives them away leaves


def row_hashes(columns: list[np.ndarray]) -> np.ndarray:
    """A number that rows share if they are equal in these columns of float64."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for values in columns:
        hashes ^= values.view(np.uint64)
        hashes *= np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(32)
    return hashes


def has_equal_rows(columns: list[np.ndarray]) -> bool:
    """A few columns settle it for most tables."""
    parts = (columns[:6], columns)
    return all((np.diff(np.sort(row_hashes(part))) == 0).any() for part in parts)


def find_copies(columns: list[np.ndarray], clients: np.ndarray) -> np.ndarray | None:
    """A group for each row, which it shares with those of its client's rows that chance cannot have made equal."""
    keys = row_hashes(columns) + clients.astype(np.uint64)
    _, first, groups, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    owners = np.unique(clients, return_inverse=True)[1]
    rows_of = np.bincount(owners)[owners[first]]
    # A pattern that fills much of a client is a kind of row, however its columns depend on each other.
    repeated = np.flatnonzero((sizes > 1) & (sizes <= np.maximum(5, rows_of / 20)))
    expected = rows_of[repeated].astype(np.float64)
    for values in columns if len(repeated) else ():
        cells = row_hashes([values]) + owners.astype(np.uint64)
        ordered, own = np.sort(cells), cells[first[repeated]]
        alike = np.searchsorted(ordered, own, "right") - np.searchsorted(ordered, own)
        expected *= (alike - sizes[repeated] + 1) / rows_of[repeated]  # copies count once
        if expected.max() < _CHANCE:
            break
    is_copy = np.isin(groups, repeated[expected < _CHANCE])
    return np.where(is_copy, first[groups], np.arange(len(keys))) if is_copy.any() else None


def groups_of(keys: np.ndarray, clients: np.ndarray) -> np.ndarray:
    """A group for each row, which it shares with its client's rows of the same key. NaN is no key."""
    pairs = row_hashes([keys, clients.astype(np.float64)])
    _, first, groups = np.unique(pairs, return_index=True, return_inverse=True)
    return np.where(np.isnan(keys), np.arange(len(keys)), first[groups])


def joined(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    """Groups that keep together what either keeps together. In both, a group is the number of one of its rows."""
    if first is None or second is None:
        return second if first is None else first
    rows = np.tile(np.arange(len(first)), 2)
    links = coo_array((np.ones(len(rows), bool), (rows, np.append(first, second))), (len(first),) * 2)
    return connected_components(links, directed=False)[1].astype(np.int64)


def crossing(groups: np.ndarray, train: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Those of the other rows whose group has a training row."""
    return others[np.isin(groups[others], groups[train])]


def revealing(
    columns: dict[str, np.ndarray], y: np.ndarray, has_classes: bool, train: np.ndarray
) -> list[str]:
    """The columns that alone give the target away: rows that are next to each other in one have the same target."""
    rows = np.random.default_rng(0).permutation(train[:: -(-len(train) // _ROWS)])
    found: list[str] = []
    for target in y.reshape(len(y), -1)[rows].T[:20].astype(np.float64):
        counts = np.unique(target, return_counts=True)[1]
        spread = 1 - np.square(counts / len(rows)).sum() if has_classes else 2 * target.var()
        if not spread or len(rows) * (spread if has_classes else 1) < 20:
            continue
        for name, values in columns.items():
            order = np.argsort(values := np.nan_to_num(values[rows], nan=np.inf), kind="stable")
            steps, is_tie = np.diff(target[order]), values[order[1:]] == values[order[:-1]]
            if has_ties := 2 * np.count_nonzero(is_tie) > len(is_tie):
                steps = steps[is_tie]
            thresholds = 0 if has_ties else min(len(counts), 20) - 1
            unexplained = (np.count_nonzero(steps) - thresholds) / 2 if has_classes else steps @ steps
            if unexplained <= _UNEXPLAINED * spread * len(steps):
                found.append(name)
    return list(dict.fromkeys(found))
