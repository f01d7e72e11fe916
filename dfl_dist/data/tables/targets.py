"""Reads a table's targets, and the task that they stand for."""

import re

import numpy as np

from dfl_dist.data.tables.column import Column
from dfl_dist.data.tables.inference import Counts, Gather, add_up, fill, infer_types
from dfl_dist.data.tables.schema import Spec, column_line, settle
from dfl_dist.data.tables.words import merge_spellings
from dfl_dist.errors import InputError, did_you_mean, some

_MAX_CLASSES = 20  # of whole numbers, unless they count up as class numbers do
_NEEDED = "but every row needs its target. Fill it in, or remove the row."


def infer_task(columns: dict[str, Column], specs: dict[str, Spec], wanted: str, gather: Gather) -> str:
    """Also gives each target the type that the task reads it as."""
    if wanted in ("per-position", "next-token"):
        cure = (
            "Give text_column and no target_column" if wanted == "next-token" else "Give the data as arrays"
        )
        raise InputError(f"task={wanted} cannot be learned from a target_column. {cure}, or leave task out.")
    if wanted == "classification" and len(columns) > 1:
        raise InputError(
            f"task=classification takes one target_column, but there are {len(columns)}. Name one."
        )
    for name in columns:
        if specs[name].get("type") in ("id", "ignore", "text"):
            raise InputError(
                f"the schema gives the target {name} the type {specs[name]['type']}. Take that out."
            )
    declared = {name: specs[name].get("type") for name in columns}
    task = (
        _task_of(columns, specs, infer_types(columns, specs, gather), gather) if wanted == "auto" else wanted
    )
    kind = {"classification": "category", "multilabel": "boolean", "regression": "number"}[task]
    for name in columns:
        spec = specs[name]
        if spec.get("type") != kind and not (task == "regression" and declared[name] in ("date", "time")):
            for key in ("type", "from_data", "values", "format", "last_year"):
                spec.pop(key, None)
            if declared[name] or wanted != "auto":
                spec["type"] = kind
            fill(spec, type=kind)
    if wanted != "auto":
        infer_types(columns, specs, gather)  # for the unit
    return task


def _task_of(columns: dict[str, Column], specs: dict[str, Spec], counts: Counts, gather: Gather) -> str:
    name, *others = columns
    if others:
        if words := [name for name in columns if specs[name]["type"] not in ("number", "boolean")]:
            raise InputError(
                f"several targets must all be numbers, or all be 0 or 1, but there are words in {some(words)}. "
                "Name one target_column."
            )
        return "regression" if any(counts[name]["beyond 0 and 1"] for name in columns) else "multilabel"
    spec = specs[name]
    if "type" not in spec.get("from_data", ()):
        return "classification" if spec["type"] in ("category", "boolean") else "regression"
    if spec["type"] != "number":
        return "classification"
    if counts[name]["fractions"] or spec.get("unit") == "%":
        return "regression"
    # A site says which whole numbers it has only if they could be classes.
    values = columns[name].amounts(spec)
    own, sizes = np.unique(values[~np.isnan(values)], return_counts=True)
    votes = gather(
        [len(own) <= _MAX_CLASSES, bool(((own >= 0) & (own < 1 << 16)).all()), bool((own <= 1).any())]
    )
    few, small, from_one = zip(*votes, strict=True)
    if not (all(few) or (all(small) and any(from_one))):
        return "regression"
    found = add_up(gather, {name: dict(zip(map(str, map(int, own)), sizes.tolist(), strict=True))})[name]
    numbers = sorted(map(int, found))
    is_few = len(found) <= min(_MAX_CLASSES, max(2, found.total() / 2))
    counts_up = (
        numbers[0] in (0, 1) and numbers[-1] - numbers[0] == len(found) - 1 and min(found.values()) >= 5
    )
    return "classification" if is_few or counts_up else "regression"


def infer_classes(column: Column, spec: Spec, gather: Gather, warnings: list[str]) -> None:
    """Gives the target of a classification its values, from all rows."""
    if "values" in spec:
        return
    own = column.words.counts()
    distinct, rows = max(gather(len(own))), sum(gather(len(column.words.codes)))
    counts = own if distinct > max(20, rows / 2) else add_up(gather, {"": own})[""]
    found, merged = merge_spellings(counts)
    if max(distinct, len(found)) > max(20, rows / 2):
        raise InputError(
            f"column {column.name} would give {max(distinct, len(found)):,} classes for {rows:,} rows. Name another "
            f"target_column. Or are these amounts? {settle(column_line(column.name, type='number'))}"
        )
    if len(found) > 2 and {name.lower() for name in found} <= {"0", "1", "yes", "no", "true", "false"}:
        raise InputError(f"column {column.name} writes two classes as {some(list(found))}. Keep to one pair.")
    if merged:
        warnings.append(f"In column {column.name}, these spellings count as one: {some(merged)}.")
    common = [name for name, count in found.items() if count > 1]
    if (
        0 < len(found) - len(common) <= rows / 20
    ):  # a class of one row, among classes of many, is likelier a slip
        name = next(name for name, count in found.items() if count == 1)
        nearest = "" if name.isdigit() else did_you_mean(name, common)
        warnings.append(f"In column {column.name}, {name!r} makes a class of one row.{nearest}")
    # Whole numbers are named as an array's are, so that a model's outputs can stand for them.
    names = [re.sub(r"^(?:\+|(-?))(\d+)(?:[.,]00?)?$", r"\1\2", name) for name in found]
    column.refuse(np.full(len(column.words.codes), not names), _NEEDED)
    fill(spec, values=names if len(set(names)) == len(names) else list(found))


def read_targets(
    columns: list[Column], task: str, classes: list[str], amounts: dict[str, np.ndarray]
) -> np.ndarray:
    if task == "classification":
        column = columns[0]
        places = column.places(classes)
        if (is_missing := places == 0).any():
            word = column.names.texts[column.names.codes[is_missing.argmax()]]
            line = settle(column_line(column.name, values=[*classes, word]))
            column.refuse(is_missing, f"{_NEEDED} Or is it a class? {line}" if word else _NEEDED)
        column.refuse(places < 0, f"which is none of the model's classes ({some(classes)}). Correct it.")
        return places - 1
    for column in columns:
        column.refuse(np.isnan(amounts[column.name]), _NEEDED)
    y = np.column_stack([amounts[column.name] for column in columns])
    return y if task == "regression" else y.astype(np.float32)
