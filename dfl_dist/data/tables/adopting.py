"""Reads a training table as a stored model has seen its own, so that training can start from that model."""

import logging
from dataclasses import replace

from dfl_dist.config.keys import FROM_PYTHON
from dfl_dist.data.dataset import Dataset
from dfl_dist.data.settings import DataSettings
from dfl_dist.data.sources.loading import load_dataset
from dfl_dist.data.tables.inputs import input_specs
from dfl_dist.data.tables.schema import INPUTS, Schema
from dfl_dist.data.tables.sheet import heading_key
from dfl_dist.errors import InputError, some

log = logging.getLogger(__name__)
_WRITING = ("format", "last_year", "missing")  # how this table's cells are written


def with_encoding(dataset: Dataset, stored: Schema, settings: DataSettings) -> Dataset:
    """The same rows and clients, with the inputs, the classes or the characters of the stored schema."""
    own = dataset.encoding
    assert own is not None
    if any((key in stored) != (key in own) for key in ("text", "tokenised")):
        raise InputError(
            "it took other inputs from its table. Give its model, and its text_column if it had one."
        )
    columns, classes = _adopted_columns(own, stored), own["classes"]
    is_of_characters = "text" in own and "tokenised" not in own
    if is_of_characters or (own["task"] == "classification" and set(classes) <= set(stored["classes"])):
        if unknown := [token for token in classes if token not in stored["classes"]]:
            log.warning(
                "these characters count as unknown, as the model of init_from lacks them: %s", some(unknown)
            )
        classes = stored["classes"]
        columns |= {name: columns[name] | {"values": classes} for name in own["targets"]}
    adopted = own | {"columns": columns, "classes": classes}
    if adopted == own:
        return dataset
    if settings.dataset == FROM_PYTHON:
        if "text" in own and not is_of_characters:
            return dataset  # only the classes differ, which the caller renumbers
        raise InputError(
            "a table from Python cannot be encoded as that run's was. Save it, and name the file."
        )
    return load_dataset(replace(settings, schema=adopted))


def _adopted_columns(own: Schema, stored: Schema) -> Schema:
    columns, inputs = dict(own["columns"]), input_specs(stored)
    names, free = {heading_key(name): name for name in columns}, set(own["order"])
    if lacking := [name for name in inputs if heading_key(name) not in names]:
        raise InputError(f"it needs an input that the table lacks: there is no column {some(lacking)}.")
    adopted = {names[heading_key(name)]: spec for name, spec in inputs.items()}
    if taken := [name for name in adopted if name not in free]:
        raise InputError(
            f"it takes {some(taken)} as input, which this run drops or uses otherwise. Keep it as input."
        )
    if unused := [name for name in own["order"] if name not in adopted and columns[name]["type"] in INPUTS]:
        log.warning(
            "these columns are left out, as the model of init_from has no input for them: %s", some(unused)
        )
    for name, spec in adopted.items():
        columns[name] = spec | {key: columns[name][key] for key in _WRITING if key in columns[name]}
    return columns | {name: {"type": "ignore"} for name in unused}
