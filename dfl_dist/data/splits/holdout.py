"""Holds out a test set where the data name none. No run's seed has a part in it, so all runs share one."""

import numpy as np

from dfl_dist.errors import InputError
from dfl_dist.randomness import generator

_STRATA = 10


def hold_out(y: np.ndarray, task: str, clients: np.ndarray | None, fraction: float) -> np.ndarray:
    """Whether each sample is a test sample: `fraction` of each client's, by class."""
    clients = np.zeros(len(y), np.int64) if clients is None else clients
    shuffled = generator(0, "test set").permutation(len(y))
    order = shuffled[np.lexsort((_strata(y, task)[shuffled], clients[shuffled]))]
    held = np.empty(len(y), bool)
    held[order] = np.concatenate([evenly(size, fraction) for size in np.bincount(clients).tolist()])
    if not held.any():
        raise InputError(
            f"test_fraction={fraction} holds out nothing, as no client has more than "
            f"{np.bincount(clients).max()} sample(s). Raise it, or give more samples or a test set."
        )
    return held


def evenly(size: int, fraction: float) -> np.ndarray:
    """Marks that share of a row of places, evenly spaced, and never all of them."""
    held = np.diff(np.floor(np.arange(size + 1) * fraction + 0.5)) > 0
    if held.all():
        held[:1] = False
    return held


def held_out_note(fraction: float, has_clients: bool) -> str:
    whose = "each client's" if has_clients else "the"
    return f"no test set is named, so {100 * fraction:g}% of {whose} samples are held out as one"


def _strata(y: np.ndarray, task: str) -> np.ndarray:
    if task == "regression":
        return np.searchsorted(np.quantile(y[:, 0], np.arange(1, _STRATA) / _STRATA), y[:, 0])
    if task == "multilabel":  # each set of labels is a class
        packed = np.ascontiguousarray(np.packbits(y > 0, axis=1))
        return np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_inverse=True)[1]
    return y if task == "classification" else np.zeros(len(y), np.int64)
