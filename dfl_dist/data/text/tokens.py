"""Turns texts into tokens with a pretrained model's own tokenizer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dfl_dist.data.dataset import LEFT_OUT, require_memory
from dfl_dist.data.inputs import Bundle
from dfl_dist.data.padding import MASK, TOKENS
from dfl_dist.errors import InputError

_TEXTS_AT_ONCE = 1024


@dataclass(frozen=True)
class Tokenizer:
    """A tokenizer of transformers, with what its model takes. A special token's spelling in a text stays text."""

    library: Any
    limit: int  # the most tokens that the model can take
    start_tokens: tuple[int, ...]  # before a language model's text
    end_tokens: tuple[int, ...]  # after it
    is_stock: bool = False  # then it reads a spelling as the special token, as the library does by default

    @classmethod
    def of(cls, library: Any, limit: int, is_stock: bool = False) -> "Tokenizer":
        wrapped = library("a", return_special_tokens_mask=True)
        added = [*wrapped["special_tokens_mask"], 0].index(0)
        end = library.sep_token_id if library.eos_token_id is None else library.eos_token_id
        return cls(library, limit, tuple(wrapped[TOKENS][:added]), () if end is None else (end,), is_stock)

    def vocabulary(self) -> list[str]:
        return [token or "" for token in self.library.convert_ids_to_tokens(range(len(self.library)))]

    def length(self, wanted: int | None) -> int:
        """The most tokens in a sample, by the key `max_length`."""
        least = self.library.num_special_tokens_to_add() + 1
        if wanted and not least <= wanted <= self.limit:
            raise InputError(
                f"max_length must be from {least} to {self.limit} for this model, but is {wanted}."
            )
        return wanted or self.limit

    def bare(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Each text's tokens, with nothing around them."""
        return self._encode(texts, add_special_tokens=False)

    def whole(self, texts: Sequence[str], length: int) -> Bundle:
        """A classifier's sample for each text, which loses what is beyond `length`."""
        return self.inputs(self._encode(texts, truncation=True, max_length=length))

    def inputs(self, rows: Sequence[Any]) -> Bundle:
        """`input_ids` and `attention_mask`, padded on the right to the longest."""
        require_memory(48 * len(rows) * max(map(len, rows), default=0))
        tokens = padded([row if len(row) else [self.any_start] for row in rows], -1)
        mask = tokens >= 0
        return Bundle({TOKENS: tokens.masked_fill_(~mask, self.library.pad_token_id or 0), MASK: mask.long()})

    @property
    def any_start(self) -> int:
        """Stands for an empty text, since a model needs at least one token."""
        tokens = self.library.bos_token_id, self.library.eos_token_id, self.library.pad_token_id
        return next((token for token in tokens if token is not None), 0)

    @cached_property
    def special(self) -> dict[int, str]:
        return {n: token.content for n, token in self.library.added_tokens_decoder.items() if token.special}

    @cached_property
    def spellings(self) -> re.Pattern[str]:
        """Matches the special tokens in a text."""
        return _any_of(list(self.special.values()))

    def as_text(self, text: str) -> str:
        """Puts a space into the spelling of a special token that is also a word of the vocabulary, as T5's are."""
        return self._special_words.sub(lambda found: f"{found[0][0]} {found[0][1:]}", text)

    @cached_property
    def _special_words(self) -> re.Pattern[str]:
        options = {"add_special_tokens": False, "split_special_tokens": True}
        return _any_of(
            [word for n, word in self.special.items() if n in self.library.encode(word, **options)]
        )

    def _encode(self, texts: Sequence[str], **options: Any) -> list[np.ndarray]:
        """In parts, since the library's result is many times as large as the tokens."""
        rows = []
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            part = [
                text if self.is_stock else self.as_text(text)
                for text in texts[first : first + _TEXTS_AT_ONCE]
            ]
            encoded = self.library(part, split_special_tokens=not self.is_stock, verbose=False, **options)
            rows += [np.array(tokens, np.int64) for tokens in encoded[TOKENS]]
        return rows


def padded(rows: Sequence[Any], padding: int = LEFT_OUT) -> Tensor:
    table = np.full((len(rows), max(map(len, rows), default=1)), padding, np.int64)
    for place, row in enumerate(rows):
        table[place, : len(row)] = row
    return torch.from_numpy(table)


def _any_of(words: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, words)) or "(?!)")
