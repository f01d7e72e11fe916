"""Losses against their closed forms, alone and batched over clients."""

import math

import pytest
import torch
from leaves import build_loss
from torch import nn
from torch.nn import functional

from dfl_dist.config import Config
from dfl_dist.errors import InputError
from dfl_dist.tasks.losses import is_separable

COUNTS = torch.tensor([6, 3, 1])
WEIGHTS = {"cross-entropy": [1, 1, 1], "balanced": [10 / 18, 10 / 9, 10 / 3]}
OUTPUTS = torch.randn(2, 5, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 4
LABELS = torch.tensor([[0, 1, 2, 2, 0], [1, 1, 0, 2, 0]])


def scaled(outputs, labels, scale: float = 1.0):
    return scale * functional.cross_entropy(outputs, labels, reduction="none")


def column(outputs, labels):
    return outputs.gather(1, labels[:, None])


def averaged(outputs, labels):
    return functional.cross_entropy(outputs, labels)


def closed_form(outputs, labels, weights):
    return [
        weights[label] * (math.log(sum(map(math.exp, row))) - row[label])
        for row, label in zip(outputs.tolist(), labels.tolist(), strict=True)
    ]


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-13), (torch.float32, 1e-5), (torch.bfloat16, 1e-5)]
)
def test_values_alone_and_under_vmap(name, dtype, tolerance):
    loss, outputs = build_loss(Config(loss=name), COUNTS), OUTPUTS.to(dtype)
    together = torch.vmap(loss)(outputs, LABELS)
    for client in range(2):
        expected = pytest.approx(closed_form(outputs[client], LABELS[client], WEIGHTS[name]), abs=tolerance)
        assert loss(outputs[client], LABELS[client]).tolist() == expected
        assert together[client].tolist() == expected


@pytest.mark.parametrize("name", WEIGHTS)
def test_gradients_under_vmap(name):
    loss = build_loss(Config(loss=name), COUNTS)
    gradient = torch.vmap(torch.func.grad(lambda outputs, labels: loss(outputs, labels).sum()))(
        OUTPUTS, LABELS
    )
    weights = torch.tensor(WEIGHTS[name], dtype=torch.float64)[LABELS, None]
    torch.testing.assert_close(gradient, weights * (OUTPUTS.softmax(2) - functional.one_hot(LABELS)))


def test_large_outputs_stay_finite():
    assert build_loss(Config(), COUNTS)(torch.tensor([[1e4, 0, -1e4]]), torch.tensor([2])).item() == 2e4


def test_a_class_without_samples_weighs_nothing_and_changes_no_other():
    loss = build_loss(Config(loss="balanced"), torch.tensor([3, 0, 1]))
    assert (loss(torch.zeros(3, 3), torch.arange(3)) / math.log(3)).tolist() == pytest.approx([2 / 3, 0, 2])


def test_a_users_loss_with_its_key():
    loss = build_loss(Config(loss=f"{__file__}:scaled", scale="2.5"), COUNTS)
    assert torch.vmap(loss)(OUTPUTS, LABELS)[1].tolist() == pytest.approx(
        closed_form(OUTPUTS[1], LABELS[1], [2.5] * 3)
    )


def test_a_column_of_losses_is_flattened():
    loss = build_loss(Config(loss=f"{__file__}:column"), COUNTS)
    assert loss(torch.tensor([[1.0, 2.0], [3.0, 4.0]]), torch.tensor([1, 0])).tolist() == [2, 3]


def test_one_number_for_the_batch_is_the_loss_of_each_of_its_samples():
    losses = build_loss(Config(loss=f"{__file__}:averaged"), COUNTS)(OUTPUTS[0], LABELS[0])
    assert losses.tolist() == pytest.approx([sum(closed_form(OUTPUTS[0], LABELS[0], [1] * 3)) / 5] * 5)


def of_some(outputs, labels):
    return outputs[labels == 2, 0]


def test_losses_of_only_some_samples_are_refused():
    with pytest.raises(InputError, match=r"one number for the batch, or one for each.*shape \(2,\)"):
        build_loss(Config(loss=f"{__file__}:of_some"), COUNTS)(OUTPUTS[0], LABELS[0])


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (nn.CrossEntropyLoss(label_smoothing=0.1), True),
        (nn.CrossEntropyLoss(torch.ones(3), reduction="none"), True),
        (nn.BCEWithLogitsLoss(pos_weight=torch.ones(1)), True),
        (nn.CrossEntropyLoss(torch.ones(3)), False),
        (nn.NLLLoss(ignore_index=0), False),
        (nn.MSELoss(reduction="sum"), False),
        (type("Own", (nn.MSELoss,), {})(reduction="none"), False),
        (scaled, False),
    ],
)
def test_only_torchs_own_means_over_samples_may_be_padded(loss, expected):
    assert is_separable(build_loss(Config(loss=loss), COUNTS)) == expected
