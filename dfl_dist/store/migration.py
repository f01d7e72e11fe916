"""Reads format 1, as versions 0.1.0 and 0.2.0 wrote it, into today's format. No other module knows of format 1.

Nothing is rewritten here. A resumed run writes its next files in today's format, each of them atomically and
each readable beside the older ones, so a kill at any moment loses nothing.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from dfl_dist.config import plugins
from dfl_dist.config.flags import read_yaml
from dfl_dist.config.identity import idle_keys
from dfl_dist.config.keys import ALGORITHMS, Keys
from dfl_dist.config.names import canonical_names, explicit, for_display
from dfl_dist.errors import InputError
from dfl_dist.randomness import generator
from dfl_dist.store.format1_schema import schema_of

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
    return of_first_release | _identity(stored, out, may_import)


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


def split(stored: Mapping[str, Any]) -> "RedrawnSplit | None":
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
    return {"on_resuming": [_PERSONAL_METRICS] if had_estimates else []}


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
    if keys["algorithm"] == "oledfl" and "beta" not in asked:  # its default now suits the graph
        keys["beta"] = None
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
    owners = dict.fromkeys(
        plugins.built_in_keys(keys["algorithm"]) if keys["algorithm"] in ALGORITHMS else (), "algorithm"
    )
    unasked = list(parts)
    for part in parts if names and may_import and len(parts) + bool(owners) > 1 else ():
        with suppress(InputError):
            owners |= dict.fromkeys(plugins.part_keys(part, keys[part]), part)
            unasked.remove(part)
    owners |= dict.fromkeys(stored.get("attack_keys", ()), "attack")
    # The keys of a part that has moved are most likely to be needed again if they are the model's.
    likeliest = "model" if "model" in unasked else next(iter(unasked or parts), "algorithm")
    return {name: f"{owners.get(name, likeliest)}.{name}" for name in names}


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


class RedrawnSplit:
    """Format 1 has only the split's checksum. This is how its releases split, so it must never change."""

    def __init__(self, keys: Mapping[str, Any]) -> None:
        self._keys = keys

    def test_rows(self, y: np.ndarray, kind: str, clients: np.ndarray) -> np.ndarray:
        shuffled = np.arange(len(y)) if kind == "leaf" else generator(0, "test set").permutation(len(y))
        if kind == "regression":
            y = np.searchsorted(np.quantile(y[:, 0], np.arange(1, 10) / 10), y[:, 0])
        elif kind == "multilabel":
            packed = np.ascontiguousarray(np.packbits(y > 0, axis=1))
            y = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_inverse=True)[1]
        elif kind not in ("classification", "leaf"):
            y = np.zeros(len(y), np.int64)
        places = []
        for size in np.bincount(clients).tolist():
            places.append(np.diff(np.floor(np.arange(size + 1) * self._keys["test_fraction"] + 0.5)) > 0)
            places[-1][:1] &= not places[-1].all()
        held = np.empty(len(y), bool)
        held[shuffled[np.lexsort((y[shuffled], clients[shuffled]))]] = np.concatenate(places)
        return held

    def dealt(self, labels: np.ndarray, natural: np.ndarray | None) -> dict[str, np.ndarray]:
        owners, fraction = self._owners(labels) if natural is None else natural, self._keys["val_fraction"]
        validation, rng = np.zeros(len(owners), bool), generator(self._keys["seed"], "validation")
        for ids in np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners))[:-1]):
            validation[ids] = rng.permutation(len(ids)) < min(int(fraction * len(ids) + 0.5), len(ids) - 1)
        return {"owners": owners, "validation": validation}

    def _owners(self, labels: np.ndarray) -> np.ndarray:
        size, clients, partition = len(labels), self._keys["clients"], self._keys["partition"]
        rng, owners = generator(self._keys["seed"], "partition"), np.empty_like(labels)
        if partition == "iid":
            return rng.permutation(np.arange(size) * clients // size)
        if partition == "quantity":
            further = self._shared_out(size - clients, clients, rng)
            return rng.permutation(np.concatenate([np.arange(clients), further]))
        if partition == "pathological":
            shards = clients * (each := self._keys["shards_per_client"])
            shard_owners = rng.permutation(shards) // each
            owners[np.argsort(labels, kind="stable")] = shard_owners[np.arange(size) * shards // size]
            return owners
        stock = np.unique(labels, return_counts=True)[1]
        takers = (self._by_client if partition == "dirichlet" else self._by_class)(stock, clients, rng)
        shuffled = rng.permutation(size)
        owners[shuffled[np.argsort(labels[shuffled], kind="stable")]] = takers
        return owners

    def _by_client(self, stock: np.ndarray, clients: int, rng: np.random.Generator) -> np.ndarray:
        log_shares = self._log_shares((clients, len(stock)), rng)
        takers = np.arange(stock.sum()) * clients // stock.sum()
        wishes = rng.multinomial(np.bincount(takers), _softmax(log_shares))
        turns = rng.permutation(len(takers))
        takers, classes = takers[turns], np.repeat(np.arange(wishes.size) % len(stock), wishes.ravel())[turns]
        left = stock.copy()
        for turn, taker in enumerate(takers.tolist()):
            if not left[classes[turn]]:
                in_stock = np.flatnonzero(left)
                classes[turn] = in_stock[
                    (log_shares[taker, in_stock] + rng.gumbel(size=len(in_stock))).argmax()
                ]
            left[classes[turn]] -= 1
        return takers[np.argsort(classes, kind="stable")]

    def _by_class(self, stock: np.ndarray, clients: int, rng: np.random.Generator) -> np.ndarray:
        sizes, dealt = np.zeros(clients, dtype=np.int64), []
        for count in stock.tolist():
            wanting = np.flatnonzero(sizes < stock.sum() / clients)
            dealt.append(wanting[self._shared_out(count, len(wanting), rng)])
            sizes += np.bincount(dealt[-1], minlength=clients)
        takers, empty = np.concatenate(dealt), np.flatnonzero(sizes == 0)
        order = np.lexsort((rng.random(len(takers)), takers))
        heights = np.arange(len(takers)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        takers[order[np.argsort(-heights, kind="stable")[: len(empty)]]] = empty
        return takers

    def _shared_out(self, count: int, takers: int, rng: np.random.Generator) -> np.ndarray:
        bounds = np.cumsum(_softmax(self._log_shares(takers, rng)))[:-1] * count
        return np.searchsorted(bounds, np.arange(count) + rng.random(), "right")

    def _log_shares(self, shape: int | tuple[int, int], rng: np.random.Generator) -> np.ndarray:
        alpha = min(max(self._keys["alpha"], 1e-100), 1e100)
        return np.log(rng.standard_gamma(alpha + 1, shape)) - rng.standard_exponential(shape) / alpha


def _softmax(values: np.ndarray) -> np.ndarray:
    powers = np.exp(values - values.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)
