"""Each label means the same output of the model, whichever labels the data have."""

import numpy as np
import pytest
from labelled_runs import answering, train
from torch import nn

import dfl_dist


@pytest.mark.parametrize("loss", ["cross-entropy", "balanced"])
@pytest.mark.parametrize("engine", ["eager", "fused", "native"])
def test_a_perfect_model_is_perfect_when_a_class_is_absent(engine, loss):
    last = train(answering(5, [0, 2, 4]), (0, 2, 4), lr=0, engine=engine, loss=loss).metrics[-1]
    assert last["test_accuracy"] == last["balanced_accuracy"] == last["personal_accuracy"] == 1
    assert last["test_loss"] == pytest.approx(np.log1p(4 * np.exp(-9))) == last["train_loss"]


@pytest.mark.parametrize(
    ("labels", "outputs", "answers"),
    [
        ((3, 5, 7), 3, [0, 1, 2]),
        (("b", "a", "c"), 5, [1, 0, 2]),
        (("1", "03", "4"), 5, [1, 3, 4]),
        ((1.0, 2.0), 3, [1, 2]),
    ],
)
def test_which_output_a_label_means(labels, outputs, answers):
    assert train(answering(outputs, answers), labels, lr=0).metrics[-1]["test_accuracy"] == 1


def squared(outputs, labels):
    return (outputs[:, 0] - labels).square()


def test_a_regression_on_counts_sees_the_counts_and_has_no_accuracy():
    model = nn.Linear(3, 1, bias=False)
    nn.init.zeros_(model.weight)
    last = train(model, (-4, 10, 100), lr=0, loss=f"{__name__}:squared").metrics[-1]
    assert last["test_loss"] == pytest.approx((16 + 100 + 10_000) / 3)
    assert "test_accuracy" not in last


def test_two_labels_and_one_output_are_0_and_1(caplog):
    model = nn.Linear(2, 1, bias=False)
    nn.init.zeros_(model.weight)
    assert train(model, (-1, 7), lr=0, loss=f"{__name__}:squared").metrics[-1]["test_loss"] == 0.5
    assert [r.levelname for r in caplog.records if "labels -1, 7 as 0, 1" in r.message] == ["WARNING"]


@pytest.mark.parametrize("labels", [(1, 2, 5), (-1, 0, 1), tuple("abcdef")])
def test_labels_with_no_output_are_refused(labels):
    with pytest.raises(dfl_dist.InputError, match=r"5 outputs, and none for the labels (5|-1|f)\."):
        train(nn.Linear(len(labels), 5), labels)
