"""Tiny pretrained models in folders, made from a config, with a table of texts for them."""

import re
from pathlib import Path

import numpy as np
import torch
from paths import ROOT
from using_runs import command, write_rows

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = ["card", "cash", "loan", "my", "is", "lost", "the", "where", "new", "fee"]
TEXT = {"dataset": "texts.csv", "text_column": "text", "client_column": "bank", "split_column": "split"}
TEXT |= {"target_column": "topic"}
LETTERS = [
    "<s>",
    "<pad>",
    "</s>",
    "<unk>",
    "<system>",
    "<user>",
    "<assistant>",
    "<over>",
    *"abcdefghijklmnopqrst",
]
# It writes the start token itself, and closes a turn with another token than the tokenizer's end.
TEMPLATE = "<s>{% for m in messages %} <{{ m.role }}> {{ m.content }} <over>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %} <assistant>{% endif %}"
_SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def bert(folder="bert", seed=0, kind="BertModel"):
    import transformers

    torch.manual_seed(seed)
    config = transformers.BertConfig(
        vocab_size=15,
        max_position_embeddings=12,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
        initializer_range=0.5,
        **_SIZES,
    )
    getattr(transformers, kind)(config).save_pretrained(folder)
    vocabulary = {token: number for number, token in enumerate(SPECIAL + WORDS)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return folder


def gpt2(folder="gpt2"):
    """Like the real one, it has no token for padding, adds none to a text, and ties its head to its embedding."""
    import tokenizers
    import transformers

    vocabulary = {token: number for number, token in enumerate([*WORDS, "<unk>", "<end>"])}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, eos_token="<end>").save_pretrained(folder)
    sizes = {"vocab_size": 12, "n_positions": 12, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=11, eos_token_id=11, initializer_range=0.5)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


def letters(wrapping="$A", chat_template=None, **named):
    """A tokenizer with a token for each of the words a to t, which wraps a text as a post-processor's template says."""
    import tokenizers
    import transformers

    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(LETTERS)}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.post_processor = tokenizers.processors.TemplateProcessing(
        wrapping, special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    core.add_special_tokens(LETTERS[4:8])
    named = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"} | named
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=chat_template, **named)


def of_letters(kind="llama", head="CausalLM", tokenizer=None, **settings):
    """A folder with a model of this type for `letters`, which has 32 positions."""
    import transformers

    sizes = _SIZES | {"hidden_size": 16, "num_key_value_heads": 2, "max_position_embeddings": 32}
    tokens = {"vocab_size": len(LETTERS), "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes | tokens | settings)
    getattr(transformers, f"AutoModelFor{head}").from_config(config).save_pretrained(kind)
    (letters("<s> $A") if tokenizer is None else tokenizer).save_pretrained(kind)
    return kind


def chat(*texts):
    """The user and the assistant take turns."""
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def vit(folder="vit"):
    import transformers

    config = transformers.ViTConfig(image_size=8, patch_size=4, initializer_range=0.5, num_labels=7, **_SIZES)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    scaling = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}
    transformers.ViTImageProcessor(size={"height": 8, "width": 8}, **scaling).save_pretrained(folder)
    return folder


def timm_resnet(folder="resnet"):
    import timm

    images = {"input_size": (3, 16, 16), "mean": (0.1, 0.2, 0.3), "std": (0.4, 0.5, 0.6)}
    model = timm.create_model("test_resnet", num_classes=7, channels=(4, 4, 4, 4), zero_init_last=False)
    timm.models.save_for_hf(model, folder, safe_serialization=True, data_config=images)
    return folder


def export(*words, run="run", out="export"):
    code, _, err = command("export", run, f"--out={out}", *words)
    assert code == 0, err
    return out


def load_export(kind, folder="export"):
    """By the manual's own code, which knows nothing of the run."""
    import transformers

    loader = getattr(transformers, f"AutoModelFor{kind}")
    if not Path(folder, "adapter_config.json").exists():
        return loader.from_pretrained(folder)
    manual = (ROOT / "docs" / "pretrained.md").read_text(encoding="utf-8")
    exec(re.search(r"```text\n(from peft .*?)```", manual, re.DOTALL)[1], recipe := {})
    return recipe["load_adapter"](folder, loader)


def texts(file="texts.csv"):
    """Texts of 2 to 7 words from three banks, whose first word is their topic."""
    rng = np.random.default_rng(0)
    rows = [
        {
            "text": " ".join([WORDS[n % 3], *rng.choice(WORDS[3:], rng.integers(1, 7))]),
            "topic": WORDS[n % 3],
            "amount": n % 3 + 0.5,
            "bank": "abc"[n // 3 % 3],
            "split": "train" if n < 27 else "test",
        }
        for n in range(45)
    ]
    write_rows(file, rows)
    return rows
