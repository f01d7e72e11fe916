"""A frozen first part is computed once where that changes no result, and in each step elsewhere."""

import logging
import random

import bundle_cases
import comparison
import numpy as np
import pytest
import torch
from gpu_runs import assert_like_cpu
from torch import nn
from torch.nn import functional

import dfl_dist
from dfl_dist.machine import MemoryLimit
from dfl_dist.training.preparation import frozen_outputs as stored_outputs

KEYS = {"algorithm": "dfedsam", "topology": "ring", "local_epochs": 2, "rounds": 2, "finetune": "head"}


class Net(nn.Module):
    """A body and a head. `rest` joins them, given the model, the body's outputs and the inputs."""

    def __init__(self, rest=lambda net, h, x: net.head(h)):
        super().__init__()
        self.head, self.rest = nn.Linear(16, 3), rest
        self.body = nn.Sequential(
            nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.Dropout(), nn.Tanh(), nn.Flatten()
        )
        self.last, self.norm, self.dropout = nn.Linear(48, 16), nn.BatchNorm1d(16), nn.Dropout(0.3)

    def forward(self, x):
        return self.rest(self, self.last(self.body(x)), x)


def stores(outcome):
    return "computed once for each sample" in (outcome.out / "train.log").read_text()


def head_of_dense():
    model = comparison.dense().requires_grad_(False)
    model[-1].requires_grad_()
    return model


ALGORITHMS = [{"algorithm": name} for name in ("scaffold", "kgt", "pooled", "local", "fedsam", "dpsgd")]
ENGINES = [{"engine": name} for name in ("eager", "batched", "fused", "channels-last")]


@pytest.mark.parametrize("keys", ALGORITHMS + ENGINES, ids=str)
def test_training_the_head_equals_the_plain_loop(keys):
    run = comparison.run(KEYS | keys, ranks=3 if "algorithm" in keys else 1)
    assert stores(run) and keys.get("engine") in (None, run.summary["resolved"]["engine"])
    comparison.assert_matches(run, comparison.expected(KEYS | keys, head_of_dense))


RESTS = {
    "dropout": lambda net, h, x: net.head(net.dropout(h.relu_())),
    "functions": lambda net, h, x: torch.tanh(net.head(functional.dropout(h, 0.2, net.training))[:, :3]) * 3,
    "statistics": lambda net, h, x: {"logits": net.head(net.norm(h))},
    "skip": lambda net, h, x: net.head(h) + x.flatten(1)[:, :3],
    "batch mean": lambda net, h, x: net.head(h - h.mean(0)),
    "batch size": lambda net, h, x: net.head(h).reshape(len(x), 3),
    "few samples": lambda net, h, x: net.head(h) * (1 if len(x) > 1 else -1),
    "python noise": lambda net, h, x: net.head(h * (1 + random.random())),
    "mode": lambda net, h, x: net.head(h if net.training else 2 * h),
    "branch": lambda net, h, x: s / 2 if (s := net.head(h)).abs().max() > 0.7 else s,
    "rare samples": lambda net, h, x: net.head(h) / 2 if (x[:, 0, 0, 0] > 2).any() else net.head(h),
}
STORED = {"dropout", "functions", "statistics", "batch size", "mode"}


@pytest.mark.parametrize("name", RESTS)
def test_the_result_is_that_of_the_whole_model(name):
    data = comparison.arrays(lambda rng, count: rng.uniform(-1, 1, (count, 3, 5, 4)), (8, 12, 8, 12))
    data["x_train"][1, 0, 0, 0] = 3  # which the first trials do not see
    keys = KEYS | {"val_fraction": 0.25, "batch_size": 3}
    keys["finetune"] = "norm,head" if name == "statistics" else "head"
    ours, whole = (
        comparison.run(keys | {"in_memory": each}, build=lambda: Net(RESTS[name]), data=data)
        for each in ("auto", False)
    )
    assert (stores(ours), stores(whole)) == (name in STORED, False)
    comparison.assert_same_run(ours, whole)


def test_each_sample_passes_the_first_part_once_however_long_the_run(monkeypatch):
    """Each round traces the model too, on two samples."""
    sizes, conv2d, seen = [], functional.conv2d, []
    monkeypatch.setattr(functional, "conv2d", lambda x, *rest: sizes.append(y := conv2d(x, *rest)) or y)
    for rounds in 1, 3:
        comparison.run(KEYS | {"rounds": rounds, "client_eval_every": 1}, build=Net)
        seen.append(sum(len(y) for y in sizes if len(y) > 2))
        sizes.clear()
    assert seen[0] == seen[1] > sum(comparison.SIZES)


def test_a_change_to_the_model_stops_a_run_on_stored_outputs():
    factor = [1]

    def build():
        return Net(lambda net, h, x: net.head(factor[0] * h))

    message = comparison.refusal(KEYS, build=build, callback=lambda line: factor.insert(0, 2))
    assert "flags have changed" in message and "in_memory=false" in message


def _transformers(kind, head):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.AutoConfig.for_model(
        kind, **sizes, vocab_size=11, image_size=8, patch_size=4, num_labels=3
    )
    return getattr(transformers, f"AutoModelFor{head}Classification").from_config(config)


def _timm(name, **sizes):
    import timm

    return timm.create_model(name, num_classes=3, **sizes)


LIBRARIES = {
    "bert": (lambda: _transformers("bert", "Sequence"), "*pooler*,head"),
    "distilbert": (lambda: _transformers("distilbert", "Sequence"), "pre_classifier,head"),
    "roberta": (lambda: _transformers("roberta", "Sequence"), "classifier"),
    "vit": (lambda: _transformers("vit", "Image"), "head"),
    "timm's vit": (lambda: _timm("test_vit", img_size=8, patch_size=4, embed_dim=8), "blocks.5,head"),
    "timm's resnet": (lambda: _timm("test_resnet", channels=(4, 4, 4, 4)), "layer4,head"),
}


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_librarys_network_is_cut_where_its_training_begins(name):
    build, finetune = LIBRARIES[name]
    images = comparison.arrays(lambda rng, count: rng.normal(size=(count, 3, 8, 8)), (8, 8, 8))
    data = bundle_cases.classified() if "bert" in name else images
    keys = KEYS | {
        "finetune": finetune,
        "partition": "iid",
        "clients": 2,
        "local_epochs": 1,
        "batch_size": 12,
    }
    ours, whole = (
        comparison.run(keys | {"in_memory": each, "rounds": 1}, build=build, data=data)
        for each in (True, False)
    )
    assert stores(ours)
    assert comparison.distance(*(dfl_dist.load_weights(run.out) for run in (ours, whole))) < 1e-9
    assert ours.lines[-1]["test_loss"] == pytest.approx(whole.lines[-1]["test_loss"], rel=1e-6)


def test_a_resume_may_change_the_ranks_and_stop_storing():
    keys = KEYS | {"finetune": "last,head", "rounds": 3, "val_fraction": 0.2}
    for change, ranks in ({"rounds": 1}, 3), ({"rounds": 2, "in_memory": False}, 1), ({}, 1):
        resumed = comparison.run(keys | change, ranks, Net, out="resumed")
    whole = comparison.run(keys | {"in_memory": False}, build=Net)
    assert stores(resumed)
    for client in None, 0, 11:
        assert comparison.distance(*(dfl_dist.load_weights(r.out, client) for r in (resumed, whole))) < 1e-9
    assert resumed.lines[0]["val_loss"] == pytest.approx(whole.lines[0]["val_loss"], rel=1e-9)


def other_net():
    torch.manual_seed(1)
    return Net()


def test_a_resume_takes_the_outputs_of_the_checkpoints_frozen_part():
    """The module that resumes has other first weights, as one that is not seeded would."""
    comparison.run(KEYS | {"rounds": 1}, build=Net, out="resumed")
    resumed, whole = comparison.run(KEYS, 3, other_net, out="resumed"), comparison.run(KEYS, build=Net)
    assert (
        stores(resumed)
        and comparison.distance(*(dfl_dist.load_weights(r.out) for r in (resumed, whole))) < 1e-9
    )
    assert resumed.lines[-1]["test_loss"] == pytest.approx(whole.lines[-1]["test_loss"], rel=1e-9)


def test_the_returned_model_takes_samples():
    data = comparison.arrays(lambda rng, count: rng.standard_normal((count, 3, 5, 4)))
    result = dfl_dist.train(dfl_dist.Config(**comparison.KEYS | KEYS), model=Net(), dataset=data)
    x, y = torch.from_numpy(data["x_test"]), torch.from_numpy(data["y_test"])
    for model in result.model, dfl_dist.load_model(result.out, model=Net()):
        assert functional.cross_entropy(model(x), y).item() == pytest.approx(result.metrics[-1]["test_loss"])


def test_reasons_are_logged(caplog, monkeypatch):
    def reason(**keys):
        caplog.clear()
        assert not stores(comparison.run(KEYS | {"rounds": 1} | keys, build=Net))
        return next(text for text in caplog.messages if "are not stored" in text)

    monkeypatch.setattr(logging.getLogger("dfl_dist"), "handlers", [caplog.handler])
    assert "augment" in reason(augment=True)
    assert "little of the model's work" in reason(finetune="body.0,head")
    size = (sum(comparison.SIZES) + 20) * 16 * 8
    limits = [MemoryLimit("a limit", 10**9, 4 * size - 1, None)]
    monkeypatch.setattr(stored_outputs, "memory_limits", lambda: limits)
    assert "25% of its memory" in reason()
    limits[0] = MemoryLimit("a limit", 10**9, 4 * size, None)
    assert stores(comparison.run(KEYS | {"rounds": 1}, build=Net))


def test_texts_of_unequal_lengths():
    def build():
        model = bundle_cases.Reader()
        model.words = nn.Sequential(model.words, nn.Linear(5, 5))
        return model

    keys = KEYS | {"partition": "iid", "clients": 3}
    ours, whole = (
        comparison.run(keys | {"in_memory": each}, build=build, data=bundle_cases.classified())
        for each in (True, False)
    )
    assert stores(ours)
    comparison.assert_same_run(ours, whole)


def with_dropout():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 32), nn.Tanh(), nn.Dropout(), nn.Linear(32, 4))


@pytest.mark.parametrize(("build", "ranks"), [({}, 3), ({"build": with_dropout}, 1)])
def test_on_the_pretended_gpu(build, ranks):
    run = assert_like_cpu(**build, ranks=ranks, finetune="head", val_fraction=0.2)
    assert "computed once" in run.log and np.isfinite(run.metrics[-1]["val_loss"])
