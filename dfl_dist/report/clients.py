"""Compares, client by client, training alone with training together and with all data in one place."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dfl_dist.errors import some
from dfl_dist.report.columns import ABSENT, metric_column
from dfl_dist.report.groups import DATA_KEYS, Group
from dfl_dist.report.measures import Spread
from dfl_dist.report.metrics import MEASURES, Metric
from dfl_dist.report.panels import split_by
from dfl_dist.report.picks import Pick
from dfl_dist.report.sections import ALONE, POOLED, Section
from dfl_dist.report.tables import Table

MOST_CLIENTS = 30  # in a table or a figure
_ROLES = ("Alone", "Together", "Pooled")
_VERDICTS = {
    "better": "Better by joining",
    "worse": "Worse by joining",
    "mixed": "The seeds disagree",
    "same": "The same",
    ABSENT: "Not defined",
}


@dataclass(frozen=True)
class Method:
    """One method at its best setting, with what each client's own model scores on that client's test samples."""

    role: str
    label: str
    group: Group
    values: dict[str, dict[int, float]]  # by client, and then by seed

    def spread(self, client: str) -> Spread | None:
        return Spread.of(list(self.values.get(client, {}).values()), len(self.group.counted))


@dataclass(frozen=True)
class Comparison:
    """The methods that trained the same clients: alone, together (the best on validation first), and pooled."""

    title: str
    metric: Metric
    methods: list[Method]
    samples: dict[str, Spread | None]  # each client's test samples

    def method(self, role: str) -> Method | None:
        return next((method for method in self.methods if method.role == role), None)

    @cached_property
    def changes(self) -> dict[str, list[float]]:
        """For each client, together minus alone on each seed that both have. It is empty without either."""
        alone, together = self.method("Alone"), self.method("Together")
        if not (alone and together):
            return {}
        pairs = {c: (alone.values.get(c, {}), together.values.get(c, {})) for c in self.samples}
        return {client: [new[s] - old[s] for s in old if s in new] for client, (old, new) in pairs.items()}

    def change(self, client: str) -> Spread | None:
        return Spread.of(self.changes.get(client, []))

    def show_change(self, change: Spread) -> str:
        """With its sign, and to as many places as the first of the values that it is the difference of."""
        first = next(spread for client in self.samples if (spread := self.methods[0].spread(client)))
        text = metric_column(self.metric).show(first).partition(" ")[0]
        spec = ".1e" if "e" in text else f",.{len(text.partition('.')[2])}f"
        return ("+" if change.mean > 0 else "") + change.format(spec, self.metric.scale)

    def verdict(self, client: str) -> str:
        gains = [self.metric.sign * change for change in self.changes[client]]
        signs = {0 if math.isclose(gain, 0, abs_tol=1e-12) else math.copysign(1, gain) for gain in gains}
        return (
            "mixed"
            if len(signs) > 1
            else {1: "better", -1: "worse", 0: "same"}[int(*signs)]
            if signs
            else ABSENT
        )

    @cached_property
    def shown(self) -> list[str]:
        """All clients, or of very many those that gain the most and the least."""
        clients = list(self.samples)
        if len(clients) <= MOST_CLIENTS:
            return clients
        gains = {c: self.metric.sign * change.mean for c in clients if (change := self.change(c))}
        ranked = sorted(gains, key=lambda client: -gains[client]) or clients[:MOST_CLIENTS]
        return list(dict.fromkeys(ranked[: MOST_CLIENTS // 2] + ranked[-MOST_CLIENTS // 2 :]))

    def answer(self) -> tuple[str, list[str]]:
        """Whether each client does better by joining, in one sentence, and then by name."""
        if not (self.changes and (together := self.method("Together"))):
            lacking = "an algorithm that communicates" if self.method("Alone") else f"algorithm={ALONE}"
            return f"To see whether each client does better by joining, add finished runs of {lacking}.", []
        if not any(self.changes.values()):
            return f"No client has its {self.metric.words} both alone and together on the same seed.", []
        named = defaultdict(list)
        for client in self.samples:
            named[self.verdict(client)].append(client)
        counts = {verdict: len(named[verdict]) for verdict in _VERDICTS}
        others = {"worse": "worse", "mixed": "mixed over seeds", "same": "the same", ABSENT: "not defined"}
        rest = ", ".join(f"{counts[verdict]} {words}" for verdict, words in others.items() if counts[verdict])
        rest = (f" ({rest})" if rest else "") + (
            ", on one seed" if max(map(len, self.changes.values())) == 1 else ""
        )
        sentence = (
            f"{counts['better']} of {len(self.samples)} clients {'does' if counts['better'] == 1 else 'do'} better "
            f"with {together.label} than alone, by {self.metric.words}{rest}."
        )
        return sentence, [f"{words}: {some(named[v])}." for v, words in _VERDICTS.items() if named[v]]


def compare_clients(section: Section, picks: Sequence[Pick]) -> list[Comparison]:
    """One comparison for each set of clients that trained alone, or that the data name."""
    study, measure = section.study, section.measure
    scores = {pick.group: pick.score for pick in picks if pick.group}
    groups = [group for group in study.groups if group in scores]
    alone = [group for group in groups if group.keys["algorithm"] == ALONE]
    keys = [key for key in (*DATA_KEYS, "clients") if key in study.varying]
    # Where clients trained alone in several ways, as with two models, each way is a baseline of its own.
    fixed = {key for pick in picks if pick.group in alone for key in pick.keys}
    keys += [k for k in study.varying if k in fixed - set(keys) and len({g.keys.get(k) for g in alone}) > 1]
    metric = Metric(f"personal_{measure}", MEASURES[measure], study.terms.metric(f"personal_{measure}").sign)
    comparisons = []
    for values, members in split_by(groups, keys):
        if not any(group in alone or group.keys.get("partition") == "natural" for group in members):
            continue
        members.sort(key=lambda g: (_ROLES.index(_role(g)), scores[g] is None, -(scores[g] or 0)))
        methods = [Method(_role(g), study.label(g, keys), g, _cells(g, f"own_{measure}")) for g in members]
        if methods := [method for method in methods if method.values]:
            counts = _cells(methods[0].group, "test_samples")
            samples = {client: Spread.of(list(by_seed.values())) for client, by_seed in counts.items()}
            comparisons.append(Comparison(study.describe(values), metric, methods, samples))
    return comparisons


def _role(group: Group) -> str:
    return {ALONE: "Alone", POOLED: "Pooled"}.get(group.keys["algorithm"], "Together")


def _cells(group: Group, column: str) -> dict[str, dict[int, float]]:
    cells: dict[str, dict[int, float]] = {}
    for run in group.counted:
        for client, row in run.clients.items():
            cells.setdefault(client, {}).update({run.keys["seed"]: row[column]} if column in row else {})
    return cells


def client_table(comparison: Comparison) -> Table:
    metric, methods, judges = comparison.metric, comparison.methods, bool(comparison.changes)
    caption = f"Each client's {metric.title}, with its own model on its own test samples"
    header = [
        "Client",
        *(["By joining"] if judges else []),
        "Test samples",
        *(["Together minus alone"] if judges else []),
    ]
    header += [f"{method.role}: {method.label}" for method in methods]
    table = Table(
        caption + (f", for {comparison.title}" if comparison.title else "") + ".", header, [], 1 + judges
    )
    column = metric_column(metric)
    for client in comparison.shown:
        samples, change = comparison.samples[client], comparison.change(client)
        row = [client, *([comparison.verdict(client)] if judges else [])]
        row.append(f"{samples.mean:,.0f}" if samples else ABSENT)
        if judges:
            row.append(comparison.show_change(change) if change else ABSENT)
        spreads = [method.spread(client) for method in methods]
        row += [
            column.text(m.group, {metric.name: s} if s else {}) for m, s in zip(methods, spreads, strict=True)
        ]
        table.rows.append(row)
    table.notes = list(_notes(comparison))
    return table


def _notes(comparison: Comparison) -> Iterator[str]:
    runs = [run for method in comparison.methods for run in method.group.counted]
    better = "more" if comparison.metric.sign > 0 else "less"
    yield f"Mean ± sample standard deviation over seeds; {better} is better."
    if not all(method.spread(client) for method in comparison.methods for client in comparison.shown):
        yield f"{ABSENT} marks a client with no test samples, or with too few for the metric, such as one class only."
    if comparison.changes and (together := comparison.method("Together")):
        yield (
            f"Together minus alone compares {together.label} seed by seed, and better or worse means on every "
            "seed. Seeds do not show the error of a small test set, so read a client with few samples with care."
        )
    if any(run.best_round for run in runs):
        yield "These are the clients' models after each run's last round, and not after its best."
    if runs[0].keys.get("partition") != "natural":
        yield "The samples are dealt anew for each seed, so a client's number means other samples in each."
    if len(comparison.shown) < len(comparison.samples):
        which = "that gain the most and the least" if any(comparison.changes.values()) else "that come first"
        yield f"Only the {len(comparison.shown)} clients {which} are shown. by_client.csv has all."


def client_rows(comparisons: Sequence[Comparison]) -> list[dict[str, Any]]:
    """The rows of by_client.csv: one for each client and method."""
    return [
        {"data": comparison.title, "client": client, "role": method.role.lower(), "method": method.label}
        | {"metric": comparison.metric.measure, "test_samples": samples and samples.mean}
        | {name: getattr(method.spread(client), name, None) for name in ("mean", "deviation", "seeds")}
        for comparison in comparisons
        for client, samples in comparison.samples.items()
        for method in comparison.methods
    ]
