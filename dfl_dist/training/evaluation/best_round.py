"""The best round by a validation metric, and the patience after which a run finishes."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from dfl_dist.errors import InputError, did_you_mean
from dfl_dist.federation.rank_state import RankState
from dfl_dist.store import folder
from dfl_dist.store.weights import save_model
from dfl_dist.tasks import is_lower_better
from dfl_dist.training.evaluation.mean_model import built_in_metrics
from dfl_dist.training.preparation.plan import Plan
from dfl_dist.training.saving.checkpoints import Part

log = logging.getLogger(__name__)


def best_metric(plan: Plan) -> str | None:
    """The metric that picks the best round. `patience` alone goes by the headline, on the validation samples.

    Where one of two classes is rare it goes by AUROC, since accuracy then hardly moves.
    """
    config, metrics = plan.config, built_in_metrics(plan)
    if not (config.best_metric or config.patience):
        return None
    prefix = "val" if plan.algorithm.has_mean_model else "personal_val"
    metric = config.best_metric or f"{prefix}_{'auroc' if plan.has_rare_class else plan.model.task.headline}"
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

    def __init__(self, plan: Plan, rank: RankState, out: Path) -> None:
        self.metric, self._patience = best_metric(plan), plan.config.patience
        self._file, self._about, self._network = out / folder.BEST, plan.model.about, rank.network
        self._keeps_weights = rank.world.site.is_first and plan.algorithm.has_mean_model
        self._has_warned = False
        # `stale` counts the evaluations since the best, and `seen` is the last round that was compared.
        self.part = Part(values={"round": None, "value": None, "stale": 0, "seen": 0})

    @property
    def round(self) -> int | None:
        return self.part.values["round"]

    @property
    def is_exhausted(self) -> bool:
        return self._patience is not None and self.part.values["stale"] >= self._patience

    def compare(self, line: Mapping[str, Any], weights: Callable[[], dict[str, Tensor]]) -> None:
        """Take note of an evaluated round. Every rank calls it, and `weights` too where the round is the best."""
        if self.metric is None or self.metric not in line or line["round"] <= self.part.values["seen"]:
            return
        value, best, sign = (
            line[self.metric],
            self.part.values["value"],
            -1 if is_lower_better(self.metric) else 1,
        )
        self.part.values["seen"] = line["round"]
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
            self.part.values["stale"] += 1
            return
        self.part.values |= {"round": line["round"], "value": value, "stale": 0}
        entries, constants = weights(), self._network.constants()
        if self._keeps_weights:
            names = self._network.canonical_names()
            self.part.shared = {key: tensor for key, tensor in entries.items() if names[key] not in constants}
            save_model(self._file, entries, self._about | {"round": self.round})

    def write_again(self) -> None:
        """After resuming, since the file may hold the best of a later round, which was not saved."""
        if not self._keeps_weights:
            self.part.shared.clear()
        elif self.part.shared:
            entries = self._network.state_dict(self._network.initial, self._network.initial_buffers)
            save_model(self._file, entries | self.part.shared, self._about | {"round": self.round})
        elif self.metric:
            with folder.writing(self._file):
                self._file.unlink(missing_ok=True)
