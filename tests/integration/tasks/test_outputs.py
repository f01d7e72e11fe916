"""The usual forms of a model's outputs train as in a plain loop, and get scikit-learn's metrics."""

import numpy as np
import pytest
import torch
import using_runs
from comparison import assert_same_run, refusal, run, seeded
from loss_cases import DATA, KEYS, gap, mlp, plain_loop
from sklearn import metrics
from torch import nn
from torch.nn import functional

import dfl_dist
from dfl_dist.tasks.classes import Classification, Multilabel


def with_targets(make):
    return DATA | {f"y_{part}": make(DATA[f"x_{part}"]) for part in ("train", "test")}


BINARY = with_targets(lambda x: (x[:, 0] + x[:, 1] > 0).astype(int))
LABELS = with_targets(lambda x: (x[:, :3] > 0.3).astype(int))


class Ending(nn.Module):
    def __init__(self, outputs, end):
        super().__init__()
        self.body, self.end = mlp(outputs), end

    def forward(self, x):
        return self.end(self.body(x))


def by_hand(outputs, labels):
    return functional.binary_cross_entropy(outputs.reshape(-1), labels.double())


def on_logits(outputs, labels):
    return functional.binary_cross_entropy_with_logits(outputs.reshape(labels.shape), labels.double())


def assert_right(outcome, model, data):
    """`model` gives logits."""
    assert gap(outcome, model) < 1e-9
    x, y, line = torch.from_numpy(data["x_test"]), data["y_test"], outcome.lines[-1]
    logits = model(x).detach().reshape(y.shape)
    wanted = {
        "loss": float(on_logits(logits, torch.from_numpy(y))),
        "f1": metrics.f1_score(y, logits > 0, average="binary" if y.ndim == 1 else "macro"),
        "auroc": metrics.roc_auc_score(y, logits),
        "auprc": metrics.average_precision_score(y, logits),
    } | ({"accuracy": metrics.accuracy_score(y, logits > 0)} if y.ndim == 1 else {})
    assert {name: line[f"test_{name}"] for name in wanted} == pytest.approx(wanted, rel=1e-9)
    if y.ndim == 1:
        answers = model(torch.from_numpy(data["x_train"])).flatten() > 0
        assert line["train_accuracy"] == pytest.approx(metrics.accuracy_score(data["y_train"], answers))


@pytest.mark.parametrize(
    ("end", "keys"),
    [
        (lambda z: z, {"engine": "native"}),
        (lambda z: z, {"engine": "fused"}),
        (lambda z: z.squeeze(), {"engine": "batched"}),
        (lambda z: z[:, 0], {"engine": "eager"}),
        (lambda z: z, {"loss": nn.BCEWithLogitsLoss(reduction="none")}),
        (lambda z: z.squeeze(), {"loss": nn.BCEWithLogitsLoss()}),
        (lambda z: z.view(-1), {"loss": functional.binary_cross_entropy_with_logits}),
        (lambda z: z, {"loss": nn.SoftMarginLoss()}),
        (torch.sigmoid, {}),
        (torch.sigmoid, {"loss": nn.BCELoss()}),
        (lambda z: z.sigmoid().squeeze(), {"loss": by_hand}),
        (lambda z: 1 / (1 + (-z).exp()), {"loss": by_hand}),
    ],
)
def test_one_output_for_two_classes(end, keys):
    outcome = run(KEYS | keys, build=lambda: Ending(1, end), data=BINARY)
    assert_right(outcome, plain_loop(lambda: Ending(1, nn.Identity()), on_logits, BINARY), BINARY)


@pytest.mark.parametrize("keys", [{}, {"loss": nn.BCELoss(reduction="none")}, {"loss": nn.BCELoss()}])
def test_a_last_sigmoid_for_several_labels(keys):
    outcome = run(KEYS | keys, build=lambda: Ending(3, torch.sigmoid), data=LABELS)
    assert_right(outcome, plain_loop(lambda: Ending(3, nn.Identity()), on_logits, LABELS), LABELS)


def with_sigmoid(input_shape, num_classes):
    return Ending(1, torch.sigmoid)


def test_a_stored_model_with_a_last_sigmoid_predicts_its_own_probabilities():
    np.savez("data.npz", **BINARY)
    np.save("new.npy", BINARY["x_test"])
    line = run(
        KEYS | {"dataset": "data.npz", "model": f"{__file__}:with_sigmoid"}, build=None, out="run"
    ).lines[-1]
    found = using_runs.evaluate()
    assert all(
        found[name] == pytest.approx(line[name]) for name in ("test_accuracy", "test_loss", "train_accuracy")
    )
    wanted = dfl_dist.load_model("run")(BINARY["x_test"]).flatten().tolist()
    assert [float(row["p_1"]) for row in using_runs.predict("new.npy")] == pytest.approx(wanted, rel=1e-5)


def test_balanced_with_one_output_weights_the_two_classes():
    weights = torch.tensor(39 / (2 * np.bincount(BINARY["y_train"])))

    def balanced(outputs, labels):
        return weights[labels] * -functional.logsigmoid(outputs[:, 0] * (2 * labels - 1))

    wanted = plain_loop(lambda: mlp(1), balanced, BINARY)
    for engine in "native", "eager":
        assert (
            gap(run(KEYS | {"loss": "balanced", "engine": engine}, 1, lambda: mlp(1), BINARY), wanted) < 1e-9
        )


class Squeezing(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv1d(1, 4, 2), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(functional.adaptive_avg_pool1d(self.conv(x[:, None]), 1).squeeze())


def first_columns(outputs, labels):
    return functional.cross_entropy(outputs[:, :3], labels, reduction="none")


@pytest.mark.parametrize("keys", [{}, {"engine": "eager"}, {"engine": "batched"}, {"loss": first_columns}])
def test_squeeze_on_a_batch_of_one(keys):
    wanted = plain_loop(Squeezing, lambda outputs, labels: first_columns(outputs.view(-1, 3), labels))
    assert gap(run(KEYS | keys, build=Squeezing, data=DATA), wanted) < 1e-9


def cox(outputs, targets):
    risk, event, time = outputs.reshape(-1), targets[:, 0], targets[:, 1]
    at_risk = torch.where(time[None, :] >= time[:, None], risk[None, :], -torch.inf)
    return (event * (at_risk.logsumexp(1) - risk)).sum() / event.sum().clamp(min=1)


def of_members(outputs, labels):
    return functional.cross_entropy(outputs, labels[:, None].expand(-1, 2))


def ordinal(outputs, labels):
    return on_logits(outputs, labels[:, None] > torch.arange(2))


def risk():
    return mlp(1)


def ensemble():
    return nn.Sequential(mlp(6), nn.Unflatten(1, (3, 2)))


def thresholds():
    return mlp(2)


SURVIVAL = with_targets(lambda x: np.c_[x[:, 1] > 0.5, np.exp(-x[:, 0])])


@pytest.mark.parametrize(
    ("build", "loss", "data"),
    [(risk, cox, SURVIVAL), (ensemble, of_members, DATA), (thresholds, ordinal, DATA)],
)
def test_outputs_that_only_the_loss_can_read_are_judged_by_it_on_plain_batches(build, loss, data):
    outcome, model = run(KEYS | {"loss": loss}, 1, build, data), plain_loop(build, loss, data)
    assert gap(outcome, model) < 1e-9 and outcome.summary["headline"] == "test_loss"
    x, y = (torch.from_numpy(data[name]).split(4) for name in ("x_test", "y_test"))
    wanted = np.mean([loss(model(inputs), targets).item() for inputs, targets in zip(x, y, strict=True)])
    assert outcome.lines[-1]["test_loss"] == pytest.approx(wanted, rel=1e-9)
    assert not [name for name in outcome.lines[-1] if "accuracy" in name or "rmse" in name]
    assert refusal(KEYS, 1, build, data).startswith("model")


def test_a_batchs_loss_is_evaluated_alike_on_three_ranks_and_afterwards():
    np.savez("data.npz", **SURVIVAL)
    keys = KEYS | {
        "loss": f"{__file__}:cox",
        "model": f"{__file__}:of_risk",
        "dataset": "data.npz",
        "val_fraction": 0.3,
    }
    alone = run(keys, 1, None, out="run")
    assert_same_run(run(keys, 3, None), alone)
    found = using_runs.evaluate()
    assert all(found[name] == pytest.approx(alone.lines[-1][name]) for name in ("test_loss", "val_loss"))
    np.save("new.npy", SURVIVAL["x_test"])
    risks = dfl_dist.load_model("run")(SURVIVAL["x_test"]).flatten().tolist()
    assert [float(row["prediction_0"]) for row in using_runs.predict("new.npy")] == pytest.approx(
        risks, rel=1e-5
    )
    assert using_runs.command("report", "run", "--out=report")[0] == 0


def of_risk(input_shape, num_classes):
    return seeded(risk)


@pytest.mark.parametrize("seed", range(3))
def test_rank_metrics_do_not_saturate(seed):
    rng = np.random.default_rng(seed)
    y = torch.from_numpy(rng.integers(2, size=(200, 2)))
    scores = 300 * (torch.from_numpy(rng.normal(size=(200, 2))) + y + 1)
    cases = [
        (Classification(["a", "b"]), scores, y[:, 1], scores[:, 1] - scores[:, 0]),
        (Classification(["a", "b"]), scores[:, :1], y[:, 0], scores[:, 0]),
        (Multilabel(["a", "b"]), scores, y, scores),
    ]
    for task, outputs, truth, ranked in cases:
        outcomes = task.outcomes(outputs, truth, torch.zeros(200)).numpy()
        assert task.measure("auroc", outcomes) == pytest.approx(metrics.roc_auc_score(truth, ranked))
        assert task.measure("auprc", outcomes) == pytest.approx(
            metrics.average_precision_score(truth, ranked)
        )


@pytest.mark.parametrize("positive", [0, 1, None])
def test_f1_and_auprc_are_the_positive_classs_or_the_mean_over_both(positive):
    task, scores, y = (
        Classification(["a", "b"], positive=positive),
        torch.randn(50, 2),
        torch.arange(50) % 3 // 2,
    )
    outcomes, sides = (
        task.outcomes(scores, y, torch.zeros(50)).numpy(),
        [0, 1] if positive is None else [positive],
    )
    f1 = [metrics.f1_score(y, scores.argmax(1), pos_label=side) for side in sides]
    auprc = [metrics.average_precision_score(y == side, scores.softmax(1)[:, side]) for side in sides]
    assert [task.measure(name, outcomes) for name in ("f1", "auprc")] == pytest.approx(
        np.mean([f1, auprc], 1)
    )


def squared(outputs, labels):
    return (outputs - labels).square().mean()


def entropy(outputs, labels):
    return -(labels * outputs.log() + (1 - labels) * (1 - outputs).log()).mean()


AMOUNTS = with_targets(lambda x: 2 * x[:, 0] + x[:, 1])


@pytest.mark.parametrize(
    ("end", "loss", "data"),
    [
        (torch.flatten, squared, AMOUNTS),
        (torch.flatten, lambda outputs, labels: 2 * functional.l1_loss(outputs, labels), AMOUNTS),
        (nn.Identity(), lambda outputs, labels: squared(outputs.squeeze(1), labels.to(outputs)), AMOUNTS),
        (torch.sigmoid, entropy, BINARY),
        (nn.Identity(), lambda outputs, labels: torch.where(labels == 1, -outputs, outputs).mean(1), BINARY),
    ],
)
@pytest.mark.filterwarnings("ignore:Using a target size")
def test_a_loss_that_pairs_each_output_with_every_label_is_refused(end, loss, data):
    assert "labels.view_as(outputs)" in refusal(KEYS | {"loss": loss}, 1, lambda: Ending(1, end), data)


def of_pairs(outputs, labels):
    return (-(outputs[:, None] - outputs) * (labels.view(-1, 1) - labels.view(-1)).sign()).sigmoid().mean()


@pytest.mark.parametrize(
    "loss", [of_pairs, lambda outputs, labels: squared(outputs, labels.view_as(outputs))]
)
def test_a_loss_that_gives_both_one_shape_or_means_all_pairs_trains_as_in_a_plain_loop(loss):
    def build():
        return Ending(1, torch.flatten)

    assert gap(run(KEYS | {"loss": loss}, 1, build, AMOUNTS), plain_loop(build, loss, AMOUNTS)) < 1e-9


def hinge(outputs, labels):
    return (1 - outputs[:, 0] * labels).relu()


def sigmoid_by_hand(z):
    return 1 / (1 + (-z).exp())


SIGNS = with_targets(lambda x: np.where(x[:, 0] + x[:, 1] > 0, 1, -1))


@pytest.mark.parametrize(
    ("end", "loss", "data", "cut"),
    [
        (nn.Identity(), nn.MSELoss(), BINARY, 0.5),
        (nn.Identity(), nn.L1Loss(), SIGNS, 0.5),
        (nn.Identity(), functional.huber_loss, LABELS, 0.5),
        (torch.flatten, squared, BINARY, 0.5),
        (sigmoid_by_hand, lambda p, y: entropy(p[:, 0], y), BINARY, 0.5),
        (sigmoid_by_hand, lambda p, y: entropy(p[:, 0].clamp(1e-6, 1 - 1e-6), y), BINARY, 0.5),
        (sigmoid_by_hand, lambda p, y: -torch.where(y == 1, p[:, 0], 1 - p[:, 0]).log(), BINARY, 0.5),
        (torch.flatten, lambda z, y: squared(z.sigmoid(), y), BINARY, 0),
        (torch.flatten, lambda z, y: squared(z, 2 * y - 1) / 2, SIGNS, 0),
        (nn.Identity(), lambda z, y: hinge(z, 2 * y - 1), SIGNS, 0),
        (nn.Identity(), lambda z, y: (z[:, 0] * (1 - 2 * y)).relu(), BINARY, 0),
    ],
)
def test_outputs_are_cut_where_their_loss_parts_the_classes(end, loss, data, cut):
    y = data["y_test"] > 0

    def build():
        model = Ending(1, end)
        model.body = nn.Linear(5, y[0].size)
        return model

    model, outcome = build().double(), run(KEYS | {"loss": loss, "lr": 0.01}, 1, build, data)
    model.load_state_dict(dfl_dist.load_weights(outcome.out))
    outputs, line = model(torch.from_numpy(data["x_test"])).detach().reshape(y.shape), outcome.lines[-1]
    assert ((outputs > 0) != (outputs > 0.5)).any()
    f1 = metrics.f1_score(y, outputs > cut, average="binary" if y.ndim == 1 else "macro")
    assert (line["test_f1"], line["test_auroc"]) == pytest.approx((f1, metrics.roc_auc_score(y, outputs)))


@pytest.mark.parametrize(
    ("outputs", "loss"),
    [
        (1, hinge),
        (1, lambda z, y: hinge(z, torch.where(y == -1, -1, 1))),
        (2, lambda z, y: hinge(z.diff(), y)),
    ],
)
def test_a_loss_that_was_written_for_signs_is_refused_until_it_gets_them(outputs, loss):
    def build():
        return mlp(outputs)

    assert "2 * labels - 1" in refusal(KEYS | {"loss": loss}, 1, build, SIGNS)
    outcome = run(KEYS | {"loss": lambda z, y: loss(z, 2 * y - 1)}, 1, build, SIGNS)
    assert gap(outcome, plain_loop(build, loss, SIGNS)) < 1e-9
