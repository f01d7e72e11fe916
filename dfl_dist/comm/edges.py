"""Carries each client's own message along a graph's edges. A message crosses to a rank once, whoever reads it there."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from dfl_dist.comm.mixer import CHUNK_BYTES, chunk_columns
from dfl_dist.comm.placement import Placement
from dfl_dist.comm.world import World

_WAVE_SHARE = 0.25  # of the messages that a rank's own clients have
_RUN_COLUMNS = 2048  # memory is slow to give shorter pieces of many rows


@dataclass(frozen=True)
class EdgePlan:
    """One rank's part in an exchange. It is its own peer too, for the messages that stay with it."""

    senders: np.ndarray  # the client that each row of the inbox comes from, in rising order
    sends: dict[int, np.ndarray]  # the clients whose messages each peer reads
    receives: dict[int, slice]  # rows of the inbox, by peer


def plan_edges(matrix: csr_array, placement: Placement, rank: int) -> EdgePlan:
    """Client i reads from client j where the matrix has the entry (i, j). A pure function, as all plans are."""
    wanted, block = _wanted(matrix, placement), placement.block(rank)
    sends = (ids[(block.start <= ids) & (ids < block.stop)] for ids in wanted)
    cuts = np.searchsorted(wanted[rank], placement.bounds).tolist()
    return EdgePlan(
        senders=wanted[rank],
        sends={peer: ids for peer, ids in enumerate(sends) if len(ids) or peer == rank},
        receives={peer: slice(a, b) for peer, (a, b) in enumerate(pairwise(cuts)) if a < b or peer == rank},
    )


def deliver(world: World, plan: EdgePlan, take: Callable[[np.ndarray], Tensor]) -> Tensor:
    """The inbox. `take(clients)` gives a new, contiguous tensor with the messages of some of this rank's clients."""
    outboxes = {peer: take(clients) for peer, clients in plan.sends.items()}
    inbox = outboxes.pop(world.rank)
    if len(inbox) < len(plan.senders):
        staying, inbox = inbox, inbox.new_empty(len(plan.senders), *inbox.shape[1:])
        inbox[plan.receives[world.rank]] = staying
    if world.size > 1 and inbox.shape[1:].numel():
        sends = {peer: _as_bytes(rows) for peer, rows in outboxes.items()}
        receives = {
            peer: _as_bytes(inbox[span]) for peer, span in plan.receives.items() if peer != world.rank
        }
        with world.communicating():
            world.exchange(sends, receives).wait()
    return inbox


def most_messages(matrix: csr_array, placement: Placement) -> int:
    """The rows of the largest inbox, and at least 1."""
    return max(1, *map(len, _wanted(matrix, placement)))


def waves(
    matrix: csr_array, placement: Placement, message_bytes: int, device_type: str
) -> Iterator[csr_array]:
    """Parts of a matrix that add up to it, each with some of the senders, so that an inbox stays small."""
    budget = max(_WAVE_SHARE * max(np.diff(placement.bounds)) * message_bytes, CHUNK_BYTES[device_type])
    count = min(math.ceil(most_messages(matrix, placement) * message_bytes / budget), placement.clients)
    for wave in range(count):
        part = matrix.copy()
        part.data[part.indices % count != wave] = 0
        part.eliminate_zeros()
        yield part


def column_chunks(rows: Tensor, held: int, ranks: int = 2) -> list[slice]:
    """The columns in pieces, for a step that holds so many rows of each. With `ranks` of 1 a piece fits the cache."""
    width = chunk_columns(held * rows.element_size(), rows.device.type, ranks)
    if ranks > 1:
        width = max(width, min(_RUN_COLUMNS, rows.shape[1] // 32))
    return [slice(first, first + width) for first in range(0, rows.shape[1], width)]


def _wanted(matrix: csr_array, placement: Placement) -> list[np.ndarray]:
    """For each rank, the clients that it reads."""
    return [np.unique(matrix.indices[a:b]) for a, b in pairwise(matrix.indptr[list(placement.bounds)])]


def _as_bytes(rows: Tensor) -> Tensor:
    """NCCL knows only some of torch's types."""
    return rows.as_strided([rows.numel()], [1]).view(torch.uint8)
