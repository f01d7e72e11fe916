"""Pretrained models in training, in use and exported. The reference is their own library, with no code of ours."""

import json
from pathlib import Path

import datasets
import numpy as np
import pytest
import timm
import torch
import transformers
from bundle_cases import tagged
from gpu_runs import assert_like_cpu
from PIL import Image
from safetensors.torch import load_file
from sampling import FULL
from standing_ranks import on_ranks
from tiny_pretrained import TEXT, WORDS, bert, export, gpt2, load_export, texts, timm_resnet, vit
from torch.nn import functional
from using_runs import ANIMALS, column, command, evaluate, pictures, predict, refusal, shared_with, train

import dfl_dist

LORA = TEXT | {"finetune": "lora", "lora_rank": 2}


def scores_of_texts(model, rows, folder="export"):
    """Each text by itself, so with no padding."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return torch.cat(
        [model(**tokenizer(r["text"], truncation=True, return_tensors="pt")).logits for r in rows]
    )


def topics(rows):
    return torch.tensor([WORDS.index(row["topic"]) for row in rows])


def stored_names(run="run"):
    return {name for file in Path(run).rglob("*.safetensors") for name in load_file(file)}


def _train(keys):
    return train(**keys).status


def test_lora_equals_a_plain_peft_loop_across_a_resume():
    """Only the full matrix resumes on several ranks, since each spends seconds on importing transformers."""
    rows, keys = texts(), LORA | {"model": bert(), "topology": "full", "lr_decay": 1, "weight_decay": 0}
    train(**keys, lr=0, rounds=1, out="start")
    train(**keys, rounds=1)
    assert on_ranks(3 if FULL else 1, _train, keys) == "finished"

    model = load_export("SequenceClassification", export(run="start")).double()
    start = dfl_dist.load_weights("start")
    weights = {
        name.removeprefix("base_model.model.").replace(
            "modules_to_save.default.", ""
        ): weight.requires_grad_()
        for name, weight in model.named_parameters()
        if "lora_" in name or "modules_to_save" in name
    }
    for name, weight in weights.items():
        weight.data = start[name].clone()
    train_rows = [row for row in rows if row["split"] == "train"]
    optimizer = torch.optim.SGD(weights.values(), lr=0.1)
    for _ in range(2):  # equal clients that take one full step and then average take one step on all samples
        optimizer.zero_grad()
        functional.cross_entropy(scores_of_texts(model, train_rows), topics(train_rows)).backward()
        optimizer.step()
    torch.testing.assert_close(dfl_dist.load_weights("run"), weights, rtol=0, atol=1e-9)
    assert all((weights[name] - start[name]).abs().max() > 1e-5 for name in weights)
    assert all("lora_" in name or "classifier" in name for name in stored_names())


@pytest.mark.parametrize(
    ("make", "keys"),
    [
        (bert, {"finetune": "lora", "max_length": 6, "algorithm": "dfedsam"}),
        (lambda: bert(kind="BertForMaskedLM"), {"finetune": "lora-b", "algorithm": "scaffold"}),
        *[(bert, {"finetune": "*.query.*"})] * FULL,
        (gpt2, {"finetune": "all"}),
    ],
)
def test_a_text_classifier_scores_the_same_in_the_run_in_use_and_exported(make, keys):
    rows = texts()
    line = train(**LORA | keys, model=make(), clients=3).metrics[-1]
    model = load_export("SequenceClassification", export())
    assert model.config.id2label == dict(enumerate(WORDS[:3]))
    scores = scores_of_texts(model, rows).detach().double()
    loss = functional.cross_entropy(scores[27:], topics(rows[27:])).item()
    assert line["test_loss"] == pytest.approx(loss, abs=1e-5)
    for metrics in (evaluate(), evaluate("--dataset=texts.csv")):
        assert metrics == pytest.approx(shared_with(metrics, line), abs=1e-9)
    assert column(predict("texts.csv"), "p_loan") == pytest.approx(scores.softmax(1)[:, 2].numpy(), abs=1e-5)
    ours = dfl_dist.load_model("run")([row["text"] for row in rows] + [""])
    torch.testing.assert_close(ours[:-1], scores, rtol=0, atol=1e-5)
    assert ours.isfinite().all()
    assert any("embeddings" in name or "wte" in name for name in stored_names()) == (
        keys["finetune"] == "all"
    )


def test_a_clients_model_and_the_best_are_exported_and_nothing_is_overwritten():
    rows = texts()
    train(**LORA, model=bert(), algorithm="dfedavg", link_failure=1, val_fraction=0.3, best_metric="val_loss")
    found = []
    for word, choice in (("--client=b", {"client": "b"}), ("--best", {"best": True})):
        folder = export(word, out=word[2:6])
        found.append(scores_of_texts(load_export("SequenceClassification", folder), rows, folder).double())
        torch.testing.assert_close(dfl_dist.load_model("run", **choice)(rows), found[-1], rtol=0, atol=1e-5)
    assert (found[0] - found[1]).abs().max() > 1e-3
    assert "no empty folder" in refusal("export", "run", "--out=best")
    train(dataset="digits", rounds=1, out="plain")
    assert "did not start from a pretrained model" in refusal("export", "plain", "--out=nothing")
    assert not [*Path().glob("nothing"), *Path().glob(".*.partial")]


def test_a_hugging_face_data_set_of_raw_text_trains_as_its_file_does():
    rows, keys = texts(), LORA | {"model": bert(), "rounds": 1}
    train(**keys, out="file")
    train({"dataset": datasets.Dataset.from_list(rows)}, **keys)
    torch.testing.assert_close(dfl_dist.load_weights("run"), dfl_dist.load_weights("file"), rtol=0, atol=0)


def test_the_head_fits_a_regression():
    rows = texts()
    line = train(**LORA | {"target_column": "amount", "finetune": "head"}, model=bert()).metrics[-1]
    values = (
        scores_of_texts(load_export("SequenceClassification", export()), rows[27:])[:, 0].detach().numpy()
    )
    assert line["test_mae"] == pytest.approx(np.abs(values - column(rows[27:], "amount")).mean(), abs=1e-5)


def test_the_head_fits_a_class_for_each_token():
    line = train(dataset="bundle_cases:tagged", model=bert(), finetune="lora", lora_rank=2).metrics[-1]
    model, rows = load_export("TokenClassification", export()), tagged()[1]
    scores = torch.cat([model(torch.tensor([row["input_ids"]])).logits[0] for row in rows])
    loss = functional.cross_entropy(scores, torch.tensor([label for row in rows for label in row["labels"]]))
    for metrics in (line, evaluate(), evaluate("--dataset=bundle_cases:tagged")):
        assert metrics["test_loss"] == pytest.approx(loss.item(), abs=1e-5)


@pytest.mark.parametrize("finetune", ["lora", *["head"] * FULL])
def test_a_base_in_bf16_is_not_stored_and_its_export_differs_by_rounding(finetune):
    rows = texts()[27:]
    transformers.AutoModel.from_pretrained(bert()).bfloat16().save_pretrained("bert")
    line = train(**LORA | {"finetune": finetune}, model="bert", precision="bf16", rounds=1).metrics[-1]
    assert evaluate()["test_loss"] == pytest.approx(line["test_loss"], abs=1e-5)
    scores = scores_of_texts(load_export("SequenceClassification", export()), rows)
    loss = functional.cross_entropy(scores.float(), topics(rows)).item()
    assert loss == pytest.approx(line["test_loss"], rel=2 * torch.finfo(torch.bfloat16).eps)
    assert all("lora_" in name or "classifier" in name for name in stored_names())


def test_a_language_models_perplexity_is_that_of_its_library():
    rows = texts()
    line = train(**LORA | {"target_column": None}, model=gpt2(), max_length=5).metrics[-1]
    model, tokenizer = load_export("CausalLM", export()), transformers.AutoTokenizer.from_pretrained("export")
    losses = []
    for row in rows[27:]:
        tokens = torch.tensor([*tokenizer(row["text"])["input_ids"], tokenizer.eos_token_id])
        for inputs, targets in zip(tokens[:-1].split(5), tokens[1:].split(5), strict=True):
            losses += functional.cross_entropy(
                model(inputs[None]).logits[0], targets, reduction="none"
            ).tolist()
    for metrics in (line, evaluate(), evaluate("--dataset=texts.csv")):
        assert metrics["test_perplexity"] == pytest.approx(np.exp(np.mean(losses)), rel=1e-5)
    following = dfl_dist.load_model("run")(["my card", "where is my loan"])[0, 1]
    torch.testing.assert_close(following.float(), model(torch.tensor([[3, 0]])).logits[0, -1])
    assert all("lora_" in name for name in stored_names())


@pytest.mark.parametrize(
    ("make", "keys"),
    [
        (timm_resnet, {"finetune": "head"}),
        (timm_resnet, {"finetune": "lora", "lora_rank": 2, "image_size": 24}),
        (vit, {"finetune": "lora", "lora_rank": 2}),
    ],
)
def test_an_image_model_takes_its_own_size_and_scaling_in_the_run_in_use_and_exported(make, keys):
    arrays = pictures()
    squares = {name: x[:, :5] if x.ndim == 4 else x for name, x in arrays.items()}
    np.savez("pictures.npz", **squares)
    line = train(dataset="pictures.npz", model=make(), rounds=1, precision="fp32", **keys).metrics[-1]
    pixels, folder = torch.from_numpy(squares["x_test"]), export()
    if make is vit:
        model = load_export("ImageClassification")
        labels, side = list(model.config.id2label.values()), model.config.image_size
        processor = transformers.AutoImageProcessor.from_pretrained(folder)
        theirs = processor([Image.fromarray(x) for x in pixels.numpy()], return_tensors="pt")["pixel_values"]
    else:
        model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        labels, side = model.pretrained_cfg["label_names"], keys.get("image_size", 16)
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        theirs = torch.stack([transform(Image.fromarray(x)) for x in pixels.numpy()])
    x = (pixels / 255 - torch.tensor([0.1, 0.2, 0.3])) / torch.tensor([0.4, 0.5, 0.6])
    x = functional.interpolate(x.permute(0, 3, 1, 2), side, mode="bicubic", antialias=True)
    torch.testing.assert_close(theirs, x, rtol=0, atol=1.5 / 255 / 0.4)  # they round each pass to 8 bits
    scores = model(x).logits if make is vit else model(x)
    assert labels == list(ANIMALS)
    loss = functional.cross_entropy(scores, torch.arange(30) % 3).item()
    for metrics in (line, evaluate(), evaluate("--dataset=pictures.npz")):
        assert metrics["test_loss"] == pytest.approx(loss, abs=1e-5)
    Image.fromarray(squares["x_test"][0]).save("cat.png")
    assert column(predict("cat.png"), "p_dog") == pytest.approx(scores.softmax(1)[0, 1].item(), abs=1e-5)
    assert dfl_dist.load_model("run")(np.zeros((2, 30, 20, 3), np.uint8)).shape == (2, 3)


def test_grey_images_serve_a_model_of_colours():
    arrays = {name: x[..., 0] if x.ndim == 4 else x for name, x in pictures().items()}
    line = train({"dataset": arrays}, model=timm_resnet(), finetune="head", rounds=1).metrics[-1]
    scores = dfl_dist.load_model("run")(arrays["x_test"])
    assert functional.cross_entropy(scores, torch.arange(30) % 3).item() == pytest.approx(line["test_loss"])


@pytest.mark.parametrize(("first", "then"), [("all", "lora"), ("head", "all"), *[("lora", "lora-b")] * FULL])
def test_init_from_carries_a_model_into_another_way_of_fine_tuning(first, then):
    texts()
    keys = LORA | {"model": bert(), "rounds": 1}
    loss = train(**keys | {"finetune": first}, out="first").metrics[-1]["test_loss"]
    line = train(**keys | {"finetune": then}, init_from="first", lr=0).metrics[-1]
    assert line["test_loss"] == evaluate()["test_loss"] == pytest.approx(loss, abs=1e-12)
    scores = scores_of_texts(load_export("SequenceClassification", export()), rows := texts()[27:])
    assert functional.cross_entropy(scores, topics(rows)).item() == pytest.approx(loss, abs=1e-5)


def test_a_results_module_is_stored_whole_when_it_is_given_from_python():
    arrays = pictures()
    module = train({"dataset": arrays}, model=timm_resnet(), finetune="head", rounds=1, out="first").model
    train({"dataset": arrays, "model": module}, image_size=16, rounds=1)
    assert dfl_dist.load_weights("run").keys() == module.state_dict().keys()


def test_a_sweeps_dry_run_and_the_hessian_take_each_models_own_tokens():
    texts()
    parameters = {key: {"value": value} for key, value in (LORA | {"rounds": 1}).items()}
    parameters |= {"model": {"values": [bert(), gpt2()]}}
    Path("sweep.yaml").write_text(json.dumps({"method": "grid", "parameters": parameters}))
    code, _, err = command("sweep", "sweep.yaml", "--dry-run")
    assert code == 0, err
    train(**LORA, model="bert", rounds=1)
    code, _, err = command("hessian", "run", "--samples=6")
    assert code == 0, err


def test_the_pretended_gpu_gives_the_cpus_result_and_stores_no_base():
    texts()
    keys = LORA | {"model": bert(), "partition": "natural", "clients": 3, "engine": "eager"}
    run = assert_like_cpu(devices=("cuda", "cpu"), **keys)
    assert all("lora_" in name or "classifier" in name for name in stored_names(run.out))
