"""Reads a model's graph as a plain chain of layers, for the engines that differentiate by hand."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from dfl_dist.models.graph import Graph

ACTIVATIONS = ("relu", "tanh", "sigmoid")
_RESHAPES = ("flatten", "view", "reshape", "squeeze", "unsqueeze", "unflatten")
_REORDERINGS = ("permute", "transpose", "movedim")
# The numbers of axes that a layer may take and give, if not those of images.
_AXES = {
    "linear": [(2, 2)],
    "group_norm": [(2, 2), (4, 4)],
    "mean": [(4, 2), (4, 3), (4, 4)],
    "log_softmax": [(2, 2)],
}

Pair = int | Sequence[int]


class Unsuitable(Exception):
    """The reason why an engine cannot train a model."""


class Malfunction(Unsuitable):
    """An engine's failure on a model that it should train. A run takes another engine, and the doctor fails."""


@dataclass(frozen=True)
class Window:
    """Which inputs each output of a convolution or a pooling reads, along one axis."""

    kernel: int
    stride: int
    padding: int  # before the first input


@dataclass(frozen=True)
class Layer:
    """One call in a chain."""

    kind: str  # linear, conv, max_pool, avg_pool, group_norm, flatten, log_softmax, or an activation
    shape: tuple[int, ...] = ()  # of one sample's outputs
    weight: str | None = None  # the parameters, by name
    bias: str | None = None
    windows: tuple[Window, ...] = ()  # down and across; adaptive pooling has none
    counts_padding: bool = False  # in an average
    groups: int = 0
    eps: float = 0.0


@dataclass(frozen=True)
class Chain:
    """A model's layers, first to last. They use each trainable parameter exactly once."""

    input_shape: tuple[int, ...]  # of a sample, as the first layer sees it
    input_order: tuple[int, ...] | None  # the stored place of each of its values, if the model reorders them
    layers: tuple[Layer, ...]


def find_chain(graph: Graph, weights: Mapping[str, Tensor]) -> Chain:
    """Raises Unsuitable if the graph is anything else. `weights` are the trainable parameters."""
    (latest,) = (node for node in graph.operations.nodes if node.op == "output")
    calls = graph.calls
    inputs = [call.args[0] for call in calls]
    if not calls or inputs[1:] != calls[:-1] or latest.args[0] is not calls[-1]:
        raise Unsuitable("the model is no plain chain of layers")
    reader = _Reader(inputs[0], weights)
    for call in calls:
        reader.read(call)
    if reader.unused:
        raise Unsuitable("the model has parameters outside its chain of layers")
    order = reader.places[0].flatten()
    input_order = None if torch.equal(order, torch.arange(len(order))) else tuple(order.tolist())
    return Chain(tuple(reader.places.shape[1:]), input_order, tuple(reader.layers))


class _Reader:
    """Each method named `on_<function>` has the signature of that torch function, and describes its layer."""

    def __init__(self, x: Any, weights: Mapping[str, Tensor]) -> None:
        shape = x.meta["shape"]
        self._weights, self.unused = weights, {id(weight): name for name, weight in weights.items()}
        self.places = torch.arange(torch.Size(shape).numel()).view(shape)  # is reshaped up to the first layer
        self.layers: list[Layer] = []

    def read(self, call: Any) -> None:
        name, before, after = call.meta["name"], call.args[0].meta["shape"], call.meta.get("shape", ())
        args, kwargs = fx.map_arg((call.args[1:], call.kwargs), self._weight)
        if not self.layers and name in _RESHAPES:
            self.places = self.places.reshape(after)
        elif not self.layers and name in _REORDERINGS:
            self.places = getattr(self.places, name)(*args, **kwargs)
        elif name in ACTIVATIONS:
            self.layers.append(Layer(name, after[1:]))
        elif name in _RESHAPES and len(after) < 4:  # only a further reshape takes a tensor of three axes
            if before != after:
                self.layers.append(Layer("flatten", (torch.Size(after[1:]).numel(),)))
        elif not (describe := getattr(self, f"on_{name}", None)):
            raise Unsuitable(f"the model calls {name}, which this engine does not have")
        elif (len(before), len(after)) not in _AXES.get(name, [(4, 4)]):
            raise Unsuitable(f"the model calls {name} on a tensor of {len(before)} axes")
        else:
            self.layers.append(replace(describe(*args, **kwargs), shape=after[1:]))

    def _weight(self, node: fx.Node) -> Any:
        if "shape" in node.meta and node.meta.get("tensor") not in self._weights:
            raise Unsuitable("the model takes frozen or computed weights, or is no plain chain of layers")
        return self._weights.get(node.meta.get("tensor", ""))

    def _parameters(self, *tensors: Tensor | None) -> list[str | None]:
        if any(tensor is not None and id(tensor) not in self.unused for tensor in tensors):
            raise Unsuitable("the model has a layer with shared weights")
        return [None if tensor is None else self.unused.pop(id(tensor)) for tensor in tensors]

    def on_linear(self, weight: Tensor, bias: Tensor | None = None) -> Layer:
        _require(
            "linear", weight.dim() == 2 and (bias is None or bias.shape == weight.shape[:1]), "broadcasting"
        )
        weight_name, bias_name = self._parameters(weight, bias)
        return Layer("linear", weight=weight_name, bias=bias_name)

    def on_conv2d(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Pair = 1,
        padding: Pair | str = 0,
        dilation: Pair = 1,
        groups: int = 1,
    ) -> Layer:
        _require("conv2d", groups == 1 and _pair(dilation) == (1, 1), "groups or dilation")
        if isinstance(padding, str):
            padding = [(size - 1) // 2 * (padding == "same") for size in weight.shape[2:]]
        weight_name, bias_name = self._parameters(weight, bias)
        return Layer("conv", (), weight_name, bias_name, _windows(weight.shape[2:], stride, padding))

    def on_group_norm(
        self, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
    ) -> Layer:
        weight_name, bias_name = self._parameters(weight, bias)
        return Layer("group_norm", weight=weight_name, bias=bias_name, groups=num_groups, eps=eps)

    def on_max_pool2d(
        self,
        kernel_size: Pair,
        stride: Any = None,
        padding: Pair = 0,
        dilation: Pair = 1,
        *_: Any,
        **__: Any,
    ) -> Layer:
        _require("max_pool2d", _pair(dilation) == (1, 1), "dilation")
        return Layer("max_pool", windows=_windows(kernel_size, stride or kernel_size, padding))

    def on_avg_pool2d(
        self,
        kernel_size: Pair,
        stride: Any = None,
        padding: Pair = 0,
        ceil_mode: bool = False,  # shows in the outputs' shape
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Layer:
        _require("avg_pool2d", divisor_override is None, "divisor_override")
        windows = _windows(kernel_size, stride or kernel_size, padding)
        return Layer("avg_pool", windows=windows, counts_padding=count_include_pad)

    def on_adaptive_max_pool2d(self, *_: Any, **__: Any) -> Layer:
        return Layer("max_pool")

    def on_adaptive_avg_pool2d(self, *_: Any, **__: Any) -> Layer:
        return Layer("avg_pool")

    def on_log_softmax(self, dim: int | None = None, *_: Any, **__: Any) -> Layer:
        _require("log_softmax", dim in (None, 1, -1), "another axis than the classes")
        return Layer("log_softmax")

    def on_mean(self, dim: Pair = (), *_: Any, **__: Any) -> Layer:
        axes = sorted(axis % 4 for axis in ([dim] if isinstance(dim, int) else dim))
        _require("mean", axes == [2, 3], "other axes than the height and the width together")
        return Layer("avg_pool")


def _require(function: str, condition: bool, option: str) -> None:
    if not condition:
        raise Unsuitable(f"the model calls {function} with {option}")


def _pair(value: Pair) -> tuple[int, int]:
    sizes = list(value) if isinstance(value, Sequence) else [value]
    return int(sizes[0]), int(sizes[-1])


def _windows(kernel: Pair, stride: Pair, padding: Pair) -> tuple[Window, ...]:
    return tuple(map(Window, _pair(kernel), _pair(stride), _pair(padding)))
