"""Turns texts into samples with a pretrained model's own tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dfl_dist.data.dataset import LEFT_OUT, require_memory
from dfl_dist.data.inputs import Bundle
from dfl_dist.errors import InputError

_TEXTS_AT_ONCE = 1024


@dataclass(frozen=True)
class Tokenizer:
    """A tokenizer of transformers, and the number of tokens that its model can take.

    Samples are `input_ids` and `attention_mask`, padded on the right to the longest.
    """

    library: Any
    limit: int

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

    def whole(self, texts: list[str], length: int) -> Bundle:
        """A sample for each text, which loses what is beyond `length`."""
        rows = self._tokens(texts, truncation=True, max_length=length)
        return self._inputs([row if len(row) else [self._start] for row in rows])

    def pieces(self, texts: list[str], length: int) -> tuple[Bundle, Tensor, np.ndarray]:
        """The inputs and next tokens of all samples, and the text that each is from. Every token is a target once."""
        inputs, targets, origins = [], [], []
        filled = [text if text.strip() else "" for text in texts]
        for number, tokens in enumerate(self._tokens(filled, add_special_tokens=False)):
            before = np.append(self._start, tokens[:-1])
            for start in range(0, len(tokens), length):
                inputs.append(before[start : start + length])
                targets.append(tokens[start : start + length])
                origins.append(number)
        return self._inputs(inputs), _padded(targets, LEFT_OUT), np.array(origins, np.int64)

    def prompts(self, texts: list[str], length: int) -> Bundle:
        """Position n of a text's row is followed by its token n, so its last position by the next token."""
        rows = [np.append(self._start, tokens) for tokens in self._tokens(texts, add_special_tokens=False)]
        if (longest := max(map(len, rows))) > length:
            raise InputError(f"a text has {longest - 1} tokens, and the model takes {length - 1}. Cut it.")
        return self._inputs(rows)

    @property
    def _start(self) -> int:
        tokens = self.library.bos_token_id, self.library.eos_token_id, self.library.pad_token_id
        return next((token for token in tokens if token is not None), 0)

    def _tokens(self, texts: list[str], **options: Any) -> list[np.ndarray]:
        """In parts, since the library's result is many times as large as the tokens."""
        parts = (texts[start : start + _TEXTS_AT_ONCE] for start in range(0, len(texts), _TEXTS_AT_ONCE))
        return [
            np.array(tokens, np.int64)
            for part in parts
            for tokens in self.library(part, verbose=False, **options)["input_ids"]
        ]

    def _inputs(self, rows: Sequence[Any]) -> Bundle:
        require_memory(48 * len(rows) * max(map(len, rows), default=0))
        tokens = _padded(rows, -1)
        mask = tokens >= 0
        padded = tokens.masked_fill_(~mask, self.library.pad_token_id or 0)
        return Bundle({"input_ids": padded, "attention_mask": mask.long()})


def _padded(rows: Sequence[Any], padding: int) -> Tensor:
    table = np.full((len(rows), max(map(len, rows), default=1)), padding, np.int64)
    for place, row in enumerate(rows):
        table[place, : len(row)] = row
    return torch.from_numpy(table)
