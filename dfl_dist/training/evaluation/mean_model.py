"""Evaluates the mean model and the clients' own models."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dfl_dist.config import plugins
from dfl_dist.data.inputs import subset
from dfl_dist.errors import InputError
from dfl_dist.federation.rank_state import RankState
from dfl_dist.federation.scalars import merge_scalars, users_scalar
from dfl_dist.local.network import Buffers
from dfl_dist.tasks.base import SOUND
from dfl_dist.tasks.classes import ANSWER, TRUTH, Classification, defined_mean
from dfl_dist.training.evaluation.clients import ClientEvaluator, Row
from dfl_dist.training.evaluation.evaluator import Marker, held_out
from dfl_dist.training.problem import Problem

_OF_EVERY_RUN = {"round", "seconds", "lr", "train_loss", "client_bytes", "wire_bytes", "gradient_evaluations"}


def built_in_metrics(problem: Problem) -> set[str]:
    """The names of the built-in metrics that a run of this problem gives."""
    task, validates = problem.task, problem.dataset.val is not None or any(map(len, problem.split.val))
    has_own_tests = bool((problem.split.owners["test"] >= 0).any())
    prefixes = ["test", *["personal"] * has_own_tests, *["val", "personal_val"] * validates]
    names = {f"{prefix}_{metric}" for prefix in prefixes for metric in task.metrics} | {
        f"personal_{task.headline}"
    }
    names |= {f"client_{task.headline}_{summary}" for summary in ("mean", "worst", "std")}
    if isinstance(task, Classification) and problem.algorithm.has_mean_model:
        names |= {"balanced_accuracy", "train_accuracy", "generalization_error"}
    return names | _OF_EVERY_RUN | {"consensus_distance", "clients_evaluated"}


def has_own_scalars(problem: Problem) -> bool:
    return plugins.is_reference(problem.config.algorithm) or bool(_scalar_functions(problem))


def _scalar_functions(problem: Problem) -> list[Callable[[Tensor, Tensor], object]]:
    named = {"dataset": problem.config.dataset, "loss": problem.config.loss}
    parts = [plugins.load(part, named[part]) for part in plugins.users_parts(named)]
    offered = (getattr(part, "scalars", None) for part in (problem.model, *parts))
    return [function for function in offered if callable(function)]


class Evaluator:
    """Measures a run's models. Each rank outcomes a share of the samples, and every rank gets every metric."""

    def __init__(self, problem: Problem, rank: RankState) -> None:
        self._rank, self._world, self._task = rank, rank.world, problem.task
        self._sets, self._marker = held_out(problem, rank.world.device), Marker(rank, problem.task)
        self._sets |= {name: replace(self._sets[name], x=x) for name, x in rank.held_out_inputs.items()}
        self._outputs, self._has_accuracy = (
            problem.outputs,
            problem.outputs > 1 or len(problem.task.classes) < 3,
        )
        self._trained_here = len(rank.work.samples.y)
        if problem.algorithm.pools_samples:
            self._trained_here = int(rank.sample_counts[0]) if rank.world.is_first else 0
        self._outcomes: dict[str, np.ndarray] = {}  # the mean model's, when it was last evaluated
        self._is_unsound = False
        self._scalar_functions = _scalar_functions(problem)
        by_clients = self._scalar_functions and not problem.algorithm.has_mean_model
        self._clients = ClientEvaluator(
            problem, rank, self._sets, self._marker, self._scalars if by_clients else None
        )
        if self._scalar_functions:  # so that a fault in them shows before any training
            self.of_mean(rank.network.initial, rank.network.initial_buffers)
            self._outcomes = {}

    @torch.no_grad()
    def of_mean(self, model: Tensor, buffers: Buffers) -> tuple[dict[str, float], dict[str, float]]:
        """The built-in metrics of the mean model, and the scalars of the user's parts."""
        task = self._task
        scores: list[Tensor] | None = [] if self._scalar_functions else None
        with self._rank.network.evaluating(model, buffers):
            self._outcomes = {
                name: self._marker.shared_outcomes(model, samples, scores if name == "test" else None)
                for name, samples in self._sets.items()
            }
            self._is_unsound = not all(outcomes[:, SOUND].all() for outcomes in self._outcomes.values())
            metrics = {
                f"{name}_{metric}": task.measure(metric, outcomes)
                for name, outcomes in self._outcomes.items()
                for metric in task.metrics
            }
            if isinstance(task, Classification):
                metrics["balanced_accuracy"] = defined_mean(task.recalls(self._outcomes["test"]))
                metrics["train_accuracy"] = self._train_accuracy(model)
                metrics["generalization_error"] = metrics["train_accuracy"] - metrics["test_accuracy"]
            return metrics, self._scalars(scores[0]) if scores else {}

    def of_clients(self, models: Tensor) -> tuple[dict[str, float], dict[str, float], list[Row]]:
        """The metrics of the clients' own models, the user's scalars where no mean model has them, and a row for
        each client."""
        metrics, scalars, rows, is_sound = self._clients.evaluate(models, self._outcomes)
        self._is_unsound = not is_sound or (self._is_unsound and bool(self._outcomes))
        return metrics, scalars, rows

    def doubts(self, final: bool) -> Iterator[str]:
        """Why the last evaluation means less than it seems to."""
        if self._is_unsound:
            yield (
                "some of the model's outputs are not finite in evaluation, and count as wrong answers. "
                "Look for a division by zero or an overflow in eval mode"
            )
        elif final and self._outcomes and "r2" in self._task.metrics:
            if self._task.measure("r2", self._outcomes["test"]) < -1:
                yield "the model predicts far worse than the targets' mean would. Try a lower lr, or set clip_norm"
        elif final and self._outcomes and isinstance(self._task, Classification) and self._has_accuracy:
            truth, answers = (np.unique(self._outcomes["test"][:, column]) for column in (TRUTH, ANSWER))
            if len(answers) == 1 < len(truth):
                answer = self._task.classes[int(answers[0])] if answers[0] >= 0 else "no known class"
                cure = "Try another lr, scaled inputs, or loss=balanced"
                if self._outputs == 1 and answers[0] == 1:
                    cure = (
                        "A single output is read as a logit, so leave out a last sigmoid, or try another lr"
                    )
                yield (
                    f"the model answers {answer} for every test sample, so its accuracy is only "
                    f"that class's share. {cure}"
                )

    def _train_accuracy(self, model: Tensor) -> float:
        samples, count = self._rank.work.samples, self._trained_here
        x = samples.x if count == len(samples.y) else subset(samples.x, np.arange(count))
        honest = samples.y.new_tensor(np.repeat(self._rank.honest[self._rank.block], samples.counts))
        right = torch.zeros((), dtype=torch.int64, device=samples.y.device)
        for span, scores in self._marker.scores(model, x, samples.y):
            is_right = (Classification.answers(scores) == samples.y[span]) & scores.amax(1).isfinite()
            right += (is_right * honest[span]).sum()
        total, counted = self._world.all_reduce_sum([int(right), int(honest[:count].sum())])
        return total / counted

    def _scalars(self, scores: Tensor) -> dict[str, float]:
        """Each function sees the whole test set at once, since an F1 or an AUC is no mean over chunks."""
        found: dict[str, float] = {}
        for function in self._scalar_functions:
            values = function(scores.clone(), self._sets["test"].y.clone())
            if not isinstance(values, Mapping):
                raise InputError(
                    f"scalars(outputs, labels) must return a dict, not a {type(values).__name__}."
                )
            found = merge_scalars(
                found, {name: float(users_scalar(name, v).mean()) for name, v in values.items()}
            )
        return found
