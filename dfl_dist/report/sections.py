"""Divides a report into sections whose runs share a task and a metric, and says what each is judged by."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from dfl_dist.report.groups import Group, Study
from dfl_dist.report.measures import Budget
from dfl_dist.report.metrics import MEASURES, Metric
from dfl_dist.report.runs import Run

ALONE, POOLED = "local", "pooled"
# With classes of one size, accuracy equals balanced accuracy. This far above it, it rests on the large classes.
_FLATTERY = 0.05


@dataclass(frozen=True)
class Section:
    """The runs that can be compared by one metric."""

    study: Study
    task: str
    title: str
    prefix: str  # of its files' names
    lead: Metric  # the first result that it shows
    measure: str  # what settings are picked and clients are compared by, such as `auroc`
    budget: Budget  # its metric is that of the curves

    @property
    def caution(self) -> str:
        """Why these runs' accuracy says less than it seems to, if it does."""
        run = max(self.study.counted, key=_flattery, default=None)
        if run is None or _flattery(run) < _FLATTERY:
            return ""
        return (
            "The classes differ in size, so accuracy may be little more than the share of the largest: a run "
            f"with a test accuracy of {run.final['test_accuracy']:.1%} has a balanced accuracy of "
            f"{run.final['balanced_accuracy']:.1%}."
        )


def divide(
    study: Study, metric: str | None, target: str | None, limits: Mapping[str, float | None]
) -> list[Section]:
    """`metric` and `target` hold where runs have that metric. A target alone is for the first section."""
    by_data = defaultdict(list)
    for group in study.groups:
        by_data[group.runs[0].task, group.keys.get("dataset"), group.keys.get("target_column")].append(group)
    kinds: dict[tuple[str, str], list[Group]] = defaultdict(list)
    for (task, *_), groups in by_data.items():
        kinds[task, _measure([run for group in groups for run in group.runs])] += groups
    first = ("classification", "accuracy")
    sections: list[Section] = []
    for task, measure in sorted(kinds, key=lambda kind: (kind != first, kind)) or [first]:
        part = study.part(kinds[task, measure], with_damaged=not sections)
        title = f"{task.capitalize()}, by {MEASURES[measure]}" if len(kinds) > 1 else ""
        prefix = f"{task}-{measure}_" if sections else ""
        is_alone = {group.keys["algorithm"] for group in part.groups} == {ALONE}
        has_metric = metric is not None and (part.has(metric) or not study.counted)
        shown = part.terms.metric(
            metric if metric and has_metric else f"{'personal' if is_alone else 'test'}_{measure}"
        )
        lead = shown
        if not has_metric and measure == "accuracy" and _is_flattered(part.counted):
            lead = part.terms.metric(_sterner(part.counted) or "balanced_accuracy")
        if lead.measure and part.has(f"test_{lead.measure}"):
            measure = lead.measure
        is_aimed = has_metric if metric else not sections
        budget = Budget.fit(part.groups, shown, target if is_aimed else None, limits)
        sections.append(Section(part, task, title, prefix, lead, measure, budget))
    return sections


def _measure(runs: list[Run]) -> str:
    """The task's headline. A study of a table, or with a baseline, goes by a sterner measure than accuracy."""
    if runs[0].task == "classification" and any(_is_study(run) for run in runs):
        finished = [run for run in runs if run.counted] or runs
        sterner = _sterner(finished)
        # The clients' own models have no balanced accuracy that could show the classes to be of one size.
        is_unknown = not any("balanced_accuracy" in run.final for run in finished)
        if sterner == "test_auroc" or (sterner and (is_unknown or _is_flattered(finished))):
            return sterner.removeprefix("test_")
    return runs[0].measure


def _is_study(run: Run) -> bool:
    has_target = run.keys.get("target_column") is not None
    return has_target or run.keys["algorithm"] in (ALONE, POOLED)


def _sterner(runs: list[Run]) -> str | None:
    """A metric of all these runs that answering with the largest class does not satisfy."""
    return next((name for name in ("test_auroc", "test_f1") if all(name in run.final for run in runs)), None)


def _is_flattered(runs: list[Run]) -> bool:
    return any(_flattery(run) >= _FLATTERY for run in runs)


def _flattery(run: Run) -> float:
    return run.final.get("test_accuracy", 0) - run.final.get("balanced_accuracy", 1)
