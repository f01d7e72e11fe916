"""Turns texts into samples of characters, each with the characters that follow them."""

import re
import unicodedata

import numpy as np

from dfl_dist.data.dataset import LEFT_OUT, require_memory

MAX_LENGTH = 64
SPECIAL = ["<start>", "<unknown>"]
START, _UNKNOWN = range(2)


def normalised(texts: list[str]) -> list[str]:
    """Neither line ends nor the form of accents make other characters."""
    return [re.sub("\r\n?", "\n", unicodedata.normalize("NFC", text)) for text in texts]


def prompts(texts: list[str], tokens: list[str]) -> list[list[int]]:
    numbers = {token: number for number, token in enumerate(tokens)}
    return [[START, *(numbers.get(character, _UNKNOWN) for character in text)] for text in texts]


def vocabulary(texts: list[str]) -> list[str]:
    return SPECIAL + sorted(set("".join(texts)))


def cut(texts: list[str], tokens: list[str], length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The inputs and targets of all samples, and the text that each is from. Every character is a target once."""
    sizes = np.array(list(map(len, texts)), np.int64)
    counts = -(-sizes // length)
    require_memory(16 * int(counts.sum()) * length + 32 * int(sizes.sum()))
    numbers = np.full(0x110000, _UNKNOWN)
    numbers[[ord(token) for token in tokens[len(SPECIAL) :]]] = np.arange(len(SPECIAL), len(tokens))
    targets = numbers[np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32)]
    starts = np.cumsum(sizes) - sizes
    before = np.roll(targets, 1)
    before[starts[sizes > 0]] = START
    places = np.arange(len(targets)) + np.repeat((np.cumsum(counts) - counts) * length - starts, sizes)
    x, y = (np.full((counts.sum(), length), padding) for padding in (START, LEFT_OUT))
    x.reshape(-1)[places], y.reshape(-1)[places] = before, targets
    return x, y, np.repeat(np.arange(len(texts)), counts)
