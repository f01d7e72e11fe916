"""The usual tests take a sample of the combinations. DFL_DIST_FULL_MATRIX=1 takes them all."""

import os
from itertools import combinations, product

FULL = os.environ.get("DFL_DIST_FULL_MATRIX") == "1"


def one_in(step, cases, first=0):
    return list(cases) if FULL else list(cases)[first::step]


def pairs(*dimensions, allowed=lambda *case: True):
    """Few cases, each with a value from every dimension, among which every pair of values meets that can."""
    cases = [
        at
        for at in product(*(range(len(values)) for values in dimensions))
        if allowed(*_values(dimensions, at))
    ]
    unmet = {at: set(combinations(enumerate(at), min(2, len(at)))) for at in cases}
    chosen = cases if FULL else []
    while not FULL and unmet[best := max(cases, key=lambda at: len(unmet[at]))]:
        chosen.append(best)
        met = unmet[best]
        unmet = {at: left - met for at, left in unmet.items()}
    return [_values(dimensions, at) for at in sorted(chosen)]


def _values(dimensions, places):
    return tuple(list(values)[place] for values, place in zip(dimensions, places, strict=True))
