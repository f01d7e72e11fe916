"""Which of two classes is the positive one, whose F1 and AUPRC a run reports."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress

from dfl_dist.errors import InputError, did_you_mean, some

# A word of each list makes a known pair.
_POSITIVE = (
    "yes y true t positive pos + present detected case cases patient disease diseased sick ill affected infected "
    "abnormal malignant cancer tumor tumour dead died death deceased expired event relapse recurrence "
    "spam fraud anomaly ja oui si sí sim"
)
_NEGATIVE = (
    "no n false f negative neg - absent control controls healthy well normal benign alive survived living censored "
    "none ham legitimate nein non não"
)
_NEGATION = re.compile(r"^(non|not|no|un|without)[-_ ]?")


def positive_place(classes: Sequence[str], wanted: str | None) -> int | None:
    """The positive class's place among two: as `positive_class` says, the larger number, or by meaning."""
    names = [name.strip().casefold() for name in classes]
    numbers = list(map(_number, names))
    if wanted is not None:
        if len(classes) != 2:
            raise InputError(
                f"positive_class picks one of two classes, but there are {len(classes)}. Leave it out."
            )
        if wanted in classes:
            return classes.index(wanted)
        for place in (0, 1):
            if names[place] == wanted.strip().casefold() or numbers[place] == _number(wanted):
                return place
        raise InputError(
            f"positive_class must be one of {some(classes)}, but is {wanted}.{did_you_mean(wanted, classes)}"
        )
    if len(classes) != 2:
        return None
    for place in (0, 1):
        name, other = names[place], names[1 - place]
        if numbers[place] > numbers[1 - place] or (name in _POSITIVE.split() and other in _NEGATIVE.split()):
            return place
        if _NEGATION.sub("", other) == name != other:  # stroke and no stroke, but healthy and unhealthy
            return 1 - place if name in _NEGATIVE.split() else place
    return None


def _number(name: str) -> float:
    with suppress(ValueError):
        return float(name)
    return math.nan
