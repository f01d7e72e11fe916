"""Makes a data set of a table, with the encoding that its training rows give."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from dfl_dist.data.dataset import Dataset, Samples, fingerprint
from dfl_dist.data.inputs import Inputs
from dfl_dist.data.labels import check_classes
from dfl_dist.data.padding import mask_of
from dfl_dist.data.settings import DataSettings
from dfl_dist.data.splits.holdout import held_out_note, hold_out
from dfl_dist.data.tables.advice import (
    Suspects,
    describe_features,
    describe_target,
    warn_of_repeated_ids,
    warn_of_stray_classes,
)
from dfl_dist.data.tables.encoding import Encoding, text_samples
from dfl_dist.data.tables.features import feature_values, fit_feature, input_order, inputs
from dfl_dist.data.tables.frames import sheets_of
from dfl_dist.data.tables.layout import TEST, TRAIN, VAL
from dfl_dist.data.tables.roles import Roles, find_roles, headings, read_clients, read_splits
from dfl_dist.data.tables.sheet import heading_key
from dfl_dist.data.tables.table import Table
from dfl_dist.data.tables.targets import choose_task, class_names, read_targets
from dfl_dist.data.tables.words import word_key
from dfl_dist.data.text.characters import MAX_LENGTH, read_texts, vocabulary
from dfl_dist.errors import InputError, some


def fit_dataset(source: Any, settings: DataSettings) -> Dataset:
    """`source` is a path, or tables in memory."""
    table = Table(source, headings(settings)) if isinstance(source, Path) else Table.of(sheets_of(source))
    fitting = Fitting(table, find_roles(table, settings), settings)
    train, val, test = fitting.columns() if fitting.roles.targets else fitting.texts()
    encoding = fitting.encoding
    return Dataset(
        train,
        test,
        encoding["classes"],
        mean=None,
        std=None,
        fingerprint=fingerprint(train, test, val, about=_in_one_spelling(encoding)),
        task=encoding["task"],
        val=val if len(val.y) else None,
        client_names=encoding["clients"],
        encoding=encoding,
        notes=tuple(fitting.notes),
    )


class Fitting:
    """The steps from a table to its training, validation and test samples, which fill `encoding` and `notes`."""

    def __init__(self, table: Table, roles: Roles, settings: DataSettings) -> None:
        self.table, self.roles, self.settings = table, roles, settings
        self.encoding: Encoding = {
            "targets": roles.targets,
            "client_column": roles.client,
            "columns": roles.others,
        }
        self.notes: list[str] = []

    def columns(self) -> list[Samples]:
        targets = [self.table.column(name) for name in self.roles.targets]
        task = choose_task(targets, self.settings.task)
        classes = class_names(targets, task)
        y = read_targets(targets, task, classes)
        self.encoding |= {"task": task, "classes": classes}
        self.notes.append(describe_target(task, self.roles.targets, classes, self.settings.task == "auto"))
        parts, clients = self._split(y, np.ones(len(y), bool))
        warn_of_repeated_ids(
            self.table, [*self.roles.others, *self.roles.dropped], parts[TRAIN], parts[TEST], clients
        )
        if task == "classification":
            if len(classes) > max(20, len(y) / 2):
                raise InputError(
                    f"column {targets[0].name} would give {len(classes):,} classes for {len(y):,} rows, such as "
                    f"{some(classes)}. Name another target_column, or give amounts as plain numbers."
                )
            warn_of_stray_classes(targets[0], y, classes)
            check_classes(*({classes[c] for c in np.unique(y[parts[part]])} for part in (TRAIN, TEST)))
        if self.roles.text:
            return _in_parts(Samples(self._tokenise(self.roles.text), torch.from_numpy(y), clients), parts)
        values = self._fit_features(parts[TRAIN], Suspects(y, task, parts[TRAIN]))
        return [
            Samples(
                torch.from_numpy(inputs(self.encoding["features"], values, rows)),
                torch.from_numpy(y[rows]),
                None if clients is None else clients[rows],
            )
            for rows in parts
        ]

    def texts(self) -> list[Samples]:
        name, tokenizer = self.roles.text or "", self.settings.tokenizer
        if self.settings.task not in ("auto", "next-token"):
            raise InputError(
                f"task={self.settings.task} needs a target_column. A text_column alone is for next-token."
            )
        self.encoding["task"], texts = "next-token", self._read_texts(name)
        filled, length = np.array([bool(text.strip()) for text in texts]), self.encoding["max_length"]
        parts, clients = self._split(np.zeros(len(texts)), filled)
        tokens = tokenizer.vocabulary() if tokenizer else vocabulary([texts[row] for row in parts[TRAIN]])
        self.encoding["classes"] = tokens
        kind = "in the model's tokens" if tokenizer else f"of {len(tokens) - 2} distinct characters"
        self.notes.insert(0, f"column {name}: text {kind}, in samples of {length}")
        if not filled.all():
            self.notes.append(f"left out, as they have no text: {np.count_nonzero(~filled):,} rows")
        if self.roles.others:
            self.notes.append(f"not used: {some(self.roles.others)}")
        if tokenizer:  # all at once, so that the three sets get one width
            x, y, origins = tokenizer.pieces(texts, length)
            whole = Samples(x, y, None if clients is None else clients[origins])
            return _in_parts(whole, [np.flatnonzero(np.isin(origins, rows)) for rows in parts])
        return [
            text_samples(
                [texts[row] for row in rows], self.encoding, None if clients is None else clients[rows]
            )
            for rows in parts
        ]

    def _read_texts(self, name: str) -> list[str]:
        wanted, tokenizer = self.settings.max_length, self.settings.tokenizer
        length = tokenizer.length(wanted) if tokenizer else wanted or MAX_LENGTH
        self.encoding |= {"text_column": name, "max_length": length}
        self.encoding |= {"tokenised": True} if tokenizer else {}
        return read_texts(self.table.column(name), as_typed=bool(tokenizer))

    def _tokenise(self, name: str) -> Inputs:
        """A sample for each row of the table."""
        assert self.settings.tokenizer
        texts, length = self._read_texts(name), self.encoding["max_length"]
        if (empty := sum(not text.strip() for text in texts)) == len(texts):
            raise InputError(f"column {name} holds no text. Name another text_column.")
        x = self.settings.tokenizer.whole(texts, length)
        full = int(mask_of(x).sum(1).eq(length).sum())
        self.notes.append(f"column {name}: text of up to {x.shape[1]} of the model's tokens")
        self.notes += [f"texts that reach max_length={length}, and end there: {full:,}"] * bool(full)
        self.notes += [f"rows whose text is empty: {empty:,}"] * bool(empty)
        self.notes += [f"not used: {some(self.roles.others)}"] * bool(self.roles.others)
        return x

    def _split(self, y: np.ndarray, used: np.ndarray) -> tuple[list[np.ndarray], np.ndarray | None]:
        """The training, validation and test rows, and each row's client."""
        splits = np.where(used, read_splits(self.table, self.roles.split), -1)
        train = np.flatnonzero(splits == TRAIN)
        if not len(train):
            raise InputError(
                "it has no training rows. Give some, in a file or with a split that is named train."
            )
        clients, self.encoding["clients"] = read_clients(self.table, self.roles.client, train)
        if names := self.encoding["clients"]:
            self.notes.append(f"clients, by {self.roles.client or 'file'}: {some(names)}")
        if not (splits == TEST).any():
            fraction, owners = self.settings.test_fraction, None if clients is None else clients[train]
            splits[train[hold_out(y[train], self.encoding["task"], owners, self.settings)]] = TEST
            self.notes.append(held_out_note(fraction, clients is not None))
        else:
            self.settings.warn_if_fraction_is_set()
        return [np.flatnonzero(splits == part) for part in (TRAIN, VAL, TEST)], clients

    def _fit_features(self, train: np.ndarray, suspects: Suspects) -> list[np.ndarray]:
        """Each feature's values, for all rows."""
        features, values = [], []
        left_out = dict.fromkeys(self.roles.dropped, "drop_columns says")
        for name in sorted(self.roles.others, key=input_order):
            column = self.table.column(name)
            if isinstance(feature := fit_feature(column, train), str):
                left_out[name] = feature
                continue
            features.append(feature)
            values.append(feature_values(column, feature))
            suspects.inspect(column, feature, values[-1])
        if not features:
            why = some([f"{name} ({reason})" for name, reason in left_out.items()])
            raise InputError(
                "no column is left to predict from. Give columns of numbers or categories."
                + (f" Left out: {why}." if why else "")
            )
        suspects.warn()
        self.encoding["features"] = features
        self.notes += describe_features(features, left_out)
        return values


def _in_parts(whole: Samples, parts: list[np.ndarray]) -> list[Samples]:
    return [whole.take(rows) for rows in parts]


def _in_one_spelling(encoding: Encoding) -> dict[str, Any]:
    """What a result depends on, which is the same for a table and its untidy twin."""
    classes = encoding["classes"]
    if encoding["task"] != "next-token":
        classes = list(map(word_key if encoding["task"] == "classification" else heading_key, classes))
    features = [
        [heading_key(feature["name"]), list(map(word_key, feature.get("categories", [])))]
        + [feature.get(key) for key in ("mean", "deviation", "missing")]
        for feature in encoding.get("features", [])
    ]
    clients = list(map(word_key, encoding["clients"] or []))
    return {"task": encoding["task"], "classes": classes, "features": features, "clients": clients}
