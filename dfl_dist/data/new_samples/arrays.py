"""Brings new inputs for a trained model into the form in which its training samples were stored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dfl_dist.data.inputs import Bundle, Inputs
from dfl_dist.data.padding import MASK, TOKENS
from dfl_dist.data.sources.arrays import to_numpy
from dfl_dist.errors import InputError

_CURES = {
    "pixels": "uint8 pixels from 0 to 255, and scales them itself. Give them unscaled, as uint8",
    "floats": "floats, which it does not scale. Give them as floats, in the units of the training data",
    "tokens": "tokens. Give them as integers",
}


def kind_of(x: Inputs) -> str:
    """What stored samples are: uint8 pixels, which are scaled, or floats, tokens or flags, which are not."""
    kinds = {torch.uint8: "pixels", torch.bool: "flags"}
    return kinds.get(x.dtype, "floats" if x.is_floating_point() else "tokens")


@dataclass(frozen=True)
class InputForm:
    """The type and the shape of a run's stored samples, and the encoding that made them if they were a table's."""

    kind: str  # "pixels", "floats" or "tokens"
    shape: tuple[int, ...]
    task: str
    encoding: dict[str, Any] | None
    resizes: bool = False  # whether images of any size are scaled to the model's
    count: int | None = None  # of a sample's tensors, if it is a bundle. `kind` and `shape` are the first's
    names: Sequence[str] | None = None  # of those tensors

    def read(self, inputs: Any) -> Inputs:
        """Stored samples from raw inputs in memory."""
        inputs = inputs.parts if isinstance(inputs, Bundle) else inputs
        if self.count and (not self.encoding or (isinstance(inputs, Mapping) and TOKENS in inputs)):
            return self._bundle(inputs)
        if self.encoding and (self.count or not (self.kind == "tokens" and isinstance(inputs, Tensor))):
            from dfl_dist.data.tables.new_rows import encode_rows

            return encode_rows(inputs, self.encoding)
        return self._first(inputs)

    def _bundle(self, inputs: Any) -> Bundle:
        if self.names and isinstance(inputs, Mapping) and set(self.names) <= inputs.keys():
            inputs = tuple(inputs[name] for name in self.names)
        elif self.names or not (isinstance(inputs, tuple | list) and len(inputs) == self.count):
            form = f"a dict of {', '.join(self.names)}" if self.names else f"a tuple of {self.count} tensors"
            raise InputError(f"the model takes {form}. Give that, from Python or from a data function.")
        others = [x if isinstance(x, Tensor) else _tensor(to_numpy(x, "an input"), True) for x in inputs[1:]]
        others = [x if x.is_floating_point() or x.dtype == torch.bool else x.long() for x in others]
        return Bundle.of([self._first(inputs[0]), *others], self.names)

    def _first(self, inputs: Any) -> Tensor:
        if isinstance(inputs, Mapping | str) or hasattr(inputs, "columns"):
            raise InputError(
                "this model was not trained on a table. Give its inputs as an array or a tensor."
            )
        x = inputs if isinstance(inputs, Tensor) else _tensor(to_numpy(inputs, "the input"))
        x = x.long() if x.dtype == torch.uint8 and self.task == "next-token" else x
        if x.is_complex() or ("floats" if x.dtype == torch.bool else kind_of(x)) != self.kind:
            raise InputError(
                f"the inputs are {str(x.dtype).removeprefix('torch.')}, but the model takes {_CURES[self.kind]}."
            )
        if (arrange := self.layout(tuple(x.shape))) is None:
            raise self.misshapen(tuple(x.shape))
        if x.is_floating_point() and not x.isfinite().all():
            raise InputError("the inputs hold NaN or infinity. Fill or drop them.")
        return arrange(x.long() if self.kind == "tokens" else x).contiguous()

    def misshapen(self, batch: tuple[int, ...]) -> InputError:
        return InputError(
            f"the inputs have the shape {batch}, but the model takes a batch of shape "
            f"(N, {', '.join(map(str, self.shape))}). Give such samples along the first axis, even a single one."
        )

    def layout(self, batch: tuple[int, ...]) -> Callable[[Tensor], Tensor] | None:
        """How a batch of this shape gets the stored one, as in training. None if it cannot."""
        shape = batch[1:]
        is_shorter_text = self.task == "next-token" and len(shape) == 1 and 0 < shape[0] <= self.shape[0]
        is_masked_text = MASK in (self.names or ()) and len(shape) == len(self.shape) == 1
        if not batch or self._fits(shape) or is_shorter_text or is_masked_text:
            return (lambda x: x) if batch else None
        if self._fits((1, *shape)) and (self.kind == "pixels" or not shape):
            return lambda x: x[:, None]
        if self.kind == "pixels" and len(shape) == 3 and self._fits((shape[2], *shape[:2])):
            return lambda x: x.permute(0, 3, 1, 2)
        return None

    def _fits(self, shape: tuple[int, ...]) -> bool:
        return shape == self.shape or (self.resizes and len(shape) == 3 and shape[0] == self.shape[0])


def _tensor(x: np.ndarray, keep_flags: bool = False) -> Tensor:
    if keep_flags and x.dtype == bool:
        return torch.from_numpy(x.copy())
    if x.dtype.kind not in "biuf":
        raise InputError(f"the inputs must be real numbers, but are {x.dtype} values.")
    wide = np.float64 if x.dtype.kind in "bf" else np.int64
    return torch.from_numpy(np.array(x, x.dtype if x.dtype in (np.uint8, np.float32) else wide, order="C"))
