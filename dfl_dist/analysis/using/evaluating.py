"""Measures a stored model as its run did, on the run's own data or on new data."""

import logging
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dfl_dist.analysis.stored_run import stored_problem
from dfl_dist.analysis.using.loading import SavedRun
from dfl_dist.analysis.using.new_data import read_sets, sets_of
from dfl_dist.analysis.using.trained_model import TrainedModel
from dfl_dist.config import Config, plugins
from dfl_dist.config.keys import BUILT_IN, FROM_PYTHON
from dfl_dist.config.resolved import select
from dfl_dist.data.inputs import Inputs, Source
from dfl_dist.data.sources.loading import DataSettings, load_dataset
from dfl_dist.errors import InputError
from dfl_dist.federation.scalars import users_scalar
from dfl_dist.tasks.base import SOUND
from dfl_dist.tasks.classes import Classification, defined_mean
from dfl_dist.tasks.losses import Balanced, Loss, users_loss
from dfl_dist.training.evaluation.evaluator import held_out
from dfl_dist.training.evaluation.monitor import storable

log = logging.getLogger(__name__)


def evaluate(run: SavedRun, model: TrainedModel, options: Namespace) -> dict[str, Any]:
    """The metrics by the names of metrics.jsonl. One that is undefined is None."""
    measurer = _Measurer(run, model, options.loss)
    if options.dataset is None:
        _on_own_data(measurer, run, options)
    else:
        for name, (x, y) in _new_sets(run, model, options).items():
            measurer.add_set(name, x, model.task.encode(y, run.dtype))
    return storable({"round": run.about["round"]} | measurer.metrics | measurer.scalars)


def unknown_loss(outputs: Tensor, labels: Tensor) -> Tensor:
    """Stands in for a loss that cannot be loaded. Its values are never shown."""
    return outputs.reshape(len(labels), -1).sum(1)


class _Measurer:
    """Collects one model's metrics, and the scalars of the user's parts."""

    def __init__(self, run: SavedRun, model: TrainedModel, loss: str | None) -> None:
        self.model, self._task, self._seed = model, model.task, run.keys["seed"]
        self.metrics: dict[str, float] = {}
        self.scalars: dict[str, float] = {}
        self.loss_name: str = loss or run.keys["loss"]
        self.loss = self._load_loss(run, is_given=loss is not None)
        parts = [model.module]
        for part, name in (("dataset", run.keys["dataset"]), ("loss", self.loss_name)):
            with suppress(InputError):
                parts += [plugins.load(part, name)] if plugins.is_reference(name) else []
        self._functions = [f for part in parts if callable(f := getattr(part, "scalars", None))]

    def _load_loss(self, run: SavedRun, is_given: bool) -> Loss:
        name = self.loss_name
        try:
            if name == "cross-entropy":
                return self._task.loss
            if name != "balanced":
                return users_loss(name, run.part_keys("loss", name))
            if "class_counts" not in run.about:
                raise InputError("the run has not stored the classes' weights")
            return Balanced(torch.tensor(run.about["class_counts"], device=self.model.device))
        except InputError:
            if is_given:
                raise
        self.loss_name = f"{__name__}:{unknown_loss.__name__}"
        return unknown_loss

    def add_set(self, name: str, x: Any, y: Tensor) -> np.ndarray:
        """Returns the samples' outcomes."""
        outcomes, kept, y = [], [], y.to(self.model.device)
        has_positions, keeps = y.dim() > 1 and not y.is_floating_point(), name == "test" and self._functions
        for _, scores, targets in self.model.scores_in_chunks(
            x, self._seed, y, not (keeps and has_positions)
        ):
            if has_positions:
                self._task.check(scores, targets, own_loss=True)
            outcomes.append(self._task.outcomes(scores, targets, self._losses(scores, targets)).cpu())
            kept += [scores] if keeps else []
        whole = torch.cat(outcomes).numpy()
        if unsound := int((whole[:, SOUND] == 0).sum()):
            log.warning(
                "the model's outputs are not finite for %d %s samples, which count as wrong", unsound, name
            )
        self.add(name, whole)
        if name == "test" and isinstance(self._task, Classification):
            self.metrics["balanced_accuracy"] = defined_mean(self._task.recalls(whole))
        if name == "test" and self.loss is unknown_loss:
            log.warning("the loss is left out, as it cannot be loaded. Give it as --loss=module:function")
        for function in self._functions if kept else ():
            with torch.no_grad():
                values: Mapping[str, Any] = function(torch.cat(kept), y.clone())
            self.scalars |= {key: float(users_scalar(key, value).mean()) for key, value in values.items()}
        return whole

    def add(self, prefix: str, outcomes: np.ndarray) -> None:
        names = [name for name in self._task.metrics if name != "loss" or self.loss is not unknown_loss]
        self.metrics |= {f"{prefix}_{name}": self._task.measure(name, outcomes) for name in names}

    def add_training_accuracy(self, x: Inputs, y: Tensor, index: np.ndarray) -> None:
        right = 0
        chosen = Source(lambda rows: x[index[rows]], len(index))  # without a copy of them all
        for _, scores, targets in self.model.scores_in_chunks(chosen, self._seed, y[index]):
            is_right = Classification.answers(scores).cpu() == targets
            right += int((is_right & scores.amax(1).isfinite().cpu()).sum())
        self.metrics["train_accuracy"] = right / len(index)
        self.metrics["generalization_error"] = right / len(index) - self.metrics["test_accuracy"]

    def _losses(self, scores: Tensor, y: Tensor) -> Tensor:
        with torch.no_grad():
            return self.loss(scores.clone(), y)


def _on_own_data(measurer: _Measurer, run: SavedRun, options: Namespace) -> None:
    if run.keys["dataset"] == FROM_PYTHON:
        raise InputError("this run's data were given from Python. Give data as --dataset=FILE.npz.")
    moved = {name: value for name in ("model", "data_dir") if (value := getattr(options, name)) is not None}
    is_balanced = (options.loss or run.keys["loss"]) == "balanced"
    problem = stored_problem(
        run.folder,
        run.summary,
        moved | {"loss": "balanced" if is_balanced else measurer.loss_name},
        run.given_keys,
    )
    if is_balanced:
        measurer.loss = problem.loss(measurer.model.device)
    for name, samples in held_out(problem, torch.device("cpu")).items():
        outcomes = measurer.add_set(name, samples.x, samples.y)
        if run.client is not None and len(own := samples.own[run.client]):
            measurer.add("personal" if name == "test" else "personal_val", outcomes[own])
    if isinstance(problem.task, Classification) and run.client is None:
        train, honest = problem.dataset.train, compress(problem.split.train, problem.messages.honest)
        measurer.add_training_accuracy(train.x, train.y, np.concatenate(list(honest)))


def _new_sets(run: SavedRun, model: TrainedModel, options: Namespace) -> dict[str, tuple[Any, Tensor]]:
    name, path = options.dataset, Path(options.dataset).expanduser()
    is_leaf = path.suffix.lower() == ".json" or any(path.glob("test/*.json"))
    if name and not (name in BUILT_IN["dataset"] or plugins.is_reference(name) or is_leaf):
        return read_sets(path, model.form, model.task, run.built_in("split_column"))
    keys = {"dataset": name, "data_dir": options.data_dir or run.keys["data_dir"], "seed": run.keys["seed"]}
    keys |= {"task": model.task.name, "model": FROM_PYTHON} | run.part_keys("dataset", name)
    settings = select(Config(**keys), DataSettings)
    if base := run.base(options.model):
        settings = replace(settings, pad_token=base.data_settings(settings).pad_token)
    return sets_of(load_dataset(settings), model.form, model.task)
