"""Tries the model on the run's own batches, before any training."""

import logging
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from dfl_dist.errors import InputError, brief
from dfl_dist.local.schedule import Sampling
from dfl_dist.local.traits import Traits, examine, try_loss
from dfl_dist.models.calling import (
    enter_training,
    norms_with_statistics,
    scores_come_later,
    try_scores,
    with_sample_axis,
)
from dfl_dist.models.copying import copy_module
from dfl_dist.randomness import seeded
from dfl_dist.tasks.base import Task
from dfl_dist.tasks.classes import Classification, Multilabel
from dfl_dist.tasks.losses import Loss
from dfl_dist.tasks.outputs import ends_in, is_read_as_probabilities
from dfl_dist.training.preparation.users_loss import refuse_broadcast, refuse_signs, wants_probabilities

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


def fit_task(task: Task, model: nn.Module, x: Tensor, y: Tensor, own_loss: Loss | None) -> Task:
    """The task with the way to read this model's outputs. The model is in the modes of training, and y is encoded."""
    trial = copy_module(model)
    with seeded(0), torch.enable_grad():
        scores = try_scores(trial, x)
        if (
            not own_loss
            and scores.shape[1:] != (len(task.classes),)
            and scores_come_later(trial, x, len(task.classes))
        ):
            raise InputError(
                "model: the first item of its tuple would be taken as its scores, but only a later one has a "
                "column for each class. Put the scores first."
            )
        if own_loss:
            refuse_broadcast(own_loss, scores, y)
        if own_loss and not task.fits(scores, y, own_loss=True):
            return replace(task, loss_only=True)
        if not isinstance(task, Classification | Multilabel):
            return task
        # Over several classes, a built-in loss takes any outputs for logits, as torch's does.
        has_logit_each = isinstance(task, Multilabel) or scores[0].numel() == 1
        in_training = has_logit_each and ends_in(scores, "Sigmoid")
        in_evaluation = ends_in(try_scores(trial.eval(), x), "Sigmoid", "Softmax")
        by_loss = own_loss is not None and is_read_as_probabilities(scores, try_loss(own_loss, scores, y))
        if own_loss and isinstance(task, Classification) and task.classes == ["-1", "1"] and not task.labels:
            refuse_signs(own_loss, scores, y)
        if own_loss and has_logit_each:
            by_loss = by_loss or in_evaluation or wants_probabilities(own_loss, scores, y)
    return replace(task, gives_probabilities=by_loss or in_evaluation, trains_on_probabilities=in_training)


def try_model(trial: Trial, buffers: str, sampling: Sampling, counts: np.ndarray) -> Traits:
    """The model's traits under the key `buffers`. `counts` has the number of samples of each client."""
    norms = norms_with_statistics(trial.model)
    in_eval_mode = trial.in_eval_mode | norms if buffers == "frozen" else trial.in_eval_mode
    enter_training(trial.model, in_eval_mode)
    smallest = sampling.smallest_batches(counts)
    found = examine(trial.model, trial.loss, (trial.x, trial.labels), in_eval_mode, trial.original)
    if found.unbatchable and smallest.min() < len(trial.x):
        _try_smallest_batch(trial, found, sampling.batch_size, counts, smallest)
    if buffers != "average" and not (found.own_buffers or norms):
        log.warning("buffers=%s has no effect, because training changes no buffer of the model", buffers)
    return replace(found, changes_buffers=False) if buffers == "frozen" else found


def _try_smallest_batch(
    trial: Trial, traits: Traits, batch_size: int, counts: np.ndarray, smallest: np.ndarray
) -> None:
    client, size = int(smallest.argmin()), int(smallest.min())
    try:
        with seeded(0):
            scores = try_scores(copy_module(trial.model), trial.x[:size])
            try_loss(trial.loss, with_sample_axis(scores, size, traits.score_axes), trial.labels[:size])
    except InputError as error:
        can_drop = counts[smallest == smallest.min()].min() > batch_size
        cure = "Set drop_last, change batch_size" if can_drop else "Change batch_size"
        cure = "Give each client more samples, as by a larger alpha" if counts[client] == 1 else cure
        raise InputError(
            f"batch_size={batch_size} leaves client {client}, of {counts[client]} "
            f"samples, a batch of {smallest[client]}, which the model or its loss cannot take "
            f"({brief(error.__cause__ or error)}). {cure}, or put GroupNorm in place of BatchNorm."
        ) from None
