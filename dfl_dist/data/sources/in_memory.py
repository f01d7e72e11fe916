"""Decides whether samples are held in memory or read on demand, and makes the data set of them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from dfl_dist.data.cache import remembered
from dfl_dist.data.dataset import (
    Dataset,
    Samples,
    fingerprint,
    fingerprint_for,
    memory_of_a_rank,
    pixel_statistics,
    require_memory,
)
from dfl_dist.data.inputs import Inputs, Source
from dfl_dist.data.settings import DataSettings

_SHARE = 0.25  # of a rank's memory, since loading holds the samples twice


def fits_in_memory(size: int, settings: DataSettings) -> bool:
    """Whether samples of so many bytes are to be held in memory."""
    return size <= _SHARE * memory_of_a_rank() if settings.in_memory == "auto" else bool(settings.in_memory)


def held_dataset(
    train: Samples, test: Samples, classes: list[str], task: str, settings: DataSettings, origin: Any = None
) -> Dataset:
    """`origin` is plain data that tell the inputs' files from any others, so that they need be hashed only once."""
    size = train.x.nbytes + test.x.nbytes
    in_memory = fits_in_memory(size, settings)
    if in_memory and any(isinstance(part.x, Source) for part in (train, test)):
        require_memory(size)
    train, test = (replace(part, x=_loaded(part.x) if in_memory else part.x) for part in (train, test))

    def once(what: str, compute: Callable[[], Any]) -> Any:
        if origin is None:
            return compute()
        targets = fingerprint(*(replace(part, x=part.y[:0]) for part in (train, test)))
        return remembered([what, origin, targets, task, settings.normalize, settings.test_fraction], compute)

    measure = partial(pixel_statistics, train.x, settings.normalize)
    mean, std = once("statistics", measure) if settings.normalize == "auto" else measure()
    digest = once("fingerprint", partial(fingerprint_for, task, train, test))
    if settings.in_memory is False:
        train, test = (replace(part, x=_on_demand(part.x)) for part in (train, test))
    return Dataset(train, test, classes, mean and tuple(mean), std and tuple(std), digest, task)


def _loaded(x: Inputs) -> Inputs:
    return x[:] if isinstance(x, Source) else x


def _on_demand(x: Inputs) -> Source:
    """What is in memory anyway is then neither copied for a rank's clients nor held on a GPU."""
    return x if isinstance(x, Source) else Source(lambda rows: x[rows], len(x))
