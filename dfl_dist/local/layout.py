"""Named tensors as one flat vector."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise, starmap

import torch
from torch import Tensor


class Layout:
    """The names and shapes of the tensors that make up a flat vector, in their order."""

    def __init__(self, shapes: Mapping[str, Sequence[int]]) -> None:
        self.shapes = {name: tuple(shape) for name, shape in shapes.items()}
        self._sizes = [math.prod(shape) for shape in self.shapes.values()]
        self.size = sum(self._sizes)
        self._spans = dict(
            zip(shapes, starmap(slice, pairwise(accumulate(self._sizes, initial=0))), strict=True)
        )

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "Layout":
        return cls({name: tensor.shape for name, tensor in tensors.items()})

    def split(self, vector: Tensor) -> dict[str, Tensor]:
        """Views into the last axis, by name. Leading axes are kept."""
        parts = vector.split_with_sizes(self._sizes, dim=-1) if self._sizes else ()
        lead = tuple(vector.shape[:-1])
        return {
            name: part.view(lead + shape)
            for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        }

    def span(self, name: str) -> slice:
        """Where a tensor lies in the vector."""
        return self._spans[name]

    def flatten(self, tensors: Mapping[str, Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
        vector = torch.empty(self.size, dtype=dtype, device=device)
        for name, part in self.split(vector).items():
            part.copy_(tensors[name].detach())
        return vector
