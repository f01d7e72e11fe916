"""Turns rows into samples by an encoding: the plain data that are stored with a model.

It has the `task`, its `classes`, the names of the `targets`, the `client_column` and the `clients`, and either
the `features` or the `text_column` with its `max_length`. If it says `tokenised`, whoever reads new rows adds
the pretrained model's `tokenizer` to it.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from dfl_dist.data.dataset import Samples
from dfl_dist.data.tables.features import feature_values, inputs
from dfl_dist.data.tables.table import Column, Table
from dfl_dist.data.tables.targets import read_targets
from dfl_dist.data.tables.words import Words, positions
from dfl_dist.data.text.characters import cut, read_texts
from dfl_dist.errors import InputError

Encoding = dict[str, Any]


def encode_path(path: Path, encoding: Encoding, with_targets: bool) -> Samples:
    features, text = encoding.get("features", []), encoding.get("text_column")
    try:
        table = Table(path, [text] if text else [feature["name"] for feature in features])

        def column(name: str, role: str) -> Column:
            return table.column(table.find(name, f"the model's {role}"))

        name = encoding["client_column"]
        words = client_words(
            table, table.find(name, "client_column") if name and table.matches(name) else None
        )
        client = positions(words, encoding["clients"]) if words and encoding["clients"] else None
        texts = read_texts(column(text, "text"), "tokenizer" in encoding) if text else []
        if encoding["task"] == "next-token":
            samples = text_samples(texts, encoding, client)
            if not len(samples.x):
                raise InputError(f"column {text} holds no text.")
            return samples if with_targets else Samples(samples.x, torch.empty(0), samples.client)
        if text:
            x = encoding["tokenizer"].whole(texts, encoding["max_length"])
        else:
            values = [feature_values(column(feature["name"], "input"), feature) for feature in features]
            x = torch.from_numpy(inputs(features, values, np.arange(len(table))))
        y = torch.empty(0)
        if with_targets:
            columns = [column(name, "target") for name in encoding["targets"]]
            y = torch.from_numpy(read_targets(columns, encoding["task"], encoding["classes"]))
        return Samples(x, y, client)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error.__cause__


def client_words(table: Table, name: str | None) -> Words | None:
    """Each row's client, from the column of that name or else from its file's name."""
    if name:
        return table.column(name).names
    if all(source.client is None for source in table.sources):
        return None
    files = [source.client or "" for source in table.sources]
    return Words(files, np.repeat(np.arange(len(files)), table.sizes))


def text_samples(texts: list[str], encoding: Encoding, client: np.ndarray | None) -> Samples:
    """Samples for the next token."""
    if tokenizer := encoding.get("tokenizer"):
        x, y, origins = tokenizer.pieces(texts, encoding["max_length"])
    else:
        *arrays, origins = cut(texts, encoding["classes"], encoding["max_length"])
        x, y = map(torch.from_numpy, arrays)
    return Samples(x, y, None if client is None else client[origins])
