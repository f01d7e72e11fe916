"""Finds the tables of a folder, and the split, the client and the columns that each one's name gives it."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from dfl_dist.data.sources.folder import IMAGE_SUFFIXES, entries
from dfl_dist.errors import InputError, some

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
SUFFIXES = (".csv", ".tsv", ".tab", ".parquet", ".jsonl", ".ndjson", *WORKBOOKS)
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zip")
TRAIN, VAL, TEST = range(3)
SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VAL),
    **dict.fromkeys(("test", "testing"), TEST),
}
_SPLIT_WORD = re.compile(rf"[-_. /]*(?<![^\W\d_])({'|'.join(SPLITS)})(?![^\W\d_])[-_. /]*", re.IGNORECASE)
# The endings that Hugging Face, and the names that Spark, Dask, DuckDB and Arrow, give the parts of one table.
_SHARD = re.compile(r"[-_.]?\d+-of-\d+$|^(part|shard|chunk)[-_.]?\d.*")
_PARQUET_SHARD = re.compile(r"data_\d+|000\d+(_\d+)?|[\da-f-]{32,}")
_DOCUMENT = re.compile(
    r".*\.(md|rst|pdf|docx?|html?|ya?ml|toml|py|r|ipynb|sh|log|crc|png|jpg|svg|bib)|[^.]*", re.I
)


class Source(NamedTuple):
    """A table's file, with what its name says of all its rows."""

    path: Path
    name: str  # in its folder; "" for a file that was named itself
    split: int | None = None
    client: str = ""
    partition: tuple[tuple[str, str], ...] = ()  # from folders such as smoker=yes/


def suffix_of(path: Path) -> str:
    """A file's type, whatever it is compressed with."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def is_document(file: Path) -> bool:
    described = re.match(
        r"(?i)readme|licen[cs]e|notes?\b|(dataset_)?info|meta|codebook|sha\d+sums", file.name
    )
    return suffix_of(file) not in SUFFIXES and bool(described or _DOCUMENT.fullmatch(file.name))


def holds_only_tables(folder: Path) -> bool:
    """A table beside images or LEAF's files only describes them."""
    found = False
    try:
        for file in files_in(folder):
            if file.suffix.lower() in (*IMAGE_SUFFIXES, ".json"):
                return False
            found |= suffix_of(file) in SUFFIXES
    except InputError:
        return found  # whoever reads the folder reports it
    return found


def files_in(folder: Path) -> Iterator[Path]:
    try:
        listed = entries(folder)
    except OSError as error:
        raise InputError(f"{folder} cannot be listed ({error.strerror}). Check its permissions.") from None
    for entry in listed:
        # Excel's lock on an open workbook, and what Spark and the file system keep for themselves.
        if re.match(
            r"~\$|_(SUCCESS|(common_)?metadata|committed_|started_|temporary)|lost\+found", entry.name
        ):
            continue
        if not entry.is_dir():
            yield Path(entry)
        elif not folder.resolve().is_relative_to(Path(entry).resolve()):  # no link back up
            yield from files_in(Path(entry))


def name_in(root: Path, file: Path) -> str:
    return unicodedata.normalize("NFC", file.relative_to(root).as_posix())


def lone_source(file: Path) -> Source:
    """Its client counts where other sites have files too."""
    return Source(file, "", None, _stem(file))


def folder_sources(root: Path, files: list[Path]) -> list[Source]:
    """A file whose name holds no split has None, also where others are named train."""
    if len(set(stems := [file.with_name(_stem(file)) for file in files])) < len(files):
        counts = Counter(stems)
        twins = [file.name for file, stem in zip(files, stems, strict=True) if counts[stem] > 1]
        raise InputError(f"{some(twins)} differ only in type, so their rows would count twice. Keep one.")
    common = Path(os.path.commonpath([file.parent for file in files]))
    pairs = [_source(root, common, file) for file in files]
    sources = [source for source, _ in pairs]
    if any(source.split == TRAIN for source in sources):
        return sources
    if any(source.split == TEST or (source.split and not source.client) for source in sources):
        return [source._replace(split=source.split or TRAIN) for source in sources]
    return [source._replace(split=None, client=whole) for source, whole in pairs]  # Val d'Or is a client


def _stem(file: Path) -> str:
    return unicodedata.normalize(
        "NFC", (Path(file.stem) if file.suffix.lower() in COMPRESSIONS else file).stem
    )


def _source(root: Path, common: Path, file: Path) -> tuple[Source, str]:
    """The file's source, and its client's name if no word in it is a split."""
    keyed = [part.split("=", 1) for part in file.relative_to(root).parts[:-1] if "=" in part]
    partition = tuple(
        (unquote(key), unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "")) for key, value in keyed
    )
    is_shard = suffix_of(file) == ".parquet" and (partition or _PARQUET_SHARD.fullmatch(_stem(file)))
    parts = [part for part in Path(name_in(common, file)).parts[:-1] if "=" not in part]
    parts += [value for _, value in partition if value in SPLITS]
    whole = "/".join(filter(None, [*parts, "" if is_shard else _SHARD.sub("", _stem(file))]))
    source = Source(file, name_in(root, file), None, whole, partition)
    if not (words := list(_SPLIT_WORD.finditer(whole))):
        return source, whole
    word = words[0] if words[0][0].endswith("/") else words[-1]
    client = " ".join(filter(None, (whole[: word.start()], whole[word.end() :])))
    return source._replace(split=SPLITS[word[1].lower()], client=client), whole
