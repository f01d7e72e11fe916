"""Writes a trained model's answers for a file of inputs as CSV or JSON Lines, a chunk at a time."""

import csv
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from itertools import compress
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import Tensor

from dfl_dist.analysis.using.generating import generate, writes_text
from dfl_dist.analysis.using.new_data import read_inputs
from dfl_dist.analysis.using.trained_model import TrainedModel
from dfl_dist.data.new_samples.files import ImageInputs
from dfl_dist.errors import InputError
from dfl_dist.store.tables import not_a_formula
from dfl_dist.tasks.classes import Classification, Multilabel
from dfl_dist.tasks.regression import Regression

log = logging.getLogger(__name__)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_PREDICTIONS = re.compile(rb'"?prediction(_|\r\n|,"?(p_|file\r\n|row[,\r]))|\{"prediction[_"]')


def write_predictions(model: TrainedModel, file: Path, out: Path, seed: int, max_new_tokens: int) -> int:
    """Returns the number of rows. `out` appears only once it is whole, and replaces only earlier predictions."""
    header = _header(model)
    _require_free(out, file)
    inputs = read_inputs(file, model.form)
    identity = {"file": inputs.files} if isinstance(inputs, ImageInputs) else getattr(inputs, "identity", {})
    names = header + [f"{name} (input)" if name in header else name for name in identity]
    draft, unsound = out.with_name(f".{out.name}.{os.getpid()}.partial"), 0

    def rows() -> Iterator[list[Any]]:
        nonlocal unsound
        for place, row in enumerate(_answers(model, inputs, seed, max_new_tokens)):
            unsound += row is None
            yield (row or [None] * len(header)) + [cells[place] for cells in identity.values()]

    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with open(draft, "w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
            _WRITERS[out.suffix.lower()](stream, names, rows())
        draft.replace(out)
    except OSError as error:
        raise InputError(f"out: cannot write {out} ({error.strerror}). Give another --out.") from None
    finally:
        if os.path.exists(draft):
            draft.unlink()
    if unsound:
        log.warning("the model's outputs are not finite for %d inputs, whose rows are empty", unsound)
    return len(inputs)


def _write_csv(stream: TextIO, names: list[str], rows: Iterable[list[Any]]) -> None:
    writer, changed = csv.writer(stream), 0
    writer.writerow(map(_cell, names))
    for row in rows:
        writer.writerow(cells := list(map(_cell, row)))
        changed += cells != row
    if changed:
        log.warning(
            f"in {changed:,} rows, a text got a leading apostrophe so that no spreadsheet runs it as a formula. "
            "For the exact texts, let --out end in .jsonl"
        )


def _write_json_lines(stream: TextIO, names: list[str], rows: Iterable[list[Any]]) -> None:
    for row in rows:
        print(json.dumps(dict(zip(names, row, strict=True)), ensure_ascii=False), file=stream)


_WRITERS = {".csv": _write_csv, ".jsonl": _write_json_lines}


def _require_free(out: Path, file: Path) -> None:
    if out.suffix.lower() not in _WRITERS:
        raise InputError(f"out must name a .csv file or a .jsonl file, but is {out}.")
    if os.path.exists(out) and os.path.exists(file) and out.samefile(file):
        raise InputError(f"out: {out} is the input, which would be lost. Give another --out.")
    if os.path.isfile(out) and out.stat().st_size:
        with open(out, "rb") as stream:
            if not _PREDICTIONS.match(stream.read(32)):
                raise InputError(
                    f"out: {out} exists, and holds no predictions. Give another --out, or remove it."
                )


def _answers(model: TrainedModel, inputs: Any, seed: int, max_new_tokens: int) -> Iterator[list[Any] | None]:
    if writes_text(model):
        if not hasattr(inputs, "identity"):
            raise InputError(
                "this model continues texts. Give them as a table, such as a .jsonl or .csv file."
            )
        yield from ([text] for text in generate(model, inputs.x, max_new_tokens))
        return
    for _, scores, _ in model.scores_in_chunks(inputs, seed):
        yield from _rows(model, scores.cpu())


def _header(model: TrainedModel) -> list[str]:
    task = model.task
    if writes_text(model):
        return ["prediction"]
    if task.loss_only:  # only the user knows what the outputs mean
        return [f"prediction_{place}" for place in range(model.about["outputs"])]
    if isinstance(task, Regression):
        return ["prediction"] if len(task.classes) == 1 else [f"prediction_{name}" for name in task.classes]
    if not isinstance(task, Classification | Multilabel):
        raise InputError(
            f"the task {task.name} has an answer for each position, and a row cannot hold those. "
            "Call the module that dfl_dist.load_model gives."
        )
    if not set(task.classes) <= set(model.classes):
        raise InputError(
            "the model has no output for some of its classes, so only your own loss knows what its outputs mean. "
            "Call the module that dfl_dist.load_model gives."
        )
    return ["prediction", *(f"p_{name}" for name in model.classes)]


def _rows(model: TrainedModel, scores: Tensor) -> Iterator[list[Any] | None]:
    """None stands for outputs that are not finite."""
    task: Any = model.task
    if task.loss_only:
        yield from (row.tolist() if row.isfinite().all() else None for row in scores.flatten(1))
        return
    numbers = task.values(scores) if isinstance(task, Regression) else task.probabilities(scores)
    words: list[list[str]] = [[]] * len(scores)
    if isinstance(task, Classification):
        names = [[name] for name in model.classes]
        words = [names[answer] for answer in task.answers(scores).tolist()]
    elif isinstance(task, Multilabel):
        words = [[";".join(compress(task.classes, has))] for has in (numbers > 0.5).tolist()]
    for first, rest, is_sound in zip(
        words, numbers.tolist(), torch.isfinite(numbers).all(1).tolist(), strict=True
    ):
        yield first + rest if is_sound else None


def _cell(value: Any) -> Any:
    """A label such as -1 is no formula, and stays a number."""
    return not_a_formula(value) if isinstance(value, str) and not _NUMBER.fullmatch(value) else value
