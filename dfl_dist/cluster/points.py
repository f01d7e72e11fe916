"""A sweep's distinct runs, and the folder of each."""

import re
import zlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dfl_dist import algorithms
from dfl_dist.cluster.sweep_file import Sweep, blaming
from dfl_dist.config.config import Config, canonical_names, declared_keys
from dfl_dist.config.flags import load_config, read_yaml
from dfl_dist.config.identity import idle_keys, run_folder
from dfl_dist.config.keys import EXECUTION_KEYS, FIRST_KEYS, MESSAGE_PARTS, Keys
from dfl_dist.config.plugins import PartKey

_LONGEST_VALUE, _LONGEST_LABEL = 24, 160


@dataclass(frozen=True)
class Point:
    """One run of a sweep."""

    config: Config

    @property
    def out(self) -> Path:
        return run_folder(self.config)


def plan_points(sweep: Sweep, out: Path) -> list[Point]:
    """One Point for each distinct run. A run keeps the folder that any earlier sweep gave it in `out`."""
    declared = [_declared_keys(keys) for keys in sweep.points]
    # A user's rule may share a key such as trim with the built-in rule that it is compared to.
    users_keys = {
        name
        for of_parts in declared
        for name, key in of_parts.items()
        if not (key.part in MESSAGE_PARTS and name in Keys.model_fields)
    }
    # Runs that give one result, by its hash. They may still differ in a key such as rounds or engine.
    families: dict[str, dict[str, tuple[Config, str]]] = defaultdict(dict)
    for keys, of_parts in zip(sweep.points, declared, strict=True):
        keys = {name: value for name, value in keys.items() if name in of_parts or name not in users_keys}
        with blaming(
            ", ".join(f"{name}={keys[name]}" for name in sweep.swept if name in keys) or "the sweep"
        ):
            config = load_config(keys["config"], {n: v for n, v in keys.items() if n != "config"})
            # Only the data can say whether auto is dirichlet, so alpha must count.
            idle = idle_keys(algorithms.resolve(config).to_dict(), of_parts)
            idle |= algorithms.ignored_keys(config)
        config = config.replace(out=None, **{name: Keys.model_fields[name].default for name in idle})
        shown = {name: keys[name] for name in sweep.swept if name in keys and name not in idle}
        resolved = algorithms.resolve(config)
        family = families[run_folder(resolved).name.rpartition("-")[2]]
        execution = repr([vars(config).get(name) for name in sorted(EXECUTION_KEYS)])
        family.setdefault(execution, (config, _label(resolved, shown)))

    existing = defaultdict(list)
    for folder in sorted(out.glob("*-????????")):
        existing[folder.name[-8:]].append(folder)
    return [
        point
        for digest, family in families.items()
        for point in _place(list(family.values()), digest, out, existing[digest])
    ]


def _declared_keys(keys: Mapping[str, Any]) -> dict[str, PartKey]:
    """The keys of this point's parts. Points without them leave them out."""
    stored = canonical_names(read_yaml(keys["config"])) if keys["config"] else {}
    return declared_keys(stored | dict(keys))


def _label(resolved: Config, swept: Mapping[str, Any]) -> str:
    """Such as dfedsam-mgs,Q=4,rho=0.01: safe in a shell, in Slurm and on any file system."""
    values = dict(swept) | {name: value for name, value in resolved.to_dict().items() if name in swept}
    # The keys of version 0.1.0, and users' own, keep the folders that they had.
    plain = Keys.model_fields.keys() - FIRST_KEYS - {"init_from", *(resolved.model_extra or ())}
    words = [
        f"{n}={(_items if n in plain else _word)(value)}" for n, value in values.items() if n != "algorithm"
    ]
    label = ",".join([_word(resolved.algorithm), *words])
    return re.sub(r"[^A-Za-z0-9.,=+-]+", "_", label)[:_LONGEST_LABEL]


def _items(value: Any) -> str:
    """A list as age+sex, and a column's name as it is, though it may look like a file's."""
    items = value if isinstance(value, list | tuple) else [value]
    return "+".join(f"{item:.4g}" if isinstance(item, float) else str(item) for item in items)[
        :_LONGEST_VALUE
    ]


def _word(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    name = Path(str(value).rpartition(":")[2]).name
    return re.sub(r"\.[A-Za-z]+$", "", name)[:_LONGEST_VALUE]


def _place(runs: list[tuple[Config, str]], digest: str, out: Path, existing: list[Path]) -> list[Point]:
    """Folders for runs that differ at most in how they are carried out."""
    differing = [name for name in sorted(EXECUTION_KEYS) if len({vars(c).get(name) for c, _ in runs}) > 1]
    free = list(existing)
    points = []
    for config, label in runs:
        if differing:
            label += f"-{zlib.crc32(repr([getattr(config, name) for name in differing]).encode()):08x}"
        folder = out / f"{label}-{digest}"
        agreeing = {other: _agreeing_keys(config, other) for other in free}
        fitting = [other for other in free if agreeing[other] >= set(differing)]
        if folder not in free and fitting:
            folder = max(fitting, key=lambda other: len(agreeing[other]))
        free = [other for other in free if other != folder]
        points.append(Point(config.replace(out=folder)))
    return points


def _agreeing_keys(config: Config, folder: Path) -> set[str]:
    file = folder / "config.yaml"
    stored = read_yaml(file) if file.is_file() else {}
    return {name for name in EXECUTION_KEYS if name in stored and stored[name] == vars(config).get(name)}
