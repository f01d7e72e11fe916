"""What a task is: how targets are encoded, each sample's loss, the metrics, and what to partition by."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from dfl_dist.errors import InputError

# The columns that every task's outcomes begin with. A task's own follow.
LOSS, SOUND, OWN = 0, 1, 2


@dataclass(frozen=True)
class Task:
    """What a model is trained for. Its fields are plain data, and are stored with the model.

    Evaluation reduces each sample to its outcomes, which are a few numbers, and computes every metric from them.
    So a metric is exact over all ranks and for any subset of the samples, and no scores are kept.
    """

    classes: list[str]  # the names of the classes, labels, targets or tokens
    labels: list[int] | None = None  # the number that the model has for each class, if not its rank
    scale: list[list[float]] | None = None  # the mean and the deviation that standardise each target

    name: ClassVar[str]
    headline: ClassVar[str]  # the metric that a run is judged by
    loss: ClassVar["staticmethod[[Tensor, Tensor], Tensor]"]  # of each sample

    @property
    def metrics(self) -> tuple[str, ...]:
        """The names that `measure` takes."""
        raise NotImplementedError

    def encode(self, y: Tensor, dtype: torch.dtype) -> Tensor:
        """A data set's targets as the loss sees them."""
        return y

    def strata(self, y: Tensor) -> np.ndarray:
        """A class for each of a data set's samples, by which a partition makes clients differ."""
        raise NotImplementedError

    def check(self, scores: Tensor, y: Tensor, own_loss: bool) -> None:
        """Refuse a model whose scores for a batch do not fit its targets. A user's loss may read further ones."""
        width, wanted = scores[0].numel(), len(self.classes)
        if scores.dim() > 2 or width < wanted or (width > wanted and not own_loss):
            raise InputError(
                f"model must return a tensor of shape ({len(y)}, {wanted}) here, with an output for each of "
                f"the data's targets, but gave {tuple(scores.shape)}."
            )

    def outcomes(self, scores: Tensor, y: Tensor, losses: Tensor) -> Tensor:
        """A row of float64 for each sample: its loss, whether its scores are finite, and the task's own columns."""
        return torch.column_stack([part.double() for part in (losses, *self._outcomes(scores, y))])

    def measure(self, metric: str, outcomes: np.ndarray) -> float:
        """A metric over the samples with these outcomes. It is NaN where it is undefined."""
        if not len(outcomes):
            return np.nan
        with np.errstate(all="ignore"):
            return float(getattr(self, f"_{metric}")(outcomes))

    def _outcomes(self, scores: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def _loss(self, outcomes: np.ndarray) -> float:
        return outcomes[:, LOSS].mean()
