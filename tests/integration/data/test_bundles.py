"""Samples of several tensors, and batches that are padded only as far as they need."""

import copy

import bundle_cases as cases
import numpy as np
import pytest
import torch
from bundle_cases import WIDTH, WORDS, Mixed, Reader
from gpu_runs import assert_like_cpu
from leaves import load_dataset
from torch.nn import functional
from torch.utils.data import TensorDataset

import dfl_dist
from dfl_dist.cli import main
from dfl_dist.config import Config
from dfl_dist.errors import InputError

OWN = Config(model="bundle_cases:reader")
# Two clients of equal size take one step on all their samples and average, which is one step on all samples.
KEYS = {"algorithm": "fedavg", "clients": 2, "participation": 1.0, "partition": "iid", "precision": "fp64"}
KEYS |= {"rounds": 2, "local_steps": 1, "batch_size": 22, "lr": 0.5, "lr_decay": 1.0, "weight_decay": 0.0}


def train(model, data, out="run", **keys):
    return dfl_dist.train(Config(**KEYS | keys, device="cpu", out=out), model=model, dataset=data)


def plain_loop(model, losses):
    model = copy.deepcopy(model).double()
    for _ in range(KEYS["rounds"]):
        model.zero_grad()
        torch.cat(list(losses(model))).mean().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= KEYS["lr"] * weight.grad
    return model


def unpadded_losses(model, rows):
    for row in rows:
        ids = torch.tensor([row["input_ids"]])
        scores = model(torch.ones_like(ids), ids)["logits"]
        if "label" in row:
            yield functional.cross_entropy(scores, torch.tensor([row["label"]]), reduction="none")
        else:
            yield functional.cross_entropy(scores[0], torch.tensor(row["labels"]), reduction="none")


@pytest.mark.parametrize("engine", ["eager", "batched"])
@pytest.mark.parametrize("data", [cases.classified, cases.tagged])
def test_texts_train_as_they_would_without_any_padding(data, engine):
    (rows, test), model = data(), Reader(pooled=data is cases.classified)
    model.ignores_padding = engine == "eager"  # the other takes batches of one length
    alone = {"algorithm": "pooled", "batch_size": 44, "participation": None} if data is cases.tagged else {}
    result = train(model, (rows, test), engine=engine, **alone)
    wanted = plain_loop(model, lambda model: unpadded_losses(model, rows))
    assert result.summary["resolved"]["engine"] == engine
    torch.testing.assert_close(result.model.state_dict(), wanted.state_dict(), rtol=0, atol=1e-12)
    loss = torch.cat(list(unpadded_losses(wanted, test))).mean().item()
    assert result.metrics[-1]["test_loss"] == pytest.approx(loss, rel=1e-12)


@pytest.mark.parametrize("masked", [True, False])
def test_a_batch_is_cut_only_if_the_model_ignores_padding(masked, caplog):
    def look(metrics):
        if metrics["round"] == 1:
            Reader.widths.clear()

    config = Config(**KEYS | {"local_steps": 11, "batch_size": 2}, engine="eager", device="cpu", out="run")
    dfl_dist.train(config, model=Reader(masked=masked), dataset=cases.classified(), callback=look)
    if masked:  # one batch holds the long text, and so does the chunk that gives the training accuracy
        assert Reader.widths.count(WIDTH) == 2 and len(set(Reader.widths)) > 3
    else:
        assert set(Reader.widths) == {WIDTH}


@pytest.mark.parametrize("form", ["arrays", "flat", "nested", "named"])
def test_several_inputs_by_position_or_name(form):
    data, model = cases.pairs(), Mixed()
    sets = [[*map(torch.tensor, data[f"x_{p}"]), torch.tensor(data[f"y_{p}"])] for p in ("train", "test")]
    given = {
        "arrays": data,
        "flat": [TensorDataset(*tensors) for tensors in sets],
        "nested": [[((a, b), y) for a, b, y in zip(*tensors, strict=True)] for tensors in sets],
        "named": [[{"y": y, "kind": b, "measures": a} for a, b, y in zip(*t, strict=True)] for t in sets],
    }[form]
    a, b, y = sets[0]
    wanted = plain_loop(model, lambda model: [functional.cross_entropy(model(a, b), y, reduction="none")])
    torch.testing.assert_close(
        train(model, given).model.state_dict(), wanted.state_dict(), rtol=0, atol=1e-12
    )


def test_hugging_face_data_sets_and_ragged_columns_are_the_same_data():
    datasets = pytest.importorskip("datasets")
    rows, test = cases.classified()
    splits = {
        name: datasets.Dataset.from_list([row | {"text": "left out"} for row in part])
        for name, part in (("train", rows), ("validation", test))
    }
    columns = {
        f"x_{p}": {"input_ids": [r["input_ids"] for r in s]} for p, s in (("train", rows), ("test", test))
    }
    columns |= {"y_train": [row["label"] for row in rows], "y_test": [row["label"] for row in test]}
    forms = datasets.DatasetDict(splits), [part.with_format("torch") for part in splits.values()], columns
    wanted = load_dataset(OWN, (rows, test))
    assert wanted.test.x.parts["attention_mask"].sum(1).tolist() == [len(row["input_ids"]) for row in test]
    assert {load_dataset(OWN, form).fingerprint for form in forms} == {wanted.fingerprint}
    assert len(load_dataset(OWN, splits["train"]).test.y) == 9
    rows[3]["input_ids"][1] += 1
    assert load_dataset(OWN, (rows, test)).fingerprint != wanted.fingerprint


def test_lists_of_texts_name_the_clients():
    rows, test = cases.tagged()
    whole, parted = (load_dataset(OWN, (part, test)) for part in (rows, [rows[:4], rows[4:]]))
    assert np.bincount(parted.train.client).tolist() == [4, 40] and torch.equal(whole.train.y, parted.train.y)


@pytest.mark.parametrize("with_labels", [False, True])
def test_tokens_that_are_their_own_labels_are_shifted(with_labels):
    parts = [
        [row | ({"labels": row["input_ids"]} if with_labels else {}) for row in p] for p in cases.untagged()
    ]
    data = load_dataset(OWN, parts)
    assert data.task == "next-token" and len(data.classes) == WORDS
    for row, ids, y in zip(parts[0], data.train.x.parts["input_ids"], data.train.y, strict=True):
        text = row["input_ids"]
        assert ids[y != -100].tolist() == text[:-1] and y[y != -100].tolist() == text[1:]


@pytest.mark.parametrize(
    "masks", [["completion_mask"], ["assistant_masks"], ["completion_mask", "assistant_masks"]]
)
@pytest.mark.parametrize("is_ragged", [False, True])
def test_masks_of_the_loss_are_the_same_data_as_labels(masks, is_ragged):
    rng, masked, labelled = np.random.default_rng(0), [], []
    for size in rng.integers(4, 9, 20) if is_ragged else [6] * 20:
        tokens, flags = rng.integers(1, WORDS, size), rng.random((len(masks), size)) < 0.7
        masked.append(
            {"input_ids": tokens.tolist(), **dict(zip(masks, flags.astype(int).tolist(), strict=True))}
        )
        labelled.append(
            {"input_ids": tokens.tolist(), "labels": np.where(flags.all(0), tokens, -100).tolist()}
        )
    with_both = [row | {"labels": row["input_ids"]} for row in masked]
    found = [load_dataset(OWN, (rows[:15], rows[15:])) for rows in (labelled, masked, with_both)]
    assert len({data.fingerprint for data in found}) == 1 and found[0].task == "next-token"
    masked[0][masks[0]].pop()
    with pytest.raises(InputError, match=f"{masks[0]} in x_train must have a 0 or a 1 for each"):
        load_dataset(OWN, (masked[:15], masked[15:]))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ({"a": np.ones((4, 2)), "b": np.ones(3)}, "Give each a row for each sample"),
        ({"a": np.ones((4, 2)), "b": list("abcd")}, "b in x_train is text"),
        ({"a": np.ones((4, 2)), "b": np.array([0, 1, np.nan, 0])}, "NaN or infinity, in sample 2"),
        ((np.ones((4, 2)), np.ones((4, 5, 5), np.uint8)), "only a sample's first input is scaled"),
        ({"input_ids": [[1], [1, 2], [], [3]]}, "a sample without tokens"),
        ({}, "must name its arrays"),
    ],
)
def test_refusals(x, message):
    with pytest.raises(InputError, match=message):
        load_dataset(OWN, {"x_train": x, "y_train": [0, 1, 0, 1]})


def test_an_input_that_the_model_does_not_take_is_named():
    rows, test = ([row | {"idx": 1} for row in part] for part in cases.classified())
    with pytest.raises(InputError, match=r"cannot be called with .*idx=int64.*unexpected keyword"):
        train(Reader(), (rows, test))


def test_on_a_gpu():
    assert_like_cpu(
        cases.untrimmed, data=cases.classified, engine="cuda-graph", rho=0.05, algorithm="dfedsam"
    )
    assert_like_cpu(Mixed, data=cases.pairs, engine="batched")


def test_dropout_on_cut_batches_is_the_same_on_two_gpus():
    assert_like_cpu(cases.dropping, data=cases.classified, ranks=2, expected="eager")


def test_features_of_two_widths_are_not_taken_for_sequences():
    arrays = {"x_train": {"a": np.ones((2, 3))}, "x_test": {"a": np.ones((2, 4))}}
    with pytest.raises(InputError, match="Give both one shape"):
        load_dataset(OWN, arrays | {"y_train": [0, 1], "y_test": [0, 1]})


def test_the_hessian_of_a_model_of_texts():
    config = Config(**KEYS, model="bundle_cases:reader", dataset="bundle_cases:classified", out="run")
    dfl_dist.train(config)
    assert not main(["hessian", "run"])
