"""Gives categories their values. A name that may be a person's is no input, and does not leave its site."""

from collections import Counter

import numpy as np

from dfl_dist.data.tables.column import Column
from dfl_dist.data.tables.inference import FEW, MAX_CATEGORIES, Gather, add_up, fill, leave_out
from dfl_dist.data.tables.schema import Spec, column_line, settle
from dfl_dist.data.tables.words import Words, merge_spellings, positions
from dfl_dist.errors import some

_RARE = 5  # a site keeps to itself a name that fewer of its rows, or of its groups, hold


def infer_categories(
    columns: dict[str, Column],
    specs: dict[str, Spec],
    train: np.ndarray,
    owners: tuple[np.ndarray | None, np.ndarray | None],
    gather: Gather,
    warnings: list[str],
) -> dict[str, str]:
    """Goes by the training rows. `owners` are each row's group and client. Returns what is left out, and why."""
    columns = {
        n: c for n, c in columns.items() if specs[n]["type"] == "category" and "values" not in specs[n]
    }
    sizes, left_out = gather(len(train)), {}
    groups, clients = (
        None if ids is None else np.unique(ids[train], return_inverse=True)[1] for ids in owners
    )
    words = {name: Words(c.words.texts, c.words.codes[train]) for name, c in columns.items()}
    if len(sizes) > 1:
        _refuse_rare_names(columns, words, groups, clients, gather)
    owned = {name: {"groups": _owned(w, groups), "clients": _owned(w, clients)} for name, w in words.items()}
    named = add_up(gather, owned)
    for name, counts in add_up(gather, {name: own.counts() for name, own in words.items()}).items():
        spec, filled, rows = specs[name], counts.total(), sum(sizes)
        is_twin = len(counts) > 2 and len(counts) in named[name].values()
        if "type" in spec.get("from_data", ()) and (is_twin or _hardly_repeat(counts)):
            left_out[name] = "an id or free text"
            leave_out(spec, "id")
            continue
        found, merged = merge_spellings(counts)
        if len(found) + (filled < rows) < 2:
            left_out[name] = "constant" if found else "empty"
            leave_out(spec, "ignore")
            continue
        if merged:
            warnings.append(f"In column {name}, these spellings count as one: {some(merged)}.")
        if len(found) > MAX_CATEGORIES:
            warnings.append(
                f"Column {name} has {len(found):,} categories. Only the commonest {MAX_CATEGORIES} get an input, "
                "unless a schema lists its values."
            )
        commonest = set(sorted(found, key=lambda value: -found[value])[:MAX_CATEGORIES])
        fill(spec, values=[value for value in found if value in commonest])
        fill(spec, **{"gaps": True} if filled < rows else {})
    return left_out


def _hardly_repeat(counts: Counter[str]) -> bool:
    if len(counts) > max(FEW, counts.total() / 2):
        return True
    return len(counts) > max(20, counts.total() / _RARE) and max(counts.values()) < 2 * _RARE


def _owned(words: Words, owners: np.ndarray | None) -> float:
    """How many owners there are, if each has one value. With as many values, the column only names them."""
    if owners is None:
        return np.inf
    keys, of_owner = words.numbered(), np.empty(owners.max() + 1)
    of_owner[owners] = keys
    return len(of_owner) if (of_owner[owners] == keys).all() else np.inf


def _refuse_rare_names(
    columns: dict[str, Column],
    words: dict[str, Words],
    groups: np.ndarray | None,
    clients: np.ndarray | None,
    gather: Gather,
) -> None:
    """A name that is common at another site is known already, so only the others stop the run."""
    common = {}
    are_patients = groups is not None and groups.max() >= 4 * _RARE  # a few groups may be wards
    for name, own in words.items():
        counts = own.counts()
        is_twin = len(counts) > 2 and len(counts) in (_owned(own, groups), _owned(own, clients))
        if are_patients:
            counts = Words(own.texts, np.unique(np.array([own.codes, groups]), axis=1)[0]).counts()
        common[name] = {text: 1 for text, count in counts.items() if count >= _RARE and not is_twin}
    for name, known in add_up(gather, common).items():
        column, values = columns[name], list(merge_spellings(known)[0])
        is_rare = np.isin(column.words.codes, words[name].codes[positions(words[name], ["", *known]) < 0])
        lines = [column_line(name, values=values)] if values else []
        column.refuse(
            is_rare,
            "which so few of this site's patients have that it is not sent to the other sites. Leave the column "
            f"out, or list its values, at every site. {settle(column_line(name, type='ignore'), *lines)}",
        )
