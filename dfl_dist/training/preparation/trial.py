"""Tries the model on the run's own batches, before any training."""

import logging
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor, nn

from dfl_dist.errors import InputError, brief
from dfl_dist.local.schedule import Sampling
from dfl_dist.local.traits import Traits, probe
from dfl_dist.models.calling import enter_training, norms_with_statistics, try_scores
from dfl_dist.models.copying import copy_module
from dfl_dist.models.frozen import computes_in_bf16
from dfl_dist.tasks.losses import Loss

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    """A model, and a few samples to try it on."""

    model: nn.Module
    original: nn.Module  # as the user made it
    in_eval_mode: frozenset[str]  # the parts that stay in eval mode
    loss: Loss
    x: Tensor
    labels: Tensor


def batch_sizes(sampling: Sampling, counts: np.ndarray) -> set[int]:
    """The sizes of the run's smallest and largest batch."""
    return {int(sampling.smallest_batches(counts).min()), min(sampling.batch_size, int(counts.max()))}


def traits_of(trial: Trial, sizes: set[int]) -> Traits:
    found = probe(trial.model, trial.loss, (trial.x, trial.labels), sizes, trial.in_eval_mode, trial.original)
    if found.unbatchable and found.may_be_chain and computes_in_bf16(trial.model):
        return replace(found, unbatchable="with a base in bf16, batching is not shown to give the same")
    return found


def try_model(trial: Trial, buffers: str, sampling: Sampling, counts: np.ndarray) -> Traits:
    """The model's traits under the key `buffers`. `counts` has the number of samples of each client."""
    norms = norms_with_statistics(trial.model)
    in_eval_mode = trial.in_eval_mode | norms if buffers == "frozen" else trial.in_eval_mode
    enter_training(trial.model, in_eval_mode)
    smallest, sizes = sampling.smallest_batches(counts), batch_sizes(sampling, counts)
    found = traits_of(replace(trial, in_eval_mode=in_eval_mode), sizes)
    if found.unbatchable and smallest.min() < len(trial.x):
        _try_smallest_batch(trial, sampling.batch_size, counts, smallest)
    if buffers != "average" and not (found.own_buffers or norms):
        log.warning("buffers=%s has no effect, because training changes no buffer of the model", buffers)
    return replace(found, changes_buffers=False) if buffers == "frozen" else found


def _try_smallest_batch(trial: Trial, batch_size: int, counts: np.ndarray, smallest: np.ndarray) -> None:
    client = int(smallest.argmin())
    try:
        try_scores(copy_module(trial.model), trial.x[: smallest[client]])
    except InputError as error:
        can_drop = counts[smallest == smallest.min()].min() > batch_size
        cure = "Set drop_last, change batch_size" if can_drop else "Change batch_size"
        cure = "Give each client more samples, as by a larger alpha" if counts[client] == 1 else cure
        raise InputError(
            f"batch_size={batch_size} leaves client {client}, of {counts[client]} "
            f"samples, a batch of {smallest[client]}, which the model cannot take "
            f"({brief(error.__cause__ or error)}). {cure}, or put GroupNorm in place of BatchNorm."
        ) from None
