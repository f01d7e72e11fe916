"""Linear maps of rows of models: a sparse matrix, and the mean over all ranks."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn import functional

from dfl_dist.comm.plans import first_equal_rows
from dfl_dist.comm.world import World

# The share of entries above which a dense product is the faster. CUDA's is reasoned, and not measured: the sparse
# product reads 4 bytes for each multiplication, so an H100's 3 TB/s allow under 10¹² a second, while cuBLAS does
# about 25·10¹² without TF32. They meet near 3%, or somewhat higher where rows stay in the cache. cuSPARSE's product
# is bound in the same way: it loses to cuBLAS on pruned networks, which keep a tenth or more (Gale et al. 2020).
DENSE_SHARE = {"cpu": 0.3, "cuda": 0.05}
_MAX_DENSE_ENTRIES = 35_000_000  # what the CPU's share allows for a graph with the most links
_ROWS_SUMMED_AT_ONCE = 64  # in the rows' own precision; those sums then add up in float64


def is_dense(entries: float, cells: int, dtype: torch.dtype, device_type: str) -> bool:
    """Whether a matrix with so many entries among its cells is held dense."""
    # Many GPUs multiply float64 at a thirtieth of their speed or less, which takes their advantage away.
    share = DENSE_SHARE["cpu" if dtype == torch.float64 else device_type]
    return entries >= share * cells and cells <= _MAX_DENSE_ENTRIES


class LinearMap:
    """rows -> matrix @ rows, in the rows' own precision."""

    def __init__(self, matrix: csr_array, dtype: torch.dtype, device: torch.device) -> None:
        self._copies: Tensor | None = None
        self._dense: Tensor | None = None
        height, width = matrix.shape
        if is_dense(matrix.nnz, height * width, dtype, device.type):
            distinct, copies = np.unique(first_equal_rows(matrix), return_inverse=True)
            if len(distinct) < height:
                matrix, self._copies = matrix[distinct], torch.as_tensor(copies, device=device)
            self._dense = torch.as_tensor(matrix.toarray(), dtype=dtype, device=device)
        else:
            self._sources = torch.as_tensor(matrix.indices, dtype=torch.int64, device=device)
            self._starts = torch.as_tensor(matrix.indptr[:-1], dtype=torch.int64, device=device)
            self._weights = torch.as_tensor(matrix.data, dtype=dtype, device=device)

    def __call__(self, rows: Tensor) -> Tensor:
        if self._dense is None:
            # A weighted sum of chosen rows is what embedding_bag computes, deterministically on a GPU too.
            return functional.embedding_bag(
                self._sources, rows.contiguous(), self._starts, mode="sum", per_sample_weights=self._weights
            )
        result = self._dense @ rows
        return result if self._copies is None else result[self._copies]


def weighted_mean(world: World, rows: Tensor, weights: np.ndarray, *, mixing: bool = False) -> Tensor:
    """The weighted mean of all ranks' rows, on every rank. A row of no weight is never read."""
    flat = rows.reshape(len(rows), rows.shape[1:].numel())
    shares = torch.as_tensor(weights, dtype=rows.dtype, device=rows.device)
    total = flat.new_zeros(flat.shape[1], dtype=torch.float64)
    for run in weighted_runs(weights):
        total += shares[run] @ flat[run]
    with world.communicating():
        (weight,) = world.all_reduce_sum([float(weights.sum())])
        mean = world.sum_tensor(total.div_(weight).to(rows.dtype), mixing=mixing)
    return mean.view(rows.shape[1:])


def weighted_runs(weights: np.ndarray) -> Iterator[slice]:
    """Short runs of consecutive rows that have a weight."""
    edges = np.flatnonzero(np.diff(np.concatenate([[0], weights != 0, [0]])))
    for start, stop in edges.reshape(-1, 2).tolist():
        for first in range(start, stop, _ROWS_SUMMED_AT_ONCE):
            yield slice(first, min(first + _ROWS_SUMMED_AT_ONCE, stop))
