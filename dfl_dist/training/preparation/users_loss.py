"""Finds out how a user's loss reads its outputs and its labels, by calling it."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from dfl_dist.errors import InputError
from dfl_dist.local.traits import try_loss
from dfl_dist.models.tracing import ModelWatcher, name_of
from dfl_dist.tasks.losses import Loss


def refuse_broadcast(loss: Loss, scores: Tensor, y: Tensor) -> None:
    """N against N×1 makes N×N, so the loss would train each output towards the labels of all samples."""
    if y.numel() == len(y):
        with _LabelWatcher(y):
            try_loss(loss, scores, y)


class _LabelWatcher(ModelWatcher):
    """Follows the tensors that are made of the labels. Those that need a gradient are made of the outputs."""

    def __init__(self, y: Tensor) -> None:
        super().__init__()
        self._of_labels, self._samples = [y], len(y)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, samples = function(*args, **kwargs or {}), self._samples
        operands, made = _tensors((args, kwargs)), _tensors(result)
        if labels := [tensor for tensor in operands if any(tensor is known for known in self._of_labels)]:
            self._of_labels += [tensor for tensor in made if not tensor.requires_grad]
        # torch's own losses reduce the square before they return it.
        if name_of(function).endswith("_loss") or any(tensor.numel() == samples**2 for tensor in made):
            axes = [
                {tensor.dim() for tensor in side if tensor.numel() == samples == len(tensor)}
                for side in (labels, [tensor for tensor in operands if tensor.requires_grad])
            ]
            if all(axes) and axes[0] != axes[1]:
                of_labels, of_outputs = ("N" + "×1" * (max(counts) - 1) for counts in axes)
                raise InputError(
                    f"loss: it combines outputs of shape {of_outputs} with labels of shape {of_labels}, which pairs "
                    "each output with every sample's label. Give both one shape in the loss, as by "
                    "labels.view_as(outputs). If you mean all pairs, give one of them the shape 1×N."
                )
        return result


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def wants_probabilities(loss: Loss, scores: Tensor, y: Tensor) -> bool:
    """Whether a loss of outputs that each answer yes or no draws them to 1 and 0, as the squared error does.

    A loss of logits has a value for negative outputs, and rewards them where the label is 0.
    """

    def at(for_no: float, for_yes: float) -> float:
        return _value_at(loss, scores, y, for_no, for_yes)

    if not at(0.25, 0.75) < at(0.25, 0.25):
        return False
    return not (math.isfinite(at(-0.25, -0.25)) and at(-0.25, 0.5) < at(0, 0.5))


def refuse_signs(loss: Loss, scores: Tensor, y: Tensor) -> None:
    """A loss that was written for the labels -1 and 1, such as a hinge, learns nothing right from a label of 0."""
    lower, higher = (_value_at(loss, scores, y, for_no, 0.5) for for_no in (0.25, 0.75))
    if lower == higher or (lower > higher and scores[0].numel() == 1):  # of two, it may read either
        raise InputError(
            "loss: it gets the labels -1 and 1 as 0 and 1, and does not lower the output for a "
            "label of 0. If it was written for -1 and 1, use 2 * labels - 1 in it."
        )


def _value_at(loss: Loss, scores: Tensor, y: Tensor, for_no: float, for_yes: float) -> float:
    """The loss of a batch whose labels are 0 and 1 in turn. It is NaN where the loss refuses such outputs."""
    labels, outputs = torch.zeros_like(y), torch.full_like(scores, for_no)
    labels[::2], outputs[::2] = 1, for_yes
    if y.dim() == 1 and scores[0].numel() == 2:  # an output for each of the two classes
        outputs[:, 0] = 1 - outputs[:, 0]
    return _value(loss, outputs, labels)


def value_on_fixed_outputs(loss: Loss, scores: Tensor, y: Tensor) -> float:
    """A number that tells one loss from another. The outputs lie between 0 and 1, which suits most losses."""
    outputs = 0.5 + 0.4 * torch.arange(scores.numel(), dtype=torch.float64).sin()
    return _value(loss, outputs.view(scores.shape).to(scores), y.clone())


def _value(loss: Loss, outputs: Tensor, labels: Tensor) -> float:
    try:
        return try_loss(loss, outputs.requires_grad_(), labels).mean().item()
    except InputError:
        return math.nan
