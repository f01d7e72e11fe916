"""Cuts a model where its frozen first part ends: at the first call that a client's tensor or its batch affects.

The first part may use known operations, and any network of torchvision, timm or transformers, which treat each
sample by itself in eval mode. The rest must be a graph that needs one tensor of the first part.
"""

import copy
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from dfl_dist.data.inputs import Inputs
from dfl_dist.models import operations
from dfl_dist.models.calling import call_model
from dfl_dist.models.copying import tensors_of
from dfl_dist.models.graph import (
    QUESTIONS,
    Graph,
    Tracer,
    Unknown,
    counts_batches,
    in_evaluation,
    require_plain,
)
from dfl_dist.models.plainness import is_of_libraries, library_of
from dfl_dist.models.tracing import ModelWatcher, name_of

_NETWORK_LIBRARIES = ("torchvision", "timm", "transformers")


@dataclass(frozen=True)
class Split:
    """What a model does after its frozen first part, in training and in evaluation."""

    graphs: tuple[Graph, Graph]
    first_part: str  # its calls, as text
    shape: tuple[int, ...]  # of one sample's outputs of the first part

    @property
    def code(self) -> str:
        return self.first_part + "".join(graph.code for graph in self.graphs)

    def rest(self, model: nn.Module) -> nn.Module:
        """The same module with the same tensors, which takes the first part's outputs as its inputs."""
        shell = copy.copy(model)
        vars(shell)["forward"] = partial(self._follow, shell, tensors_of(model))
        return shell

    def _follow(self, shell: nn.Module, tensors: dict[str, Tensor], x: Tensor) -> Tensor:
        return self.graphs[not shell.training](x, tensors)


def find_split(model: nn.Module, x: Inputs, own_buffers: Collection[str]) -> Split:
    """The model is in the modes of training. Raises Unknown."""
    require_plain(model)
    training = _SplittingTracer(model, _Cut(model, own_buffers), None)
    graph = training.graph_of(x)
    if training.outputs is None:
        raise Unknown("the model's scores do not depend on its trainable parameters")
    with in_evaluation(model):
        evaluation = _SplittingTracer(model, _Cut(model, own_buffers), len(training.calls))
        graphs = graph, evaluation.graph_of(x)
    if (training.calls, training.outputs) != (evaluation.calls, evaluation.outputs):
        raise Unknown("the first part computes something else in evaluation")
    return Split(graphs, repr(training.calls), training.outputs[1])


@torch.no_grad()
def first_part_outputs(model: nn.Module, x: Inputs, own_buffers: Collection[str]) -> Tensor:
    """For a model that has a split, and is in the modes of training. The rest is not computed."""
    try:
        with _Stopping(_Cut(model, own_buffers)):
            call_model(model, x)
    except _Reached as reached:
        return reached.args[0]
    raise Unknown("the model has not reached its trainable part")


class _Cut:
    def __init__(self, model: nn.Module, own_buffers: Collection[str]) -> None:
        tensors = tensors_of(model)
        self.names = {id(tensor): name for name, tensor in tensors.items()}
        self._varying = {id(t) for name, t in tensors.items() if t.requires_grad or name in own_buffers}

    def is_at(self, name: str, args: Any, kwargs: Any) -> bool:
        takes_weights = any(id(value) in self._varying for value in tree_leaves((args, kwargs)))
        has_statistics = name == "batch_norm" and kwargs["training"]
        draws = name in operations.DROPOUTS and operations.draws_random(name, args, kwargs)
        return name not in QUESTIONS and (takes_weights or has_statistics or draws)

    def inputs(self, arguments: Any) -> list[Tensor]:
        return [v for v in tree_leaves(arguments) if isinstance(v, Tensor) and id(v) not in self.names]


class _SplittingTracer(Tracer):
    """Begins its graph anew at the cut, or after `cut_after` calls."""

    def __init__(self, model: nn.Module, cut: _Cut, cut_after: int | None) -> None:
        super().__init__(model)
        self._cut, self._cut_after, self._depth = cut, cut_after, 0
        self._serials, self._count, self._postponed = WeakIdKeyDictionary(), count(), list[Any]()
        self.calls: list[object] = []
        self.outputs: tuple[int, tuple[int, ...]] | None = (
            None  # of the first part: which tensor, and its shape
        )

    def _call(self, x: Inputs) -> Any:
        with ExitStack() as hooks:
            for part in self._module.modules():
                if library_of(part) in _NETWORK_LIBRARIES and is_of_libraries(part):
                    hooks.enter_context(part.register_forward_pre_hook(self._enter))
                    hooks.enter_context(part.register_forward_hook(self._leave))
            return super()._call(x)

    def _enter(self, *_: Any) -> None:
        self._depth += 1

    def _leave(self, part: nn.Module, inputs: Any, outputs: Any) -> None:
        self._depth -= 1
        if not self._depth and not self.outputs:
            with torch._C.DisableTorchFunction():
                for value in tree_leaves(outputs):
                    if isinstance(value, Tensor) and value.shape[:1] == (self._samples,):
                        self._note(value, self._item(self._arguments["inputs"], 0), of_samples=True)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        if not self.outputs and name not in QUESTIONS:
            if counts_batches(name, args, self._names):  # it belongs to the layer at the cut
                self._postponed.append((function, types, args, kwargs))
                return args[0]
            self._needs_grad = torch.is_grad_enabled()  # a frozen part may run under no_grad
            if self._cut.is_at(name, args, kwargs) or len(self.calls) == self._cut_after:
                self._begin_rest(self._cut.inputs((args, kwargs)))
            else:
                settings = {} if name in operations.DROPOUTS else kwargs  # it is off, in either mode
                self.calls.append((name, list(map(self._described, tree_leaves((args, settings))))))
        if self._depth and not self.outputs:
            return function(*args, **kwargs)
        return super().__torch_function__(function, types, args, kwargs)

    def _begin_rest(self, inputs: list[Tensor]) -> None:
        self._require_no_draws()
        if len(inputs) != 1 or not inputs[0].is_floating_point() or inputs[0].shape[:1] != (self._samples,):
            self._refuse("its outputs are not one row of floats for each sample")
        self.outputs = self._described(inputs[0]), tuple(inputs[0].shape[1:])
        self._begin(inputs)
        self._needs_grad = self._module.training
        for call in self._postponed:
            super().__torch_function__(*call)

    def _described(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._serials.setdefault(value, next(self._count))
        return value if isinstance(value, int | float | str | slice) else None


class _Reached(BaseException):
    """Ends a call at the cut, with the first part's outputs. No `except Exception` in the model can catch it."""


class _Stopping(ModelWatcher):
    def __init__(self, cut: _Cut) -> None:
        super().__init__()
        self._cut = cut

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if counts_batches(name := name_of(function), args, self._cut.names):
            return args[0]
        if self._cut.is_at(name, args, kwargs or {}):
            raise _Reached(*self._cut.inputs((args, kwargs)))
        return function(*args, **kwargs or {})
