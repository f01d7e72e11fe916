"""The tokens and labels of texts, prompts and conversations. In the expected samples, a target is marked by `+`."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import transformers
from sampling import pairs
from tiny_pretrained import LETTERS, TEMPLATE, chat, letters

from dfl_dist.data.text.samples import fit_text, has_text, prompt_tokens, text_samples
from dfl_dist.data.text.tokens import Tokenizer
from dfl_dist.errors import InputError


def fitted(library, texts, *prompts, length=None, labelled=False):
    tokenizer, cells = Tokenizer.of(library, 64), {"text": texts, "prompt": list(prompts)}
    settings = SimpleNamespace(tokenizer=tokenizer, max_length=length)
    spec, classes, _ = fit_text(cells, np.flatnonzero(has_text(cells)), settings, labelled)
    return cells, spec, classes, tokenizer


def samples(library, *columns, **options):
    x, y, _ = text_samples(*fitted(library, *columns, **options), False)
    found = []
    for inputs, mask, targets in zip(*x.tensors, y, strict=True):
        count = int(mask.sum())
        assert (targets[count:] == -100).all()
        inputs, targets = inputs[:count].tolist(), targets[:count].tolist()
        assert all(target in (-100, token) for target, token in zip(targets, inputs[1:], strict=False))
        words = library.convert_ids_to_tokens([*inputs, max(targets[-1], 0)])
        found.append(
            " ".join(w if t == -100 else f"+{w}" for w, t in zip(words, [-100, *targets], strict=True))
        )
    return found


def prompts(library, *columns):
    return [" ".join(library.convert_ids_to_tokens(row)) for row in prompt_tokens(*fitted(library, *columns))]


def characters(chat_template=None):
    """A tokenizer that can spell anything, and merges `ab`."""
    vocabulary = {token: n for n, token in enumerate([*map(chr, range(33, 127)), " ", "\n", "ab"])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("a", "b")]))
    core.add_special_tokens(["<s>", "<user>", "<assistant>", "<over>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", chat_template=chat_template
    )


@pytest.mark.parametrize("wrapping", ["$A", "<s> $A", "$A </s>", "<s> $A </s>"])
def test_a_text_has_the_tokenizers_start_and_one_end(wrapping):
    library, start = letters(wrapping), "<s> " if wrapping.startswith("<s>") else ""
    assert samples(library, ["a b", " ", "c"]) == (
        ["<s> +a +b +</s>", "<s> +c +</s>"] if start else ["a +b +</s>", "c +</s>"]
    )
    assert samples(library, ["c d"], ["a b"]) == [f"{start}a b +c +d +</s>"]
    assert prompts(library, ["a b"]) == prompts(library, ["c d"], ["a b"]) == [f"{start}a b"]


def test_every_token_of_a_long_text_is_a_target_once():
    rng, library = np.random.default_rng(0), letters("<s> $A")
    texts = [" ".join(rng.choice(LETTERS[8:], size)) for size in rng.integers(0, 20, 30)]
    for length in (2, 3, 7, 19, 20):
        x, y, origins = text_samples(*fitted(library, texts, length=length), False)
        assert x.shape[1] <= length
        for row, text in enumerate(texts):
            targets = [LETTERS[token] for token in y[origins == row].flatten() if token != -100]
            assert targets == ([*text.split(), "</s>"] if text else [])


def test_several_prompts_are_paragraphs_and_an_empty_one_is_skipped():
    found = samples(characters(), ["z", "z", "z"], ["x", "x", ""], ["y", " ", ""])
    assert found == ["x \n \n y +z +</s>", "x +z +</s>", "</s> +z +</s>"]


def test_a_prompt_keeps_its_tokens_where_they_would_merge_with_the_answers():
    assert samples(characters(), ["bab"], ["ca"]) == ["c a +b +ab +</s>"]


def test_a_long_answer_is_cut_and_a_sample_without_one_is_left_out(caplog):
    columns = ["d e f", "d", "d"], ["a b", "a b c a", "a"]
    assert samples(letters(), *columns, length=4) == ["a b +d +e", "a +d +</s>"]
    assert "2 of 3 samples are longer than max_length=4" in caplog.text
    with pytest.raises(InputError, match="no answer begins within max_length=2"):
        samples(letters(), ["d"], ["a b"], length=2)


FORMS = {
    "messages": list,
    "JSON": json.dumps,
    "as Python prints": repr,
    "ShareGPT": lambda messages: [
        {"from": {"user": "human", "assistant": "gpt"}.get(m["role"], m["role"]), "value": m["content"]}
        for m in messages
    ],
}


@pytest.mark.parametrize(("form", "wrapping"), pairs(FORMS, ["$A", "<s> $A </s>"]))
def test_the_assistants_turns_are_the_targets(form, wrapping):
    library = letters(wrapping, TEMPLATE)
    cell = FORMS[form]([{"role": "system", "content": "s"}, *chat("a", "b c", "d", "e")])
    asked = "<s> <system> s <over> <user> a <over> <assistant> +b +c +<over> <user> d <over> <assistant>"
    assert samples(library, [cell]) == [f"{asked} +e +<over>"]
    assert prompts(library, [cell]) == [asked.replace("+", "")]


def test_a_prompt_and_its_answer_go_through_the_template():
    library, asked = letters("<s> $A", TEMPLATE), "<s> <user> a <over> <assistant>"
    for columns in [(["b"], ["a"]), ([chat("a", "b")[1:]], [chat("a")])]:
        assert samples(library, *columns) == [f"{asked} +b +<over>"]
        assert prompts(library, *columns) == [asked]
    assert samples(library, ["d"], [chat("a", "b", "c")]) == [
        f"{asked} b <over> <user> c <over> <assistant> +d +<over>"
    ]
    assert samples(library, ["a b"]) == ["<s> +a +b +</s>"]


def test_a_template_that_rewrites_earlier_turns_gives_a_sample_for_each():
    thinking = TEMPLATE.replace(
        "{{ m.content }}", "{{ 't ' if loop.last and m.role != 'user' }}{{ m.content }}"
    )
    assert samples(letters("$A", thinking), [chat("a", "b", "c", "d")]) == [
        "<s> <user> a <over> <assistant> +t +b +<over>",
        "<s> <user> a <over> <assistant> b <over> <user> c <over> <assistant> +t +d +<over>",
    ]


def test_a_special_tokens_spelling_stays_text():
    assert samples(characters(), ["x</s>"]) == ["x +< +/ +s +> +</s>"]
    assert samples(
        characters(TEMPLATE.replace("> {{", ">{{").replace("} <", "}<")), [chat("<s>", "</s>")]
    ) == ["<s> <user> < s > <over> <assistant> +< +/ +s +> +<over>"]


def test_a_spelling_that_is_a_word_of_the_vocabulary_stays_text_too():
    library, unknown = letters("<s> $A </s>", TEMPLATE), "<unk> <unk>"
    x, *_ = text_samples(*fitted(library, ["<s> a </s> b"], labelled=True), True)
    assert " ".join(library.convert_ids_to_tokens(x.tensors[0][0])) == f"<s> {unknown} a {unknown} b </s>"
    assert prompts(library, [chat("<over> a", "b")]) == [f"<s> <user> {unknown} a <over> <assistant>"]


@pytest.mark.parametrize(
    ("template", "cells", "message"),
    [
        (None, [chat("a", "b")], "row 1: .* has no chat template"),
        (TEMPLATE, [chat("a", "b"), chat("a")], "row 2: it has no message of the role assistant"),
        (TEMPLATE, [chat("a", "b"), "a b"], "row 2: it has no message of the role assistant"),
        (TEMPLATE, ["a", [8, 9]], r"row 2: it holds \[8, 9\]"),
        (TEMPLATE, ['[{"role": "user"'], "row 1: its messages cannot be read"),
        ("{{ raise_exception('Roles must alternate') }}", [chat("a", "b")], "refuses .*Roles must alternate"),
    ],
)
def test_refusals_name_the_row(template, cells, message):
    with pytest.raises(InputError, match=message):
        samples(letters("$A", template), cells)
