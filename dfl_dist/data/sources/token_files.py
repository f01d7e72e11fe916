"""Reads JSON lists and JSON Lines files whose records are tokenised already: one file, or a folder of splits."""

import json
import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dfl_dist.data.dataset import LEFT_OUT, Dataset
from dfl_dist.data.padding import MASK, TOKENS
from dfl_dist.data.settings import DataSettings
from dfl_dist.data.sources.arrays import from_arrays
from dfl_dist.data.sources.bundles import LOSS_MASKS
from dfl_dist.data.sources.torch_datasets import read_parts
from dfl_dist.data.tables.folders import SPLITS, TEST, TRAIN, VAL, folder_sources
from dfl_dist.errors import InputError, brief, some

log = logging.getLogger(__name__)
_HAS_TOKENS = re.compile(rb'[{,]\s*"input_ids"\s*:\s*\[')
_Records = list[dict[str, Any]]


def token_files(path: Path) -> list[Path]:
    """The file itself, or those of a folder and of its folders such as train/. Empty if they hold no tokens."""
    listed = [*path.glob("*"), *(file for name in SPLITS for file in path.glob(f"{name}/*"))]
    files = [
        file
        for file in sorted(listed or [path])
        if file.suffix.lower() in (".json", ".jsonl", ".ndjson") and file.name[0] != "." and file.is_file()
    ]
    found = list(filter(_holds_tokens, files))
    if found and (strays := [file.name for file in files if file not in found and file.stem in SPLITS]):
        raise InputError(f"{found[0].name} holds {TOKENS}, and {strays[0]} does not. Give both alike.")
    return found


def _holds_tokens(path: Path) -> bool:
    with open(path, "rb") as file:
        return bool(_HAS_TOKENS.search(file.read(2**20)))


def read_token_files(path: Path, settings: DataSettings) -> Dataset:
    return _dataset(*_read_splits(path, settings.max_length), settings)


def read_token_tests(path: Path, settings: DataSettings, needs_mask: bool) -> Dataset:
    """For a trained model, so no records are held out. It needs a mask if its own samples had unequal lengths."""
    train, val, test = _read_splits(path, settings.max_length)
    if not test:
        test = train
        log.warning(
            "%s names no test set, so all its rows count, also any that the model has trained on", path
        )
    for record in (*val, *test) if needs_mask else ():
        record.setdefault(MASK, [1] * len(record[TOKENS]))
    return _dataset(test + val, val, test, settings)


def _dataset(train: _Records, val: _Records, test: _Records, settings: DataSettings) -> Dataset:
    dataset = from_arrays(read_parts((train, test + val or None), settings), settings)
    if not val:
        return dataset
    is_val = np.arange(len(test + val)) >= len(test)
    return replace(dataset, test=dataset.test.take(~is_val), val=dataset.test.take(is_val))


def _read_splits(path: Path, length: int | None) -> tuple[_Records, _Records, _Records]:
    """The training, validation and test records. Validation records without test records take their place."""
    splits: dict[int, _Records] = {TRAIN: [], VAL: [], TEST: []}
    files = token_files(path)
    sources = folder_sources(path, files) if path.is_dir() else []
    if len({source.client for source in sources}) > 1:
        raise InputError(
            f"it holds tokens in {some([source.name for source in sources])}. Name the files by their split alone, "
            "as train.jsonl and test.jsonl."
        )
    for file, split in [(source.path, source.split) for source in sources] or [(path, None)]:
        splits[split or TRAIN] += _cut(_read_records(file), length, file)
    train, val, test = splits.values()
    return (train, val, test) if test else (train, [], val)


def _read_records(path: Path) -> _Records:
    try:
        text = path.read_text(encoding="utf-8-sig").strip()
        records = (
            json.loads(text)
            if text[0] == "["
            else [json.loads(row) for row in text.split("\n") if row.strip()]
        )
    except ValueError as error:
        raise InputError(
            f"{path.name} is neither a JSON list nor a JSON record on each line ({brief(error)})."
        ) from None
    for row, record in enumerate(records):
        if not (isinstance(record, dict) and isinstance(record.get(TOKENS), list)):
            raise InputError(
                f"row {row + 1} of {path.name} has no list of {TOKENS}. Add it, or drop the row."
            )
    return records


def _cut(records: _Records, length: int | None, file: Path) -> _Records:
    """Ends each list that has an item for each token at `length`, and leaves out the records that lose their answer."""
    if not length or not (longer := sum(len(record[TOKENS]) > length for record in records)):
        return records
    aligned = [
        name
        for name in records[0]
        if all(isinstance(row.get(name), list) and len(row[name]) == len(row[TOKENS]) for row in records)
    ]
    kept = []
    for record in records:
        columns = {name: record[name][:length] for name in aligned}
        counts = np.array(columns.get("labels", columns[TOKENS])) != LEFT_OUT
        for name in columns.keys() & LOSS_MASKS:
            counts &= np.array(columns[name]) != 0
        if counts[1:].any():
            kept.append(record | columns)
    if not kept:
        raise InputError(f"no answer of {file.name} begins within max_length={length} tokens. Raise it.")
    log.warning(
        f"{longer:,} of the {len(records):,} samples of {file.name} are longer than max_length={length}, and end "
        f"there. {len(records) - len(kept):,} keep no answer, and are left out"
    )
    return kept
