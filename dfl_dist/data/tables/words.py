"""Numbers the names in a column of categories, classes or clients, however each is spelled."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from dfl_dist.data.labels import in_order

_ENDING = re.compile(r"(?<=\d)[.,]00?$|(?<=\w)\.$")
_PLUS = re.compile(r"^\+(?=\d+$)")


class Words(NamedTuple):
    """A column as texts, and each row's index into them. A text may be listed more than once."""

    texts: list[str]
    codes: np.ndarray

    def counts(self, rows: np.ndarray | slice = slice(None)) -> dict[str, int]:
        """How many of these rows have each text, other than the empty one."""
        found: Counter[str] = Counter()
        for text, count in zip(self.texts, np.bincount(self.codes[rows]).tolist(), strict=False):
            if text and count:
                found[text] += count
        return dict(sorted(found.items()))  # their order of appearance would say something of the rows

    def numbered(self) -> np.ndarray:
        """A float that is equal for equal texts, and NaN for the empty one."""
        numbers = {text: float(n) for n, text in enumerate(self.texts)} | {"": np.nan}
        return np.array([numbers[text] for text in self.texts])[self.codes]


def word_key(text: str) -> str:
    """What two spellings of a name share, such as `Yes.` and `yes`, or `1.0` and `1`."""
    return _ENDING.sub("", " ".join(unicodedata.normalize("NFKC", text).casefold().split()))


def _alike(text: str) -> str:
    return _PLUS.sub("", word_key(text))


def added(counts: Iterable[dict[str, int]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for of_site in counts:
        total.update(of_site)
    return total


def merge_spellings(counts: dict[str, int]) -> tuple[dict[str, int], list[str]]:
    """Each name in its commonest spelling, with its count and in sorted order, and the spellings that were merged."""
    groups: dict[str, list[str]] = {}
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        groups.setdefault(_alike(text), []).append(text)
    has_decimal_codes = any(re.fullmatch(r"\d+\.\d+", key) for key in groups)
    names: dict[str, int] = {}
    merged = []
    for key in in_order(set(groups)):
        first, *others = spellings = groups[key]
        # Case has a meaning in a short code that is often spelled both ways, such as a genotype.
        is_genotype = others and len(key) <= 2 and key.isalpha() and 4 * counts[others[0]] >= counts[first]
        if is_genotype or (has_decimal_codes and key.isdigit()):  # the diagnosis 250.0 is not 250.00
            names |= {text: counts[text] for text in sorted(spellings)}
        else:
            names[first] = sum(counts[text] for text in spellings)
            if others:
                merged.append(" and ".join(spellings))
    return names, merged


def positions(words: Words, names: Sequence[str]) -> np.ndarray:
    """Each row's place among the names, or -1."""
    exact = {name: place for place, name in enumerate(names)}
    alike = {_alike(name): place for name, place in exact.items()}
    places = [exact[text] if text in exact else alike.get(_alike(text), -1) for text in words.texts]
    return np.array(places, np.int64)[words.codes]
