"""Metrics over the held-out samples of all sites, from sums and histograms. No sample's outcomes leave its site.

From what the sites add up, each makes a table of outcomes that has the metrics of the real ones.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import ndtri

from dfl_dist.tasks.base import LOSS, OWN, SOUND, Task
from dfl_dist.tasks.classes import ANSWER, TRUTH, Classification, Multilabel
from dfl_dist.tasks.regression import Regression

Gather = Callable[[Any], list[Any]]
_BINS = (
    256  # of the scores. Those in one bin tie, which moves an AUROC by about 0.03 / √(positives · negatives)
)


def pooled(task: Task, outcomes: np.ndarray | None, gather: Gather) -> np.ndarray:
    """Stand-ins for all sites' outcomes. A site that has no such samples gives None."""
    width = max(gather(0 if outcomes is None else outcomes.shape[1]))
    own = np.empty((0, width)) if outcomes is None else outcomes
    has_positions = task.name in ("per-position", "next-token") and width > OWN
    weights = own[:, OWN] if has_positions else np.ones(len(own))
    count, weight, loss, unsound = _total(
        [len(own), weights.sum(), own[:, LOSS] @ weights, (own[:, SOUND] == 0).sum()], gather
    )
    columns: list[Any] = [loss / weight, not unsound]
    if has_positions:  # one sample that has all positions
        right, entropy = _total([own[:, OWN + 1].sum(), own[:, OWN + 2] @ weights], gather)
        return np.array([[*columns, weight, right, entropy / weight]])
    if width > OWN and isinstance(task, Classification):
        columns += _counted(own[:, TRUTH], own[:, ANSWER], gather)
        columns += [
            _counted(own[:, TRUTH], _bins(scores, gather), gather)[1] for scores in own[:, ANSWER + 1 :].T
        ]
    elif width > OWN and isinstance(task, Multilabel):
        labels = zip(*np.split(own[:, OWN:].T, 2), strict=True)
        truths, scores = zip(*(_counted(truth, _bins(z, gather), gather) for truth, z in labels), strict=True)
        columns += [*truths, *scores]
    elif width > OWN and isinstance(task, Regression):
        targets, errors = np.split(own[:, OWN:], 2, axis=1)
        return _of_regression(columns, targets, errors, int(count), gather)
    return np.column_stack([np.broadcast_to(column, int(count)) for column in columns]).astype(np.float64)


def _total(own: Any, gather: Gather) -> np.ndarray:
    return np.sum(gather(np.asarray(own, dtype=np.float64).tolist()), axis=0)


def _bins(scores: np.ndarray, gather: Gather) -> np.ndarray:
    """Each score's bin, which is above 0 where the score is. The bins are about equally full."""
    values = np.arcsinh(scores)  # so that a few huge scores do not take most bins
    finite = values[np.isfinite(values)]
    count, total = _total([len(finite), finite.sum()], gather)
    mean = total / max(count, 1)
    deviation = np.sqrt(_total(np.square(finite - mean).sum(), gather) / max(count, 1))
    edges = np.union1d(mean + deviation * ndtri(np.arange(1, _BINS) / _BINS), 0)
    return np.where(np.isnan(values), np.nan, np.searchsorted(edges, values) - np.searchsorted(edges, 0))


def _counted(truth: np.ndarray, values: np.ndarray, gather: Gather) -> list[np.ndarray]:
    """All sites' pairs of a class and a value, sorted by the class, from how often each pair occurs."""
    pairs, counts = np.unique(
        np.column_stack([truth, np.nan_to_num(values, nan=np.inf)]), axis=0, return_counts=True
    )
    everyone: Counter[tuple[float, float]] = Counter()
    for site in gather(np.column_stack([pairs, counts]).tolist()):
        everyone.update({(first, second): int(count) for first, second, count in site})
    table = np.repeat(sorted(everyone), [everyone[pair] for pair in sorted(everyone)], axis=0)
    return [table[:, 0], np.where(np.isinf(table[:, 1]), np.nan, table[:, 1])]


def _of_regression(
    first: list[Any], truth: np.ndarray, errors: np.ndarray, count: int, gather: Gather
) -> np.ndarray:
    """One sample and `count` - 1 equal ones, whose values give the real variance, and the errors' two means."""
    mean = _total(truth.sum(0), gather) / count
    sums = [np.square(truth - mean).sum(0), np.abs(errors).sum(0), np.square(errors).sum(0)]
    variance, absolute, square = _total(sums, gather) / count
    apart = np.append(np.sqrt(count - 1), np.full(count - 1, -1 / np.sqrt(max(count - 1, 1))))[:, None]
    spread = np.sqrt(np.maximum(square - np.square(absolute), 0))
    return np.column_stack([np.tile(first, (count, 1)), apart * np.sqrt(variance), absolute + apart * spread])
