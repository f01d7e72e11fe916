"""The test and validation samples, and the outcomes that a model gets on them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dfl_dist.data.inputs import Inputs, Source, ahead, concatenate, samples_in, subset
from dfl_dist.data.padding import has_positions, mask_of, trimmed
from dfl_dist.federation.rank_state import RankState
from dfl_dist.randomness import generator, seed_all
from dfl_dist.tasks.base import Task
from dfl_dist.training.problem import Problem

_READ_AT_ONCE = 1 << 25  # bytes


@dataclass(frozen=True)
class HeldOut:
    """Samples that no client trains on. Every rank has them all."""

    x: Inputs
    y: Tensor
    own: list[np.ndarray]  # for each client, the places of those that are its own


def held_out(problem: Problem, device: torch.device) -> dict[str, HeldOut]:
    """The sets by the prefix of their metrics: "test", and "val" if there is one."""
    data, split, clients = problem.dataset, problem.split, problem.config.clients
    x, y = (subset(values, np.concatenate(split.val)) for values in (data.train.x, data.train.y))
    owners = np.repeat(range(clients), list(map(len, split.val)))
    if data.val is not None:
        x, y = concatenate([x, data.val.x]), torch.cat([y, data.val.y])
        owners = np.concatenate([owners, split.owners["val"]])
    sets = {"test": (data.test.x, data.test.y, split.owners["test"]), "val": (x, y, owners)}
    return {
        name: HeldOut(x.to(device), y.to(device), _by_owner(owners, clients))
        for name, (x, y, owners) in sets.items()
        if len(y)
    }


def _by_owner(owners: np.ndarray, clients: int) -> list[np.ndarray]:
    order = np.argsort(owners, kind="stable")
    return np.split(order, np.searchsorted(owners[order], np.arange(clients)))[1:]


class Marker:
    """Outcomes samples by the model that the rank's module holds, a chunk at a time."""

    def __init__(self, rank: RankState, task: Task) -> None:
        self._rank, self._task = rank, task

    def outcomes(self, model: Tensor, x: Inputs, y: Tensor) -> np.ndarray:
        """All samples' outcomes, on this rank alone."""
        parts = [self._mark(scores, targets) for _, scores, targets in self._scored(model, x, y)]
        return torch.cat(parts).cpu().numpy()

    def shared_outcomes(
        self, model: Tensor, samples: HeldOut, kept: list[Tensor] | None = None
    ) -> np.ndarray:
        """The same outcomes on every rank, each of which makes a share. `kept` is given all samples' scores."""
        outcomes, scores = [], []
        for span, part, targets in self._scored(model, samples.x, samples.y, True, joined=kept is not None):
            outcomes.append((span, self._mark(part, targets)))
            scores += [] if kept is None else [(span, part)]
        if kept is not None:
            kept.append(self._joined(scores, len(samples.y), self._rank.network.dtype))
        return self._joined(outcomes, len(samples.y), torch.float64).cpu().numpy()

    def scores(self, model: Tensor, x: Inputs, y: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Each chunk's scores, which can be joined."""
        return ((span, scores) for span, scores, _ in self._scored(model, x, y, joined=True))

    def _scored(
        self, model: Tensor, x: Inputs, y: Tensor, shared: bool = False, joined: bool = False
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each chunk's scores and targets. Scores for positions keep their padding if they are to be `joined`."""
        rank, world, traits = self._rank, self._rank.world, self._rank.network.traits
        # Where outputs may depend on the batch, the samples are cut alike on any number of ranks.
        chunks = self._chunks(x, multiple_of=world.size if shared and not traits.unbatchable else 1)
        chunks = chunks[world.rank :: world.size] if shared else chunks
        for span, chunk in zip(chunks, ahead(x, chunks), strict=True):
            if traits.draws_random:  # perhaps in eval mode too
                seed_all(int(generator(rank.config.seed, "evaluation", span.start).integers(2**32)), y.device)
            targets = y[span]
            mask = mask_of(chunk) if traits.ignores_padding else None
            if mask is not None and not (joined and has_positions(y, mask.shape[1])):
                chunk, targets = trimmed(chunk, targets)
            scores = rank.engines.engine.scores(model, chunk)
            yield span, scores.reshape(len(targets), -1) if scores.dim() < 2 else scores, targets

    def _mark(self, scores: Tensor, y: Tensor) -> Tensor:
        network = self._rank.network
        scores = scores.to(network.dtype)
        return self._task.outcomes(scores, y, network.loss(scores.clone(), y))

    def _chunks(self, x: Inputs, multiple_of: int) -> list[slice]:
        """Even chunks, since a last one of a single sample would trip a model that calls squeeze()."""
        samples, size = len(x), self._rank.engines.engine.scored_together
        if isinstance(x, Source) and not self._rank.network.traits.unbatchable:
            size = min(size, max(samples_in(_READ_AT_ONCE, x), 3))
        count = min(-(-samples // (size * multiple_of)) * multiple_of, -(-samples // 3))
        return [slice(samples * k // count, samples * (k + 1) // count) for k in range(count)]

    def _joined(self, parts: list[tuple[slice, Tensor]], samples: int, dtype: torch.dtype) -> Tensor:
        world = self._rank.world
        shape = world.gather(parts and parts[0][1].shape[1:])[0]  # rank 0 always has a chunk
        whole = torch.zeros(samples, *shape, dtype=dtype, device=world.device)
        for span, part in parts:
            whole[span] = part
        return world.sum_tensor(whole)
