"""Checks that a model's frozen first part gives the same outputs each time, and that its rest needs only those."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from dfl_dist.config import Config
from dfl_dist.config.settings import select
from dfl_dist.errors import brief
from dfl_dist.local.schedule import Sampling
from dfl_dist.local.traits import Traits, generator_states, marked_attributes, with_perturbed_weights
from dfl_dist.models.calling import try_scores
from dfl_dist.models.copying import copy_module, tensors_of
from dfl_dist.models.finetuning import freezes_first_part
from dfl_dist.models.splitting import Split, find_split
from dfl_dist.randomness import seeded
from dfl_dist.training.preparation.trial import Trial, batch_sizes, traits_of

_LEAST_SAVING = 0.2  # of the multiplications
_TOLERANCE = {"fp64": 1e-10, "fp32": 1e-4, "tf32": 1e-2, "bf16": 5e-2}
_FEW = 3  # samples, to set against the trial's whole batch


class Unfit(Exception):
    """The reason why a frozen part's outputs are not stored."""


@dataclass(frozen=True)
class FirstPart:
    """A frozen first part whose outputs can stand for the samples."""

    split: Split
    traits: Traits  # of the rest, as engines see it
    shape: tuple[int, ...]  # of one sample's outputs


def find_first_part(
    trial: Trial, whole: Traits, config: Config, counts: np.ndarray
) -> FirstPart | str | None:
    """The part, or why its outputs cannot be stored. None where `finetune` freezes no such part."""
    if not freezes_first_part(config.finetune):
        return None
    reasons = {
        "in_memory is false": config.in_memory is False,
        "augment changes the samples in each step": config.augment,
        "the model has hooks": whole.has_hooks,
    }
    if any(reasons.values()):
        return next(reason for reason, holds in reasons.items() if holds)
    try:
        return _find(trial, whole, batch_sizes(select(config, Sampling), counts), config.precision)
    except Unfit as reason:
        return str(reason)
    except Exception as error:
        return f"the rest of the model cannot be called alone ({brief(error.__cause__ or error)})"


def agree(ours: Tensor, theirs: Tensor, precision: str) -> bool:
    if ours.shape != theirs.shape:
        return False
    ours, theirs = (tensor.detach().double().nan_to_num(0, 0, 0) for tensor in (ours, theirs))
    return bool((ours - theirs).norm() <= _TOLERANCE[precision] * theirs.norm())


def _find(trial: Trial, whole: Traits, sizes: set[int], precision: str) -> FirstPart:
    model = with_perturbed_weights(trial.model)
    if not (split := find_split(model, trial.x, whole.own_buffers, generator_states)):
        raise Unfit("what follows it is no sequence of layers that each take one tensor")
    with seeded(0), torch.no_grad():
        outputs, _ = split.run(copy_module(model).eval(), trial.x)
    if outputs is None or not outputs.is_floating_point() or len(outputs) != len(trial.x):
        raise Unfit("they are not a row of floats for each sample")
    outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
    rest = split.rest_alone(copy_module(trial.model))
    in_eval_mode = frozenset(name for name, part in rest.named_modules() if not part.training)
    found = traits_of(Trial(rest, rest, in_eval_mode, trial.loss, outputs, trial.labels), sizes)
    if found.multiplications > (1 - _LEAST_SAVING) * whole.multiplications:
        raise Unfit("it does little of the model's work")
    if found.draws_random and whole.ignores_padding and outputs.dim() > 2:
        raise Unfit("the rest would draw other random numbers, for the padding")
    for size in {len(outputs), min(_FEW, *sizes)}:
        ours = _outcome(split.rest(copy_module(model)), outputs[-size:], trial.labels[-size:], trial)
        theirs = _outcome(copy_module(model), trial.x[-size:], trial.labels[-size:], trial)
        if not all(agree(*pair, precision) for pair in zip(ours, theirs, strict=True)):
            raise Unfit("training on them gives other results than the whole model does")
    kept = {name: getattr(whole, name) for name in ("in_eval_mode", "own_buffers", "changes_buffers")}
    return FirstPart(split, replace(found, **kept), tuple(outputs.shape[1:]))


def _outcome(model: nn.Module, x: Tensor, labels: Tensor, trial: Trial) -> list[Tensor]:
    """All that a step and an evaluation leave behind."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    with seeded(0):
        scores = try_scores(model, x)
        losses = trial.loss(scores.to(torch.promote_types(scores.dtype, torch.float32), copy=True), labels)
        gradients = torch.autograd.grad(losses.sum(), weights, materialize_grads=True)
        counts = [value for value in marked_attributes(model).values() if isinstance(value, int | float)]
        small = [t for t in tensors_of(model).values() if t.dim() < 2 or not isinstance(t, nn.Parameter)]
        with torch.no_grad():
            evaluated = try_scores(model.eval(), x)
    gradient = torch.cat([part.to_dense().flatten() for part in gradients])
    return [scores, gradient, evaluated, *map(torch.tensor, counts), *(t.to_dense() for t in small)]
