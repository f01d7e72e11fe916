"""Finds the columns that the keys name, and the split and the client that they give each row."""

import re
import uuid
from dataclasses import dataclass

import numpy as np

from dfl_dist.data.labels import in_order
from dfl_dist.data.settings import COLUMN_KEYS, DataSettings
from dfl_dist.data.tables.folders import SPLITS, TRAIN
from dfl_dist.data.tables.inference import Gather
from dfl_dist.data.tables.schema import Schema, Spec, file_line, settle
from dfl_dist.data.tables.sheet import heading_key
from dfl_dist.data.tables.table import Table, by_heading, listing, united
from dfl_dist.data.tables.words import Words, added, merge_spellings, positions, word_key
from dfl_dist.errors import InputError, did_you_mean, some

_SEVERAL = ("target_column", "prompt_column", "drop_columns")


@dataclass(frozen=True)
class Roles:
    """What each column of a table is for, in the table's own spelling."""

    targets: list[str]
    client: str | None
    split: str | None
    group: str | None
    text: str | None
    prompts: list[str]
    dropped: list[str]
    others: list[str]
    declared: dict[str, Spec]  # what the schema says of each column, in the table's order


def headings(settings: DataSettings) -> list[str]:
    """What may be a heading, by the keys."""
    value = settings.target_column or settings.text_column or []
    return [value, *_parts(value)] if isinstance(value, str) else list(value)


def _parts(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def find_roles(table: Table, settings: DataSettings, schema: Schema) -> Roles:
    sites = settings.gather(table.names)
    # A stored run keeps its own spellings.
    names = united(
        [[name for name in schema["columns"] if table.has(name)], *sites] if "task" in schema else sites
    )
    spellings = by_heading(names)

    def find(name: str, key: str) -> list[str]:
        found = spellings.get(heading_key(name), [])
        if len(found := [name] if name in found else found) > 1:
            raise InputError(f"{key}: {name} could be {' or '.join(found)}. Spell it as the table does.")
        if not found:
            hint = (
                f" Or has the file no headings? {settle(file_line(header_row=0))}" if name.isdigit() else ""
            )
            raise InputError(
                f"{key}: there is no column {name}.{did_you_mean(name, names)} {listing(names)}{hint}"
            )
        return found

    named: dict[str, list[str]] = {}
    owners: dict[str, str] = {}
    for key in COLUMN_KEYS:
        value = getattr(settings, key) or []
        if isinstance(value, str):  # a heading may hold a comma
            value = [value] if heading_key(value) in spellings else _parts(value)
        named[key] = list(dict.fromkeys(found for name in value for found in find(name, key)))
        repeats = [
            name for name in names if named[key] and re.sub(r"\.\d+$", "", name) in {*named[key]} - {name}
        ]
        if key == "drop_columns":
            named[key] += [name for name in repeats if name not in owners]
        elif repeats and not set(repeats) & {
            *_parts(str(settings.drop_columns)),
            *(settings.drop_columns or ()),
        }:
            raise InputError(
                f"{key}: two columns have the heading {named[key][0]}. Rename one, or name the later one, as "
                f"{repeats[0]}, in drop_columns."
            )
        if len(named[key]) > 1 and key not in _SEVERAL:
            raise InputError(f"{key} names {some(named[key])}. Name one column.")
        for name in named[key]:
            if owners.setdefault(name, key) != key and {owners[name], key} not in _COMPATIBLE:
                raise InputError(f"both {owners[name]} and {key} name the column {name}. Take it out of one.")
    declared: dict[str, Spec] = {name: {} for name in names}
    for name, spec in schema["columns"].items():
        if heading_key(name) in spellings or spec.get("type") not in ("id", "ignore"):
            declared[find(name, "schema")[0]] = dict(spec)
    one = {key: found[0] if found else None for key, found in named.items()}
    roles = Roles(
        named["target_column"],
        one["client_column"],
        one["split_column"],
        one["group_column"],
        one["text_column"],
        named["prompt_column"],
        named["drop_columns"],
        [name for name in names if name not in owners],
        declared,
    )
    if not (roles.targets or roles.text) or (roles.prompts and not roles.text):
        raise InputError(
            f"name the column to predict as target_column, or a column of text as text_column. {listing(names)}"
        )
    unused = {*roles.dropped, *(roles.others if roles.text else ())}
    needed = [
        name for name in names if name not in unused and declared[name].get("type") not in ("id", "ignore")
    ]
    for rank, own in enumerate(map(by_heading, sites) if len(sites) > 1 else ()):
        if lacking := [name for name in needed if heading_key(name) not in own]:
            raise InputError(
                f"the site of rank {rank} has no column {some(lacking)}, which another site has. Give all sites the "
                "same columns, or name it in drop_columns."
            )
    return roles


_COMPATIBLE = [{"group_column", "drop_columns"}, {"group_column", "client_column"}]


def read_splits(table: Table, name: str | None) -> np.ndarray:
    by_file = table.by_file([source.split or TRAIN for source in table.sources])
    if not name:
        return by_file
    column = table.column(name)
    words = column.names
    splits = np.array([SPLITS.get(word_key(text), -1) for text in words.texts])[words.codes]
    if (splits < 0).any():
        nearest = did_you_mean(words.texts[words.codes[splits.argmin()]], ("train", "val", "test"))
        column.refuse(splits < 0, f"but split_column must hold train, val or test.{nearest}")
    column.refuse(
        (by_file != TRAIN) & (by_file != splits), "against its file's name. Leave split_column out."
    )
    return splits


def _name_by_rank(files: set[str], encoding: Schema, gather: Gather) -> None:
    """Where each site has one client's files, and their names do not tell the sites apart."""
    token = uuid.uuid4().hex  # by which a site finds its own place
    tokens, names = zip(*gather([token, sorted(files)]), strict=True)
    if all(len(own) == 1 for own in names) and len({word_key(own[0]) for own in names}) < len(names):
        encoding["own_client"] = str(tokens.index(token))


def read_clients(
    table: Table, name: str | None, train: np.ndarray, encoding: Schema, gather: Gather
) -> np.ndarray | None:
    """Each row's client, or -1 if that one has no training row. Gives a new encoding all sites' `clients`."""
    if name:
        words = table.column(name).names
        blank = np.array([not text for text in words.texts])[words.codes]
        table.column(name).refuse(blank, "but every row needs its client. Fill it in, or remove the row.")
    else:
        files = [source.client for source in table.sources]
        # A site's folder of train.csv and test.csv is named for the site.
        if not any(source.client for source in table.sources if source.split in (None, TRAIN)):
            files = [table.sources[0].path.resolve().parent.name] * len(files)
        if "clients" not in encoding:
            _name_by_rank(set(files), encoding, gather)
        files = [encoding["own_client"]] * len(files) if "own_client" in encoding else files
        words, blank = Words(files, table.by_file(range(len(files)))), table.by_file([not n for n in files])
    if "clients" not in encoding:
        sites = gather(words.counts(train))
        found, merged = merge_spellings(added(sites))
        if not name and len(found) < len(sites):
            raise InputError(
                "the sites' files must be named for their clients. Rename them, or give client_column."
            )
        if merged:
            table.warnings.append(f"These spellings of a client count as one: {some(merged)}.")
        encoding["clients"] = in_order(set(found)) if name or len(found) + blank[train].any() > 1 else None
    if not encoding["clients"]:
        return None
    if blank[train].any():
        raise InputError("one training file's name has no client in it, while others do. Rename it.")
    clients = positions(words, encoding["clients"])
    if strangers := sorted({words.texts[index] for index in np.unique(words.codes[(clients < 0) & ~blank])}):
        if (clients[train] < 0).any():
            raise InputError(f"the run has no client {some(strangers)}. Give the data that it began with.")
        table.warnings.append(
            f"These clients have no training sample: {some(strangers)}. Their rows count in the whole test or "
            "validation set only."
        )
    return clients
