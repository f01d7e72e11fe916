"""Tasks with classes: one for each sample, or any number of labels for each."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dfl_dist.errors import InputError
from dfl_dist.tasks.base import OWN, Task
from dfl_dist.tasks.losses import binary_cross_entropy, cross_entropy

TRUTH, ANSWER, _SCORE = OWN, OWN + 1, OWN + 2


@dataclass(frozen=True)
class Classification(Task):
    """One class for each sample. Of two classes, the second is the positive one."""

    name, headline, loss = "classification", "accuracy", staticmethod(cross_entropy)

    @property
    def metrics(self) -> tuple[str, ...]:
        return ("accuracy", "loss", "f1", *("auroc", "auprc") * (len(self.classes) == 2))

    @property
    def numbers(self) -> Tensor:
        """The number that the model and the loss have for each class."""
        return torch.tensor(self.labels or range(len(self.classes)))

    def encode(self, y: Tensor, dtype: torch.dtype) -> Tensor:
        return self.numbers[y] if self.labels else y

    def strata(self, y: Tensor) -> np.ndarray:
        return y.numpy()

    def check(self, scores: Tensor, y: Tensor, own_loss: bool) -> None:
        if scores.dim() != 2:
            raise InputError(
                f"model must return a tensor of shape ({len(y)}, {len(self.classes)}) here, with a score for "
                f"each class, but gave {tuple(scores.shape)}."
            )

    def ranks(self, numbers: Tensor) -> Tensor:
        """The class of each label's number, or -1 for a number that no class has."""
        if not self.labels:
            return torch.where(numbers < len(self.classes), numbers, -1)
        known = self.numbers.to(numbers.device)
        places = torch.searchsorted(known, numbers.contiguous()).clamp_(max=len(known) - 1)
        return torch.where(known[places] == numbers, places, -1)

    @staticmethod
    def probabilities(scores: Tensor) -> Tensor:
        """A column for each output, in float64. A single output is read as the logit of class 1."""
        scores = scores.double()
        return (scores if scores.shape[1] > 1 else torch.cat([torch.zeros_like(scores), scores], 1)).softmax(
            1
        )

    @staticmethod
    def answers(scores: Tensor) -> Tensor:
        """The number of the output that wins."""
        return scores.argmax(dim=1) if scores.shape[1] > 1 else (scores[:, 0] > 0).long()

    def _outcomes(self, scores: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        sound = scores.amax(dim=1).isfinite()  # minus infinity may rule some classes out
        outcomes = sound, self.ranks(y), torch.where(sound, self.ranks(self.answers(scores)), -1)
        if len(self.classes) != 2:
            return outcomes
        shares = self.probabilities(scores)
        return *outcomes, shares[:, int(self.numbers[1].clamp(0, shares.shape[1] - 1))]

    def recalls(self, outcomes: np.ndarray) -> np.ndarray:
        """The accuracy on each class's samples, or NaN for a class that has none."""
        right, true, _ = self._counts(outcomes)
        with np.errstate(invalid="ignore"):
            return right / true

    def _counts(self, outcomes: np.ndarray) -> list[np.ndarray]:
        """For each class: its right answers, its samples, and how often it is the answer."""
        truth, answer = outcomes[:, [TRUTH, ANSWER]].T.astype(np.int64)
        parts = truth[truth == answer], truth, answer[answer >= 0]
        return [np.bincount(part, minlength=len(self.classes)) for part in parts]

    def _accuracy(self, outcomes: np.ndarray) -> float:
        return (outcomes[:, TRUTH] == outcomes[:, ANSWER]).mean()

    def _f1(self, outcomes: np.ndarray) -> float:
        """The positive class's, or else the mean over the classes that are true or answered."""
        right, true, answered = self._counts(outcomes)
        scores = 2 * right / (true + answered)
        return scores[1] if len(scores) == 2 else defined_mean(scores)

    def _auroc(self, outcomes: np.ndarray) -> float:
        return _ranking("roc_auc_score")(outcomes[:, TRUTH], outcomes[:, _SCORE])

    def _auprc(self, outcomes: np.ndarray) -> float:
        return _ranking("average_precision_score")(outcomes[:, TRUTH], outcomes[:, _SCORE])


@dataclass(frozen=True)
class Multilabel(Task):
    """Any number of labels for each sample, with one logit for each label. Metrics are means over the labels."""

    name, headline, loss = "multilabel", "auroc", staticmethod(binary_cross_entropy)

    @property
    def metrics(self) -> tuple[str, ...]:
        return "auroc", "loss", "f1", "auprc"

    def encode(self, y: Tensor, dtype: torch.dtype) -> Tensor:
        return y.to(dtype)

    def strata(self, y: Tensor) -> np.ndarray:
        """Each sample's rarest label, with one more class for the samples that have none."""
        has = y.numpy() > 0
        return np.where(has.any(1), np.where(has, has.sum(0), len(has) + 1).argmin(1), has.shape[1])

    def probabilities(self, scores: Tensor) -> Tensor:
        return scores.reshape(len(scores), -1)[:, : len(self.classes)].double().sigmoid()

    def _outcomes(self, scores: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        shares = self.probabilities(scores)
        return ~shares.isnan().any(dim=1), y, shares

    def _over_labels(self, measure: Callable[[np.ndarray, np.ndarray], float], outcomes: np.ndarray) -> float:
        truths, shares = np.split(outcomes[:, OWN:].T, 2)
        return np.nan if np.isnan(shares).any() else defined_mean(list(map(measure, truths, shares)))

    def _f1(self, outcomes: np.ndarray) -> float:
        return self._over_labels(lambda y, p: 2 * y[p > 0.5].sum() / (y.sum() + (p > 0.5).sum()), outcomes)

    def _auroc(self, outcomes: np.ndarray) -> float:
        return self._over_labels(_ranking("roc_auc_score"), outcomes)

    def _auprc(self, outcomes: np.ndarray) -> float:
        return self._over_labels(_ranking("average_precision_score"), outcomes)


def defined_mean(values: np.ndarray | list[float]) -> float:
    """The mean of the values that are not NaN."""
    defined = np.asarray(values, dtype=float)[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else np.nan


def _ranking(name: str) -> Callable[[np.ndarray, np.ndarray], float]:
    """One of scikit-learn's measures of a ranking. It is undefined unless both classes have samples."""
    from sklearn import metrics

    def measure(truth: np.ndarray, scores: np.ndarray) -> float:
        is_defined = truth.min() < truth.max() and not np.isnan(scores).any()
        return getattr(metrics, name)(truth, scores) if is_defined else np.nan

    return measure
