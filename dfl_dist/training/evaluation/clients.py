"""Evaluates each client's own model: on the whole test set, and on the samples that are its own."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dfl_dist.data.inputs import subset
from dfl_dist.federation.rank_state import RankState
from dfl_dist.randomness import generator
from dfl_dist.tasks import is_lower_better
from dfl_dist.tasks.base import SOUND
from dfl_dist.tasks.classes import Classification, defined_mean
from dfl_dist.training.evaluation.evaluator import HeldOut, Marker
from dfl_dist.training.problem import Problem

Row = dict[str, Any]  # of clients.csv
Outcomes = Mapping[str, np.ndarray]  # by held-out set

# Unless eval_clients says otherwise, the whole test set may take this share of the run's multiplications,
_CLIENT_SHARE = 0.1
_ALWAYS_AFFORDABLE = 1e11  # or this many, a few seconds of one core,
_FEWEST_CLIENTS = 5  # and is given to at least so many clients.
_PREFIXES = {"test": "", "val": "val_"}


class ClientEvaluator:
    """Measures the clients' own models. Each rank takes its own clients."""

    def __init__(
        self,
        problem: Problem,
        rank: RankState,
        sets: Mapping[str, HeldOut],
        marker: Marker,
        scalars: Callable[[Tensor], dict[str, float]] | None,
    ) -> None:
        """`scalars` gives the user's scalars from a model's scores, where the clients' models are to have them."""
        config, self._task, data = rank.config, problem.task, problem.dataset
        self._rank, self._sets, self._marker, self._scalars = rank, sets, marker, scalars
        self._alone = not problem.algorithm.has_mean_model
        algorithm = problem.algorithm
        self._serves_mean = algorithm.has_mean_model and algorithm.mean_model in (
            None,
            algorithm.client_model,
        )
        order = generator(config.seed, "judged").permutation(config.clients)
        self._chosen = set(
            order[rank.honest[order]][: self._affordable(problem)].tolist()
        )  # these get the whole test set
        # Version 0.1.0 measured the chosen clients alone, and its runs keep their metrics.
        self._by_chosen = config.eval_clients is not None or data.is_of_first_release
        names = data.client_names if config.partition == "natural" else None
        self._names = [names[client] if names else client for client in rank.clients]
        self._trained = [data.train.y[part] for part in problem.split.train[rank.block]]

    def _affordable(self, problem: Problem) -> int:
        config = self._rank.config
        if config.eval_clients is not None:
            return config.eval_clients
        every = config.eval_every if self._alone else config.client_eval_every
        times = -(-config.rounds // (every or config.rounds))
        budget = max(_CLIENT_SHARE * problem.length.multiplications, _ALWAYS_AFFORDABLE) / times
        # A tiny model costs less than reading its sample and ranking its score.
        least = 0 if problem.dataset.is_of_first_release and not self._alone else 10_000
        cost = len(self._sets["test"].y) * max(problem.traits.multiplications, least)
        return max(int(budget / cost), _FEWEST_CLIENTS)

    @torch.no_grad()
    def evaluate(
        self, models: Tensor, of_mean: Outcomes
    ) -> tuple[dict[str, float], dict[str, float], list[Row], bool]:
        """The metrics, the user's scalars, a row for each client, and whether all outputs were finite."""
        task, gathered = self._task, self._rank.world.gather(list(self._measure(models, of_mean)))
        found = [client for of_rank in gathered for client in of_rank]
        whole = [client["whole"] for client in found if client["whole"]]
        headlines = np.array([metrics[f"test_{task.headline}"] for metrics in whole])
        metrics = {
            f"client_{task.headline}_mean": float(headlines.mean()),
            f"client_{task.headline}_worst": float(
                headlines.max() if is_lower_better(task.headline) else headlines.min()
            ),
            f"client_{task.headline}_std": float(headlines.std()),
        }
        rows = [client["row"] for client in found if client["whole"] or not self._by_chosen]
        owned = [kind for kind, samples in self._sets.items() if any(map(len, samples.own))]
        for name in (
            task.headline,
            *(f"{_PREFIXES[kind]}{metric}" for kind in owned for metric in task.metrics),
        ):
            metrics[f"personal_{name}"] = defined_mean([row[f"own_{name}"] for row in rows])
        metrics["clients_evaluated"] = len(whole)
        if self._alone:
            metrics |= _means(whole)
        scalars = _means([client["scalars"] for client in found if client["scalars"]])
        return metrics, scalars, [client["row"] for client in found], all(client["sound"] for client in found)

    def _measure(self, models: Tensor, of_mean: Outcomes) -> Iterator[dict[str, Any]]:
        rank = self._rank
        keeps_buffers = rank.network.traits.changes_buffers and not rank.shares_buffers
        # A server's model is every client's, and has been marked as the mean model.
        served = (
            self._judged(of_mean, {})
            if models.dim() == 1 and not keeps_buffers and self._serves_mean
            else None
        )
        for row, client in enumerate(rank.clients):
            if not rank.honest[client]:
                continue
            whole, own, found = served or self._of_own_model(
                models if models.dim() == 1 else models[row], row
            )
            cells = {"client": self._names[row], "train_samples": len(self._trained[row])}
            cells |= {f"{kind}_samples": len(samples.own[client]) for kind, samples in self._sets.items()}
            yield found | {
                "row": cells | self._cells("own", row, whole, own) | self._cells("mean", row, of_mean, {})
            }

    def _of_own_model(self, model: Tensor, row: int) -> tuple[Outcomes, Outcomes, dict[str, Any]]:
        rank, client, sets = self._rank, self._rank.clients[row], self._sets
        chosen = client in self._chosen
        if not chosen and rank.config.eval_clients is not None:
            return self._judged({}, {})
        with rank.network.evaluating(model, {kind: rows[row] for kind, rows in rank.buffers.items()}):
            kinds = [kind for kind in sets if chosen and (kind == "test" or self._alone)]
            whole = {kind: self._marker.outcomes(model, sets[kind].x, sets[kind].y) for kind in kinds}
            own = {kind: self._own_outcomes(model, kind, client) for kind in sets if kind not in whole}
            scores = (part for _, part in self._marker.scores(model, sets["test"].x, sets["test"].y))
            scalars = self._scalars(torch.cat(list(scores))) if chosen and self._scalars else {}
        return self._judged(whole, own, scalars)

    def _judged(
        self, whole: Outcomes, own: Outcomes, scalars: Any = None
    ) -> tuple[Outcomes, Outcomes, dict[str, Any]]:
        """A model's outcomes on whole sets and on its client's own samples, with what the ranks gather of them."""
        metrics = self._task.metrics if self._alone else [self._task.headline]
        measured = {
            f"{kind}_{name}": self._task.measure(name, whole[kind]) for kind in whole for name in metrics
        }
        is_sound = all(outcomes[:, SOUND].all() for outcomes in {**whole, **own}.values() if len(outcomes))
        return whole, own, {"whole": measured, "scalars": scalars, "sound": is_sound}

    def _own_outcomes(self, model: Tensor, kind: str, client: int) -> np.ndarray:
        samples, places = self._sets[kind], self._sets[kind].own[client]
        if not len(places):
            return np.empty(0)
        # A model that calls squeeze() may trip on a single sample.
        rows = np.resize(places, max(len(places), 2))
        return self._marker.outcomes(model, subset(samples.x, rows), subset(samples.y, rows))[: len(places)]

    def _cells(self, whose: str, row: int, whole: Outcomes, own: Outcomes) -> dict[str, float]:
        """Each metric of one model on a client's own samples, from its outcomes on a whole set or on those alone."""
        task, client = self._task, self._rank.clients[row]
        cells: dict[str, float] = {}
        for kind, samples in self._sets.items():
            outcomes = whole[kind][samples.own[client]] if kind in whole else own.get(kind, np.empty(0))
            cells |= {
                f"{whose}_{_PREFIXES[kind]}{metric}": task.measure(metric, outcomes)
                for metric in task.metrics
            }
        if isinstance(task, Classification) and "test" in whole and not len(self._sets["test"].own[client]):
            # With no test sample of its own, the test set stands in, weighted by the client's classes.
            recalls = task.recalls(whole["test"])
            shares = np.bincount(task.ranks(self._trained[row]).numpy(), minlength=len(recalls)) * ~np.isnan(
                recalls
            )
            cells[f"{whose}_accuracy"] = (
                float(shares @ np.nan_to_num(recalls) / shares.sum()) if shares.any() else np.nan
            )
        return cells


def _means(rows: list[dict[str, float]]) -> dict[str, float]:
    return {name: float(np.mean([row[name] for row in rows])) for name in (rows[0] if rows else ())}
