"""Finds the tables of a folder, and the split and client that each one's name gives it."""

import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dfl_dist.data.sources.folder import IMAGE_SUFFIXES, entries
from dfl_dist.errors import InputError, some

SUFFIXES = (".csv", ".tsv", ".tab", ".parquet", ".jsonl", ".ndjson", ".xlsx", ".xls", ".ods")
TRAIN, VAL, TEST = range(3)
SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VAL),
    **dict.fromkeys(("test", "testing"), TEST),
}
_SPLIT_WORD = re.compile(rf"[-_. /]*(?<![^\W\d_])({'|'.join(SPLITS)})(?![^\W\d_])[-_. /]*", re.IGNORECASE)


class Source(NamedTuple):
    """A table's file, with the split and the client of all its rows if its name gives them."""

    path: Path
    split: int | None = None
    client: str | None = None


def holds_only_tables(folder: Path) -> bool:
    """A table beside images or LEAF's files only describes them."""
    found = False
    for file in _files(folder):
        if file.suffix.lower() in (*IMAGE_SUFFIXES, ".json"):
            return False
        found |= file.suffix.lower() in SUFFIXES
    return found


def find_sources(root: Path) -> list[Source]:
    if not root.is_dir():
        return [Source(root)]
    files = [file for file in _files(root) if file.suffix.lower() in SUFFIXES]
    if not files:
        raise InputError(f"it holds no table. Give files of one of the types {', '.join(SUFFIXES)}.")
    common = os.path.commonpath([file.parent for file in files])
    names = {
        file: unicodedata.normalize("NFC", file.relative_to(common).with_suffix("").as_posix())
        for file in files
    }
    counts = Counter(names.values())
    if twins := [file.name for file in files if counts[names[file]] > 1]:
        raise InputError(
            f"{some(twins)} differ only in their type, so their rows would count twice. Keep one."
        )
    sources = [_source(file, name) for file, name in names.items()]
    if any(source.split == TRAIN for source in sources):
        if others := [source.path.name for source in sources if source.split is None]:
            logging.getLogger(__name__).warning(
                f"Left out, as their names hold none of train, val and test: {some(others)}."
            )
        sources = [source for source in sources if source.split is not None]
    elif any(source.split == TEST or not source.client for source in sources):
        if len(sources) > 2 and (tests := [source.path.name for source in sources if source.split == TEST]):
            logging.getLogger(__name__).warning(f"Taken as the test set, by name: {some(tests)}.")
        sources = [source._replace(split=source.split or TRAIN) for source in sources]
    else:  # a name such as Val d'Or is a client's
        sources = [Source(file, None, name) for file, name in names.items()]
    if len({source.client for source in sources if not source.split}) < 2:
        return [source._replace(client=None) for source in sources]
    return sources


def _source(file: Path, name: str) -> Source:
    if not (words := list(_SPLIT_WORD.finditer(name))):
        return Source(file, None, name)
    word = words[0] if words[0][0].endswith("/") else words[-1]
    client = " ".join(filter(None, (name[: word.start()], name[word.end() :])))
    return Source(file, SPLITS[word[1].lower()], client)


def _files(folder: Path, depth: int = 4) -> Iterator[Path]:
    try:
        listed = entries(folder)
    except OSError:  # a folder such as lost+found; whoever needs it reports it
        return
    for entry in listed:
        if not entry.is_dir():
            if not entry.name.startswith("~$"):  # Excel's lock on an open workbook
                yield Path(entry)
        elif depth:
            yield from _files(Path(entry), depth - 1)
