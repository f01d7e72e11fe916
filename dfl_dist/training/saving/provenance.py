"""Which code a run's result comes from, as checksums that its summary and checkpoints hold."""

import hashlib
import logging
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dfl_dist.comm.world import World
from dfl_dist.config import Config, plugins
from dfl_dist.config.code_checksum import code_checksum
from dfl_dist.config.keys import BUILT_IN
from dfl_dist.config.running_code import is_users_code
from dfl_dist.local.network import stored_entries
from dfl_dist.models.copying import reachable, tensors_of
from dfl_dist.models.tracing import forward_checksum

log = logging.getLogger(__name__)
FORWARD, FROZEN, VALUES, LOSS_VALUE = "forward", "frozen", "values", "loss value"
_VALUES_READ = 10_000  # of each tensor


def describe_module(module: object) -> str:
    return _checksum(re.sub(r" at 0x\w+", "", repr(module)))


def weights_checksum(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in stored_entries(module).values():
        digest.update(_bytes_of(tensor))
    return digest.hexdigest()


def take_first_ranks_weights(module: nn.Module, world: World) -> None:
    """Hosts may round random numbers differently, and a module from Python may not be seeded at all.

    Only the tensors that differ are sent, so a base that every rank has loaded never is.
    """
    if world.size > 1:
        tensors = [tensor for tensor in tensors_of(module).values() if not tensor.is_sparse]
        of_ranks = world.gather([hashlib.sha256(_bytes_of(tensor)).hexdigest() for tensor in tensors])
        world.take_from_first(t for t, *sums in zip(tensors, *of_ranks, strict=True) if len(set(sums)) > 1)


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def describe_code(config: Config, model: nn.Module, x: Tensor) -> dict[str, str]:
    """A checksum for each of the user's parts, and for their model's computation and frozen parameters."""
    keys = vars(config)
    parts = {part: [plugins.load(part, keys[part])] for part in plugins.users_parts(keys)}
    if config.model not in BUILT_IN["model"] and not plugins.is_pretrained(config.model):
        parts["model"] = [*parts.get("model", ()), *_code_and_settings(model)]
    found = {part: code_checksum(objects, constructors=part != "model") for part, objects in parts.items()}
    if "model" in parts:
        found[FORWARD], found[VALUES] = (
            forward_checksum(model, x),
            _checksum(repr(list(_unstored_values(model)))),
        )
        found[FROZEN] = _checksum(repr([name for name, w in model.named_parameters() if not w.requires_grad]))
    return found


def _code_and_settings(model: nn.Module) -> Iterator[Any]:
    """The user's classes and functions that the model holds, and the numbers and texts on those classes' objects."""
    for value in reachable(model):
        if isinstance(value, FunctionType) and is_users_code(value):
            yield value
        elif is_users_code(type(value)):
            attributes = getattr(value, "__dict__", {}).items()
            yield (
                type(value),
                [(n, v) for n, v in attributes if isinstance(v, int | float | str) and n != "training"],
            )


def _unstored_values(model: nn.Module) -> Iterator[list]:
    """The model's tensors, arrays and lists of numbers that no checkpoint holds. They may follow the seed."""
    stored = set(map(id, stored_entries(model).values()))
    for value in reachable(model):
        if isinstance(value, Tensor):
            if not (id(value) in stored or value.is_sparse or isinstance(value, nn.Parameter)):
                yield value.detach().flatten()[:_VALUES_READ].tolist()
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            yield value.ravel()[:_VALUES_READ].tolist()
        elif isinstance(value, list) and all(isinstance(item, int | float) for item in value):
            yield value


def compare_code(stored: Mapping[str, Any], current: Mapping[str, Any], out: Path) -> str | None:
    """Why the stored run's model is not this one. Of a change that need not matter, it warns.

    Each run is described as a summary or a checkpoint's manifest does it.
    """
    code, sources = (_changed(stored[kind], current[kind]) for kind in ("code", "sources"))
    if FROZEN in code:
        return "other parameters of the model are frozen"
    if FORWARD in code and _same_version("torch", stored, current):
        return "the model's forward has changed"
    if LOSS_VALUE in code and "loss" in (*code, *sources):
        before, now = (float(run["code"][LOSS_VALUE]) for run in (stored, current))
        if not math.isclose(before, now, rel_tol=1e-5):  # another machine may round otherwise
            return "the loss gives other values"
    for change in changes_of_code(stored, current):
        log.warning(
            f"{change} from when {out} was written. Its stored rounds stand, and any further ones use what you "
            "give now; --overwrite starts afresh"
        )
    return None


def changes_of_code(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """The changes that need not matter."""
    code, sources = (_changed(stored[kind], current[kind]) for kind in ("code", "sources"))
    code = [part for part in code if part != LOSS_VALUE]
    changes = [f"the {part}'s source file differs" for part in sources if part != "first weights"]
    changes += ["the module's first weights differ"] if "first weights" in sources else []
    changes += ["the model's forward, or torch's version, differs"] if FORWARD in code else []
    changes += (
        ["a tensor or a list that the model keeps outside its state_dict differs"] if VALUES in code else []
    )
    if _same_version("python", stored, current):
        parts = [part for part in code if part not in (FORWARD, VALUES, *sources)]
        changes += [
            f"the {part}'s code, a setting that it reads, or a file that it imports, differs"
            for part in parts
        ]
    elif stored.get("code"):
        changes += ["Python's version, and so perhaps your code, differs"] if code else []
    return changes


def _changed(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [name for name, checksum in before.items() if now.get(name, checksum) != checksum]


def _same_version(name: str, *runs: Mapping[str, Any]) -> bool:
    return len({tuple(run["versions"][name].split(".")[:2]) for run in runs}) == 1


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
