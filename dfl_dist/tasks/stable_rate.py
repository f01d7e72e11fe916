"""The learning rate that a regression's inputs can bear."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

_MARGIN = 0.7


def stable_rate(
    inputs_of: Callable[[np.ndarray], Tensor], clients: Sequence[np.ndarray], batch_size: int
) -> float:
    """A rate at which SGD on the squared error of a linear model shrinks the error of these clients' batches.

    A batch of B rows X has the curvature 2‖X‖² / B, with a column of ones for the bias, and a step diverges at a rate
    above 2 / curvature. So correlated inputs, and the few rows of an epoch's last batch, call for a lower rate.
    """
    worst = 1.0
    for rows in filter(len, clients):
        for batch in (rows[:batch_size], rows[-(len(rows) % batch_size or batch_size) :]):
            inputs = inputs_of(batch).flatten(1).numpy()
            worst = max(worst, 1 + np.linalg.norm(inputs, 2) ** 2 / len(batch))
    return float(f"{_MARGIN / worst:.2g}")  # two digits, so that machines agree
