"""Brings a data set's images to the size and the scale that the model takes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from PIL import Image, ImageOps

from dfl_dist.data.dataset import Dataset
from dfl_dist.data.settings import DataSettings
from dfl_dist.data.sources.arrays import has_channels_last
from dfl_dist.errors import InputError

_8_BIT_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK")


def for_model(dataset: Dataset, settings: DataSettings) -> Dataset:
    """The stored samples stay as they are, so small images take no more room for a model of large ones."""
    x, side = dataset.train.x, settings.image_size
    if x.dtype == torch.uint8 and not settings.takes_pixels:
        raise InputError(
            "the model's image processor does more than to scale each channel, such as to reverse their order, and "
            "a run cannot. Give the floats that the processor makes of the images, or another model."
        )
    if settings.pixel_statistics and settings.normalize == "auto" and x.dtype == torch.uint8 and x.ndim == 4:
        mean, std = settings.pixel_statistics
        if x.shape[1] not in (1, len(mean)):
            raise InputError(
                f"the images have {x.shape[1]} channels, and the model takes {len(mean)}. Convert them."
            )
        dataset = replace(dataset, mean=tuple(mean), std=tuple(std))
    if not side or (x.ndim == 4 and x.shape[2:] == (side, side)):
        return dataset
    if x.ndim != 4 or x.dtype == torch.int64 or (x.is_floating_point() and has_channels_last(x.shape[1:])):
        raise InputError(
            f"image_size={side} needs images, as uint8 or as floats with their channels first, but a sample is "
            f"{str(x.dtype).removeprefix('torch.')} of shape {tuple(x.shape[1:])}. Convert them, or leave it out."
        )
    if dataset.task == "per-position":
        raise InputError("image_size would move the pixels away from their classes. Leave it out.")
    return replace(dataset, image_size=side)


class ImageFitter:
    """Makes the PIL images in a data set's samples RGB squares of one side, since photographs have many sizes.

    If the first is a smaller square, as in CIFAR, all stay as they are, to be enlarged batch by batch.
    """

    def __init__(self, side: int | None) -> None:
        self._side, self._has_seen_one = side, False

    def __call__(self, value: Any) -> Any:
        if not self._side:
            return value
        if isinstance(value, Mapping):
            return {name: self(part) for name, part in value.items()}
        if isinstance(value, tuple):
            return tuple(map(self, value))
        if not (isinstance(value, Image.Image) and value.mode in _8_BIT_MODES):
            return value
        if not self._has_seen_one and value.width == value.height < self._side:
            self._side = None
            return value
        self._has_seen_one = True
        return ImageOps.fit(value.convert("RGB"), (self._side, self._side))
