"""The usual tests take a sample of the combinations. DFL_DIST_FULL_MATRIX=1 takes them all."""

import os
from itertools import combinations, product

import numpy as np

FULL = os.environ.get("DFL_DIST_FULL_MATRIX") == "1"


def pairs(*dimensions, allowed=lambda *case: True):
    """Few cases, each with a value from every dimension, among which every pair of values meets that can."""
    dimensions = [list(values) for values in dimensions]
    places = product(*(range(len(values)) for values in dimensions))
    cases = [(at, case) for at, case in zip(places, product(*dimensions), strict=True) if allowed(*case)]
    if FULL or len(dimensions) < 3:
        return [case for _, case in cases]
    columns, width = np.array([at for at, _ in cases]).T, max(map(len, dimensions))
    # Each pair of values has a number. A case has a row of them, with one for each two dimensions.
    numbers = np.column_stack(
        [(n * width + one) * width + other for n, (one, other) in enumerate(combinations(columns, 2))]
    )
    unmet, chosen = np.ones(numbers.max() + 1, bool), []
    while (gains := unmet[numbers].sum(axis=1)).any():
        chosen.append(gains.argmax())
        unmet[numbers[chosen[-1]]] = False
    return [cases[index][1] for index in sorted(chosen)]
