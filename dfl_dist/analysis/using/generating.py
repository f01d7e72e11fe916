"""Lets a trained language model continue prompts, always with its likeliest token."""

import logging
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dfl_dist.data.text import characters
from dfl_dist.data.text.samples import Cells, prompt_tokens
from dfl_dist.data.text.tokens import Tokenizer
from dfl_dist.errors import some
from dfl_dist.tasks.losses import classes_last

if TYPE_CHECKING:
    from dfl_dist.analysis.using.trained_model import TrainedModel

log = logging.getLogger(__name__)
MAX_NEW_TOKENS = 256
_AT_ONCE = 16


def writes_text(model: "TrainedModel") -> bool:
    return model.task.name == "next-token" and model.form.encoding is not None


@torch.no_grad()
def generate(model: "TrainedModel", cells: Cells, max_new_tokens: int) -> list[str]:
    """A text for each row. Prompts of one length go together, so that no answer depends on padding."""
    encoding = model.form.encoding or {}
    tokenizer, spec = encoding.get("tokenizer"), encoding["text"]
    prompts = prompt_tokens(cells, spec, model.classes, tokenizer)
    rows_by_length, too_long = defaultdict(list), []
    for row, prompt in enumerate(prompts):
        if tokenizer and len(prompt) >= tokenizer.limit:
            too_long.append(row + 1)
        else:
            rows_by_length[len(prompt)].append(row)
    if tokenizer and too_long:
        log.warning(
            f"{len(too_long):,} of {len(prompts):,} prompts fill all of the model's {tokenizer.limit:,} positions, so "
            f"their answers are empty. Shorten the rows {some(too_long)}"
        )
    answers = [("", False)] * len(prompts)
    for rows in rows_by_length.values():
        for first in range(0, len(rows), _AT_ONCE):
            batch = rows[first : first + _AT_ONCE]
            x = torch.tensor([prompts[row] for row in batch], device=model.device)
            if tokenizer:
                found = _tokens(model.module, tokenizer, x, max_new_tokens)
            else:
                found = _characters(model, x, spec["max_length"], max_new_tokens)
            for row, answer in zip(batch, found, strict=True):
                answers[row] = answer
    if unfinished := sum(is_cut for _, is_cut in answers):
        log.warning(
            f"{unfinished:,} of {len(answers):,} answers are cut short, at max_new_tokens={max_new_tokens} or "
            "at the last position that the model has"
        )
    return [text for text, _ in answers]


def _tokens(module: Any, tokenizer: Tokenizer, x: Tensor, most: int) -> list[tuple[str, bool]]:
    """Each answer, and whether it was cut short."""
    whole = module.generate(
        x,
        attention_mask=torch.ones_like(x),
        max_new_tokens=min(most, tokenizer.limit - x.shape[1]),
        max_length=None,
        do_sample=False,
        num_beams=1,
    )
    stops, answers = module.generation_config.eos_token_id or [], []
    for new in whole[:, x.shape[1] :].tolist():
        end = next((place for place, token in enumerate(new) if token in stops), None)
        answers.append((tokenizer.library.decode(new[:end], skip_special_tokens=True), end is None))
    return answers


def _characters(model: "TrainedModel", x: Tensor, window: int, count: int) -> list[tuple[str, bool]]:
    """A model of characters knows no end, so it writes all `count`."""
    first = len(characters.SPECIAL)
    for _ in range(count):
        scores = model.scores(x[:, -window:])
        last = classes_last(scores, x[:, -window:])[:, -1]
        x = torch.cat([x, first + last[:, first : len(model.classes)].argmax(1, keepdim=True)], 1)
    return [("".join(model.classes[token] for token in new), False) for new in x[:, -count:].tolist()]
