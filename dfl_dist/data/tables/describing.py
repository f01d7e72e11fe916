"""Says at the start of a run what was made of a table's columns."""

import numpy as np

from dfl_dist.data.tables.inputs import width
from dfl_dist.data.tables.schema import Schema, Spec
from dfl_dist.errors import some

_LINE = 150  # characters of names
_TREATMENTS = {
    "number": "numbers, standardised",
    "boolean": "yes or no, as 1 or 0, standardised",
    "date": "dates, as days, standardised",
    "time": "times of day, as hours, standardised",
    "category": "categories, with an input for each",
}


def describe_target(encoding: Schema, is_guessed: bool) -> str:
    task, classes = encoding["task"], encoding["classes"]
    what = "a regression" if task == "regression" else "labels of 0 or 1"
    if task == "classification":
        what = f"{len(classes)} classes ({some(classes)})"
        if is_guessed and len(classes) > 2 and all(name.lstrip("-").isdigit() for name in classes):
            what += "; task=regression reads them as amounts"
    return f"target {_listed(encoding['targets'])}: {what}"


def describe_inputs(specs: dict[str, Spec], left_out: dict[str, str]) -> list[str]:
    """A line for each treatment."""
    groups: dict[str, list[str]] = {}
    for name, spec in specs.items():
        shown = f"{name} ({len(spec['values'])})" if "values" in spec else name
        groups.setdefault(_TREATMENTS[spec["type"]], []).append(shown)
    groups["missing values, filled and marked by an input"] = [
        name for name in specs if specs[name].get("gaps")
    ]
    for name, why in left_out.items():
        groups.setdefault(f"left out, as {why}", []).append(name)
    lines = [f"{what}: {_listed(names)}" for what, names in groups.items() if names]
    return [f"{sum(map(width, specs.values())):,} input(s), from {len(specs):,} column(s)", *lines]


def _listed(names: list[str]) -> str:
    shown = max(1, int(np.searchsorted(np.cumsum([len(name) + 2 for name in names]), _LINE)))
    return ", ".join(names[:shown]) + (f" and {len(names) - shown:,} more" if len(names) > shown else "")
