"""Watches which torch functions a model calls. Their checksum tells one `forward` from another."""

import hashlib
import sys
from contextlib import ExitStack, suppress
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from dfl_dist.data.inputs import tensors_in
from dfl_dist.models.calling import call_model
from dfl_dist.models.copying import copy_module, tensors_of
from dfl_dist.randomness import seeded

_READS_VALUES = {"item", "tolist", "numpy", "array", "float", "int", "index"}
_PLAIN_ARGUMENTS = (int, float, str, slice, torch.dtype)


def name_of(function: Any) -> str:
    """A torch function's name without its underscores, or the attribute's name for a getter or a setter."""
    is_accessor = function.__name__ in ("__get__", "__set__")
    return getattr(function.__self__ if is_accessor else function, "__name__", "").strip("_")


class ModelWatcher(TorchFunctionMode):
    """Runs a compiled model as plain Python, since torch.compile would trace the watcher along with the model."""

    def __enter__(self) -> Self:
        self._stance = ExitStack()
        if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and the import takes seconds
            self._stance.enter_context(torch.compiler.set_stance("force_eager"))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        with self._stance:
            super().__exit__(*error)


def forward_checksum(module: nn.Module, x: Tensor) -> str:
    """A checksum of what the module computes for x, in training and in evaluation, whatever its weights are."""
    with seeded(0), torch.no_grad():
        trial = copy_module(module)
        for weight in trial.parameters():
            if weight.requires_grad:
                weight.normal_(std=0.05)  # so that a branch on values does not depend on the seed
        watcher = _Computation(tensors_of(trial))
        for training in (True, False):
            trial, inputs = trial if training else trial.eval(), x.clone()
            for place, tensor in enumerate(tensors_in(inputs)):
                watcher.name(tensor, f"x{place or ''}")
            with suppress(Exception), watcher:
                watcher.add("return", call_model(trial, inputs))
    shapes = [tuple(tensor.shape) for tensor in tensors_of(module).values()]
    scripts = [part.code for part in module.modules() if _is_scripted(part)]
    return hashlib.sha256(repr([watcher.steps, scripts, shapes]).encode()).hexdigest()


def _is_scripted(part: nn.Module) -> bool:
    return isinstance(part, torch.jit.ScriptModule) and part._c._has_method("forward")


class _Computation(ModelWatcher):
    """Writes down each call that gives a tensor, with its settings and the calls that its inputs came from."""

    def __init__(self, named: dict[str, Tensor]) -> None:
        super().__init__()
        self.steps: list[object] = []
        self._known = WeakIdKeyDictionary()  # a large model's activations must not pile up
        self._has_read_values = False
        for name, tensor in named.items():
            self.name(tensor, name)

    def name(self, tensor: Tensor, name: object) -> None:
        self._known[tensor] = name

    def add(self, function: str, arguments: Any) -> None:
        described: list[object] = [function]
        # A list of numbers is left out, since it is often an order that was drawn from the seed.
        for value in tree_leaves(arguments, lambda v: isinstance(v, list) and set(map(type, v)) == {int}):
            if isinstance(value, Tensor):
                described.append(self._known.get(value, "a tensor"))
            # A number that was read from a tensor depends on the machine's rounding.
            elif isinstance(value, _PLAIN_ARGUMENTS) and not self._has_read_values:
                described.append(value)
        self.steps.append(described)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **kwargs or {}), name_of(function)
        tensors = [value for value in tree_leaves(result) if isinstance(value, Tensor)]
        if tensors or name == "setitem":
            self.add(name, (args, kwargs))
            for place, tensor in enumerate(tensors):
                self.name(tensor, (len(self.steps), place))
        elif name in _READS_VALUES:
            self._has_read_values = True
        return result
