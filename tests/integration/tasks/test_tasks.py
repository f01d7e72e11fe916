"""Each task trains as a plain loop does, and its metrics are scikit-learn's, for the run and for each client."""

import csv
import zlib

import numpy as np
import pytest
import torch
from comparison import assert_same_run, distance, refusal, run
from sampling import pairs
from sklearn import metrics
from task_cases import CASES, Model, data, dense
from torch import nn
from torch.nn import functional

import dfl_dist
from dfl_dist.data.splits.partition import _like
from dfl_dist.models.transformer import Transformer
from dfl_dist.tasks.registry import TASKS

KEYS = {"algorithm": "dfedavg", "topology": "ring", "rounds": 2, "local_epochs": 1, "lr": 0.05}
KEYS |= {"lr_decay": 1.0, "weight_decay": 0.0}
NAMES = ["<i>", "=1+1", "a", "b"]


def trained(kind, ranks=1, **keys):
    return run(KEYS | {"task": CASES[kind][0]} | keys, ranks, Model(kind), data(kind))


def samples(kind, part, client=None):
    arrays = data(kind)
    own = slice(None) if client is None else arrays[f"client_{part}"] == NAMES[client]
    return torch.from_numpy(arrays[f"x_{part}"][own]), torch.from_numpy(arrays[f"y_{part}"][own])


def descend(kind, model, x, y, client, round):
    order = np.random.default_rng([5, zlib.crc32(b"batches"), client, round]).permutation(len(x))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for batch in torch.from_numpy(order).split(4):
        optimizer.zero_grad()
        CASES[kind][2](model(x[batch]), y[batch]).backward()
        optimizer.step()


def plain_loop(kind, mixing):
    models = [Model(kind)() for _ in NAMES]
    for round in (1, 2):
        for client, model in enumerate(models):
            descend(kind, model, *samples(kind, "train", client), client, round)
        mixed = mixing @ torch.stack([nn.utils.parameters_to_vector(m.parameters()).detach() for m in models])
        for model, row in zip(models, mixed, strict=True):
            nn.utils.vector_to_parameters(row, model.parameters())
    return models


RING = (torch.eye(4) + torch.eye(4).roll(1, 0) + torch.eye(4).roll(-1, 0)).double() / 3


@pytest.mark.parametrize("engine", ["eager", "auto", "batched"])
@pytest.mark.parametrize("kind", CASES)
def test_a_task_trains_as_a_plain_loop(kind, engine):
    outcome = trained(kind, engine=engine)
    assert engine in ("auto", outcome.summary["resolved"]["engine"])
    for client, model in enumerate(plain_loop(kind, RING)):
        assert distance(dfl_dist.load_weights(outcome.out, client), model.state_dict()) < 1e-9


@torch.no_grad()
def measured(kind, weights, x, y):
    model = Model(kind)()
    model.load_state_dict(weights)
    scores = model(x)
    found = {"loss": float(CASES[kind][2](scores, y))}
    if CASES[kind][0] == "regression":
        found |= {
            "rmse": metrics.root_mean_squared_error(y, scores),
            "mae": metrics.mean_absolute_error(y, scores),
        }
        return found | {"r2": metrics.r2_score(y, scores) if len(y) > 1 else np.nan}
    if kind == "multilabel":
        columns = [(a, b) for a, b in zip(y.T, scores.T, strict=True) if a.min() < a.max()]
        for name, measure in (("auroc", metrics.roc_auc_score), ("auprc", metrics.average_precision_score)):
            found[name] = np.mean([measure(*column) for column in columns]) if columns else np.nan
        return found | {"f1": metrics.f1_score(y, scores > 0, average="macro", zero_division=np.nan)}
    answers = scores.argmax(1 if kind == "pixels" else -1)
    found["accuracy"] = metrics.accuracy_score(y[y >= 0], answers[y >= 0])
    if kind == "two classes":
        shares, both = scores.softmax(1)[:, 1], y.min() < y.max()
        found["auroc"] = metrics.roc_auc_score(y, shares) if both else np.nan
        found["auprc"] = metrics.average_precision_score(y, shares) if both else np.nan
    if "classes" in kind:
        found["f1"] = metrics.f1_score(
            y, answers, average="macro" if "three" in kind else "binary", zero_division=np.nan
        )
    found |= {"perplexity": np.exp(found["loss"])} if kind == "next-token" else {}
    return found


def rows_of(out):
    with open(out / "clients.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def cells(row, prefix):
    chosen = {k.removeprefix(prefix): v for k, v in row.items() if k.startswith(prefix) and "_val_" not in k}
    return {name: float(text) if text else np.nan for name, text in chosen.items()}


def defined_means(rows):
    return {name: np.nanmean([row[name] for row in rows]) for name in rows[0]}


def assert_has(line, prefix, wanted):
    assert {name: line[prefix + name] for name in wanted} == pytest.approx(wanted, rel=1e-9)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("kind", CASES)
def test_every_metric_for_the_run_and_for_each_client(kind, ranks):
    outcome = trained(kind, ranks)
    line, rows, mean = outcome.lines[-1], rows_of(outcome.out), dfl_dist.load_weights(outcome.out)
    assert_has(line, "test_", measured(kind, mean, *samples(kind, "test")))
    assert [row["client"] for row in rows] == ["<i>", "'=1+1", "a", "b"]
    assert [(row["train_samples"], row["test_samples"]) for row in rows] == [
        ("9", "1"),
        ("14", "12"),
        ("12", "10"),
        ("5", "9"),
    ]
    models, own = [dfl_dist.load_weights(outcome.out, client) for client in range(4)], []
    for client, row in enumerate(rows):
        own.append(measured(kind, models[client], *samples(kind, "test", client)))
        assert cells(row, "own_") == pytest.approx(own[-1], rel=1e-9, nan_ok=True)
        assert cells(row, "mean_") == pytest.approx(
            measured(kind, mean, *samples(kind, "test", client)), rel=1e-9, nan_ok=True
        )
    assert_has(line, "personal_", defined_means(own))
    headline = TASKS[CASES[kind][0]]([]).headline
    overall = [measured(kind, model, *samples(kind, "test"))[headline] for model in models]
    worst = max(overall) if headline in ("rmse", "perplexity") else min(overall)
    assert_has(
        line, f"client_{headline}_", {"mean": np.mean(overall), "worst": worst, "std": np.std(overall)}
    )
    assert outcome.summary["headline"] == f"test_{headline}"


@pytest.mark.parametrize(
    ("kind", "algorithm"),
    pairs(
        ["two classes", "two targets", "next-token"], ["dfedsam-mgs", "scaffold", "dispfl", "local", "pooled"]
    ),
)
def test_a_task_with_validation_is_the_same_on_three_ranks(kind, algorithm):
    keys = {"algorithm": algorithm, "val_fraction": 0.3}
    alone, together = trained(kind, **keys), trained(kind, 3, **keys)
    assert_same_run(together, alone)
    held = [int(row["val_samples"]) for row in rows_of(together.out)]
    assert sum(held) == 12 and held == pytest.approx(0.3 * np.array([9, 14, 12, 5]), abs=1)
    losses = [float(row["own_val_loss"]) for row in rows_of(together.out)]
    assert alone.lines[-1]["personal_val_loss"] == pytest.approx(np.mean(losses))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["two classes", "regression"])
def test_local_trains_alone_and_is_judged_by_the_clients_own_models(kind, capsys):
    outcome, models = trained(kind, algorithm="local"), plain_loop(kind, torch.eye(4).double())
    for client, model in enumerate(models):
        assert distance(dfl_dist.load_weights(outcome.out, client), model.state_dict()) < 1e-9
    line = outcome.lines[-1]
    assert_has(
        line, "test_", defined_means([measured(kind, m.state_dict(), *samples(kind, "test")) for m in models])
    )
    assert line["client_bytes"] == 0 and outcome.summary["headline"].startswith("personal_")
    assert np.isnan([list(cells(row, "mean_").values()) for row in rows_of(outcome.out)]).all()
    assert "finished: own test " in capsys.readouterr().out


@pytest.mark.parametrize("ranks", [1, 3])
def test_pooled_is_central_training_that_is_evaluated_client_by_client(ranks):
    outcome, model = trained("three classes", ranks, algorithm="pooled"), Model("three classes")()
    x, y = samples("three classes", "train")
    for round in (1, 2):
        descend("three classes", model, x, y, 0, round)
    assert distance(dfl_dist.load_weights(outcome.out), model.state_dict()) < 1e-9
    line, rows = outcome.lines[-1], rows_of(outcome.out)
    assert (line["client_bytes"], line["gradient_evaluations"]) == (0, 40)
    assert line["train_accuracy"] == float((model(x).argmax(1) == y).double().mean())
    assert [row["train_samples"] for row in rows] == ["9", "14", "12", "5"]
    assert cells(rows[1], "own_") == pytest.approx(
        measured("three classes", model.state_dict(), *samples("three classes", "test", 1))
    )


def normed():
    return nn.Sequential(nn.BatchNorm1d(6), dense(3))


def test_pooled_keeps_one_set_of_statistics_and_sends_none():
    keys = KEYS | {"algorithm": "pooled"}
    one, three = (run(keys, ranks, normed, data("three classes")) for ranks in (1, 3))
    assert_same_run(three, one)
    assert distance(dfl_dist.load_weights(three.out, 3), dfl_dist.load_weights(one.out)) < 1e-9
    assert three.lines[-1]["client_bytes"] == 0 and dfl_dist.load_weights(one.out)["0.running_mean"].any()


def test_a_built_in_model_learns_standardised_targets_and_reports_in_their_units():
    arrays = data("regression")
    arrays |= {name: 1e6 + 1e4 * arrays[name] for name in ("y_train", "y_test")}
    keys = KEYS | {"algorithm": "pooled", "model": "linear", "batch_size": 40, "local_epochs": 300, "lr": 0.2}
    outcome = run(keys, build=None, data=arrays)
    design, test = (np.c_[arrays[name], np.ones(len(arrays[name]))] for name in ("x_train", "x_test"))
    errors = test @ np.linalg.lstsq(design, arrays["y_train"], rcond=None)[0] - arrays["y_test"]
    assert outcome.lines[-1]["test_rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-6)


def absolute(outputs, targets):
    return (outputs[:, :2] - targets).abs()


def smoothed(outputs, labels):
    return functional.cross_entropy(outputs.transpose(1, 2), labels, reduction="none", label_smoothing=0.2)


def test_a_users_loss_may_be_one_for_each_target_or_position():
    line = run(KEYS | {"loss": f"{__name__}:absolute"}, 1, lambda: dense(4), data("two targets")).lines[-1]
    assert line["test_loss"] == pytest.approx(line["test_mae"])
    outcome, model = trained("next-token", loss=f"{__name__}:smoothed"), Model("next-token")()
    model.load_state_dict(dfl_dist.load_weights(outcome.out))
    x, y = samples("next-token", "test")
    scores = model(x).detach().transpose(1, 2)
    wanted = (
        functional.cross_entropy(scores, y, label_smoothing=0.2),
        functional.cross_entropy(scores, y).exp(),
    )
    assert_has(outcome.lines[-1], "test_", {"loss": float(wanted[0]), "perplexity": float(wanted[1])})


@pytest.mark.parametrize(
    ("kind", "keys", "build", "message"),
    [
        ("two targets", {}, lambda: dense(3), "shape (4, 2)"),
        ("multilabel", {"loss": "balanced"}, Model("multilabel"), "the task is multilabel"),
        ("tokens", {}, lambda: nn.Embedding(5, 2), "shape (4, 7, 3)"),
        ("pixels", {"augment": True}, Model("pixels"), "away from their classes"),
        ("pixels", {}, None, "no built-in model"),
        ("next-token", {}, None, "transformer is for next-token"),
        ("two classes", {"model": "transformer"}, None, "transformer is for next-token"),
        ("next-token", {"partition": "dirichlet"}, Model("next-token"), "texts have none"),
    ],
)
def test_a_crossing_with_no_meaning_is_refused(kind, keys, build, message):
    assert message in refusal(KEYS | {"task": CASES[kind][0]} | keys, 1, build, data(kind))


def test_the_transformer_is_causal_and_trains_alike_on_every_engine():
    model, x = Transformer((7,), 5), torch.randint(5, (2, 7))
    other = x.clone()
    other[:, 4] = (x[:, 4] + 1) % 5
    assert ((model(x) - model(other)).abs().amax(2) > 1e-6).tolist() == [[False] * 4 + [True] * 3] * 2
    assert sum(p.numel() for p in Transformer((64,), 65).parameters()) == 112_577
    keys = KEYS | {"task": "next-token", "model": "transformer", "rho": 0.1}
    assert_same_run(*(run(keys | {"engine": e}, 1, None, data("next-token")) for e in ("batched", "eager")))


def test_evaluation_keeps_no_scores(monkeypatch):
    """A chunk's scores are reduced at once, so memory does not grow with the vocabulary times the test set."""
    from dfl_dist.local import engine
    from dfl_dist.tasks.base import Task

    monkeypatch.setitem(engine.SCORED_VALUES, "cpu", 1)
    sizes, outcomes, arrays = [], Task.outcomes, data("next-token")
    monkeypatch.setattr(
        Task, "outcomes", lambda *given: sizes.append((len(given[1]), (m := outcomes(*given)).shape[1])) or m
    )
    arrays |= {name: np.concatenate([arrays[name]] * 10) for name in ("x_test", "y_test", "client_test")}
    run(KEYS | {"task": "next-token"}, 1, Model("next-token"), arrays)
    assert np.max(sizes, axis=0).tolist() == [32, 5]


@pytest.mark.parametrize("seed", range(10))
def test_dealt_test_samples_follow_each_clients_share_of_each_class(seed):
    rng = np.random.default_rng(seed)
    owners, labels = rng.integers(5, size=200) ** 2 % 7, rng.integers(4, size=200)
    classes = rng.integers(5, size=rng.integers(1, 300))
    dealt = _like(owners, labels, classes, rng)
    assert (dealt[classes == 4] == -1).all()
    for label in range(4):
        wanted = (
            np.bincount(owners[labels == label], minlength=7)
            * (classes == label).sum()
            / (labels == label).sum()
        )
        assert np.abs(np.bincount(dealt[classes == label], minlength=7) - wanted).max() < 1


def test_a_regression_is_dealt_by_the_size_of_its_target():
    arrays = {"x_train": np.zeros((400, 2)), "y_train": np.arange(400) + 0.5}
    arrays |= {"x_test": np.zeros((400, 2)), "y_test": np.arange(400) + 0.5}
    keys = KEYS | {
        "clients": 5,
        "partition": "pathological",
        "model": "linear",
        "algorithm": "local",
        "lr": 0.3,
    }
    line = run(keys | {"shards_per_client": 1}, 1, None, arrays).lines[-1]
    assert line["personal_rmse"] < 50 < 115 < line["test_rmse"]  # each client knows only its own range


def test_auroc_is_shown_where_a_class_is_rare(capsys):
    for share, shown in ((0.1, True), (0.5, False)):
        arrays = data("two classes")
        arrays["y_train"] = np.arange(40) < 40 * share
        run(KEYS, 1, Model("two classes"), arrays)
        assert ("test AUROC" in capsys.readouterr().out.splitlines()[-1]) == shown
