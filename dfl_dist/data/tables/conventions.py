"""Warns of a client that seems to write a column in other units or other codes than the rest."""

import math

import numpy as np

from dfl_dist.data.tables.inference import FEW, Gather, add_up
from dfl_dist.data.tables.schema import Spec, column_line, settle

_LEAST, _MOST = 20, 1000  # rows of a client that are needed, and that are looked at
_FACTOR, _DEVIATIONS = 4, 3  # by which two clients' usual values must differ


def compare_clients(
    values: dict[str, np.ndarray],
    specs: dict[str, Spec],
    clients: np.ndarray,
    names: list[str],
    gather: Gather,
) -> list[str]:
    """`values` are numbers in their own units, and the places of categories."""
    order = np.argsort(clients, kind="stable")
    is_early = np.arange(len(order)) - np.searchsorted(clients[order], clients[order]) < _MOST
    rows = order[is_early & (clients[order] >= 0)]
    clients, warnings = clients[rows], []
    sizes = {n: _sizes(x[rows], clients) for n, x in values.items() if specs[n]["type"] == "number"}
    sites = gather(sizes)
    for name in sizes:
        if found := sorted(size for site in sites for size in site[name]):
            (low, low_spread, first), (high, high_spread, last) = found[0], found[-1]
            if high - low > max(math.log(_FACTOR), _DEVIATIONS * max(low_spread, high_spread)):
                warnings.append(
                    f"Column {name} is about {math.exp(high - low):,.0f} times as large at client {names[last]} as "
                    f"at {names[first]}. Convert it to one unit. Or is that meant? "
                    + settle(column_line(name, type="number"))
                )
    used = {}  # whether each client uses each value
    for name, x in values.items():
        if 4 <= (width := len(specs[name].get("values", ()))) <= FEW:
            counts, is_known = np.zeros((len(names), width)), x[rows] >= 0
            np.add.at(counts, (clients[is_known], x[rows][is_known].astype(int)), 1)
            used[name] = (counts > 0) & (counts.sum(1, keepdims=True) >= _LEAST)
    users = add_up(
        gather, {n: dict(zip(specs[n]["values"], x.sum(0).tolist(), strict=True)) for n, x in used.items()}
    )
    apart = {}
    for name, own in used.items():
        is_shared = np.array([users[name][value] > 1 for value in specs[name]["values"]])
        is_apart = (own.sum(1) > 1) & (own.sum(1) < len(users[name])) & ~(own & is_shared).any(1)
        apart[name] = {names[client]: 1 for client in np.flatnonzero(is_apart)}
    return warnings + [
        f"In column {name}, client {min(found)} shares no category with another client. If the clients mean the "
        f"same by their codes, write all alike. Or is that meant? {settle(column_line(name, type='category'))}"
        for name, found in add_up(gather, apart).items()
        if found
    ]


def _sizes(values: np.ndarray, clients: np.ndarray) -> list[tuple[float, float, int]]:
    """The mean and deviation of the logarithms, at the clients where that mean is least and greatest."""
    if (values < 0).any():
        clients = np.where(np.isin(clients, clients[values < 0]), -1, clients)
    is_used = (values > 0) & (clients >= 0)
    logs, clients = np.log(values[is_used]), clients[is_used]
    counts = np.bincount(clients)
    means = np.bincount(clients, logs) / np.maximum(counts, 1)
    spreads = np.sqrt(np.bincount(clients, np.square(logs - means[clients])) / np.maximum(counts, 1))
    judged = np.flatnonzero((counts >= _LEAST) & (spreads > 1e-9))
    found = sorted((round(float(means[n]), 2), round(float(spreads[n]), 2), int(n)) for n in judged)
    return found[:1] + found[-1:]
