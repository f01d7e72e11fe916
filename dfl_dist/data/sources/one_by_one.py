"""Reads a user's data set one sample at a time. A sample is a pair, a longer tuple, or a dict."""

import logging
import threading
import zlib
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import numpy as np
from torch.utils import data

from dfl_dist.data.dataset import require_memory
from dfl_dist.data.images.scaling import ImageFitter
from dfl_dist.data.inputs import Bundle, Inputs, Source, concatenate, each, tensors_in
from dfl_dist.data.padding import TOKENS
from dfl_dist.data.settings import DataSettings
from dfl_dist.data.sources.arrays import to_numpy
from dfl_dist.data.sources.bundles import holds_tokens, in_order
from dfl_dist.data.sources.in_memory import fits_in_memory
from dfl_dist.errors import InputError, some
from dfl_dist.randomness import generator_states

TARGET_NAMES = ("labels", "label", "y", "targets", "target")
_ONE_AT_A_TIME = threading.RLock()  # a data set may keep a file open, or refill one buffer


class SampleReader:
    """Reads the data sets of one part, such as all clients' training sets, which hold `total` samples."""

    def __init__(self, settings: DataSettings, total: int) -> None:
        self._settings, self._total = settings, total
        self._generators = generator_states()
        self._on_demand: bool | None = None  # the first sample decides for all
        self._fit = ImageFitter(settings.image_size)

    def read(self, source: Any, name: str) -> tuple[Inputs, np.ndarray | None]:
        """The inputs, and the targets unless the samples are tokens alone."""
        is_stream = isinstance(source, data.IterableDataset)
        inputs: list[Inputs] = []
        labels, checksums = [], []
        for index, sample in enumerate(source if is_stream else (source[i] for i in range(len(source)))):
            x, y = _divide(self._fit(sample), f"{name}[{index}]")
            if self._on_demand is None:
                _tell_of_text(sample, name)
                self._on_demand = self._decide(x, is_stream)
            if self._on_demand and not is_stream:
                checksums.append(_checksum(x))
            if len(checksums) < 2:
                inputs.append(x)
            labels.append(y)
            check_alike(inputs[0], f"{name}[0]", x, f"{name}[{index}]")
        if not inputs:
            return np.array([]), np.array([])
        if checksums:
            self._refuse_randomness(name)
            return _rereading(
                lambda index: self._fit(source[index]), name, inputs[0], np.array(checksums)
            ), to_numpy(labels, f"the labels of {name}")
        if _may_be_padded(inputs[0]):
            columns = [_unstacked(column) for column in zip(*map(tensors_in, inputs), strict=True)]
            targets = None if labels[0] is None else _unstacked([np.asarray(y)[None] for y in labels])
            return Bundle.of(columns, inputs[0].names), targets
        return concatenate(inputs), to_numpy(labels, f"the labels of {name}")

    def _decide(self, first: Inputs, is_stream: bool) -> bool:
        """Whether the samples are read on demand. A stream cannot be, and tokens are small."""
        size = first.nbytes * self._total
        is_random = self._settings.in_memory == "auto" and self._generators != generator_states()
        if is_stream or is_random or _may_be_padded(first) or fits_in_memory(size, self._settings):
            require_memory(2 * size)
            return False
        self._refuse_randomness("the data set")
        return True

    def _refuse_randomness(self, name: str) -> None:
        if self._generators != generator_states():
            raise InputError(
                f"{name} draws random numbers, so reading it on demand would give other samples each time. "
                "Leave out its random transforms and use augment, or set in_memory=true."
            )


def _rereading(sample: Callable[[int], Any], name: str, example: Inputs, checksums: np.ndarray) -> Source:
    """Reads each sample again when it is needed, and sees that it is still the one that was hashed."""

    def read(index: int) -> Inputs:
        cure = "Put its files back as they were, and the run goes on from its last checkpoint."
        try:
            with _ONE_AT_A_TIME:
                x, _ = _divide(sample(index), f"{name}[{index}]")
        except Exception as error:
            raise InputError(
                f"{name}[{index}] can no longer be read ({type(error).__name__}: {error}). {cure}"
            ) from error
        if _checksum(x) != checksums[index]:
            raise InputError(
                f"{name}[{index}] is not what it was when it was first read. {cure} If it is random, set "
                "in_memory=true."
            )
        return x

    return Source(lambda rows: concatenate([read(row) for row in rows.tolist()]), len(checksums), example)


def _checksum(x: Inputs) -> int:
    return reduce(lambda so_far, array: zlib.crc32(array.data, so_far), tensors_in(x), 0)


def _divide(sample: Any, name: str) -> tuple[Inputs, np.ndarray | None]:
    """A sample's inputs, as a batch of one, and its target. They are copies, as a data set may refill one buffer."""
    x: Any
    if isinstance(sample, Mapping):
        targets = [key for key in TARGET_NAMES if key in sample]
        if not targets and TOKENS not in sample:
            cure = f"Name it one of {', '.join(TARGET_NAMES)}."
            if "messages" in sample or any(map(_is_text, sample.values())):
                cure += " For raw text, set text_column and target_column, or text_column alone for a language model."
            raise InputError(f"{name} holds {some(list(sample))}, but no target. {cure}")
        x = {key: value for key, value in sample.items() if key not in targets}
        y = sample[targets[0]] if targets else None
    elif isinstance(sample, tuple | list) and len(sample) >= 2:
        *parts, y = sample
        x = parts[0] if len(parts) == 1 else Bundle(tuple(parts))
    else:
        raise InputError(
            f"{name} must be the pair (input, label), a longer tuple or a dict, but is {sample!r:.80}."
        )
    if isinstance(x, Mapping):
        columns = {key: to_numpy(value, name)[None] for key, value in x.items() if not _is_text(value)}
        if not columns:
            raise InputError(
                f"{name} has no input but text. Set text_column and target_column, or tokenise it."
            )
        x = Bundle({key: columns[key].copy() for key in in_order(columns)})
    else:
        if isinstance(x, tuple) and len({getattr(part, "shape", ()) for part in x}) > 1:
            x = Bundle(x)  # arrays of one shape are the rows of a single input
        x = each(x, lambda part: to_numpy(part, name)[None].copy())
    return x, None if y is None and isinstance(sample, Mapping) else to_numpy(y, name).copy()


def _is_text(value: Any) -> bool:
    return isinstance(value[0] if isinstance(value, list) and value else value, str)


def _tell_of_text(sample: Any, name: str) -> None:
    named = sample if isinstance(sample, Mapping) else {}
    if name == "train" and (texts := [k for k, v in named.items() if _is_text(v) and k not in TARGET_NAMES]):
        logging.getLogger(__name__).info(f"The model does not get these columns of text: {some(texts)}.")


def _may_be_padded(x: Inputs) -> bool:
    """Whether the inputs are named, and the first is a row of tokens."""
    if not (isinstance(x, Bundle) and x.names):
        return False
    return x.dtype == object or x.names[0] == TOKENS or (holds_tokens(x) and x.dtype.kind == "i")


def _unstacked(batches: Any) -> np.ndarray:
    """An array of the samples as objects, which are padded once all sets have been read."""
    return np.fromiter((batch[0] for batch in batches), object, len(batches))


def check_alike(first: Inputs, first_name: str, other: Inputs, other_name: str) -> None:
    """Refuses batches of two forms, shapes or types. Stacking would turn uint8 pixels into unscaled floats."""
    forms = [(getattr(x, "names", None), len(tensors_in(x))) for x in (first, other)]
    if forms[0] != forms[1]:
        held = [some(names) if names else f"{count} input(s)" for names, count in forms]
        raise InputError(f"{other_name} holds {held[1]}, but {first_name} holds {held[0]}. Give all alike.")
    for ours, theirs in zip(tensors_in(first), tensors_in(other), strict=True):
        differs = ours.shape != theirs.shape or (ours.dtype == np.uint8) != (theirs.dtype == np.uint8)
        if differs and not _may_be_padded(first):
            raise InputError(
                f"an input of {other_name} is {theirs.dtype} of shape {theirs.shape[1:]}, but one of {first_name} "
                f"is {ours.dtype} of shape {ours.shape[1:]}. Resize, pad or convert them to one shape and type. "
                f"Tokens are padded if a sample is a dict, with them as {TOKENS}."
            )
