"""Reads a YAML file of keys, and writes the one that repeats a run."""

import logging
from pathlib import Path
from typing import Any

import yaml

from dfl_dist.config import Config
from dfl_dist.config.flags import merged, read_yaml
from dfl_dist.config.names import canonical_names, declared_keys, shortest
from dfl_dist.store import folder, migration


def read_keys(file: str | Path) -> dict[str, Any]:
    path = Path(file).expanduser()
    if not (keys := read_yaml(path)):
        logging.getLogger(__name__).warning("%s holds no keys", file)
    if path.name == folder.CONFIG:
        keys = migration.config_file(keys, folder.summary_as_written(path.parent))
    return canonical_names(keys)


def load_config(file: str | Path | None, overrides: dict[str, Any]) -> Config:
    """The keys of a YAML file, if there is one, with `overrides` on top."""
    return Config(**overrides) if file is None else merged(read_keys(file), overrides)


def write_config(out: Path, config: Config) -> None:
    """A part's key has its full name, which no later built-in key can contest."""
    declared = declared_keys(vars(config))
    # overwrite is never stored, or repeating the run from this file would erase it.
    keys = {shortest(name, declared): value for name, value in (vars(config) | {"overwrite": False}).items()}
    text = yaml.safe_dump(keys | config.part_keys(), sort_keys=False, allow_unicode=True)
    folder.write_atomically(out / folder.CONFIG, text.encode())
