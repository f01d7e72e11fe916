"""Checks every point of a sweep before any starts, and estimates what each costs."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING

from dfl_dist import console
from dfl_dist.cluster.memory_check import require_memory_for
from dfl_dist.cluster.profile import Profile
from dfl_dist.cluster.status import Status
from dfl_dist.cluster.sweep_file import blaming
from dfl_dist.config import Config, plugins
from dfl_dist.config.settings import select
from dfl_dist.errors import InputError, did_you_mean
from dfl_dist.store.finding import recorded_identity

if TYPE_CHECKING:
    from dfl_dist.data.dataset import Dataset
    from dfl_dist.training.preparation.plan import Plan

log = logging.getLogger(__name__)

# The shape of a sample, the training samples and the classes of the data sets that are downloaded.
_PUBLISHED = {
    "mnist": ((1, 28, 28), 60_000, 10),
    "fashion-mnist": ((1, 28, 28), 60_000, 10),
    "cifar10": ((3, 32, 32), 50_000, 10),
    "cifar100": ((3, 32, 32), 50_000, 100),
}
_TEST_SAMPLES = 10_000


@dataclass(frozen=True)
class Cost:
    """An estimate of the work, disk and memory that one point needs."""

    gradient_evaluations: int
    disk_bytes: int
    memory_bytes: int  # of its hosts, for all its ranks together; 0 if it is not going to run


def check_points(
    statuses: Sequence[Status],
    ranks: int,
    download: bool = True,
    profile: Profile | None = None,
    metric: str | None = None,
) -> list[Cost]:
    """Raise the InputError that any point would meet. It needs neither a GPU nor the run's memory.

    A point that is still to run must fit in the memory that `profile` asks for, or without one on this machine.
    Some point must be able to give the sweep's `metric`.
    """
    from dfl_dist.training.evaluation.best_round import best_metric
    from dfl_dist.training.evaluation.mean_model import built_in_metrics, has_own_scalars
    from dfl_dist.training.preparation.plan import plan_run
    from dfl_dist.training.saving.resume import check_earlier_run

    costs, metrics, own_scalars = {}, set(), False
    loaded, dataset = None, None
    # Points are sorted by their data, so that each data set is loaded once and only one is held.
    for status in sorted(statuses, key=lambda status: _data_keys(status.point.config)):
        config, out = status.point.config, status.point.out
        with blaming(out.name):
            if loaded != _data_keys(config):
                loaded, dataset = _data_keys(config), _load(config, download)
            # A run that has begun reads its data by what it has stored.
            plan = plan_run(config, dataset=None if status.round and _is_split_otherwise(out) else dataset)
            best_metric(plan)
            if ranks > plan.config.clients:
                raise InputError(f"{ranks} ranks are more than its {plan.config.clients} clients. Use fewer.")
        metrics |= built_in_metrics(plan)
        own_scalars |= has_own_scalars(plan)
        if not (config.overwrite or status.busy):
            check_earlier_run(out, plan.identity, plan.algorithm.fixed_rounds)
        with blaming(out.name):
            costs[out] = _cost(plan, require_memory_for(plan, ranks, profile) if status.due else 0)
    if metric and metric not in metrics:
        _object_to_metric(metric, metrics, own_scalars)
    return [costs[status.point.out] for status in statuses]


def _is_split_otherwise(out: Path) -> bool:
    from dfl_dist.training.preparation.plan import SPLIT_BY

    return (recorded_identity(out) or {}).get("split_by") != SPLIT_BY


def _object_to_metric(metric: str, metrics: set[str], own_scalars: bool) -> None:
    needs_validation = metric.replace("personal_val_", "personal_").replace("val_", "test_") in metrics
    if own_scalars and not needs_validation:
        log.warning(
            "the metric %s is not built in, so your own code must log it.%s",
            metric,
            did_you_mean(metric, metrics),
        )
        return
    cure = " Set val_fraction above 0." if needs_validation else did_you_mean(metric, metrics)
    raise InputError(
        f"metric: no point of this sweep gives {metric}.{cure or ' docs/tasks.md lists the metrics.'}"
    )


def _cost(plan: Plan, memory_bytes: int) -> Cost:
    from dfl_dist.local.network import stored_entries
    from dfl_dist.training.preparation.memory import kept_optimizer_bytes

    config, algorithm = plan.config, plan.algorithm
    kept = algorithm.models_kept + plan.messages.models_kept
    whole_model = sum(entry.nbytes for entry in stored_entries(plan.model.module).values())
    models = max(kept * config.clients * plan.model.trainable_bytes, whole_model)
    optimizers = kept_optimizer_bytes(plan, slice(0, config.clients))
    checkpoint = models + optimizers if config.keep == "checkpoint" else 0
    return Cost(plan.length.gradient_evaluations, round(whole_model + checkpoint), memory_bytes)


def _data_keys(config: Config) -> str:
    """The keys that the loaded data depend on."""
    from dfl_dist.data.settings import DataSettings

    names = {field.name for field in fields(DataSettings)} - {"seed", "model"}
    names |= {"model"} if plugins.is_pretrained(config.model) else set()
    names |= {"seed"} if plugins.is_reference(config.dataset) else set()
    return repr([[value for name, value in vars(config).items() if name in names], config.keys_of("dataset")])


def _load(config: Config, download: bool) -> Dataset | None:
    import torch

    from dfl_dist.data.dataset import Dataset, Samples
    from dfl_dist.data.sources.built_in import is_on_disk
    from dfl_dist.data.sources.loading import DataSettings, load_dataset

    name = config.dataset
    if plugins.is_pretrained(config.model):
        return None  # its samples depend on the model, so the plan loads them
    if download or name not in _PUBLISHED or is_on_disk(name, Path(config.data_dir).expanduser()):
        return load_dataset(select(config, DataSettings))
    log.warning("%s is not in %s yet, so its published size stands in for it", name, config.data_dir)
    shape, size, classes = _PUBLISHED[name]
    blank = torch.zeros(shape, dtype=torch.uint8)
    train, test = (Samples(blank.expand(n, *shape), torch.arange(n) % classes) for n in (size, _TEST_SAMPLES))
    return Dataset(train, test, [str(label) for label in range(classes)], (0.0,), (1.0,), fingerprint="")


@contextmanager
def warning_once() -> Iterator[None]:
    """Shows each warning only once, however many points give it."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        repeated = record.levelno >= logging.WARNING and record.getMessage() in said
        said.add(record.getMessage())
        return not repeated

    handlers = list(console.log.handlers)
    for handler in handlers:
        handler.addFilter(is_new)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_new)
