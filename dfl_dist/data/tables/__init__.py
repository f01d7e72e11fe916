"""Turns tables into samples. The libraries that read them are imported only when one is read."""

import os
from pathlib import Path
from typing import Any

from dfl_dist.data.dataset import Dataset
from dfl_dist.data.settings import DataSettings
from dfl_dist.data.tables.folders import SUFFIXES, holds_only_tables, suffix_of


def is_table(path: str | os.PathLike[str]) -> bool:
    """Whether a path names a table, or a folder of tables."""
    path = Path(path).expanduser()
    return holds_only_tables(path) if os.path.isdir(path) else suffix_of(path) in SUFFIXES


def read_table(source: Any, settings: DataSettings) -> Dataset:
    """`source` is a path, or tables in memory."""
    from dfl_dist.data.tables.fitting import fit_dataset

    return fit_dataset(source, settings)
