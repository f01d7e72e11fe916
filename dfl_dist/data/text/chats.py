"""Turns conversations into tokens by a model's chat template, and finds the assistant's turns in them."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils._pytree import tree_leaves, tree_map_only

from dfl_dist.data.dataset import LEFT_OUT
from dfl_dist.data.text.tokens import Tokenizer
from dfl_dist.errors import InputError, brief

Chat = list[dict[str, Any]]
_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content|from|value)\1\s*:""")
_NAMES = {"from": "role", "value": "content"}  # ShareGPT's
_ROLES = {"human": "user", "gpt": "assistant"}


def read_chat(cell: Any) -> Chat | None:
    """The messages in a cell, or None for plain text. A CSV file holds them as JSON, or as Python prints them."""
    if isinstance(cell, str):
        if not (quoted := _AS_TEXT.match(cell)):
            return None
        try:
            cell = json.loads(cell) if quoted[1] == '"' else ast.literal_eval(cell.strip())
        except (ValueError, SyntaxError) as error:
            raise InputError(f"its messages cannot be read ({brief(error)}). Give them as JSON.") from None
    chat: list[Any] = [
        {_NAMES.get(key, key): value for key, value in message.items()}
        if isinstance(message, Mapping)
        else {}
        for message in (cell if isinstance(cell, list | tuple) else [cell])
    ]
    if not all(isinstance(message.get("role"), str) for message in chat):
        raise InputError(
            f"it holds {cell!r:.60}. Give a text, or a list of messages that each have a role and a content."
        )
    return [message | {"role": _ROLES.get(message["role"], message["role"])} for message in chat]


def chat_tokens(tokenizer: Tokenizer, chat: Chat, as_prompt: bool) -> list[int]:
    """A prompt ends with the opening of the assistant's turn."""
    if not tokenizer.library.chat_template:
        raise InputError(
            "it holds messages, and the model has no chat template. Give an instruction-tuned model, or plain "
            "texts as prompt_column and text_column."
        )
    spells = any(isinstance(part, str) and tokenizer.spellings.search(part) for part in tree_leaves(chat))
    try:
        return tokenizer.library.apply_chat_template(
            tree_map_only(str, tokenizer.as_text, chat) if spells else chat,
            add_generation_prompt=as_prompt,
            sanitize_control_tokens=spells,
            return_dict=False,
            tokenizer_kwargs={"verbose": False},
        )
    except Exception as error:  # a template may raise anything
        raise InputError(f"the model's chat template refuses its messages ({brief(error)}).") from None


def labelled_turns(tokenizer: Tokenizer, chat: Chat, first: int) -> Iterator[tuple[list[int], list[int]]]:
    """Tokens and labels for the assistant's turns from message `first` on.

    Each turn is learnt after the very tokens that prompt it in use. That makes one sample, unless the template
    rewrites earlier turns, as one does that drops their reasoning.
    """
    tokens: list[int] = []
    labels: list[int] = []
    for turn in range(max(first, 1), len(chat)):
        if chat[turn]["role"] != "assistant":
            continue
        prompt, answered = (
            chat_tokens(tokenizer, chat[:turn], True),
            chat_tokens(tokenizer, chat[: turn + 1], False),
        )
        if answered[: len(tokens)] != tokens:
            yield tokens, labels
            labels = []
        differing = (n for n, (a, b) in enumerate(zip(prompt, answered, strict=False)) if a != b)
        asked = max(next(differing, min(len(prompt), len(answered))), len(labels))
        tokens, labels = answered, labels + [LEFT_OUT] * (asked - len(labels)) + answered[asked:]
    if tokens:
        yield tokens, labels


def end_of_turn(tokenizer: Tokenizer) -> list[int]:
    """The special token with which the template closes an answer, if any. It need not be the end token."""
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "ANSWER"}]
    after = tokenizer.library.apply_chat_template(chat, tokenize=False).rpartition("ANSWER")[2]
    closing = tokenizer.spellings.search(after)
    return [tokenizer.library.convert_tokens_to_ids(closing[0])] if closing else []
