"""What can be known of a module's Python side: whose code it is, and what a replay of its operations would skip."""

import dis
import operator
import random
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dfl_dist.models.copying import plain_attributes, reachable, tensors_of
from dfl_dist.models.frozen import computes_in_bf16

_LIBRARIES = {"torch", "torchvision", "timm", "transformers", "peft", "dfl_dist"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_STATEFUL = (Iterator, random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_WRITES = {"STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR"}
# The model types of transformers whose outputs do not depend on masked padding after a text.
IGNORING_PADDING = {
    *("albert", "bert", "camembert", "deberta", "deberta-v2", "distilbert", "electra", "esm", "modernbert"),
    *("mpnet", "roberta", "xlm-roberta", "bloom", "cohere", "falcon", "gemma", "gemma2", "gemma3_text"),
    *("gpt2", "gpt_bigcode", "gpt_neox", "granite", "llama", "mistral", "olmo", "olmo2", "opt", "phi"),
    *("phi3", "qwen2", "qwen3", "smollm3", "stablelm", "starcoder2"),
}


def library_of(part: nn.Module) -> str | None:
    """The library whose own `forward` this part runs, or None for a user's code."""
    package = type(part).__module__.partition(".")[0]
    is_replaced = "forward" in vars(part) and not computes_in_bf16(part)
    return package if package in _LIBRARIES and not is_replaced else None


def is_of_libraries(module: nn.Module) -> bool:
    return all(map(library_of, module.modules()))


def ignores_padding(module: nn.Module) -> bool:
    """Whether the module declares that, or is one of transformers' that are known to."""
    if isinstance(declared := getattr(module, "ignores_padding", None), bool):
        return declared
    kind = getattr(getattr(module, "config", None), "model_type", None)
    is_causal = type(module).__name__.endswith("ForCausalLM")  # padding cannot reach its earlier positions
    return is_of_libraries(module) and (kind in IGNORING_PADDING or is_causal)


def has_hooks(module: nn.Module) -> bool:
    on_all = (getattr(nn.modules.module, f"_global{kind}") for kind in _HOOKS)
    on_weights = (w._backward_hooks or w._post_accumulate_grad_hooks for w in module.parameters())
    on_parts = (getattr(part, kind) for part in module.modules() for kind in _HOOKS)
    return any(on_all) or any(on_weights) or any(on_parts)


def why_not_plain(module: nn.Module) -> str | None:
    """What the module does besides calling torch functions on plain tensors."""
    if has_hooks(module):
        return "the model has hooks, which only torch can call"
    if not is_of_libraries(module) and any(isinstance(value, _STATEFUL) for value in reachable(module)):
        return "the model holds a generator or an iterator of its own"
    for tensor in tensors_of(module).values():
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_sparse or tensor.is_complex():
            return "the model has sparse, complex or special tensors"
    for part in module.modules():
        if isinstance(part, torch.jit.ScriptModule):
            return "the model has a part in TorchScript"
        if not library_of(part) and type(part).train is not nn.Module.train:
            return "the model has a train method of its own"
        if not library_of(part) and _writes(getattr(part.forward, "__code__", None)):
            return "the model's forward assigns to an attribute, an item or a global"
    return None


@cache
def _writes(code: CodeType | None) -> bool:
    return code is not None and any(
        each.opname in _WRITES or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars)
        for each in dis.get_instructions(code)
    )


def attributes_of(module: nn.Module) -> dict[str, object]:
    """Each part's plain attributes: numbers and words by their value, and anything else by what tells a change."""

    def described(value: object) -> object:
        if isinstance(value, Tensor):
            return id(value), value._version
        if isinstance(value, np.ndarray):
            return value.tobytes()
        if isinstance(value, list | tuple | dict):
            return tuple(map(described, value.values() if isinstance(value, dict) else value))
        return value if isinstance(value, int | float | str) and value == value else None

    return {
        f"self.{at}.{name}".replace("..", "."): described(value)
        for at, part in module.named_modules()
        for name, value in plain_attributes(part).items()
    }


class Watch:
    """Tells whether a module still computes as it did. `code` traces it, and gives its operations as text."""

    def __init__(self, module: nn.Module, code: Callable[[], str], first_code: str) -> None:
        self._module, self._code, self._first_code = module, code, first_code
        self._tables: list[dict[Any, Any]] = []  # where a library's parts keep their settings
        self._weights: list[nn.Parameter] = []
        self._seen: list[Any] = []

    def has_changed(self) -> bool:
        """A user's forward may read anything, so it is traced each time. A library's reads only its module."""
        now = self._settings()
        if now and len(now) == len(self._seen) and all(map(operator.is_, now, self._seen)):
            return False
        parts = [vars(part) for part in self._module.modules()] if is_of_libraries(self._module) else []
        self._tables = [
            *parts,
            *(table for part in parts for table in part.values() if isinstance(table, dict)),
        ]
        self._weights = list(self._module.parameters()) if parts else []
        self._seen = self._settings()
        return self._code() != self._first_code

    def _settings(self) -> list[Any]:
        of_weights = (each for w in self._weights for each in (w.requires_grad, w._backward_hooks))
        return [*chain.from_iterable(map(dict.values, self._tables)), *of_weights]
