"""Reads samples of several tensors: a dict or a tuple of arrays, or of sequences of unequal lengths."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dfl_dist.config.plugins import is_pretrained
from dfl_dist.data.dataset import LEFT_OUT
from dfl_dist.data.inputs import Bundle, Source
from dfl_dist.data.padding import MASK, TOKENS, mask_of, pad
from dfl_dist.data.settings import DataSettings
from dfl_dist.data.sources.npz import PARTS
from dfl_dist.errors import InputError, some

_Arrays = dict[str, Any]
LOSS_MASKS = ("completion_mask", "assistant_masks")  # as TRL and transformers name them


def with_bundles(arrays: _Arrays, settings: DataSettings) -> _Arrays:
    """The named arrays, with a Bundle for inputs that are a dict or a tuple, and sequences padded to the longest."""
    inputs = {part: arrays[f"x_{part}"] for part in PARTS if f"x_{part}" in arrays}
    for part, x in inputs.items():
        if isinstance(x, Mapping):
            if not x or not all(isinstance(name, str) for name in x):
                raise InputError(
                    f"x_{part} must name its arrays as the model's arguments, but has {list(x)}."
                )
            inputs[part] = Bundle({name: x[name] for name in in_order(x)})
        elif _is_by_position(x, arrays.get(f"y_{part}")):
            inputs[part] = Bundle(x)
    arrays = arrays | {f"x_{part}": x for part, x in inputs.items()}
    if len({_form(x) for x in inputs.values()}) > 1:
        raise InputError(
            f"a sample of x_train holds {_form(inputs['train'])}, but one of x_test holds "
            f"{_form(inputs['test'])}. Give both alike."
        )
    if not all(isinstance(x, Bundle) and x.names for x in inputs.values()):
        return arrays
    if "test" in inputs:
        inputs["test"] = Bundle({name: inputs["test"].parts[name] for name in inputs["train"].names})
        arrays["x_test"] = inputs["test"]
    if not all(map(holds_tokens, inputs.values())):
        return arrays
    if TOKENS in inputs["train"].names and settings.task in ("auto", "next-token"):
        if is_pretrained(settings.model):
            _refuse_pairs(inputs["train"].parts, arrays.get("y_train"))
        for part, x in inputs.items():
            arrays |= _with_masked_labels(x.parts, arrays.get(f"y_{part}"), part)
    return _padded(arrays, list(inputs), settings.pad_token)


def _refuse_pairs(x: _Arrays, y: Any) -> None:
    """Labels of 0 and 1 are a sample's own, and any others that do not match its tokens are a second text."""
    if y is None or _lengths(y) in (None, _lengths(x[TOKENS])):
        return
    if any(row.dtype.kind in "iu" and len(row) > 1 and row.max() > 1 for row in map(np.asarray, y)):
        raise InputError(
            f"its labels differ in length from its {TOKENS}. Sequence-to-sequence training of an encoder-decoder "
            "model is not supported, so give a label for each token. For several targets, set task=regression."
        )


def _with_masked_labels(x: _Arrays, y: Any, part: str) -> _Arrays:
    """Turns the masks that say which tokens a language model learns into labels, which are LEFT_OUT elsewhere."""
    masks, tokens = [name for name in LOSS_MASKS if name in x], x[TOKENS]
    if not masks or (y is not None and _lengths(y) != _lengths(tokens)):
        return {}
    labels = list(map(np.asarray, tokens if y is None else y))
    if not all(
        ((row == np.asarray(own)) | (row == LEFT_OUT)).all() for row, own in zip(labels, tokens, strict=True)
    ):
        raise InputError(
            f"with {masks[0]}, labels must repeat {TOKENS}, unshifted. Leave out one of the two."
        )
    for name in masks:
        if _lengths(x[name]) != _lengths(tokens):
            raise InputError(f"{name} in x_{part} must have a 0 or a 1 for each of a sample's {TOKENS}.")
        labels = [
            np.where(mask, row.astype(np.int64), LEFT_OUT) for mask, row in zip(x[name], labels, strict=True)
        ]
    rest = {name: column for name, column in x.items() if name not in masks}
    return {f"x_{part}": Bundle(rest), f"y_{part}": labels}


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


def _padded(arrays: _Arrays, parts: list[str], pad_token: int) -> _Arrays:
    """Pads the first input, and the inputs and targets that are as long as it is in every sample."""
    sizes = {part: _lengths(arrays[f"x_{part}"].tensors[0]) or [] for part in parts}
    if len(distinct := {size for part in parts for size in sizes[part]}) < 2:
        return arrays
    width, result = max(distinct), dict(arrays)
    for part in parts:
        if not sizes[part] or 0 in sizes[part]:
            raise InputError(f"x_{part} has a sample without tokens. Drop it.")
        columns = {
            name: pad(column, width, pad_token if name == TOKENS else 0)
            if _lengths(column) == sizes[part]
            else column
            for name, column in arrays[f"x_{part}"].parts.items()
        }
        mask = np.arange(width) < np.array(sizes[part])[:, None]
        result[f"x_{part}"] = Bundle(columns | {MASK: columns.get(MASK, mask.astype(np.int64))})
    if all(_lengths(arrays.get(f"y_{part}")) == sizes[part] for part in parts):
        result |= {f"y_{part}": pad(arrays[f"y_{part}"], width, LEFT_OUT) for part in parts}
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
