"""What a model of transformers does with its inputs: which it reads, and how many tokens it takes."""

import inspect
from typing import Any

import torch

from dfl_dist.data.inputs import Bundle, Inputs
from dfl_dist.errors import InputError, some


def refuse_unread(module: Any, x: Inputs) -> None:
    """transformers' models take any keyword, and drop those that they do not know."""
    model = module.get_base_model() if type(module).__module__ == "peft.peft_model" else module
    if not (
        isinstance(x, Bundle) and getattr(type(model).forward, "__module__", "").startswith("transformers.")
    ):
        return
    read = inspect.signature(type(model).forward).parameters
    if unread := [name for name in x.names or () if name not in read and name != "attention_mask"]:
        raise InputError(
            f"model: {type(model).__name__} has no input {some(unread)}, and would drop it in silence. Remove it "
            "from the samples."
        )


def most_tokens(config: Any) -> int:
    import transformers

    text = config.get_text_config()
    positions = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None) or 10**9
    if type(text) not in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        return positions
    with torch.device("meta"):  # RoBERTa and its kin count positions from after the padding token
        parts = transformers.AutoModel.from_config(text).named_modules()
    taken = [
        getattr(part, "padding_idx", None) for name, part in parts if name.endswith(".position_embeddings")
    ]
    return positions - max((index + 1 for index in taken if index is not None), default=0)
