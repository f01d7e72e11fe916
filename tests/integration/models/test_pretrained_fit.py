"""A pretrained model keeps what its outputs and its pixels mean, in a run and in an export."""

import json
from pathlib import Path

import datasets
import peft
import pytest
import timm
import torch
import transformers
from tiny_pretrained import TEXT, WORDS, bert, export, gpt2, load_export, texts, timm_resnet, vit
from using_runs import command, evaluate, pictures, train

import dfl_dist
from dfl_dist import InputError
from dfl_dist.data.settings import DataSettings
from dfl_dist.data.sources.loading import load_dataset
from dfl_dist.models.pretrained import open_base

LORA = {"finetune": "lora", "lora_rank": 2, "rounds": 1}
SETTINGS = DataSettings("python", "", "auto", "any:model", 0, {})


def squares():
    return {name: x[:, :4, :4] if x.ndim == 4 else x for name, x in pictures().items()}


def resnet(processor=None, labels=7):
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"}
    config = transformers.ResNetConfig(**sizes, num_labels=labels)
    transformers.ResNetForImageClassification(config).save_pretrained("resnet")
    (processor or transformers.ViTImageProcessor(size={"height": 4, "width": 4})).save_pretrained("resnet")
    return "resnet"


def classifier(labels):
    """Its hidden layers are as wide as its output if it has 8 labels."""
    sizes = {
        "vocab_size": 15,
        "dim": 8,
        "n_layers": 1,
        "n_heads": 2,
        "hidden_dim": 8,
        "initializer_range": 0.5,
    }
    config = transformers.DistilBertConfig(**sizes, id2label=dict(enumerate(labels)))
    model = transformers.DistilBertForSequenceClassification(config).eval()
    model.classifier.bias.data.normal_()
    model.save_pretrained(bert("tuned"))
    return model


def tokenised(names, labels):
    rows = [
        {"input_ids": [2, 5 + n % 3], "attention_mask": [1, 1], "label": y} for n, y in enumerate(labels * 4)
    ]
    part = datasets.Dataset.from_list(rows).cast_column("label", datasets.ClassLabel(names=names))
    return datasets.DatasetDict(train=part, test=part)


@pytest.mark.parametrize("buffers", ["average", "frozen"])
def test_a_lora_export_has_the_runs_batch_norm(buffers, monkeypatch):
    arrays = squares()
    train({"dataset": arrays}, model=resnet(labels=3), buffers=buffers, **LORA)
    said = command("export", "run", "--out=export")[2]
    is_adapter = Path("export/adapter_config.json").exists()
    assert is_adapter == (buffers == "frozen") == ("whole model" not in said)
    x = transformers.AutoImageProcessor.from_pretrained("export")(
        list(arrays["x_test"]), input_data_format="channels_last", return_tensors="pt"
    )
    ours = dfl_dist.load_model("run")(arrays["x_test"]).float()
    torch.testing.assert_close(
        load_export("ImageClassification").float()(**x).logits, ours, rtol=0, atol=1e-5
    )
    if is_adapter:
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # peft would ask the Hub for a tokenizer
        model = peft.AutoPeftModel.from_pretrained("export")
        torch.testing.assert_close(model(**x).logits, ours, rtol=0, atol=1e-5)


def test_a_stored_head_answers_by_its_labels_names_in_the_run_in_use_and_exported():
    rows, stored = [row["text"] for row in texts()], classifier(["LOAN", "Card", "cash"])
    keys = TEXT | LORA | {"model": "tuned", "lr": 0, "algorithm": "dfedavg", "local_epochs": 1, "out": "run"}
    code, out, err = command("train", *(f"--{name}={value}" for name, value in keys.items()))
    assert code == 0 and "kept, with its outputs matched" in out + err
    x = transformers.AutoTokenizer.from_pretrained("tuned")(rows, padding=True, return_tensors="pt")
    theirs, exported = stored(**x).logits[:, [1, 2, 0]], load_export("SequenceClassification", export())
    assert exported.config.id2label == dict(enumerate(WORDS[:3]))
    for scores in (dfl_dist.load_model("run")(rows), exported(**x).logits):
        torch.testing.assert_close(scores, theirs, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("labels", "classes", "order"),
    [
        ("bcdefgha", "abcdefgh", [7, 0, 1, 2, 3, 4, 5, 6]),
        ("aAb", "Aab", [1, 0, 2]),
        ("cab", "012", [0, 1, 2]),
        (["LABEL_0", "LABEL_1"], "ab", [0, 1]),
        ("cab", "abd", None),
        ("cab", "ab", None),
    ],
)
def test_a_stored_head_is_reordered_kept_or_drawn(labels, classes, order):
    stored, base = classifier(labels), open_base("tuned")
    module, x = base.build("classification", (3,), list(classes)).eval(), torch.tensor([[2, 5, 3]])
    assert base.head_origin.startswith("kept" if order else "drawn")
    if order:
        torch.testing.assert_close(module(x).logits, stored(x).logits[:, order])
    else:
        assert not torch.isin(module.classifier.weight, stored.classifier.weight).any()


def test_timms_head_is_reordered_by_its_label_names():
    file = Path(timm_resnet(), "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"label_names": list("BCDEFGA")}))
    stored, x = timm.create_model("local-dir:resnet", pretrained=True).eval(), torch.randn(2, 3, 16, 16)
    module = open_base("resnet").build("classification", (3, 16, 16), list("abcdefg")).eval()
    torch.testing.assert_close(module(x), stored(x)[:, [6, 0, 1, 2, 3, 4, 5]])


def test_the_manuals_recipe_serves_a_decoders_batch_with_several_labels_from_a_base_in_bf16():
    rows = [row | {"a": n % 2, "b": n % 3 % 2} for n, row in enumerate(texts())]
    transformers.AutoModelForCausalLM.from_pretrained(gpt2()).bfloat16().save_pretrained("gpt2")
    keys = TEXT | LORA | {"target_column": "a,b", "task": "multilabel", "model": "gpt2"}
    train({"dataset": datasets.Dataset.from_list(rows)}, **keys)
    model, words = load_export("SequenceClassification", export()), [row["text"] for row in rows[:4]]
    tokenizer = transformers.AutoTokenizer.from_pretrained("export")
    answer = transformers.pipeline(
        "text-classification", model, tokenizer=tokenizer, top_k=None, device="cpu"
    )
    found = [
        [s["score"] for s in sorted(row, key=lambda s: s["label"])] for row in answer(words, batch_size=4)
    ]
    ours = dfl_dist.load_model("run")(words).sigmoid().float()
    torch.testing.assert_close(torch.tensor(found), ours, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "steps", [{"include_top": True}, {"rescale_offset": True, "rescale_factor": 2 / 255}]
)
def test_a_model_gets_the_pixels_that_its_processor_makes(steps):
    scaling = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}
    processor = transformers.EfficientNetImageProcessor(size={"height": 4, "width": 4}, **scaling, **steps)
    data = load_dataset(open_base(resnet(processor)).data_settings(SETTINGS), arrays := squares())
    mean, std = torch.tensor([data.mean, data.std])[..., None, None]
    theirs = processor(list(arrays["x_test"]), input_data_format="channels_last", return_tensors="pt")
    torch.testing.assert_close((data.test.x / 255 - mean) / std, theirs.pixel_values, rtol=0, atol=1e-5)


def test_a_processor_within_processor_config_is_read_and_exported():
    alone = Path(vit(), "preprocessor_config.json")
    Path("vit/processor_config.json").write_text(
        json.dumps({"image_processor": json.loads(alone.read_text())})
    )
    alone.unlink()
    train({"dataset": squares()}, model="vit", **LORA)
    assert transformers.AutoImageProcessor.from_pretrained(export()).image_std == pytest.approx(
        (0.4, 0.5, 0.6)
    )


def test_a_processor_that_reverses_the_channels_takes_only_its_own_floats():
    processor = transformers.MobileViTImageProcessor(size={"shortest_edge": 4}, crop_size=4)
    settings, arrays = open_base(resnet(processor)).data_settings(SETTINGS), squares()
    with pytest.raises(InputError, match="reverse their order"):
        load_dataset(settings, arrays)
    floats = {name: x.transpose(0, 3, 1, 2) / 255 if x.ndim == 4 else x for name, x in arrays.items()}
    assert load_dataset(settings, floats).mean is None


@pytest.mark.parametrize(
    ("names", "labels", "classes"),
    [("cab", [0, 1, 2], "cab"), ("cab", [1, 0], "ca"), ("cab", [0, 2], "02"), ("201", [0, 1, 2], "012")],
)
def test_a_class_labels_names_move_no_output(names, labels, classes):
    data = load_dataset(SETTINGS, tokenised(list(names), labels))
    assert data.classes == list(classes)
    assert data.train.y.tolist() == [sorted(labels).index(label) for label in labels] * 4


def test_a_class_labels_names_reach_the_export():
    train({"dataset": tokenised(["z", "unused", "a"], [0, 2])}, model=bert(), **LORA)
    assert transformers.AutoConfig.from_pretrained(export()).id2label == {0: "z", 1: "a"}


def test_a_run_finds_its_relative_model_from_another_directory(monkeypatch):
    texts()
    line = train(**TEXT | LORA | {"dataset": Path("texts.csv").absolute()}, model=bert()).metrics[-1]
    monkeypatch.chdir("run")
    assert evaluate(run=".")["test_loss"] == pytest.approx(line["test_loss"], abs=1e-12)


def test_a_refusal_names_the_key_that_cures_it():
    rows, keys = texts(), TEXT | LORA | {"model": bert()}
    train(**keys, out="first")
    for other in ({"finetune": "head"}, {"lora_rank": 3}):
        with pytest.raises(InputError, match="Give finetune=lora and lora_rank=2"):
            train(**keys | other, init_from="first")
    foreign = tokenised(["a", "b"], [0, 1]).map(lambda _: {"input_ids": [2, 99]})
    with pytest.raises(InputError, match="beyond its vocabulary"):
        train({"dataset": foreign}, model="bert")
    with pytest.raises(InputError, match="set image_size"):
        train({"dataset": squares()}, model=vit(), image_size=12)
    for target in ("label", "topic"):
        raw = datasets.Dataset.from_list([{"text": row["text"], target: row["topic"]} for row in rows])
        with pytest.raises(InputError, match="text_column and target_column"):
            train({"dataset": raw}, model="bert")
