"""Turns the encoding that format 1 stored for a table into a schema that reads the same rows in the same way."""

from typing import Any

_TARGET_TYPES = {"classification": "category", "multilabel": "boolean", "regression": "number"}


def schema_of(encoding: dict[str, Any]) -> dict[str, Any]:
    task, order = encoding["task"], encoding.get("columns", [])
    columns: dict[str, Any] = {
        name: {"type": "ignore"} for name in (encoding["client_column"], *order) if name
    }
    columns |= {feature["name"]: _column_of(feature) for feature in encoding.get("features", [])}
    for name in encoding["targets"]:
        classes = {"values": encoding["classes"]} if task == "classification" else {}
        columns[name] = {"type": _TARGET_TYPES[task], **classes, "from_data": ["type", *classes]}
    schema = {key: value for key, value in encoding.items() if key != "features"} | {
        "file": {"percent": "points"},  # format 1 read 55% as 55, and a bare number as it stood
        "files": {},
        "columns": columns,
        "order": order,
        "group_column": None,
        "groups_copies": False,
    }
    if text := encoding.get("text_column"):
        columns[text] = {"type": "text"}
        spec = {"max_length": encoding["max_length"], "tokenised": "tokenised" in encoding}
        schema |= {"text": spec, "prompt_columns": []}
    return schema


def _column_of(feature: dict[str, Any]) -> dict[str, Any]:
    if feature["kind"] == "category":
        spec = {"type": "category", "values": feature["categories"]}
    else:
        spec = {"type": feature["kind"], "mean": feature["mean"], "scale": feature["deviation"]}
    spec |= {"gaps": True} if feature["missing"] else {}
    spec["from_data"] = list(spec)
    if feature["kind"] == "date":
        spec["last_year"] = 2068  # as format 1 read a year of two digits
    return spec | ({"unit": feature["unit"]} if feature.get("unit") else {})
