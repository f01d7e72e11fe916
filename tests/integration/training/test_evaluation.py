"""Every evaluated metric against a plain computation from the stored weights."""

import zlib

import numpy as np
import pytest
import torch
from comparison import KEYS, SIZES, batch_norm, dense, pictures, refusal, run, scaling
from torch import nn
from torch.nn import functional

import dfl_dist
from dfl_dist.federation.scalars import BUILT_IN_METRICS
from dfl_dist.local import engine
from dfl_dist.training.evaluation import clients as client_evaluation
from dfl_dist.training.preparation.plan import plan_run

RING = {"algorithm": "dfedavg", "topology": "ring", "local_epochs": 2, "rounds": 2}


def larger_test_set(**more):
    rng = np.random.default_rng(2)
    x, y = rng.integers(256, size=(101, 3, 5, 4), dtype=np.uint8), rng.choice(3, 101, p=[0.6, 0.3, 0.1])
    return pictures() | {"x_test": x, "y_test": y} | more


@torch.no_grad()
def outputs_of(outcome, build, data, part, client=None):
    model = build().double().eval()
    model.load_state_dict(dfl_dist.load_weights(outcome.out, client))
    return model(scaling(data)(torch.from_numpy(data[f"x_{part}"])))


def of_mean(outcome, build, data, split):
    found = {}
    samples = {"test": slice(None), "train": np.concatenate(split.train), "val": np.concatenate(split.val)}
    for name, index in samples.items():
        part = "test" if name == "test" else "train"
        outputs, labels = outputs_of(outcome, build, data, part)[index], data[f"y_{part}"][index]
        right = outputs.argmax(1).numpy() == labels
        found[f"{name}_accuracy"] = right.mean()
        if name != "train":
            found[f"{name}_loss"] = functional.cross_entropy(outputs, torch.from_numpy(labels)).item()
        if name == "test":
            found["balanced_accuracy"] = np.mean([right[labels == label].mean() for label in set(labels)])
    return found | {"generalization_error": found["train_accuracy"] - found["test_accuracy"]}


def of_clients(outcome, build, data, split, clients):
    overall, personal, labels = [], [], data["y_test"]
    for client in clients:
        right = outputs_of(outcome, build, data, "test", client).argmax(1).numpy() == labels
        overall.append(right.mean())
        if (own := data.get("client_test", split.owners["test"]) == client).any():
            personal.append(right[own].mean())
    return {
        "client_accuracy_mean": np.mean(overall),
        "client_accuracy_worst": min(overall),
        "client_accuracy_std": np.std(overall),
        "personal_accuracy": np.mean(personal),
        "clients_evaluated": len(overall),
    }


@pytest.mark.parametrize(
    ("keys", "ranks", "build", "more"),
    [
        ({}, 1, dense, {}),
        ({"augment": True}, 3, batch_norm, {"client_test": np.arange(101) % 9}),
        ({"algorithm": "dispfl", "eval_clients": 3}, 3, dense, {"y_test": np.arange(101) % 2}),
        ({"algorithm": "fedavg", "participation": 0.5}, 3, batch_norm, {}),
        ({"algorithm": "scaffold", "participation": 0.5}, 1, dense, {"client_test": np.arange(101) % 12}),
        ({}, 3, dense, {"x_test": pictures()["x_test"][:1], "y_test": np.array([1])}),
    ],
    ids=[
        "plain",
        "clients' test samples",
        "a class untested",
        "server",
        "server, clients' samples",
        "one test",
    ],
)
def test_every_metric(keys, ranks, build, more):
    keys, data = RING | keys | {"val_fraction": 0.25}, larger_test_set(**more)
    outcome = run(keys, ranks, build, data)
    split = plan_run(dfl_dist.Config(**KEYS | keys), dataset=data).data.split
    order = np.random.default_rng([KEYS["seed"], zlib.crc32(b"judged"), 0, 0]).permutation(len(SIZES))
    wanted = of_mean(outcome, build, data, split)
    wanted |= of_clients(outcome, build, data, split, order[: keys.get("eval_clients")].tolist())
    line = outcome.lines[-1]
    assert line.keys() <= BUILT_IN_METRICS
    assert {name: line[name] for name in wanted} == pytest.approx(wanted, rel=1e-9, abs=1e-12)


def test_chunks_do_not_change_a_metric(monkeypatch):
    whole = run(RING, data=larger_test_set()).lines[-1]
    monkeypatch.setitem(engine.SCORED_VALUES, "cpu", 1)
    assert run(RING, data=larger_test_set()).lines[-1] | {"seconds": 0} == pytest.approx(
        whole | {"seconds": 0}
    )


def without_running_statistics():
    block = nn.Conv2d(3, 2, 2), nn.BatchNorm2d(2, track_running_stats=False)
    return nn.Sequential(*block, nn.Flatten(), nn.Linear(24, 3))


def test_a_model_that_always_uses_its_batchs_statistics_tests_alike_on_any_ranks():
    alone, spread = (run(RING, ranks, without_running_statistics).lines[-1] for ranks in (1, 3))
    assert spread["test_loss"] == pytest.approx(alone["test_loss"], rel=1e-9)


def test_when_each_metric_is_taken():
    lines = run(RING | {"rounds": 5, "local_epochs": 1, "eval_every": 2, "client_eval_every": 3}).lines
    assert [line["round"] for line in lines if "test_accuracy" in line] == [2, 3, 4, 5]
    assert [line["round"] for line in lines if "personal_accuracy" in line] == [3, 5]


def test_judging_clients_is_cut_short_where_it_would_dominate(monkeypatch):
    monkeypatch.setattr(client_evaluation, "_ALWAYS_AFFORDABLE", 0)
    assert run(RING, data=larger_test_set()).lines[-1]["clients_evaluated"] == 5


class WithScalars(nn.Sequential):
    def __init__(self):
        super().__init__(*dense())

    def scalars(self, outputs, labels):
        return {"median_score": outputs[:, 0].median(), "undefined": float("nan")}


def loss_with_scalars(outputs, labels):
    return functional.cross_entropy(outputs, labels, reduction="none")


def data_with_scalars():
    return larger_test_set()


loss_with_scalars.scalars = lambda outputs, labels: {"own_score": outputs.gather(1, labels[:, None])[:, 0]}
data_with_scalars.scalars = lambda outputs, labels: {"samples": len(labels)}


@pytest.mark.parametrize("ranks", [1, 3])
def test_own_scalars_see_the_whole_test_set(ranks):
    keys = RING | {"loss": f"{__name__}:loss_with_scalars", "dataset": f"{__name__}:data_with_scalars"}
    outcome, data = run(keys, ranks, WithScalars), larger_test_set()
    outputs, line = outputs_of(outcome, WithScalars, data, "test").numpy(), outcome.lines[-1]
    assert line["median_score"] == pytest.approx(np.median(outputs[:, 0]), rel=1e-9)
    assert line["own_score"] == pytest.approx(outputs[np.arange(101), data["y_test"]].mean(), rel=1e-9)
    assert (line["samples"], line["undefined"]) == (101, None)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"train_loss": 1}, "no built-in metric"),
        ({"own_score": 1}, "two of your parts"),
        ({"text": "high"}, "must be a number"),
        (0.5, "must return a dict"),
    ],
)
def test_bad_scalars_are_refused_before_training(values, message, monkeypatch, tmp_path):
    monkeypatch.setattr(WithScalars, "scalars", lambda *_: values)
    assert message in refusal(RING | {"loss": f"{__name__}:loss_with_scalars"}, build=WithScalars)
    assert not list(tmp_path.rglob("metrics.jsonl"))


def logistic(outputs, labels):
    return functional.binary_cross_entropy_with_logits(outputs[:, 0], labels.to(outputs), reduction="none")


def one_output():
    return nn.Sequential(nn.Flatten(), nn.Linear(60, 1))


def test_a_single_output_is_the_logit_of_class_one():
    data = larger_test_set(y_train=pictures()["y_train"] % 2, y_test=np.arange(101) % 2)
    outcome = run(RING | {"loss": f"{__name__}:logistic"}, build=one_output, data=data)
    predicted = outputs_of(outcome, one_output, data, "test")[:, 0].numpy() > 0
    assert outcome.lines[-1]["test_accuracy"] == pytest.approx(np.mean(predicted == data["y_test"]))
