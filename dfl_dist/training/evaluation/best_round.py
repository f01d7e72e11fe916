"""The best round by a validation metric, and the patience after which a run finishes."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from dfl_dist.errors import InputError, did_you_mean
from dfl_dist.local.network import stored_entries
from dfl_dist.store import folder
from dfl_dist.store.checkpoint import SHARED, Checkpoint
from dfl_dist.store.weights import save_model
from dfl_dist.tasks import is_lower_better
from dfl_dist.training.evaluation.mean_model import built_in_metrics
from dfl_dist.training.problem import Problem
from dfl_dist.training.saving.checkpoints import BEST

log = logging.getLogger(__name__)


def best_metric(problem: Problem) -> str | None:
    """The metric that picks the best round. `patience` alone goes by the headline, on the validation samples.

    Where one of two classes is rare it goes by AUROC, since accuracy then hardly moves.
    """
    config, metrics = problem.config, built_in_metrics(problem)
    if not (config.best_metric or config.patience):
        return None
    prefix = "val" if problem.algorithm.has_mean_model else "personal_val"
    metric = config.best_metric or f"{prefix}_{'auroc' if problem.has_rare_class else problem.task.headline}"
    choices = sorted(name for name in metrics if name.startswith(("val_", "personal_val_")))
    if not choices:
        raise InputError("best_metric and patience need validation samples. Set val_fraction above 0.")
    if metric not in choices:
        raise InputError(
            f"best_metric must be a validation metric of this task ({', '.join(choices)}), but is {metric}."
            + did_you_mean(metric, choices)
        )
    if not config.eval_every:
        raise InputError("best_metric and patience compare evaluations, so eval_every must be at least 1.")
    return metric


class Best:
    """The best evaluation so far. Checkpoints hold it with its weights, so a resumed run finds the same one."""

    def __init__(self, problem: Problem, out: Path, writes: bool) -> None:
        self.metric, self._patience = best_metric(problem), problem.config.patience
        self._out, self._about, self._module = out, problem.describe_model(), problem.model
        self._keeps_weights = writes and problem.algorithm.has_mean_model
        self._weights: dict[str, Tensor] = {}
        self._has_warned = False
        # `stale` counts the evaluations since the best, and `seen` is the last round that was compared.
        self.facts: dict[str, Any] = {"round": None, "value": None, "stale": 0, "seen": 0}

    @property
    def is_exhausted(self) -> bool:
        return self._patience is not None and self.facts["stale"] >= self._patience

    def compare(self, line: Mapping[str, Any], weights: Callable[[], dict[str, Tensor]]) -> None:
        """Take note of an evaluated round. Every rank calls it, and `weights` too where the round is the best."""
        if self.metric is None or self.metric not in line or line["round"] <= self.facts["seen"]:
            return
        value, best, sign = line[self.metric], self.facts["value"], -1 if is_lower_better(self.metric) else 1
        self.facts["seen"] = line["round"]
        if value is None and best is None:
            if not self._has_warned:
                log.warning(
                    "%s is undefined, as when the validation samples have one class, so no round is the best and "
                    "patience does not count. Give more validation samples, or another best_metric",
                    self.metric,
                )
            self._has_warned = True
            return
        if value is None or (best is not None and sign * value <= sign * best):
            self.facts["stale"] += 1
            return
        self.facts |= {"round": line["round"], "value": value, "stale": 0}
        self._keep(weights())

    def tensors(self) -> dict[str, Tensor]:
        """What a checkpoint holds besides `facts`."""
        return {BEST + name: tensor for name, tensor in self._weights.items()}

    def restore(self, round: int) -> None:
        """Go back to a checkpoint's best. The file may hold that of a later round, which was not saved."""
        if self.metric is None:
            return
        stored: dict[str, Tensor] = {}
        if round:
            checkpoint = Checkpoint(self._out, round)
            self.facts = checkpoint.manifest["best"]
            stored = checkpoint.read(SHARED) if self._keeps_weights else {}
        weights = {name.removeprefix(BEST): t for name, t in stored.items() if name.startswith(BEST)}
        for name, tensor in stored_entries(self._module).items() if weights else ():
            if name not in weights:  # a checkpoint leaves large constants out
                weights[name] = tensor.detach().to("cpu", copy=True).contiguous()
        self._keep(weights)

    def _keep(self, weights: dict[str, Tensor]) -> None:
        if self._keeps_weights and weights:
            self._weights = weights
            save_model(self._out / folder.BEST, weights, self._about | {"round": self.facts["round"]})
        elif self._keeps_weights:
            with folder.writing(self._out / folder.BEST):
                (self._out / folder.BEST).unlink(missing_ok=True)
