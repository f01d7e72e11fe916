"""The stage that combines by a robust rule, and how many attackers each can bear."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from dfl_dist.comm.edges import column_chunks, most_messages
from dfl_dist.local.arithmetic import empty_rows
from dfl_dist.messages.outbox import Outbox, rows_of
from dfl_dist.messages.reading import Reading
from dfl_dist.topology.weights import ROUNDING, assemble, links

TILE_VALUES = {"cpu": 2**15, "cuda": 2**22}  # from each sender at once. On a CPU they stay in the cache
_LARGEST_NETWORK = 128


def trim_each(
    outbox: Outbox, reading: Reading, results: Tensor, trim: int | None, for_each: Callable
) -> None:
    """Each reader's trimmed mean or median, over a chunk of columns at a time."""
    x, own, places = outbox.true, reading.own_rows(outbox), reading.places.copy()
    places[reading.starts[own]] = len(reading.plan.senders) + np.arange(len(own))  # true rows come last
    chunks = column_chunks(x, most_messages(reading.pattern, outbox.placement))
    height = max(TILE_VALUES[x.device.type] // x[:, chunks[0]].shape[1], 1)
    tiles = [
        [torch.as_tensor(part, dtype=torch.int64, device=x.device) for part in tile]
        for tile in _tiles(reading.starts, places, height)
    ]

    def fill(chunk: Tensor, rows: Tensor, tile: list[Tensor]) -> None:
        groups, readers, which = tile
        chunk.index_copy_(0, readers, trimmed_mean(rows, groups, trim).index_select(0, which))

    with outbox.world.communicating():
        for columns, rows in zip(chunks, outbox.send_by_columns(reading.plan, chunks), strict=True):
            rows = torch.cat([rows, rows_of(x[:, columns], own)]) if len(own) else rows
            for_each(partial(fill, results[:, columns], rows), tiles)


def cut_of(count: int, trim: int | None) -> int:
    """How many of `count` values go at each end. The median, for which `trim` is None, leaves one or two."""
    return (count - 1) // 2 if trim is None else min(trim, (count - 1) // 2)


def trimmed_mean(rows: Tensor, groups: Tensor, trim: int | None) -> Tensor:
    """For each column of `groups`, the trimmed mean of each coordinate over the rows that it names."""
    count = len(groups)
    cut, values = cut_of(count, trim), rows.index_select(0, groups.flatten()).view(*groups.shape, -1)
    if not cut or count > _LARGEST_NETWORK:
        kept = values.sort(dim=0).values[cut : count - cut] if cut else values
        return kept.div_(len(kept)).sum(dim=0)
    # torch's sort is many times slower along a short axis than these passes over whole rows.
    wires, spare = list(values.unbind()), torch.empty_like(values[0])
    for low, high in _sorting_network(count):
        torch.minimum(wires[low], wires[high], out=spare)
        torch.maximum(wires[low], wires[high], out=wires[high])
        wires[low], spare = spare, wires[low]
    spare.zero_()
    for wire in wires[cut : count - cut]:
        spare.add_(wire, alpha=1 / (count - 2 * cut))
    return spare


@cache
def _sorting_network(count: int) -> list[tuple[int, int]]:
    """The pairs that Batcher's odd-even merge sort compares."""
    sizes = [2**power for power in range((count - 1).bit_length())]
    return [
        (low, low + gap)
        for size in sizes
        for gap in sizes[::-1]
        if gap <= size
        for start in range(gap % size, count - gap, 2 * gap)
        for low in range(start, min(start + gap, count - gap))
        if low // (2 * size) == (low + gap) // (2 * size)
    ]


def _tiles(starts: np.ndarray, places: np.ndarray, height: int) -> Iterator[tuple[np.ndarray, ...]]:
    """Sorts readers by how many rows they read, which are places[starts[i] : starts[i + 1]] for reader i.

    Each tile has at most `height` groups of rows as its columns, their readers, and each reader's group.
    Readers of the same rows, as in a clique, share a group.
    """
    counts = np.diff(starts)
    for count in np.unique(counts):
        readers = np.flatnonzero(counts == count)
        read = np.sort(places[starts[readers, None] + np.arange(count)], axis=1)
        groups, which = np.unique(read, axis=0, return_inverse=True)
        order = np.argsort(which := which.ravel(), kind="stable")
        firsts = range(0, len(groups), height)
        for first, own in zip(
            firsts, np.split(order, np.searchsorted(which[order], firsts[1:])), strict=True
        ):
            yield groups[first : first + height].T.copy(), readers[own], which[own] - first


def clip_each(outbox: Outbox, matrix: csr_array, radius: float) -> None:
    """x_i += Σ w_ij (x_j - x_i) in place, with each difference cut to the radius."""
    x, others = outbox.true, assemble(*links(matrix), np.zeros(matrix.shape[0]))
    total, at_once = empty_rows(x[0], len(x)).zero_(), max(8 * TILE_VALUES[x.device.type] // x.shape[1], 1)
    for reads, messages in outbox.send_by_senders(others):
        edges = reads.tocoo()
        arrays = edges.row.astype(np.int64), edges.col.astype(np.int64), edges.data
        batches = (torch.as_tensor(array, device=x.device).split(at_once) for array in arrays)
        for readers, senders, weights in zip(*batches, strict=True):
            differences = messages.index_select(0, senders).sub_(x.index_select(0, readers))
            norms = torch.linalg.vector_norm(differences, dim=1, dtype=torch.float64)
            factors = weights * (radius / norms).clamp_(max=1)
            total.index_add_(0, readers, differences.mul_(factors.to(x.dtype)[:, None]))
        del messages  # before the next ones arrive
    x += total


def outnumbers(attackers: int, count: int, trim: int | None) -> bool:
    """Whether a false value can be left among `count` after trimming."""
    return attackers > cut_of(count, trim)


def is_overwhelmed(matrix: csr_array, honest: np.ndarray, trim: int | None, clips: bool) -> bool:
    """Whether attackers can move some honest client as far as they like."""
    readers, senders, weights = links(matrix)
    sizes = weights if clips else None
    lying, others = (
        np.bincount(readers[kind], None if sizes is None else sizes[kind], len(honest))[honest]
        for kind in (~honest[senders], honest[senders])
    )
    if clips:  # every neighbour pulls with at most its weight times the radius
        return bool(((lying > 0) & (lying > others - ROUNDING)).any())
    return any(
        outnumbers(a, a + h + 1, trim) for a, h in set(zip(lying.tolist(), others.tolist(), strict=True))
    )
