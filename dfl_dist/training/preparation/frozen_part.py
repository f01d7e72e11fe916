"""Whether a model has a frozen first part whose outputs can stand for the samples."""

from dataclasses import dataclass

from dfl_dist.config import Config
from dfl_dist.local.traits import TRACED_SAMPLES, Traits, traits_of_rest
from dfl_dist.models.copying import copy_module, tensors_of
from dfl_dist.models.finetuning import freezes_first_part
from dfl_dist.models.graph import Unknown
from dfl_dist.models.splitting import Split, find_split
from dfl_dist.training.preparation.trial import Trial

_LEAST_SAVING = 0.2  # of the multiplications


@dataclass(frozen=True)
class FirstPart:
    """A frozen first part, and the traits of the model's rest."""

    split: Split
    traits: Traits


def find_first_part(trial: Trial, whole: Traits, config: Config) -> FirstPart | str | None:
    """The part, or why its outputs cannot be stored. None where `finetune` freezes no such part."""
    if not freezes_first_part(config.finetune):
        return None
    if config.in_memory is False:
        return "in_memory is false"
    if config.augment:
        return "augment changes the samples in each step"
    model = copy_module(trial.model, {id(tensor): tensor for tensor in tensors_of(trial.model).values()})
    try:
        split = find_split(model, trial.x[:TRACED_SAMPLES], whole.own_buffers)
    except Unknown as reason:
        return str(reason)
    rest = traits_of_rest(whole, split.graphs)
    if rest.multiplications > (1 - _LEAST_SAVING) * whole.multiplications:
        return "it does little of the model's work"
    if whole.ignores_padding and len(split.shape) > 1 and split.graphs[0].draws_random:
        return "the rest would draw other random numbers, for the padding"
    return FirstPart(split, rest)
