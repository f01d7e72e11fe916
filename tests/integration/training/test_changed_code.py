"""A result belongs to the code that made it: a change is refused or warned of, and the report keeps the two apart."""

import argparse
import functools
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from labelled_runs import train
from torch import nn

import dfl_dist
from dfl_dist.report.groups import Study
from dfl_dist.report.runs import find_runs

CELL = """
import torch
from torch import nn
SCALE = {scale}
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.act = nn.Linear(3, 3), nn.Linear(3, 3), torch.{act}
    def forward(self, x):
        {before}
        return {result}
"""
FIRST = {"scale": 2, "act": "relu", "before": "pass", "result": "self.b(self.act(self.a(x))) * SCALE"}


def defined(**changes):
    names = {"__name__": "__main__"}
    exec(CELL.format(**FIRST | changes), names)
    torch.manual_seed(0)
    return names["Net"]()


@pytest.mark.parametrize("rounds", [1, 2])
@pytest.mark.parametrize(
    "change",
    [
        {"scale": 3},
        {"act": "tanh"},
        {"result": "self.a(self.act(self.b(x))) * SCALE"},
        {"before": "x = x if self.training else -x"},
        {"before": "x[:, 0] = 0"},
    ],
)
def test_a_module_with_another_forward_is_refused(change, rounds):
    train(defined())
    with pytest.raises(dfl_dist.InputError, match="forward has changed"):
        train(defined(**change), rounds=rounds)


def test_a_module_with_another_frozen_set_is_refused():
    train(defined())
    model = defined()
    model.a.bias.requires_grad_(False)
    with pytest.raises(dfl_dist.InputError, match="other parameters of the model are frozen"):
        train(model)


def test_the_same_class_defined_again_is_finished_and_an_unseen_branch_warns(caplog):
    first = train(defined())
    assert train(defined(before="pass  # a note")).metrics == first.metrics
    assert "WARNING" not in caplog.text.replace("WARNING  dfl_dist.training.saving.record", "")
    train(defined(before="x = -x if len(x) == 99 else x"))
    assert "the model's code, a setting that it reads, or a file that it imports, differs" in caplog.text


@pytest.mark.parametrize(
    ("setting", "reading"),
    [
        ("given = {}", "given"),
        ("given = torch.tensor([{}.0])", "given[0]"),
        ("given = dict(power={0}, seed=-{0})", "given['power']"),
        ("given = argparse.Namespace(power={})", "given.power"),
        ("given = functools.partial(round, ndigits={})", "given(1.23456)"),
        ("given = torch.nn.Softplus(beta={})", "given(torch.ones(()))"),
    ],
)
def test_a_setting_that_a_scripts_loss_reads_belongs_to_the_result(setting, reading, monkeypatch, caplog):
    def groups(value, seed):
        names = {"__name__": "__main__", "torch": torch, "argparse": argparse, "functools": functools}
        exec(f"{setting.format(value)}\ndef own(outputs, labels): return outputs[:, 0] * {reading}", names)
        if hasattr(names["given"], "power"):
            names["given"].seed = seed  # which the loss does not read
        monkeypatch.setattr(sys.modules["__main__"], "own", names["own"], raising=False)
        train(defined(), loss="__main__:own", seed=seed, out=f"runs/{seed}")
        return len(Study(find_runs([Path("runs")])).groups)

    assert [groups(2, 0), groups(2, 1), groups(2, 0)] == [1, 1, 1] and "differs" not in caplog.text
    assert groups(4, 2) == 2
    with pytest.raises(dfl_dist.InputError, match="the loss gives other values"):
        groups(4, 0)


def test_an_edited_loss_resumes_only_if_its_values_are_the_same_and_the_summary_says_so(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def warnings(body, rounds):
        Path("edited.py").write_text(f"from torch.nn.functional import *\ndef loss(z, y): return {body}")
        sys.modules.pop("edited", None)
        said = train(defined(), loss="edited:loss", rounds=rounds).summary["warnings"]
        return [text for text in said if "differs" in text]

    assert warnings("cross_entropy(z, y)", 1) == warnings("cross_entropy(z, y)", 2) == []
    with pytest.raises(dfl_dist.InputError, match="the loss gives other values"):
        warnings("cross_entropy(z, y, label_smoothing=0.1)", 3)
    wanted = ["after round 2, the loss's source file differs from before"]
    assert [warnings("nll_loss(z.log_softmax(1), y)", rounds) for rounds in (3, 4)] == [wanted, wanted]


@pytest.mark.parametrize(
    ("value", "warning"),
    [
        (float, "the model's code, a setting"),
        (torch.tensor, "outside its state_dict"),
        (np.ones, "outside its state_dict"),
    ],
)
def test_an_attribute_that_the_first_call_does_not_show_belongs_to_the_result(value, warning, caplog):
    for number in (1, 1, 2):
        assert "differs" not in caplog.text
        model = defined()
        model.later = value(number)
        train(model)
    assert warning in caplog.text


@pytest.mark.parametrize(
    "importing",
    [
        "from own_pack.inner import POWER",
        "from own_pack import POWER",
        "import own_pack.inner\nPOWER = 2",
        "POWER = 2\ndef unused():\n    from own_pack import inner",
    ],
)
def test_an_edited_file_that_a_part_imports_warns_and_splits_the_report(importing, monkeypatch, caplog):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("own_pack").mkdir()
    Path("own_pack/__init__.py").write_text("from .inner import POWER\n")
    Path("own_loss.py").write_text(
        f"{importing}\ndef loss(outputs, labels): return (outputs[:, 0] - labels) ** 2"
    )

    def with_inner(text, seed):
        Path("own_pack/inner.py").write_text(text)
        for name in ("own_loss", "own_pack", "own_pack.inner"):
            sys.modules.pop(name, None)
        train(defined(), loss="own_loss:loss", seed=seed, out=f"runs/{seed}")
        return len(Study(find_runs([Path("runs")])).groups)

    assert [with_inner("POWER = 2", 0), with_inner("POWER = 2  # a note", 1)] == [1, 1]
    assert "differs" not in caplog.text
    assert [with_inner("POWER = 4", 0), with_inner("POWER = 4", 2)] == [1, 2]
    assert "the loss's code, a setting that it reads, or a file that it imports, differs" in caplog.text


def test_the_report_averages_seeds_of_one_forward_and_no_others():
    class Branching(nn.Linear):
        def __init__(self, *sizes):
            super().__init__(*sizes)
            self.order = torch.randperm(3).tolist()

        def forward(self, x):
            x = x[:, self.order]
            return super().forward(x if self.bias[0] > 0 else -x) / self.bias.abs().max().item()

    for seed in range(4):
        torch.manual_seed(seed)
        train(Branching(3, 3), seed=seed, out=f"branching/{seed}")
        train(defined(scale=2 + seed // 3), seed=seed, out=f"scaled/{seed}")
    assert [len(group.runs) for group in Study(find_runs([Path("branching")])).groups] == [4]
    study = Study(find_runs([Path("scaled")]))
    assert sorted(len(group.runs) for group in study.groups) == [1, 3] and study.varying == ["source code"]
