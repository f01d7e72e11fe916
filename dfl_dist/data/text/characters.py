"""Turns texts into samples of characters, each with the characters that follow them."""

import re
import unicodedata

import numpy as np

from dfl_dist.data.dataset import LEFT_OUT, require_memory
from dfl_dist.data.tables.table import Column

MAX_LENGTH = 64
_SPECIAL = ["<start>", "<unknown>"]
_START, _UNKNOWN = range(2)


def read_texts(column: Column, as_typed: bool) -> list[str]:
    """A tokenizer takes them as typed. Otherwise neither line ends nor the form of accents make other characters."""
    texts = column.texts.to_pylist()
    return texts if as_typed else [re.sub("\r\n?", "\n", unicodedata.normalize("NFC", t)) for t in texts]


def vocabulary(texts: list[str]) -> list[str]:
    return _SPECIAL + sorted(set("".join(texts)))


def cut(texts: list[str], tokens: list[str], length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The inputs and targets of all samples, and the text that each is from. Every character is a target once."""
    sizes = np.array(list(map(len, texts)), np.int64)
    counts = -(-sizes // length)
    require_memory(16 * int(counts.sum()) * length + 32 * int(sizes.sum()))
    numbers = np.full(0x110000, _UNKNOWN)
    numbers[[ord(token) for token in tokens[len(_SPECIAL) :]]] = np.arange(len(_SPECIAL), len(tokens))
    targets = numbers[np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32)]
    starts = np.cumsum(sizes) - sizes
    before = np.roll(targets, 1)
    before[starts[sizes > 0]] = _START
    places = np.arange(len(targets)) + np.repeat((np.cumsum(counts) - counts) * length - starts, sizes)
    x, y = (np.full((counts.sum(), length), padding) for padding in (_START, LEFT_OUT))
    x.reshape(-1)[places], y.reshape(-1)[places] = before, targets
    return x, y, np.repeat(np.arange(len(texts)), counts)
