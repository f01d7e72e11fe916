"""The built-in networks. The deep ones use GroupNorm, which has no batch statistics to mix."""

import math
from collections.abc import Callable

from torch import Tensor, nn

from dfl_dist.data.sources.arrays import has_channels_last
from dfl_dist.errors import InputError
from dfl_dist.models.transformer import Transformer

_GROUPS = 32
_VGG11_STAGES = ((64,), (128,), (256, 256), (512, 512), (512, 512))


class ChannelsFirst(nn.Module):
    """Float images reach a model as they were saved, which may be N×H×W×C."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 3, 1, 2)


class Residual(nn.Module):
    """ResNet's basic block."""

    def __init__(self, inputs: int, outputs: int, stride: int, groups: int = _GROUPS) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_normed_conv(inputs, outputs, 3, stride, groups=groups),
            nn.ReLU(),
            *_normed_conv(outputs, outputs, 3, groups=groups),
        )
        shortcut = _normed_conv(inputs, outputs, 1, stride, groups=groups) if stride > 1 else []
        self.shortcut = nn.Sequential(*shortcut)
        self.relu = nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        return self.relu(self.body(x) + self.shortcut(x))


def linear(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(input_shape), num_classes))


def mlp(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(input_shape), 200),
        nn.ReLU(),
        nn.Linear(200, 200),
        nn.ReLU(),
        nn.Linear(200, num_classes),
    )


def cnn(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    layers, (channels, height, width) = _image_input("cnn", input_shape, smallest=4)
    for inputs, outputs in ((channels, 16), (16, 32)):
        layers += [nn.Conv2d(inputs, outputs, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)]
    features = 32 * (height // 4) * (width // 4)
    return nn.Sequential(
        *layers, nn.Flatten(), nn.Linear(features, 128), nn.ReLU(), nn.Linear(128, num_classes)
    )


def lenet(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """The LeNet with GroupNorm of Hsieh et al. 2020, which gossip libraries train on CIFAR-10."""
    layers, (channels, height, width) = _image_input("lenet", input_shape, smallest=8)
    for inputs, outputs in ((channels, 32), (32, 32), (32, 64)):
        layers += [
            nn.Conv2d(inputs, outputs, 5, padding=2),
            nn.GroupNorm(2, outputs),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * (height // 8) * (width // 8), num_classes))


def vgg11(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """Made for 32×32. Smaller images skip the poolings that they have no room for; larger are averaged."""
    layers, (channels, height, width) = _image_input("vgg11", input_shape)
    for stage in _VGG11_STAGES:
        for outputs in stage:
            layers += [*_normed_conv(channels, outputs, 3, bias=True), nn.ReLU()]
            channels = outputs
        if min(height, width) > 1:
            layers.append(nn.MaxPool2d(2))
            height, width = height // 2, width // 2
    if height * width > 1:
        layers.append(nn.AdaptiveAvgPool2d(1))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels, num_classes))


def resnet18(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    layers, (channels, _, _) = _image_input("resnet18", input_shape)
    layers += [*_normed_conv(channels, 64, 3), nn.ReLU()]
    for inputs, outputs in ((64, 64), (64, 128), (128, 256), (256, 512)):
        layers += [Residual(inputs, outputs, stride=outputs // inputs), Residual(outputs, outputs, stride=1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, num_classes))


def resnet20(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """The ResNet for CIFAR of He et al. 2016, with 1×1 convolutions on the shortcuts that change size."""
    layers, (channels, _, _) = _image_input("resnet20", input_shape)
    layers += [*_normed_conv(channels, 16, 3, groups=2), nn.ReLU()]
    for inputs, outputs in ((16, 16), (16, 32), (32, 64)):
        layers.append(Residual(inputs, outputs, stride=outputs // inputs, groups=2))
        layers += [Residual(outputs, outputs, stride=1, groups=2) for _ in range(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, num_classes))


NETWORKS: dict[str, Callable[[tuple[int, ...], int], nn.Module]] = {
    network.__name__: network for network in (linear, mlp, cnn, lenet, vgg11, resnet18, resnet20)
} | {"transformer": Transformer}


def _normed_conv(
    inputs: int, outputs: int, size: int, stride: int = 1, bias: bool = False, groups: int = _GROUPS
) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=bias), nn.GroupNorm(groups, outputs)]


def _image_input(
    name: str, shape: tuple[int, ...], smallest: int = 1
) -> tuple[list[nn.Module], tuple[int, ...]]:
    """The layers that bring a sample to C×H×W, and that shape."""
    layers: list[nn.Module] = []
    image = shape
    if len(shape) == 2:
        layers, image = [nn.Unflatten(1, (1, shape[0]))], (1, *shape)
    elif len(shape) == 3 and has_channels_last(shape):
        layers, image = [ChannelsFirst()], (shape[2], *shape[:2])
    if len(image) != 3 or min(image[1:]) < smallest:
        least = f" of at least {smallest}×{smallest}" if smallest > 1 else ""
        raise InputError(
            f"model: {name} needs images{least}, but a sample has the shape {shape}. "
            "Reshape the data to N×C×H×W, or use model=mlp."
        )
    return layers, image
