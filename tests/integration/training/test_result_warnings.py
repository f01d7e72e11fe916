"""A number that means nothing says so."""

from pathlib import Path

import numpy as np
import torch
from labelled_runs import answering, train
from torch import nn

from dfl_dist.report.runs import find_runs


class Failing(nn.Linear):
    def forward(self, x):
        return super().forward(x) / (1 if self.training else x[:, :1])


def test_outputs_that_are_not_finite_count_as_wrong_and_are_told(caplog):
    model = Failing(3, 3, bias=False)
    nn.init.eye_(model.weight)
    result = train(model, (1, 0, 0), lr=0, x=np.eye(3)[np.arange(12) % 3] * [1, 0, 0])
    assert result.metrics[-1]["test_accuracy"] == 0 == result.metrics[-1]["client_accuracy_mean"]
    assert caplog.text.count("not finite in evaluation") == 2  # when it is found, and at the end
    assert any("not finite" in note for note in find_runs([Path("run")])[0].notes)


def test_a_class_that_is_ruled_out_by_minus_infinity_is_no_fault():
    model = answering(4, [0, 1, 2])
    model.register_forward_hook(lambda _, x, y: y.masked_fill(torch.arange(4) == 3, -torch.inf))
    result = train(model, lr=0)
    assert (result.metrics[-1]["test_accuracy"], result.summary["warnings"]) == (1, [])


def test_a_model_with_one_answer_says_so_also_when_it_is_finished_already(caplog):
    for _ in range(2):
        caplog.clear()
        train(answering(3, [1, 1, 1]), ("a", "b", "c"), lr=0)
        assert "answers b for every test sample" in caplog.text
    assert not train(answering(3, [0, 2, 1]), lr=0, out="other").summary["warnings"]


def test_huge_inputs_are_warned_of(caplog):
    train(nn.Linear(3, 3), lr=0, x=np.full((12, 3), -250_000.0))
    assert "the inputs reach 250,000" in caplog.text
