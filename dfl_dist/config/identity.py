"""What identifies a run: the keys that shape its result, its default folder, and how two runs differ.

A key that came after the first release counts only where it is not at its default. So adding one changes
neither a folder's name nor whether a stored run resumes.
"""

import hashlib
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from dfl_dist.config import plugins
from dfl_dist.config.config import Config, declared_keys
from dfl_dist.config.keys import (
    ALGORITHM_DEFAULTS,
    ALGORITHMS,
    ALPHA_PARTITIONS,
    DEFAULT_CLIENTS,
    EXECUTION_KEYS,
    FIRST_KEYS,
    FROM_PYTHON,
    Keys,
)

_CONTENT = {
    "dataset": "the data have",
    "topology": "the graph has",
    "model": "the module has",
    "init_from": "its weights have",
}


def later_defaults(algorithm: str) -> dict[str, Any]:
    """The keys that came after the first release, with the values that they have in a run that does not set them."""
    values = Keys().model_dump() | ALGORITHM_DEFAULTS
    if algorithm in ALGORITHMS:
        values |= {name: key.default for name, key in plugins.built_in_keys(algorithm).items()}
        values |= plugins.load("algorithm", algorithm).defaults
    return {name: value for name, value in values.items() if name not in FIRST_KEYS}


def read_keys(run: Mapping[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """All keys of the run that a summary or a manifest describes, and the names of those that its parts declare."""
    keys = dict(run["resolved"])
    missing = {name: value for name, value in later_defaults(keys["algorithm"]).items() if name not in keys}
    return keys | missing, set(run.get("part_keys", keys.keys() - FIRST_KEYS))


def describe_keys(config: Config) -> dict[str, Any]:
    """The entries of a summary or a manifest that `read_keys` reads."""
    keys, of_parts = read_keys({"resolved": config.to_dict(), "part_keys": config.model_extra})
    return {"resolved": keys, "part_keys": sorted(of_parts)}


def shaping_keys(keys: Mapping[str, Any], of_parts: Collection[str]) -> dict[str, Any]:
    """The keys that shape a run's result. Those of its parts always do."""
    built_in = {name: value for name, value in keys.items() if name not in of_parts}
    shaping = {"rounds": built_in.get("lr_schedule") == "cosine", "eval_every": built_in.get("patience")}
    free = EXECUTION_KEYS - {name for name, shapes in shaping.items() if shapes}
    return {name: value for name, value in keys.items() if name in of_parts or name not in free}


def idle_keys(keys: Mapping[str, Any], of_parts: Collection[str]) -> set[str]:
    """Of resolved keys, those that another key leaves without effect."""
    is_users = plugins.is_reference(keys["algorithm"])  # it may train with settings of its own
    built_in = {name: value for name, value in keys.items() if name not in of_parts}
    is_adam = built_in.get("optimizer") in ("adam", "adamw")
    has_attackers = built_in.get("attackers")
    used = {
        **dict.fromkeys(("betas", "adam_eps"), is_adam),
        "momentum": is_users or not is_adam,
        "keep_optimizer_state": is_adam or keys.get("momentum"),
        "lora_rank": built_in.get("finetune") in ("lora", "lora-b"),
        "lr_decay": built_in.get("lr_schedule") != "cosine",
        "alpha": keys.get("partition") in (*ALPHA_PARTITIONS, "auto"),
        "shards_per_client": keys.get("partition") == "pathological",
        "neighbors": keys.get("topology") in ("random", "random-directed"),
        "local_epochs": is_users or keys.get("local_steps") is None,
        "adaptive_sam": is_users or keys.get("rho"),
        "bits": built_in.get("compressor") == "quantize",
        "keep_fraction": built_in.get("compressor") == "topk",
        "gossip_lr": built_in.get("compressor", "none") != "none",
        "trim": built_in.get("aggregator") == "trimmed-mean",
        "clip_radius": built_in.get("aggregator") == "clipped",
        "attack": has_attackers,
        "attack_scale": has_attackers and built_in.get("attack") in ("sign-flip", "noise", "alie"),
    }
    return {name for name, is_used in used.items() if not is_used and name not in of_parts}


def run_folder(config: Config, fingerprints: Mapping[str, str | None] | None = None) -> Path:
    """`out`, or the default folder. `fingerprints` tell apart objects that were given from Python."""
    if config.out is not None:
        return Path(config.out).expanduser()
    declared, later = declared_keys(config.to_dict()), later_defaults(config.algorithm)
    defaults = Keys().model_dump() | {name: key.default for name, key in declared.items()}
    changed = {
        name: value
        for name, value in shaping_keys(config.to_dict(), declared).items()
        if value != defaults[name]
        and not (declared[name].is_default(value) if name in declared else (name, value) in later.items())
    }
    is_table = any(name in changed and name not in declared for name in ("target_column", "text_column"))
    if changed.get("clients") == DEFAULT_CLIENTS and not is_table:
        del changed["clients"]
    if changed.get("partition") == "dirichlet" and not is_table:
        del changed["partition"]  # it is what auto picks, and was the default in version 0.1.0
    changed |= {
        name: value for name, value in (fingerprints or {}).items() if changed.get(name) == FROM_PYTHON
    }
    digest = hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()
    return Path("runs") / f"{config.algorithm.rpartition(':')[2].lower()}-{digest[:8]}"


def differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Why two runs are not the same one. Each is described as a summary or a checkpoint's manifest does it."""
    before, now = (json.loads(json.dumps(shaping_keys(*read_keys(run)))) for run in (stored, current))
    found = []
    for name in before | now:
        old, new = before.get(name), now.get(name)
        old_content, new_content = (run.get("fingerprints", {}).get(name) for run in (stored, current))
        if old_content and old_content == new_content:
            continue  # the same content, wherever its file has moved
        if old != new:
            found.append(f"{name} was {old}, and is now {new}")
        elif old_content and new_content:
            found.append(f"{name}{'' if new == FROM_PYTHON else f' {new}'}: {_CONTENT[name]} changed")
    return found
