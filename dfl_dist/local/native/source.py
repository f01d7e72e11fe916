"""A chain of layers as the few lines of C++ that instantiate the templates in `cpp/` for its shapes."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate

import torch

from dfl_dist.local.chain import Chain, Layer, Unsuitable, Window
from dfl_dist.local.layout import Layout
from dfl_dist.tasks.losses import Balanced, Loss, binary_cross_entropy, cross_entropy, squared_error

_HEADERS = ("first_linear", "pooled_convolution", "group_norm", "training")
_MOST_VALUES = 2**26  # in the model, or in a layer's outputs for one sample: padded, they must fit a C++ int


@dataclass
class _Stage:
    """What becomes one layer in C++."""

    layer: Layer
    pooling: Layer | None = None  # max pooling that is folded into a convolution or a GroupNorm
    rectified: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.pooling or self.layer).shape


def loss_type(loss: Loss, chain: Chain, labels: torch.Tensor) -> str:
    """The C++ type of the loss. Raises Unsuitable if there is none."""
    last = chain.layers[-1]
    if loss is cross_entropy or isinstance(loss, Balanced):
        if last.kind == "log_softmax" and last.shape[0] == 1:
            raise Unsuitable("the model's one output is a constant")
        return _template("CrossEntropy", last.shape[0])
    if loss not in (squared_error, binary_cross_entropy):
        raise Unsuitable("the loss is not one of the built-in ones on a sample's logits or values")
    if last.kind == "log_softmax" or not last.shape[0] == math.prod(last.shape) == labels[0].numel():
        raise Unsuitable("the model does not end in a plain vector with one output for each target")
    return _template("MeanOverTargets", last.shape[0], loss.__name__)


def write_source(chain: Chain, layout: Layout, dtype: torch.dtype, loss: str) -> str:
    """Raises Unsuitable for a chain that the templates do not cover."""
    counts = [math.prod(shape) for shape in (chain.input_shape, *(layer.shape for layer in chain.layers))]
    if len(chain.input_shape) not in (1, 3):
        raise Unsuitable("the model's first layer takes neither vectors nor images")
    if not min(counts) or max(layout.size, *counts) > _MOST_VALUES:
        raise Unsuitable(f"the model or a layer's output is empty, or has over {_MOST_VALUES:,} values")
    sizes = map(math.prod, layout.shapes.values())
    offsets: dict[str | None, int] = dict(zip(layout.shapes, accumulate(sizes, initial=0), strict=False))
    stages = _stages(chain)
    shapes = [chain.input_shape, *(stage.shape for stage in stages)]
    readers = [*(stage.layer for stage in stages), None]
    lines = [f"using real = {'double' if dtype == torch.float64 else 'float'};"]
    lines += [f'#include "{header}.hpp"' for header in _HEADERS]
    for number, (shape, reader) in enumerate(zip(shapes, readers, strict=True)):
        lines.append(f"using X{number} = {_image(shape, reader, is_input=number == 0)};")
    for number, stage in enumerate(stages):
        if stage.layer.kind == "group_norm":
            lines.append(
                f"struct Epsilon{number} {{ static constexpr double VALUE = {stage.layer.eps!r}; }};"
            )
        lines.append(f"using L{number} = {_type(stage, number, shapes[number], offsets | {None: -1})};")
    lines.append(f"using Model = Chain<{', '.join(f'L{number}' for number in range(len(stages)))}>;")
    return "\n".join([*lines, f"using Loss = {loss};", "EXPORT_MODEL(Model, Loss)", ""])


def _stages(chain: Chain) -> list[_Stage]:
    """Folds ReLUs and max pooling into the layers before them. The two commute, so pooling goes first."""
    stages: list[_Stage] = []
    # A final log_softmax changes neither the cross-entropy nor its gradient.
    for layer in chain.layers[: -1 if chain.layers[-1].kind == "log_softmax" else None]:
        last = stages[-1] if stages else None
        if layer.kind in ("tanh", "sigmoid", "log_softmax"):
            raise Unsuitable(
                f"the model calls {layer.kind} inside its chain, where this engine has only ReLU"
            )
        if layer.kind == "relu" and last:
            last.rectified = True
        elif layer.kind == "relu":  # on the samples themselves: an average of one pixel copies them
            stages.append(_Stage(replace(layer, kind="avg_pool"), rectified=True))
        elif layer.kind == "max_pool" and last:
            apart = layer.windows and all(window.kernel <= window.stride for window in layer.windows)
            if last.layer.kind in ("conv", "group_norm") and not last.pooling and apart:
                last.pooling = layer
            else:
                stages.append(_Stage(layer, rectified=last.rectified))
                last.rectified = False
        else:
            stages.append(_Stage(layer))
    return stages


def _as_image(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape, 1, 1)[:3]


def _image(shape: tuple[int, ...], reader: Layer | None, is_input: bool = False) -> str:
    """The layout of activations. A convolution that reads them needs a margin for its padding."""
    arguments = list(_as_image(shape))
    if reader and reader.kind == "conv":
        for window, inputs, outputs in zip(reader.windows, shape[1:], reader.shape[1:], strict=True):
            after = (outputs - 1) * window.stride + window.kernel - window.padding - inputs
            arguments.append(max(window.padding, after))
        arguments.append(int(is_input))
    return _template("Image", *arguments)


def _windows(layer: Layer, input_shape: tuple[int, ...]) -> list[str]:
    sizes = list(zip(_as_image(input_shape)[1:], _as_image(layer.shape)[1:], strict=True))
    if not layer.windows:
        return [_template("AdaptiveWindow", *size) for size in sizes]
    return [
        _template("Window", *size, window.kernel, window.stride, window.padding, int(layer.counts_padding))
        for size, window in zip(sizes, layer.windows, strict=True)
    ]


def _type(stage: _Stage, number: int, input_shape: tuple[int, ...], offsets: dict[str | None, int]) -> str:
    layer, x, y = stage.layer, f"X{number}", f"X{number + 1}"
    parameters = offsets[layer.weight], offsets[layer.bias]
    if layer.kind == "linear":
        name = _template("Linear" if number else "FirstLinear", x, y, *parameters)
    elif layer.kind == "conv":
        unpooled = _image(layer.shape, None) if stage.pooling else y
        name = _template("Convolution", x, unpooled, *_windows(layer, input_shape), *parameters)
        if stage.pooling:
            name = _template("PooledConvolution", name, y, *_windows(stage.pooling, layer.shape))
    elif layer.kind == "group_norm":
        pooling = stage.pooling or replace(layer, windows=(Window(1, 1, 0),) * 2)
        name = _template(
            "GroupNorm", x, y, *_windows(pooling, layer.shape), layer.groups, f"Epsilon{number}", *parameters
        )
    elif layer.kind == "flatten":
        name = _template("Flatten", x, y)
    else:
        pool = "MaxPool" if layer.kind == "max_pool" else "AveragePool"
        name = _template(pool, x, y, *_windows(layer, input_shape))
    return _template("Rectified", name) if stage.rectified else name


def _template(name: str, *arguments: object) -> str:
    return f"{name}<{', '.join(map(str, arguments))}>"
