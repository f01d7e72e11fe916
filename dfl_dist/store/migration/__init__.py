"""Reads format 1, as versions 0.1.0 and 0.2.0 wrote it, into today's format. No other module knows of format 1.

Nothing is rewritten here. A resumed run writes its next files in today's format, each of them atomically and
each readable beside the older ones, so a kill at any moment loses nothing.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from dfl_dist.config import plugins
from dfl_dist.config.flags import read_yaml
from dfl_dist.config.identity import idle_keys
from dfl_dist.config.keys import ALGORITHMS, Keys
from dfl_dist.config.names import canonical_names, explicit, for_display
from dfl_dist.errors import InputError
from dfl_dist.store.migration.schema import schema_of
from dfl_dist.store.migration.splitting import RedrawnSplit

_RELEASES = ("0.1.0", "0.2.0")
_FIRST_KEYS = frozenset(
    {
        "algorithm",
        "Q",
        "rho",
        "momentum",
        "local_epochs",
        "participation",
        "server_lr",
        "density",
        "adaptive_sam",
    }
    | {
        "rounds",
        "clients",
        "batch_size",
        "lr",
        "lr_decay",
        "weight_decay",
        "local_steps",
        "clip_norm",
        "loss",
    }
    | {"model", "seed", "dataset", "data_dir", "normalize", "augment", "val_fraction", "partition", "alpha"}
    | {"shards_per_client", "topology", "neighbors", "chebyshev", "link_failure", "client_dropout", "device"}
    | {"precision", "engine", "transport", "mgs", "timeout", "profile", "out", "overwrite", "eval_every"}
    | {"client_eval_every", "eval_clients", "checkpoint_every", "keep", "wandb", "tensorboard"}
)
# The keys that 0.2.0 added, with its defaults. A user's key of such a name hid the built-in one.
_ADDED_KEYS: dict[str, Any] = {
    **{"drop_last": False, "lr_schedule": "exponential", "warmup_rounds": 0, "optimizer": "sgd"},
    **{"betas": [0.9, 0.999], "adam_eps": 1e-8, "keep_optimizer_state": False, "task": "auto"},
    **{"finetune": "all", "lora_rank": 8, "buffers": "average", "in_memory": "auto", "test_fraction": 0.2},
    **{
        "compressor": "none",
        "bits": 8,
        "keep_fraction": 0.1,
        "gossip_lr": 1.0,
        "aggregator": "mean",
        "trim": 1,
    },
    **{"attack": "none", "attackers": 0, "attack_scale": 1.0, "deterministic": False},
    **dict.fromkeys(("init_from", "best_metric", "patience", "max_length", "image_size", "clip_radius")),
    **dict.fromkeys(("target_column", "client_column", "split_column", "text_column", "drop_columns")),
}
_ANSWER_MASKS = ("completion_mask", "assistant_masks")
_ANSWER_MASK = "the run has ignored its completion_mask. It goes on with the loss on the completion alone"
_END_TOKEN = (
    "the run was trained without the end token of its texts, and with a start token that its tokenizer may not add. "
    "It goes on with the tokenizer's own tokens and the end token, so its loss may jump"
)
_PERSONAL_METRICS = (
    "from now on, each client's personal metrics are measured on its own share of the test set. "
    "Those of earlier rounds were estimated from its classes"
)
_BY_THE_MODEL = {
    "unused weights": "the run has decayed weights that got no gradient. From now on it leaves them alone",
    "a last sigmoid": "the run has read its model's probabilities as logits. From now on it reads them rightly",
}


def summary(stored: dict[str, Any], out: Path, may_import: bool) -> dict[str, Any]:
    if stored.get("format_version") != 1:
        return stored
    of_first_release = {"task": "classification", "headline": "test_accuracy", "warnings": []}
    passing = [
        text for text in stored.get("warnings", ()) if text.startswith(("the model ", "some of the model's"))
    ]
    return of_first_release | _identity(stored, out, may_import) | {"warnings_of_evaluation": passing}


def manifest(stored: dict[str, Any], out: Path) -> dict[str, Any]:
    if stored["format_version"] != 1:
        return stored
    state: dict[str, Any] = {}
    compressor: dict[str, Any] = {}
    for name, form in stored["state"]["clients"].items():
        (compressor if name.startswith("compressor/") else state)[name.removeprefix("compressor/")] = form
    dtype = "float64" if stored["resolved"]["precision"] == "fp64" else "float32"
    optimizer = {
        name: {"dtype": dtype, "shape": [size]} for name, size in stored.get("optimizer", {}).items()
    }
    parts = {
        "state": {
            "clients": state,
            "shared": stored["state"]["shared"],
            "values": {"first": stored["first_state"]},
        },
        "compressor": {"clients": compressor},
        "optimizer": {"clients": optimizer},
        "best": {"values": stored.get("best", {})},
    }
    return {"complex": []} | _identity(stored, out, may_import=True) | {"parts": parts, "written_as": 1}


def checkpoint_tensors(tensors: dict[str, Any], manifest: Mapping[str, Any]) -> dict[str, Any]:
    if manifest.get("written_as") != 1:
        return tensors
    return {name.replace("/state/compressor/", "/compressor/"): tensor for name, tensor in tensors.items()}


def config_file(keys: dict[str, Any], stored: Mapping[str, Any] | None) -> dict[str, Any]:
    """A run's config.yaml, in which a bare name stood for the user's key."""
    if not stored or stored.get("format_version") != 1:
        return keys
    names = _full_names(stored, may_import=True)
    contested = {name for name in canonical_names(names) if name in Keys.model_fields}
    return {names.get(name) or (explicit(name) if name in contested else name): v for name, v in keys.items()}


def model_metadata(about: dict[str, Any]) -> dict[str, Any]:
    if not about or "format_version" in about:
        return about
    about = about | _base(about)
    if _was_language_model(about):  # it was trained on a start token, so it predicts with one
        about = about | {"base": about["base"] | {"start_token": True}}
    if about.get("task") == "next-token" and (names := about.get("input_names")):
        kept = [place for place, name in enumerate(names) if name not in _ANSWER_MASKS]
        others = [about["other_inputs"][place - 1] for place in kept[1:]]
        about = about | {"input_names": [names[place] for place in kept], "other_inputs": others}
    if about.get("encoding"):
        about = about | {"encoding": schema_of(about["encoding"])}
    return {"task": "classification", "labels": None, "scale": None, "activations": 2**14} | about


def model_inputs(about: dict[str, Any], outputs_for: Callable[[str], int | None]) -> dict[str, Any]:
    """0.1.0 stored neither the kind of its inputs nor the number of its outputs, so the module is asked.

    `outputs_for` tries it on inputs of a kind, and gives None if it cannot take them.
    """
    if "inputs" in about:
        return about
    kinds = ["pixels"] if about["mean"] is not None else ["tokens", "floats"]
    tried = ((kind, outputs) for kind in kinds if (outputs := outputs_for(kind)))
    kind, outputs = next(tried, (kinds[-1], len(about["classes"])))
    return about | {"inputs": kind, "outputs": outputs}


def split(stored: Mapping[str, Any]) -> RedrawnSplit | None:
    return RedrawnSplit(stored["resolved"]) if stored["split_by"].get("dfl_dist") in _RELEASES else None


def _was_language_model(stored: Mapping[str, Any]) -> bool:
    """Of a summary, a manifest or a model's metadata: whether a pretrained model learnt the texts of a table."""
    if "resolved" not in stored:
        return stored.get("task") == "next-token" and "tokenised" in (stored.get("encoding") or ())
    return (
        "base" in stored
        and bool(stored["resolved"].get("text_column"))
        and not stored["resolved"]["target_column"]
    )


def _base(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A pretrained model read a special token's spelling as that token, and goes on doing so."""
    return {"base": stored["base"] | {"stock_tokenizer": True}} if "base" in stored else {}


def _adapted_layers(stored: Mapping[str, Any], out: Path) -> list[str]:
    """LoRA has chosen other layers than it would now, and only the tensors' names say which."""
    names = stored.get("state_dict", ())
    with suppress(OSError, SafetensorError), safe_open(out / "model.safetensors", "np") as file:
        names = names or file.keys()
    return [name.partition(".lora_B.")[0] for name in names if ".lora_B." in name]


def _changes(stored: Mapping[str, Any], keys: Mapping[str, Any], out: Path) -> dict[str, Any]:
    """What was wrong in a run, and is right once it resumes. Where the samples change, so do their checksums."""
    about = _metadata_beside(out)
    if _was_language_model(stored) or set(about.get("input_names") or ()) & set(_ANSWER_MASKS):
        change = _END_TOKEN if _was_language_model(stored) else _ANSWER_MASK
        return {
            "on_resuming": [change],
            "fingerprints": stored["fingerprints"] | {"dataset": None},
            "split": None,
        }
    is_plain = about.get("task", "classification") == "classification" and not about.get("other_inputs")
    had_estimates = is_plain and not (
        keys["target_column"] or keys["text_column"] or keys["partition"] == "natural"
    )
    return {"on_resuming": [_PERSONAL_METRICS], "personal_is_estimate": True} if had_estimates else {}


def _table(stored: Mapping[str, Any], keys: Mapping[str, Any], out: Path) -> dict[str, Any]:
    """A table's schema. Read by it, unchanged data have their stored checksum.

    That fails where the run was killed before it wrote its encoding, and where it took another run's.
    """
    encoding = _metadata_beside(out).get("encoding")
    unknown = ["dataset", "init_from"] if keys["init_from"] else [] if encoding else ["dataset"]
    fingerprints = stored["fingerprints"] | dict.fromkeys(unknown)
    return {"fingerprints": fingerprints} | ({"schema": schema_of(encoding)} if encoding else {})


def _metadata_beside(out: Path) -> dict[str, Any]:
    """That of the run's model, as it was written. A killed run may have none."""
    with suppress(OSError, SafetensorError, ValueError), safe_open(out / "model.safetensors", "np") as file:
        about = {name: json.loads(text) for name, text in (file.metadata() or {}).items() if name != "format"}
        return {} if "format_version" in about else about
    return {}


def _identity(stored: dict[str, Any], out: Path, may_import: bool) -> dict[str, Any]:
    names = _full_names(stored, may_import)
    keys = _ADDED_KEYS | {names.get(name, name): value for name, value in stored["resolved"].items()}
    is_table = bool(keys["target_column"] or keys["text_column"])
    asked = _config_beside(out)
    filled = _filled(keys, is_table, asked)
    if keys["algorithm"] == "oledfl" and keys.get("algorithm.beta") == 0.2:  # the default now suits the graph
        filled.append("algorithm.beta")
    for name, default in {"lr": 0.1, "gossip_lr": 1, "attack_scale": 1}.items():  # a run now chooses these
        if keys[name] == default and name in idle_keys(keys):
            keys[name] = Keys.model_fields[name].default
        elif keys[name] == default:
            filled.append(name)
    # 0.1.0 replaced the labels by their ranks, and kept no part in eval mode. None leaves both to the module.
    treatment: list | None = None if stored.get("rules") == "corrected" else []
    return (
        {"code": {}, "sources": {}, "fingerprints": {}, "launched_in": _launch_folder(keys, out)}
        | stored
        | {"format_version": 2, "resolved": for_display(keys), "part_keys": sorted(names.values())}
        | {
            "filled": filled,
            "split_by": stored.get("versions", {}),
            "labels": treatment,
            "positive": 1,  # the second class, which stays so unless the first is by its meaning
            "in_eval_mode": treatment,
            "adapted_layers": _adapted_layers(stored, out) if keys["finetune"] != "all" else [],
        }
        | ({} if _was_language_model(stored) else _base(stored))
        | {"on_resuming_with": _BY_THE_MODEL}
        | (_table(stored, keys, out) if is_table else {})
        | _changes(stored, keys, out)
    )


def _full_names(stored: Mapping[str, Any], may_import: bool) -> dict[str, str]:
    """Format 1 did not say which part had declared a key, so the parts are asked where there are several."""
    keys = stored["resolved"]
    names = stored.get("part_keys", [name for name in keys if name not in _FIRST_KEYS])
    parts = [part for part in plugins.users_parts(keys) if part not in names]
    built_in = plugins.built_in_keys(keys["algorithm"]) if keys["algorithm"] in ALGORITHMS else {}
    owners = dict.fromkeys(built_in, "algorithm")
    unasked = list(parts)
    for part in parts if names and may_import and len(parts) + bool(owners) > 1 else ():
        with suppress(InputError):
            owners |= dict.fromkeys(plugins.part_keys(part, keys[part]), part)
            unasked.remove(part)
    owners |= dict.fromkeys(stored.get("attack_keys", ()), "attack")
    # The keys of a part that has moved are most likely to be needed again if they are the model's.
    likeliest = "model" if "model" in unasked else next(iter(unasked or parts), "algorithm")
    at_default = {name: f"algorithm.{name}" for name in built_in if name in keys}  # these were not listed
    return at_default | {name: f"{owners.get(name, likeliest)}.{name}" for name in names}


def _config_beside(out: Path) -> dict[str, Any]:
    try:
        return read_yaml(out / "config.yaml")
    except InputError:
        return {}


def _filled(keys: Mapping[str, Any], is_table: bool, asked: Mapping[str, Any]) -> list[str]:
    """The keys that the user left to the data. For arrays, 100 clients and dirichlet counted as left."""
    clients = asked.get("clients") is None or (keys["clients"] == 100 and not is_table)
    partition = asked.get("partition", "auto") == "auto" or (
        keys["partition"] == "dirichlet" and not is_table
    )
    return [
        name for name, is_left in (("clients", clients), ("partition", partition)) if is_left and name in keys
    ]


def _launch_folder(keys: Mapping[str, Any], out: Path) -> list[str]:
    """A relative `out` shows where the run was launched."""
    given = Path(keys.get("out") or "/")
    return [] if given.is_absolute() or ".." in given.parts else ["../" * len(given.parts)]
