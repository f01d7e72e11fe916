"""Data whose samples are several tensors, and small models that take them."""

import numpy as np
import torch
from torch import nn

WORDS, WIDTH = 11, 12


def texts(count=60, seed=0):
    """Token lists of unequal lengths. Only the first has the full width."""
    rng = np.random.default_rng(seed)
    return [rng.integers(1, WORDS, rng.integers(2, 8) if n else WIDTH).tolist() for n in range(count)]


def classified():
    rows = [{"input_ids": text, "label": text[0] % 3} for text in texts()]
    return rows[:44], rows[44:]


def tagged():
    rows = [{"input_ids": text, "labels": [token % 3 for token in text]} for text in texts()]
    return rows[:44], rows[44:]


def untagged():
    rows = [{"input_ids": text} for text in texts()]
    return rows[:44], rows[44:]


def pairs():
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((60, 4)), rng.integers(0, WORDS, 60)
    y = (a[:, 0] > 0) + b % 2
    return {"x_train": (a[:44], b[:44]), "y_train": y[:44], "x_test": (a[44:], b[44:]), "y_test": y[44:]}


class Reader(nn.Module):
    """Adds the mean of a text's words to each word. Its arguments are in another order than the data's."""

    widths = []

    def __init__(self, outputs=3, pooled=True, masked=True, dropout=0.0):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, 5), nn.Linear(5, outputs)
        self.ignores_padding = masked
        self.pooled, self.masked, self.dropout = pooled, masked, nn.Dropout(dropout)

    def forward(self, attention_mask, input_ids):
        Reader.widths.append(input_ids.shape[1])
        hidden = self.dropout(self.words(input_ids))
        mask = (attention_mask if self.masked else torch.ones_like(attention_mask))[..., None]
        mean = (hidden * mask).sum(1) / mask.sum(1)
        return {"logits": self.head((mean if self.pooled else hidden + mean[:, None]).tanh())}


class Mixed(nn.Module):
    def __init__(self, input_shape=None, num_classes=3):
        super().__init__()
        self.kinds, self.head = nn.Embedding(WORDS, 4), nn.Linear(4, num_classes)

    def forward(self, measures, kind):
        return self.head((measures + self.kinds(kind)).tanh())


def reader(input_shape, num_classes):
    return Reader(num_classes)


def untrimmed():
    model = Reader()
    model.ignores_padding = False
    return model


def dropping():
    return Reader(dropout=0.3)
