"""Reads samples of several tensors: a dict or a tuple of arrays, or of sequences of unequal lengths."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dfl_dist.data.dataset import LEFT_OUT
from dfl_dist.data.inputs import Bundle, Source
from dfl_dist.data.padding import MASK, TOKENS, mask_of, pad
from dfl_dist.data.sources.npz import PARTS
from dfl_dist.errors import InputError, some

_Arrays = dict[str, Any]


def with_bundles(given: _Arrays, pad_token: int) -> _Arrays:
    """The named arrays, with a Bundle for inputs that are a dict or a tuple, and sequences padded to the longest."""
    inputs = {part: given[f"x_{part}"] for part in PARTS if f"x_{part}" in given}
    for part, x in inputs.items():
        if isinstance(x, Mapping):
            if not x or not all(isinstance(name, str) for name in x):
                raise InputError(
                    f"x_{part} must name its arrays as the model's arguments, but has {list(x)}."
                )
            inputs[part] = Bundle({name: x[name] for name in in_order(x)})
        elif _is_by_position(x, given.get(f"y_{part}")):
            inputs[part] = Bundle(x)
    given = given | {f"x_{part}": x for part, x in inputs.items()}
    if len({_form(x) for x in inputs.values()}) > 1:
        raise InputError(
            f"a sample of x_train holds {_form(inputs['train'])}, but one of x_test holds "
            f"{_form(inputs['test'])}. Give both alike."
        )
    if not all(isinstance(x, Bundle) and x.names for x in inputs.values()):
        return given
    if "test" in inputs:
        inputs["test"] = Bundle({name: inputs["test"].parts[name] for name in inputs["train"].names})
        given["x_test"] = inputs["test"]
    return _padded(given, list(inputs), pad_token) if all(map(holds_tokens, inputs.values())) else given


def in_order(columns: Mapping[str, Any]) -> list[str]:
    """The first tensor counts as the input, so images or tokens go there."""

    def rank(name: str) -> tuple[bool, ...]:
        is_image = str(getattr(columns[name], "dtype", "")).endswith("uint8") and columns[name].ndim > 2
        return not is_image, name != TOKENS, name == MASK

    return sorted(columns, key=rank)


def holds_tokens(x: Bundle) -> bool:
    """Whether the first input of each sample is a row of tokens."""
    first = x.tensors[0]
    row = np.asarray(first[0] if hasattr(first, "__len__") and len(first) else 0)
    return row.ndim == 1 and (row.dtype.kind in "iu" or not row.size)


def _is_by_position(x: Any, y: Any) -> bool:
    """A tuple may also be the samples themselves, or their features."""
    if not (isinstance(x, tuple) and hasattr(y, "__len__") and len(x) != len(y)):
        return False
    shapes = [getattr(item, "shape", ()) for item in x]
    return all(shape[:1] == (len(y),) for shape in shapes) and any(len(shape) > 1 for shape in shapes)


def _form(x: Any) -> str:
    x = x.example if isinstance(x, Source) else x
    if not isinstance(x, Bundle):
        return "one array"
    return ", ".join(sorted(x.names)) if x.names else f"{len(x.tensors)} arrays"


def _lengths(column: Any) -> list[int] | None:
    if getattr(column, "ndim", 0) > 1:
        return [column.shape[1]] * len(column)
    try:
        return None if isinstance(column[0], str) else [len(row) for row in column]
    except (TypeError, IndexError):
        return None


def _padded(given: _Arrays, parts: list[str], pad_token: int) -> _Arrays:
    """Pads the first input, and the inputs and targets that are as long as it is in every sample."""
    sizes = {part: _lengths(given[f"x_{part}"].tensors[0]) or [] for part in parts}
    if len(distinct := {size for part in parts for size in sizes[part]}) < 2:
        return given
    width, result = max(distinct), dict(given)
    for part in parts:
        if not sizes[part] or 0 in sizes[part]:
            raise InputError(f"x_{part} has a sample without tokens. Drop it.")
        columns = {
            name: pad(column, width, pad_token * (name == TOKENS))
            if _lengths(column) == sizes[part]
            else column
            for name, column in given[f"x_{part}"].parts.items()
        }
        mask = np.arange(width) < np.array(sizes[part])[:, None]
        result[f"x_{part}"] = Bundle(columns | {MASK: columns.get(MASK, mask.astype(np.int64))})
    if all(_lengths(given.get(f"y_{part}")) == sizes[part] for part in parts):
        result |= {f"y_{part}": pad(given[f"y_{part}"], width, LEFT_OUT) for part in parts}
    return result


def check_bundle(x: Bundle, key: str) -> None:
    for name, array in zip(x.names or range(len(x.tensors)), x.tensors, strict=True):
        if array.dtype.kind in "SU":
            raise InputError(f"{name} in {key} is text. Tokenise it, or leave it out.")
        if array.shape[:1] != x.shape[:1]:
            shapes = some([array.shape for array in x.tensors])
            raise InputError(
                f"the arrays of {key} have the shapes {shapes}. Give each a row for each sample."
            )
        if array is not x.tensors[0] and array.dtype == np.uint8 and array.ndim > 2:
            raise InputError(
                f"{name} in {key} holds uint8 pixels, but only a sample's first input is scaled. Give it as floats."
            )


def repeats_tokens(arrays: _Arrays) -> bool:
    """Whether the targets are the tokens themselves, as Hugging Face's language models take them."""
    x, y = arrays["x_train"], arrays["y_train"]
    if not (isinstance(x, Bundle) and TOKENS in (x.names or ()) and y.ndim == 2 and y.shape == x.shape):
        return False
    return bool(((y == x.tensors[0]) | (y == LEFT_OUT)).all())


def shifted(x: Any, y: np.ndarray) -> tuple[Any, np.ndarray]:
    """Inputs without their last position, and the next position of y as each target, except in padding."""
    if not isinstance(x, Bundle):
        return x[:, :-1], y[:, 1:]
    mask, y = mask_of(x), y[:, 1:].astype(np.int64)
    if mask is not None:
        y = np.where((mask[:, :-1] != 0) & (mask[:, 1:] != 0), y, LEFT_OUT)
    return x.map(lambda array: array[:, :-1] if array.shape[1:2] == x.shape[1:] else array), y
