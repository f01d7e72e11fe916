"""Language models from training to their export, whose reference is transformers and peft with no code of ours."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sampling import pairs
from standing_ranks import on_ranks
from tiny_pretrained import LETTERS, TEMPLATE, chat, export, letters, load_export, of_letters
from torch.nn import functional
from using_runs import command, evaluate, predict, read_rows, train

import dfl_dist
from dfl_dist import InputError
from dfl_dist.models.pretrained import open_base

TEXT = {"dataset": "rows.jsonl", "text_column": "text", "clients": 2}
LEARNS = {"optimizer": "adamw", "lr": 0.01, "rounds": 4, "local_epochs": 8, "precision": "fp32"}
LORA = {"finetune": "lora", "lora_rank": 2, "optimizer": "adamw", "lr": 0.03, "rounds": 1}
T5 = {"d_kv": 8, "d_ff": 16, "decoder_start_token_id": 1}


def write_lines(rows, file="rows.jsonl"):
    Path(file).write_text("".join(json.dumps(row) + "\n" for row in rows))


def some_texts(longest=8):
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(LETTERS[8:], size)) for size in [longest, *rng.integers(2, 8, 19)]]
    return [{"text": text, "kind": n % 2} for n, text in enumerate(texts)]


def continuation(model, inputs):
    tokens = model.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
    return " ".join(LETTERS[token] for token in tokens)


@pytest.mark.parametrize("wrapping", ["$A", "<s> $A", "<s> $A </s>"])
def test_an_export_has_the_runs_loss_with_its_own_tokenizer_and_stops(wrapping):
    write_lines([{"text": "a b a c"}] * 20)
    model = of_letters(tokenizer=letters(wrapping), eos_token_id=None)
    line = train(**TEXT | LEARNS, model=model).metrics[-1]
    model, tokenizer = load_export("CausalLM", export()), transformers.AutoTokenizer.from_pretrained("export")
    tokens = torch.tensor([[*tokenizer.encode("a b a c"), 2]])
    assert model(tokens, labels=tokens).loss.item() == pytest.approx(line["test_loss"], abs=1e-5)
    assert continuation(model, tokenizer("a b a", return_tensors="pt")) == "c </s>"


ANSWERS = {"a": "d e", "b c": "f", "c a b": "g h i"}


@pytest.mark.parametrize("form", ["plain", "templated", "messages"])
def test_instructions_are_learnt_and_answered_alike_by_predict_and_the_export(form):
    rows = [{"ask": ask, "more": "", "text": answer} for ask, answer in ANSWERS.items()]
    keys = TEXT | LEARNS | {"dataset": "rows.json", "prompt_column": "ask,more"}
    if form == "messages":
        rows, keys["prompt_column"] = [{"text": chat(*pair)} for pair in ANSWERS.items()], None
    Path("rows.json").write_text(json.dumps(rows * 8, indent=1))
    train(
        **keys,
        model=of_letters(
            tokenizer=letters("<s> $A", None if form == "plain" else TEMPLATE), initializer_range=0.2
        ),
    )
    write_lines(rows if form == "messages" else [{"ask": ask} for ask in ANSWERS])
    answers = predict("rows.jsonl")
    assert [(row["row"], row["prediction"]) for row in answers] == list(
        zip("123", ANSWERS.values(), strict=True)
    )
    assert dfl_dist.load_model("run").generate(list(ANSWERS), max_new_tokens=2) == ["d e", "f", "g h"]
    model, tokenizer = load_export("CausalLM", export()), transformers.AutoTokenizer.from_pretrained("export")
    for ask, answer in ANSWERS.items():
        if form == "plain":
            assert continuation(model, tokenizer(ask, return_tensors="pt")) == f"{answer} </s>"
        else:
            inputs = tokenizer.apply_chat_template(chat(ask), add_generation_prompt=True, return_tensors="pt")
            assert continuation(model, inputs) == f"{answer} <over>"


@pytest.mark.parametrize(("algorithm", "finetune"), pairs(["dfedsam-mgs", "scaffold"], ["lora", "all"]))
def test_a_run_on_answers_resumes_and_reports_the_loss_of_the_answers_alone(algorithm, finetune):
    texts = [row["text"] for row in some_texts()]
    rows = [
        {"ask": texts[n - 1], "text": text, "split": "train" if n < 14 else "test"}
        for n, text in enumerate(texts)
    ]
    write_lines(rows)
    keys = TEXT | {"prompt_column": "ask", "split_column": "split", "model": of_letters()}
    keys |= {"algorithm": algorithm, "finetune": finetune, "lora_rank": 2}
    wanted = train(**keys, out="whole").metrics[-1]["test_loss"]
    train(**keys, rounds=1)
    result, losses = train(**keys), []
    for row in rows[14:]:
        asked, answer = ([LETTERS.index(word) for word in row[name].split()] for name in ("ask", "text"))
        scores = result.model(torch.tensor([[0, *asked, *answer]])).logits[0, len(asked) :]
        losses += functional.cross_entropy(scores, torch.tensor([*answer, 2]), reduction="none").tolist()
    for metrics in (result.metrics[-1], evaluate(), evaluate("--dataset=rows.jsonl")):
        assert metrics["test_loss"] == pytest.approx(wanted, abs=1e-12)
    assert wanted == pytest.approx(np.mean(losses), abs=1e-6)


def test_every_row_is_answered_even_if_its_prompt_is_empty_or_too_long():
    write_lines(some_texts())
    train(**TEXT | LORA, model=of_letters(tokenizer=letters()), precision="bf16")
    write_lines([{"text": text} for text in ("a " * 40, "", "b " * 31, "c")])
    said = command("predict", "run", "rows.jsonl", "--out=answers.csv", "--max_new_tokens=3")[2]
    answers = [row["prediction"].split() for row in read_rows("answers.csv")]
    assert "1 of 4 prompts fill all of the model's 32 positions" in said and "the rows 1\n" in said
    assert len(answers) == 4 and answers[0] == [] and len(answers[2]) <= 1 and len(answers[3]) <= 3


def test_a_model_of_characters_writes_beyond_its_window():
    write_lines([{"text": "abc" * 10}] * 10)
    train(**TEXT | LEARNS | {"lr": 0.003, "local_epochs": 2}, model="transformer", max_length=5)
    assert dfl_dist.load_model("run").generate(["ab", "abca"], max_new_tokens=9) == ["cabcabcab", "bcabcabca"]


ARCHITECTURES = {
    "smollm3": {"tie_word_embeddings": True},  # peft has no list for it
    "falcon": {},  # its linear layers are a subclass
    "mamba2": {"num_heads": 4, "head_dim": 8, "n_groups": 1, "state_size": 4, "chunk_size": 4},
}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_lora_exports_score_as_the_run_merged_or_not(kind):
    write_lines(some_texts())
    keys = TEXT | {"model": of_letters(kind, **ARCHITECTURES[kind]), "precision": "fp32"}
    train(**keys, rounds=1, out="whole")
    for out, more in {"adapter": {}, "merged": {"init_from": "whole"}}.items():
        train(**keys | LORA | more, out=f"run-{out}")
        adapters = [w for name, w in dfl_dist.load_weights(f"run-{out}").items() if "lora_B" in name]
        assert adapters and all(weight.any() for weight in adapters)
        model = load_export("CausalLM", export(run=f"run-{out}", out=out))
        assert Path(out, "adapter_config.json").exists() == (out == "adapter")
        ours = dfl_dist.load_model(f"run-{out}")(["a b c"])
        torch.testing.assert_close(model(torch.tensor([[0, 8, 9, 10]])).logits, ours, rtol=0, atol=1e-5)


@pytest.mark.parametrize("finetune", ["lora", "all"])
def test_an_export_holds_the_bases_settings_and_says_that_its_run_was_unfinished(finetune):
    write_lines(some_texts())
    base = Path(of_letters(tokenizer=letters("$A", "{{ messages[0].content }} <over>")))
    (base / "generation_config.json").write_text('{"temperature": 0.5, "eos_token_id": 3}')
    (base / "processor_config.json").write_text('{"image_seq_length": 4}')
    train(**TEXT | LORA | {"finetune": finetune}, model=str(base))
    assert "unfinished" not in command("export", "run", "--out=finished")[2]
    summary = json.loads(Path("run/summary.json").read_text())
    summary["resolved"]["rounds"], summary["status"] = 5, "interrupted"
    Path("run/summary.json").write_text(json.dumps(summary))
    for said in (command("export", "run", "--out=export")[2], Path("export/README.md").read_text()):
        assert "unfinished run, which stopped after round 1 of 5" in said
    for name in ("chat_template.jinja", "processor_config.json"):
        assert Path("export", name).read_text() == (base / name).read_text()
    generation = load_export("CausalLM").generation_config
    assert (generation.temperature, generation.eos_token_id, generation.use_cache) == (0.5, [3, 2, 7], True)
    (base / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(InputError, match="not the files"):
        dfl_dist.load_model("run")


@pytest.mark.parametrize(("kind", "head", "limit"), [("roberta", "MaskedLM", 30), ("bert", "MaskedLM", 32)])
def test_a_long_text_is_cut_to_the_positions_that_the_model_can_use(kind, head, limit):
    write_lines(rows := some_texts(longest=50))
    train(**TEXT, target_column="kind", model=of_letters(kind, head, letters("<s> $A </s>")), rounds=1)
    model, tokenizer = (
        load_export("SequenceClassification", export()),
        transformers.AutoTokenizer.from_pretrained("export"),
    )
    x = tokenizer(rows[0]["text"], truncation=True, return_tensors="pt")
    assert x["input_ids"].shape == (1, limit)
    torch.testing.assert_close(
        model(**x).logits, dfl_dist.load_model("run")(rows[:1]), check_dtype=False, rtol=0, atol=1e-5
    )


@pytest.mark.parametrize(("stated", "wanted"), [(3, 3), (None, 2)])
def test_a_composite_config_gives_the_limit_and_the_padding_token(stated, wanted):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": len(LETTERS), "num_key_value_heads": 2, "head_dim": 4}
    text |= {"max_position_embeddings": 16, "pad_token_id": stated}
    vision = sizes | {"image_size": 4, "patch_size": 2}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained("gemma")
    letters("<s> $A", pad_token=None).save_pretrained("gemma")
    write_lines(rows := some_texts(longest=50))
    train(**TEXT | LORA, target_column="kind", model="gemma", precision="fp32")
    tokenizer = open_base("gemma").tokenizer()
    assert (tokenizer.limit, tokenizer.library.pad_token_id) == (16, wanted)
    ours = dfl_dist.load_model("run")
    torch.testing.assert_close(
        ours(rows[:3]), torch.cat([ours([row]) for row in rows[:3]]), rtol=0, atol=1e-5
    )


def test_a_classifier_that_counts_end_tokens_takes_a_text_that_spells_one():
    write_lines(rows := [*some_texts(), {"text": "a <s> b </s> c", "kind": 0}])
    train(
        **TEXT, target_column="kind", model=of_letters("t5", "Seq2SeqLM", letters("$A </s>"), **T5), rounds=1
    )
    ours = dfl_dist.load_model("run")
    torch.testing.assert_close(ours(rows[-2:])[1], ours(["a x x b x x c"])[0])  # x is unknown too
    assert "exported tokenizer as a special token" in command("export", "run", "--out=export")[2]


def test_an_encoder_decoder_is_refused_by_name_unless_it_is_told_to_tag():
    write_lines(some_texts())
    model = of_letters("t5", "Seq2SeqLM", letters("$A </s>"), **T5)
    with pytest.raises(InputError, match="encoder-decoder"):
        train(**TEXT, model=model)
    for labels in (None, [9, 2], [9, 2, -100]):
        rows = [{"input_ids": [8 + n, 10, 2]} | ({"labels": labels} if labels else {}) for n in range(9)]
        with pytest.raises(InputError, match="encoder-decoder"):
            train({"dataset": (rows, rows)}, model=model)
    assert train({"dataset": (rows, rows)}, model=model, task="per-position", rounds=1).status == "finished"


def test_a_column_that_the_model_would_drop_is_refused():
    rows = [
        {"input_ids": [8 + n, 10, 2], "position_ids": [0, 1, 2], "loss_mask": [0, 1, 1]} for n in range(9)
    ]
    module = transformers.AutoModelForCausalLM.from_pretrained(of_letters())
    for objects in ({}, {"model": module}):
        with pytest.raises(InputError, match="LlamaForCausalLM has no input loss_mask,"):
            train({"dataset": (rows, rows)} | objects, model="llama")


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_a_stored_run_keeps_its_adapters_where_lora_would_no_longer_put_them(monkeypatch):
    write_lines(some_texts())
    keys = TEXT | LORA | {"model": of_letters("smollm3", tie_word_embeddings=True)}
    with monkeypatch.context() as patch:
        patch.setattr("dfl_dist.models.finetuning.choose_layers", lambda *_: ["lm_head"])
        wanted = train(**keys | {"rounds": 2}, out="whole").metrics[-1]["test_loss"]
        train(**keys)
    assert train(**keys | {"rounds": 2}).metrics[-1]["test_loss"] == wanted
    assert evaluate()["test_loss"] == pytest.approx(wanted, abs=1e-12)
    assert train(**keys | {"lr": 0}, init_from="run", out="next").metrics[-1]["test_loss"] == pytest.approx(
        wanted
    )


def test_a_completion_mask_keeps_the_prompt_out_of_the_loss():
    tokens = np.random.default_rng(0).integers(8, 28, (9, 6))
    rows = [{"input_ids": row, "completion_mask": [0, 0, 0, 0, 1, 1]} for row in tokens.tolist()]
    result = train({"dataset": (rows, rows)}, model=of_letters(), rounds=1)
    x = torch.from_numpy(tokens)
    loss = functional.cross_entropy(result.model(x).logits[:, 3:5].transpose(1, 2), x[:, 4:])
    assert result.metrics[-1]["test_loss"] == pytest.approx(loss.item(), abs=1e-6)
    write_lines(rows)
    Path("rows.json").write_text(json.dumps(rows, indent=1))
    wanted = train({"dataset": (rows, None)}, model="llama", rounds=1, out="python").metrics[-1]["test_loss"]
    for file in ("rows.jsonl", "rows.json"):
        assert (
            train(dataset=file, model="llama", rounds=1, out=f"of-{file}").metrics[-1]["test_loss"] == wanted
        )


@pytest.mark.parametrize(("suffix", "length"), [("jsonl", None), ("json", 5)])
def test_tokens_in_named_splits_are_cut_to_max_length_and_evaluated_whole(suffix, length):
    rng, splits = np.random.default_rng(0), {}
    Path("tokens").mkdir()
    for name, sizes in {"train": [4, 5, 6, 7, 8, 9], "val": [5, 7], "test": [7, 7, 7]}.items():
        splits[name] = rows = [
            {
                "input_ids": rng.integers(8, 28, size).tolist(),
                "completion_mask": (np.arange(size) > 2 * n).tolist(),
            }
            for n, size in enumerate(sizes)
        ]
        for row in rows:
            row["completion_mask"][-1] = True
        text = json.dumps(rows) if suffix == "json" else "\n".join(map(json.dumps, rows))
        Path(f"tokens/{name}.{suffix}").write_text(text)
    result = train(dataset="tokens", model=of_letters(), rounds=1, clients=2, max_length=length)
    for name in ("val", "test"):
        losses = []
        for row in splits[name]:
            x, counts = (torch.tensor(row[column][:length]) for column in ("input_ids", "completion_mask"))
            scores = result.model(x[None]).logits[0, :-1]
            losses += functional.cross_entropy(scores, x[1:], reduction="none")[counts[1:]].tolist()
        found = result.metrics[-1][f"{name}_loss"], evaluate(f"--dataset=tokens/{name}.{suffix}")["test_loss"]
        assert found == pytest.approx([np.mean(losses)] * 2, abs=1e-6)


def _losses(keys):
    return {name: value for name, value in train(**keys).metrics[-1].items() if name.endswith("loss")}


def test_a_run_on_answers_resumes_on_two_ranks_as_on_one():
    write_lines([{"ask": row["text"][::-1], "text": row["text"]} for row in some_texts()])
    keys = TEXT | LORA | {"prompt_column": "ask", "model": of_letters(), "clients": 3, "val_fraction": 0.3}
    wanted = _losses(keys | {"rounds": 2, "out": "whole"})
    train(**keys)
    assert len(wanted) >= 3 and on_ranks(2, _losses, keys | {"rounds": 2}) == pytest.approx(wanted, rel=1e-6)


def test_json_lines_keep_the_text_that_a_spreadsheet_would_run():
    write_lines([{"text": "ab- x" * 6}] * 10)
    train(**TEXT | LEARNS | {"lr": 0.003, "local_epochs": 2}, model="transformer", max_length=5)
    write_lines([{"text": "ab"}])
    words = "predict", "run", "rows.jsonl", "--max_new_tokens=3"
    assert "end in .jsonl" in command(*words, "--out=answers.csv")[2]
    assert read_rows("answers.csv")[0]["prediction"] == "'- x"
    assert [command(*words, "--out=answers.jsonl")[::2] for _ in range(2)] == [(0, "")] * 2
    assert json.loads(Path("answers.jsonl").read_text())["prediction"] == "- x"


def test_the_test_samples_that_lose_their_answers_are_counted(caplog):
    splits, sizes = ["train"] * 5 + ["test"] * 3, [1, 2, 3, 2, 9, 1, 9, 9]
    write_lines([{"ask": "a " * n, "text": "b", "split": s} for n, s in zip(sizes, splits, strict=True)])
    train(**TEXT, prompt_column="ask", split_column="split", model=of_letters(), max_length=6, rounds=1)
    assert "3 of them keep no answer, and are left out, among them 2 of the 3 test samples" in caplog.text
