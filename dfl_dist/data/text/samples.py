"""Turns a table's texts, prompts and conversations into samples, for training and for use alike.

`cells` has the values of text_column as "text", and a list of those of each prompt_column as "prompt". A `spec` is
the plain data that are stored with the model.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dfl_dist.data.dataset import LEFT_OUT
from dfl_dist.data.inputs import Inputs
from dfl_dist.data.settings import DataSettings
from dfl_dist.data.text import characters
from dfl_dist.data.text.chats import Chat, chat_tokens, labelled_turns, read_chat
from dfl_dist.data.text.tokens import Tokenizer, padded
from dfl_dist.errors import InputError

log = logging.getLogger(__name__)
Cells = Mapping[str, list[Any]]
Spec = dict[str, Any]
_Labelled = tuple[int, Any, Any]  # a row's number, its tokens, and a label for each of them
_NAME_A_MODEL = "needs a pretrained language model. Name one, as --model=hf://ORG/NAME"


def has_text(cells: Cells) -> np.ndarray:
    return np.array([bool(cell.strip() if isinstance(cell, str) else cell) for cell in cells["text"]], bool)


def fit_text(
    cells: Cells, train_rows: np.ndarray, settings: DataSettings, labelled: bool
) -> tuple[Spec, list[str], list[str]]:
    """The spec, the vocabulary, and notes for the start of a run. `labelled` says that there is a target_column."""
    tokenizer, prompted = settings.tokenizer, bool(cells["prompt"])
    if labelled and prompted:
        raise InputError("prompt_column is for a language model's answers. Leave it out, or target_column.")
    if not tokenizer:
        if labelled:
            raise InputError(
                f"predicting a target_column from a text_column {_NAME_A_MODEL}. Or leave out target_column to "
                "predict the text's next character, or text_column to predict from the other columns."
            )
        if prompted:
            raise InputError(f"prompt_column {_NAME_A_MODEL}.")
        texts, length = _plain(cells["text"]), settings.max_length or characters.MAX_LENGTH
        own = sorted(set("".join(characters.normalised([texts[row] for row in train_rows]))))
        tokens = characters.vocabulary(["".join(of_site) for of_site in settings.gather(own)])
        note = f"text of {len(tokens) - 2} distinct characters, in samples of {length}"
        return {"max_length": length, "tokenised": False}, tokens, [note]
    length = tokenizer.length(settings.max_length)
    spec: Spec = {"max_length": length, "tokenised": True}
    if labelled:
        return spec, [], _describe_texts(_plain(cells["text"]), tokenizer, length)
    holds_chats = any(_chats(column) for column in (cells["text"], *cells["prompt"]))
    spec["chat"] = holds_chats or bool(prompted and tokenizer.library.chat_template)
    if spec["chat"]:
        note = "conversations in the model's chat template, with the loss on the assistant's turns"
    elif prompted:
        note = "prompts and answers in the model's tokens, with the loss on the answers"
    else:
        note = f"text in the model's tokens, in samples of up to {length}"
    return spec, tokenizer.vocabulary(), [note]


def text_samples(
    cells: Cells,
    spec: Spec,
    classes: list[str],
    tokenizer: Tokenizer | None,
    labelled: bool,
    test_rows: Any = (),
) -> tuple[Inputs, Tensor | None, np.ndarray]:
    """The inputs, the next tokens unless the rows are labelled, and the row that each sample is from."""
    length, rows = spec["max_length"], np.flatnonzero(has_text(cells))
    if not tokenizer:
        texts = characters.normalised(_plain(cells["text"]))
        x, y, origins = characters.cut([texts[row] for row in rows], classes, length)
        return torch.from_numpy(x), torch.from_numpy(y), rows[origins]
    if labelled:
        return tokenizer.whole(_plain(cells["text"]), length), None, np.arange(len(cells["text"]))
    if spec.get("chat") or cells["prompt"]:
        answers = (_conversations if spec.get("chat") else _answers)(cells, rows, tokenizer)
        samples = _truncated(list(answers), length, test_rows)
    else:
        samples = list(_pieces(cells, rows, tokenizer, length))
    inputs, targets = [tokens[:-1] for _, tokens, _ in samples], [labels[1:] for *_, labels in samples]
    return tokenizer.inputs(inputs), padded(targets), np.array([row for row, *_ in samples], np.int64)


def prompt_tokens(
    cells: Cells, spec: Spec, classes: list[str], tokenizer: Tokenizer | None
) -> list[list[int]]:
    """For each row, the tokens that the model is to continue. An answer that the row holds already is left out."""
    if not tokenizer:
        return characters.prompts(characters.normalised(_plain(cells["text"])), classes)
    if not spec.get("chat"):
        texts = tokenizer.bare(_joined_prompts(cells) if cells["prompt"] else _plain(cells["text"]))
        return [[*tokenizer.start_tokens, *text.tolist()] or [tokenizer.any_start] for text in texts]
    prompts = []
    for row, parts in enumerate(zip(*(cells["prompt"] or [cells["text"]]), strict=True)):
        with _in_row(row):
            chat = _as_chat(parts, "user") or [{"role": "user", "content": ""}]
            is_answered = not cells["prompt"] and len(chat) > 1 and chat[-1]["role"] == "assistant"
            prompts.append(chat_tokens(tokenizer, chat[:-1] if is_answered else chat, as_prompt=True))
    return prompts


def text_prompts(cells: Cells, spec: Spec, classes: list[str], tokenizer: Tokenizer | None) -> Inputs:
    """Inputs whose last position, before any padding, scores the token that comes next."""
    prompts = prompt_tokens(cells, spec, classes, tokenizer)
    longest, limit = max(map(len, prompts)), tokenizer.limit if tokenizer else spec["max_length"]
    if longest > limit:
        raise InputError(f"a text takes {longest} positions, and the model has {limit}. Cut it.")
    return tokenizer.inputs(prompts) if tokenizer else padded(prompts, characters.START)


def _pieces(cells: Cells, rows: np.ndarray, tokenizer: Tokenizer, length: int) -> Iterator[_Labelled]:
    """A long text is cut into several samples, so that each of its tokens is a target once."""
    texts = _plain(cells["text"])
    for row, text in zip(rows, tokenizer.bare([texts[row] for row in rows]), strict=True):
        tokens = _joined(tokenizer.start_tokens, text, tokenizer.end_tokens)
        for first in range(0, len(tokens) - 1, length):
            piece = tokens[first : first + length + 1]
            yield row, piece, piece


def _answers(cells: Cells, rows: np.ndarray, tokenizer: Tokenizer) -> Iterator[_Labelled]:
    """A prompt keeps the tokens that it has in use, even where its end would merge with the answer's start."""
    prompts, answers = _joined_prompts(cells), _plain(cells["text"])
    asked = tokenizer.bare([prompts[row] for row in rows])
    together = tokenizer.bare([prompts[row] + answers[row] for row in rows])
    apart = tokenizer.bare([answers[row] for row in rows])
    for row, prompt, both, alone in zip(rows, asked, together, apart, strict=True):
        follows = len(both) > len(prompt) and np.array_equal(both[: len(prompt)], prompt)
        answer = _joined(both[len(prompt) :] if follows else alone, tokenizer.end_tokens)
        before = [*tokenizer.start_tokens, *prompt] or [tokenizer.any_start]
        yield row, _joined(before, answer), _joined([LEFT_OUT] * len(before), answer)


def _conversations(cells: Cells, rows: np.ndarray, tokenizer: Tokenizer) -> Iterator[_Labelled]:
    for row in rows:
        with _in_row(row):
            prompt = _as_chat([column[row] for column in cells["prompt"]], "user")
            if cells["prompt"] and not prompt:
                prompt = [{"role": "user", "content": ""}]
            chat = prompt + _as_chat([cells["text"][row]], "assistant")
            if not (turns := list(labelled_turns(tokenizer, chat, len(prompt)))):
                raise InputError(
                    "it has no message of the role assistant after a prompt. Give one, or drop it."
                )
        yield from ((row, _joined(tokens), _joined(labels)) for tokens, labels in turns)


def _truncated(samples: list[_Labelled], length: int, test_rows: Any) -> list[_Labelled]:
    kept = [(row, x[:length], y[:length]) for row, x, y in samples if (y[1:length] != LEFT_OUT).any()]
    if samples and not kept:
        raise InputError(
            f"no answer begins within max_length={length} tokens. Raise it, or shorten the prompts."
        )
    if longer := sum(len(tokens) > length for _, tokens, _ in samples):
        tests, kept_tests = (np.isin([row for row, *_ in part], test_rows).sum() for part in (samples, kept))
        log.warning(
            f"{longer:,} of {len(samples):,} samples are longer than max_length={length}, and end there. "
            f"{len(samples) - len(kept):,} of them keep no answer, and are left out, among them "
            f"{tests - kept_tests:,} of the {tests:,} test samples"
        )
    return kept


def _describe_texts(texts: list[str], tokenizer: Tokenizer, length: int) -> list[str]:
    if (empty := sum(not text.strip() for text in texts)) == len(texts):
        raise InputError("text_column holds no text. Name another column.")
    free = length - tokenizer.library.num_special_tokens_to_add()
    may_be_long = [text for text in texts if len(text.encode()) >= free]
    counts = {
        f"texts that are cut at max_length={length}": sum(len(t) > free for t in tokenizer.bare(may_be_long)),
        "rows whose text is empty": empty,
    }
    return ["text in the model's tokens", *(f"{what}: {count:,}" for what, count in counts.items() if count)]


def _chats(column: list[Any]) -> bool:
    for row, cell in enumerate(column):
        with _in_row(row):
            if read_chat(cell):
                return True
    return False


def _as_chat(parts: Any, role: str) -> Chat:
    """Some cells of a row as messages. Plain texts that follow each other make one message of this role."""
    chat: Chat = []
    texts: list[str] = []
    cells: list[Any] = [*parts, []]  # the empty list closes the last texts
    for cell in cells:
        if (messages := read_chat(cell)) is None:
            texts.append(cell)
            continue
        if text := _paragraphs(texts):
            chat.append({"role": role, "content": text})
        chat, texts = chat + messages, []
    return chat


def _plain(column: list[Any]) -> list[str]:
    for row, cell in enumerate(column):
        if not isinstance(cell, str):
            raise InputError(
                f"row {row + 1} holds {cell!r:.60}, and this model takes plain text. Only a pretrained language "
                "model with a chat template can be trained on messages."
            )
    return column


def _joined_prompts(cells: Cells) -> list[str]:
    return list(map(_paragraphs, zip(*map(_plain, cells["prompt"]), strict=True)))


def _paragraphs(texts: Any) -> str:
    return "\n\n".join(text for text in texts if text.strip())


def _joined(*parts: Any) -> np.ndarray:
    return np.concatenate([np.asarray(part, np.int64) for part in parts])


@contextmanager
def _in_row(row: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"row {row + 1}: {error}") from None
