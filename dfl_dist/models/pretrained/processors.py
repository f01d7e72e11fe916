"""Reads what an image processor of transformers does to pixels, and writes one that does what a run did."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dfl_dist.data.settings import DataSettings

_ALONE, _NESTED = "preprocessor_config.json", "processor_config.json"


def has_image_processor(folder: Path) -> bool:
    nested = json.loads((folder / _NESTED).read_bytes()) if (folder / _NESTED).is_file() else {}
    return "image_processor" in nested or (folder / _ALONE).is_file()


def with_scaling_of(processor: Any, channels: int, settings: DataSettings) -> DataSettings:
    """The processor is tried on images of one colour, since each kind has steps of its own beside its mean."""
    colour = np.linspace(40, 200, channels).astype(np.uint8)
    images = [np.full((32, 32, channels), value, np.uint8) for value in (0, 255, colour)]
    made = processor(images, input_data_format="channels_last", return_tensors="pt")["pixel_values"]
    black, white, mixed = made.double().flatten(2).numpy()
    std = 1 / (white - black)[:, :1]
    mean = -black[:, :1] * std
    if not np.allclose(mixed * std + mean, colour[:, None] / 255, rtol=0, atol=1e-4):
        return replace(settings, takes_pixels=False)
    # The processor computes in single precision, whose last digit may differ from one machine to another.
    mean, std = (tuple(float(f"{value:.6g}") + 0.0 for value in values.flat) for values in (mean, std))
    return replace(settings, pixel_statistics=(mean, std))


def save_processor(about: Mapping[str, Any], base: Path, folder: Path) -> None:
    """A run that scaled pixels gets a processor that resizes as the run did. Any other keeps the base's."""
    import transformers

    if about["mean"]:
        _, height, width = about["input_shape"]
        transformers.BitImageProcessor(
            size={"shortest_edge": min(height, width)},
            crop_size={"height": height, "width": width},
            image_mean=about["mean"],
            image_std=about["std"],
        ).save_pretrained(folder)
        return
    for name in (_ALONE, _NESTED):
        if (base / name).is_file():
            shutil.copyfile(base / name, folder / name)
