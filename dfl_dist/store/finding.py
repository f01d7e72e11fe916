"""Finds a run's folder by the identity that it records, and names a new one."""

from collections.abc import Iterator, Mapping
from glob import escape
from pathlib import Path
from typing import Any

from dfl_dist.config import Config
from dfl_dist.config.identity import hash_of, recorded_hashes
from dfl_dist.store.folder import read_summary
from dfl_dist.store.manifest import newest_manifest

_DEFAULT_PARENT = Path("runs")


def recorded_identity(out: Path) -> dict[str, Any] | None:
    return read_summary(out) or newest_manifest(out)


def new_folder(config: Config, objects: Mapping[str, Any] | None = None) -> Path:
    """The default folder of a run that has none yet. The algorithm has resolved the keys."""
    return _DEFAULT_PARENT / f"{_prefix(config)}-{hash_of(config.in_full(), objects)}"


def default_folders(config: Config) -> Iterator[tuple[Path, dict[str, Any]]]:
    """The default folders that record these keys, with their identities. Their objects from Python may differ."""
    wanted = hash_of(config.in_full())
    for out in sorted(_DEFAULT_PARENT.glob(f"{escape(_prefix(config))}-{'[0-9a-f]' * 8}")):
        if (stored := recorded_identity(out)) and wanted in recorded_hashes(stored):
            yield out, stored


def run_folder(config: Config) -> Path:
    """`out`, or the default folder of a run without objects from Python."""
    if config.out is not None:
        return Path(config.out).expanduser()
    new = new_folder(config)
    return new if new.exists() else next((out for out, _ in default_folders(config)), new)


def _prefix(config: Config) -> str:
    return config.algorithm.rpartition(":")[2].lower()
