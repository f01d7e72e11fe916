"""Whether the data suit the run's other keys."""

import logging

import torch

from dfl_dist.config import Config
from dfl_dist.config.keys import BUILT_IN
from dfl_dist.data.dataset import Dataset
from dfl_dist.data.inputs import some_values
from dfl_dist.data.sources.arrays import has_channels_last
from dfl_dist.errors import InputError

log = logging.getLogger(__name__)
_LARGE = 1e4


def check_data(config: Config, dataset: Dataset) -> None:
    x, task = dataset.train.x, dataset.task
    if config.loss == "balanced" and task != "classification":
        raise InputError(f"loss=balanced weights classes, but the task is {task}. Leave loss out.")
    if config.model in BUILT_IN["model"]:
        _check_built_in_model(config.model, dataset)
    if config.augment:
        _check_augment(dataset)
    if x.is_floating_point() and (largest := float(max(map(abs, some_values(x).aminmax())))) >= _LARGE:
        log.warning(
            f"the inputs reach {largest:,.0f}, and floats are not scaled. Unless the model scales them, "
            "it will hardly learn: give each feature a mean of 0 and a deviation of 1"
        )


def _check_built_in_model(model: str, dataset: Dataset) -> None:
    if (model == "transformer") != (dataset.task == "next-token"):
        raise InputError(
            f"model={model} cannot learn the task {dataset.task}. Of the built-in models, transformer is for "
            "next-token, and only for that."
        )
    if dataset.task == "per-position":
        raise InputError(
            "no built-in model gives a class for each position. Name your own, as --model=module:function."
        )


def _check_augment(dataset: Dataset) -> None:
    x = dataset.train.x
    if x.dim() not in (3, 4) or x.dtype == torch.int64:
        raise InputError(
            f"augment needs images, but the samples have shape {tuple(x.shape[1:])}. Turn it off."
        )
    if dataset.task == "per-position":
        raise InputError("augment would move the pixels away from their classes. Turn it off.")
    if x.dim() == 4 and x.is_floating_point():
        has_channels_last(dataset.input_shape)  # refuses a layout that is in doubt
