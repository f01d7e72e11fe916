"""Gossip over ranks: X <- W_Q ... W_1 X in place, a chunk of columns at a time."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial, reduce
from itertools import chain, islice, pairwise

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from dfl_dist.comm.linear import LinearMap
from dfl_dist.comm.placement import Placement
from dfl_dist.comm.plans import CrossingEdges, Plan, sharded_rows, subgroup_rows
from dfl_dist.comm.world import Transfer, World

# Mixing one chunk: arithmetic, broken by transfers that it yields unstarted and finds complete on resuming.
Task = Iterator[Callable[[], Transfer]]
CHUNK_BYTES = {"cpu": 2**22, "cuda": 2**27}  # enough to repay a transfer's latency
MIN_CHUNK_COLUMNS = 256
_TALL_CHUNK_BYTES = 2**24  # very many clients get fewer columns than that, since each thread holds a chunk
ROUTES_KEPT = 3  # a fixed graph may be used plain, accelerated and column-stochastic
# This covers any graph's cycle, but not Chebyshev's Q factors: each takes clients × ranks bytes.
_CROSSINGS_KEPT = 20


class Mixer:
    """Applies a round's mixing matrices to the clients' rows, by the route that sends the least."""

    def __init__(
        self,
        world: World,
        placement: Placement,
        transport: str = "auto",
        mgs: str = "auto",
        in_parallel: Callable | None = None,
    ) -> None:
        """`in_parallel(function, pieces)` spreads work over a CPU's threads."""
        self.for_each: Callable = in_parallel if in_parallel and world.device.type == "cpu" else _in_turn
        self.world, self.placement, self.transport, self.mgs = world, placement, transport, mgs
        self._routes: deque[tuple[Sequence[csr_array], Route]] = deque(maxlen=ROUTES_KEPT)

    def mix(
        self, tensors: Sequence[Tensor], matrices: Sequence[csr_array], arrived: Tensor | None = None
    ) -> None:
        """Apply the matrices, first to last, to tensors that hold one row for each of this rank's clients.

        `arrived` is what `Stepwise.sending_ahead` has brought for a single tensor.
        """
        with self.world.communicating():
            route = self.route(matrices)
            if arrived is not None:
                assert isinstance(route, Stepwise)
                return self._interleave(
                    map(route.mix, *(self._chunks(rows, route) for rows in (*tensors, arrived)))
                )
            for_tensors = [map(route.mix, self._chunks(tensor, route)) for tensor in tensors]
            if self.world.size > 1 or self.for_each is _in_turn:
                return self._interleave(chain(*for_tensors))
            for tasks in for_tensors:  # one tensor at a time, since two may share memory
                self.for_each(lambda task: self._interleave([task]), tasks)

    def route(self, matrices: Sequence[csr_array]) -> "Route":
        """The way these matrices are applied. Every rank must ask, since it may form groups."""
        for known, route in self._routes:
            if list(map(id, known)) == list(map(id, matrices)):
                return route
        route = self._choose(matrices)
        self._routes.append((list(matrices), route))
        return route

    def _choose(self, matrices: Sequence[csr_array]) -> "Route":
        mgs = "fused" if self.mgs == "fused" else "stepwise"
        if mgs == "fused":
            product = reduce(lambda so_far, matrix: matrix @ so_far, matrices)
            matrices = [product.sorted_indices()]
        if self.world.size == 1 or self.mgs == "sharded":
            return Sharded(self.world, self.placement, matrices, mgs if self.mgs != "sharded" else "sharded")
        crossings = _Crossings(matrices, self.placement)
        p2p, cliques = zip(*crossings.map(lambda c: (int(c.p2p_rows.sum()), c.has_cliques)), strict=True)
        costs: dict[str, float] = {}
        if self.transport != "subgroup":
            costs["p2p"] = sum(p2p)
        if self.transport == "subgroup" or (self.transport == "auto" and any(cliques)):
            costs["subgroup"] = sum(
                crossings.map(lambda c: subgroup_rows(c.neighbourhoods(self.world.groups)))
            )
        transport = min(costs, key=costs.__getitem__)
        may_shard = self.mgs == "auto" and self.transport != "subgroup"
        if may_shard and sharded_rows(self.placement) < costs[transport]:
            return Sharded(self.world, self.placement, matrices, "sharded")
        return Stepwise(self.world, crossings, transport, mgs)

    def _chunks(self, tensor: Tensor, route: "Route") -> Sequence[Tensor]:
        rows = tensor.view(len(tensor), tensor.shape[1:].numel())
        columns = chunk_columns(route.rows_held * tensor.element_size(), tensor.device.type, self.world.size)
        return rows.split(columns, dim=1) if rows.shape[1] else ()

    @staticmethod
    def _interleave(tasks: Iterable[Task]) -> None:
        """Run tasks in pairs, so that one computes during the other's transfer. One transfer flies at a time."""
        waiting = iter(tasks)
        running = deque(islice(waiting, 2))
        flying, sender = Transfer(), None
        while running:
            task = running.popleft()
            if task is sender:
                flying.wait()
            start = next(task, None)
            if start is None:
                running.extendleft(islice(waiting, 1))
                continue
            flying.wait()
            flying, sender = start(), task
            running.append(task)


def _in_turn(function: Callable, pieces: Iterable) -> list:
    return list(map(function, pieces))


def chunk_columns(column_bytes: float, device_type: str, ranks: int) -> int:
    """How many columns are mixed together."""
    size = CHUNK_BYTES[device_type]
    if device_type == "cpu" and ranks == 1:
        size //= 8  # nothing is transferred, so a chunk may as well stay in the core's cache
    fewest = min(MIN_CHUNK_COLUMNS, max(int(_TALL_CHUNK_BYTES // column_bytes) // 16 * 16, 16))
    return max(int(size // column_bytes) // 64 * 64, fewest)


class _Crossings:
    """The crossing edges of a round's matrices, of which only a bounded number are held at once."""

    def __init__(self, matrices: Sequence[csr_array], placement: Placement) -> None:
        self.placement, self._keys = placement, list(map(id, matrices))
        distinct = dict(zip(self._keys, matrices, strict=True))
        self._edges = lru_cache(_CROSSINGS_KEPT)(lambda key: CrossingEdges(distinct[key], placement))

    def map(self, function: Callable) -> list:
        """A result for each step, with one call for a matrix that several steps share."""
        results = {key: function(self._edges(key)) for key in dict.fromkeys(self._keys)}
        return [results[key] for key in self._keys]


class Route:
    """One way to apply a round's matrices across the ranks."""

    transport: str
    mgs: str
    rows_held: float  # by the busiest rank, for each column of a chunk; the same number on every rank

    def __init__(self, world: World) -> None:
        self.world = world
        self._maps: dict[tuple[int, torch.dtype], LinearMap] = {}
        self._building = threading.Lock()  # or each thread would build its own copy of a map

    def mix(self, chunk: Tensor) -> Task:
        raise NotImplementedError

    def _apply(self, matrix: csr_array, rows: Tensor) -> Tensor:
        key = id(matrix), rows.dtype
        if key not in self._maps:
            with self._building:
                if key not in self._maps:
                    self._maps[key] = LinearMap(matrix, rows.dtype, rows.device)
        return self._maps[key](rows)


class Stepwise(Route):
    """The route that makes one exchange between neighbouring ranks for each matrix."""

    def __init__(self, world: World, crossings: _Crossings, transport: str, mgs: str) -> None:
        super().__init__(world)
        self.transport, self.mgs = transport, mgs
        steps = crossings.map(lambda edges: (self._plan(edges), edges.p2p_rows.sum(0), edges.p2p_rows.sum(1)))
        self._plans, received, sent = zip(*steps, strict=True)
        hosted = np.diff(crossings.placement.bounds)
        self.rows_held = hosted.max() + np.max(received)
        # Rows that travel ahead do so whole, and not in chunks, so they must be few on every rank.
        self.may_send_ahead = transport == "p2p" and bool((2 * (received[0] + sent[0]) <= hosted).all())

    def rows_needed_first(self) -> np.ndarray:
        """This rank's rows that the first step sends, or adds up and sends."""
        return np.unique(self._plans[0].pack.indices)

    @contextmanager
    def sending_ahead(self, rows: Tensor) -> Iterator[Tensor]:
        """Makes the first step's transfer while the body changes the other rows. Yields the tensor that it fills."""
        plan = self._plans[0]
        inbox = rows.new_empty(plan.combine.shape[1] - len(rows), rows.shape[1])
        with self.world.exchanging(*_by_peer(plan, self._apply(plan.pack, rows), inbox)):
            yield inbox

    def _plan(self, edges: CrossingEdges) -> Plan:
        if self.transport == "p2p":
            return edges.p2p_plan(self.world.rank)
        neighbourhoods = edges.neighbourhoods(self.world.groups)
        self.world.form_groups(neighbourhoods)
        return edges.subgroup_plan(self.world.rank, neighbourhoods)

    def mix(self, chunk: Tensor, arrived: Tensor | None = None) -> Task:
        rows = chunk
        for step, plan in enumerate(self._plans):
            stacked = rows.new_empty(plan.combine.shape[1], rows.shape[1])
            local, inbox = stacked[: len(rows)].copy_(rows), stacked[len(rows) :]
            if step == 0 and arrived is not None:
                inbox.copy_(arrived)
            elif self.transport == "subgroup":
                inbox.copy_(self._apply(plan.pack, local))
                yield partial(
                    self.world.reduce, {group: inbox[span] for group, span in plan.reductions.items()}
                )
            else:
                yield partial(self.world.exchange, *_by_peer(plan, self._apply(plan.pack, local), inbox))
            rows = self._apply(plan.combine, stacked)
        chunk.copy_(rows)


def _by_peer(plan: Plan, outbox: Tensor, inbox: Tensor) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
    sends = {peer: outbox[span] for peer, span in plan.sends.items()}
    return sends, {peer: inbox[span] for peer, span in plan.receives.items()}


class Sharded(Route):
    """The route on which each rank gets a slice of all clients' columns, mixes it, and sends it back."""

    transport = "p2p"

    def __init__(self, world: World, placement: Placement, matrices: Sequence[csr_array], mgs: str) -> None:
        super().__init__(world)
        self.mgs, self.rows_held = mgs, placement.clients / placement.ranks
        self._placement, self._matrices = placement, matrices

    def mix(self, chunk: Tensor) -> Task:
        rank, ranks = self.world.rank, self.world.size
        edges = [chunk.shape[1] * r // ranks for r in range(ranks + 1)]
        slices = [chunk[:, a:b] for a, b in pairwise(edges)]
        peers = [peer for peer in range(ranks) if peer != rank]
        away = {peer: slices[peer].contiguous() for peer in peers}
        slab = chunk.new_empty(self._placement.clients, slices[rank].shape[1])
        slab[self._placement.block(rank)] = slices[rank]
        yield partial(self.world.exchange, away, {peer: slab[self._placement.block(peer)] for peer in peers})
        for matrix in self._matrices if slab.numel() else ():
            slab = self._apply(matrix, slab)
        yield partial(self.world.exchange, {peer: slab[self._placement.block(peer)] for peer in peers}, away)
        for peer, columns in enumerate(slices):
            columns.copy_(slab[self._placement.block(rank)] if peer == rank else away[peer])
