"""Reads a model's tokenizer, tells the model where its texts stop, and writes the tokenizer as a run used it."""

import logging
from pathlib import Path
from typing import Any

from dfl_dist.data.text.chats import end_of_turn
from dfl_dist.data.text.tokens import Tokenizer
from dfl_dist.errors import some
from dfl_dist.models.pretrained.inputs import most_tokens


def read_tokenizer(folder: Path, config: Any, is_stock: bool, **options: Any) -> Tokenizer | None:
    """None for a folder without one, which can still train on tokens."""
    import transformers

    if not any(any(folder.glob(name)) for name in ("tokenizer.json", "vocab.*", "*.model")):
        return None
    library = transformers.AutoTokenizer.from_pretrained(folder, **options)
    for name in ("eos_token_id", "pad_token_id"):
        stated = [n for n in _listed(getattr(config.get_text_config(), name, None)) if 0 <= n < len(library)]
        if getattr(library, name) is None and stated and not is_stock:
            setattr(library, name, stated[0])
    library.pad_token = library.pad_token or library.eos_token  # GPT-2 has none
    library.padding_side, library.split_special_tokens = "right", False
    # Otherwise added words that are not special, such as <think>, would be spelled out in a message too.
    library.chat_control_tokens = library.chat_control_tokens or []
    return Tokenizer.of(library, min(library.model_max_length, most_tokens(config)), is_stock)


def set_stops(generation: Any, tokenizer: Tokenizer) -> None:
    """Makes a generation config stop at each token with which training ends a text."""
    stops = [*_listed(generation.eos_token_id), *tokenizer.end_tokens]
    if tokenizer.library.chat_template:
        stops += end_of_turn(tokenizer)
    generation.eos_token_id = list(dict.fromkeys(stops)) or None
    generation.pad_token_id = tokenizer.library.pad_token_id


def save_tokenizer(tokenizer: Tokenizer, max_length: int | None, generates: bool, folder: Path) -> None:
    from tokenizers.processors import TemplateProcessing

    library = tokenizer.library
    library.model_max_length = tokenizer.limit if generates else max_length or tokenizer.limit
    if library.chat_template:
        library.sanitize_control_tokens = True
    elif not (generates or tokenizer.is_stock):
        library.split_special_tokens = library.init_kwargs["split_special_tokens"] = True
    if generates and library.is_fast and library.encode("") != list(tokenizer.start_tokens):
        # A tokenizer that closes each text with the end token would close a prompt too.
        opening = [(library.convert_ids_to_tokens(token), token) for token in tokenizer.start_tokens]
        template = [*(word for word, _ in opening), "$A"]
        library.backend_tokenizer.post_processor = TemplateProcessing(template, special_tokens=opening)
    library.save_pretrained(folder)
    if not (generates and library.chat_template):  # messages go through the template, which keeps them text
        _warn_of_spellings(tokenizer)


def _warn_of_spellings(tokenizer: Tokenizer) -> None:
    words = list(tokenizer.special.values())
    if differing := [
        word
        for word, in_run in zip(words, tokenizer.bare(words), strict=True)
        if tokenizer.library.encode(word, add_special_tokens=False) != in_run.tolist()
    ]:
        logging.getLogger(__name__).warning(
            f"the run reads {some(differing)} inside a text as text, and the exported tokenizer as a special "
            "token. The export scores texts with such a spelling differently"
        )


def _listed(tokens: int | list[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else list(tokens or ())
