"""Labels keep their meaning, a result belongs to its code, and a number that means nothing says so."""

import argparse
import functools
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from comparison import assert_same_run, refusal, run
from torch import nn
from torch.nn import functional

import dfl_dist
from dfl_dist.cli import main
from dfl_dist.report.groups import Study
from dfl_dist.report.runs import find_runs

SMALL = {"algorithm": "dfedavg", "clients": 2, "topology": "ring", "rounds": 1, "local_steps": 2}
SMALL |= {"partition": "iid", "precision": "fp64", "out": "run"}


def train(model, labels=(0, 1, 2), x=None, **keys):
    y = np.array(list(labels) * 4)
    x = np.eye(len(labels))[np.arange(len(y)) % len(labels)] if x is None else x
    return dfl_dist.train(dfl_dist.Config(**SMALL | keys), model=model, dataset=((x, y), (x, y)))


def answering(outputs, answers):
    """A model that gives the i-th of `answers` for the i-th distinct input."""
    model = nn.Linear(len(answers), outputs, bias=False)
    model.weight.data = 9 * functional.one_hot(torch.tensor(answers), outputs).T.float()
    return model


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


def test_a_regression_on_counts_sees_the_counts_and_disowns_its_accuracy(caplog):
    model = nn.Linear(3, 1, bias=False)
    nn.init.zeros_(model.weight)
    last = train(model, (-4, 10, 100), lr=0, loss=f"{__name__}:squared").metrics[-1]
    assert last["test_loss"] == pytest.approx((16 + 100 + 10_000) / 3)
    assert "accuracy means nothing" in caplog.text


def test_two_labels_and_one_output_are_0_and_1(caplog):
    model = nn.Linear(2, 1, bias=False)
    nn.init.zeros_(model.weight)
    assert train(model, (-1, 7), lr=0, loss=f"{__name__}:squared").metrics[-1]["test_loss"] == 0.5
    assert [r.levelname for r in caplog.records if "labels -1, 7 as 0, 1" in r.message] == ["WARNING"]


@pytest.mark.parametrize("labels", [(1, 2, 5), (-1, 0, 1), tuple("abcdef")])
def test_labels_with_no_output_are_refused(labels):
    with pytest.raises(dfl_dist.InputError, match=r"5 outputs, and none for the labels (5|-1|f)\."):
        train(nn.Linear(len(labels), 5), labels)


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
    assert [groups(4, 0), groups(4, 2)] == [1, 2] and "the loss's code, a setting" in caplog.text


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


class Gossiping(dfl_dist.Algorithm):
    ignores = ("participation", "server_lr", "density")

    def __init__(self, how: str):
        self.how = how

    def round(self, fed, state):
        exec(self.how, {"fed": fed, "state": state, "x": state.clients["x"]})


GOSSIPING = {"algorithm": f"{__name__}:Gossiping", "topology": "ring", "local_epochs": 1}


@pytest.mark.parametrize(
    "how",
    [
        "fed.train(x); fed.gossip(x[fed.active])",
        "z = x.clone(); fed.gossip(z); fed.train(x)",
        "fed.train(x[fed.active]); fed.gossip(x)",
        "fed.train(x); fed.gossip(x[:, :5], x[:, 5:] + 0)",
        "fed.train(x); fed.round == 3 and fed.gossip(x.float())",
    ],
)
def test_a_verb_on_a_copy_says_so(how):
    (warning,) = [text for text in run(GOSSIPING | {"how": how}).summary["warnings"] if "fed." in text]
    assert f"fed.{'train' if 'train(x[' in how else 'gossip'} a tensor that it then neither reads" in warning


@pytest.mark.parametrize(
    ("how", "ranks"),
    [
        ("z = fed.train(x.clone()); fed.gossip(z); x.copy_(z)", 1),
        ("z = fed.train(x.clone()); fed.gossip(z[:, :9], z[:, 9:]); state.clients['x'] = z", 1),
        ("fed.train(x); fed.gossip(x[:, ::2], x[:, 1::2])", 3),
        (
            "fed.train(x); fed.gossip(*(part.mT if part.dim() > 2 else part for part in fed.split(x).values()))",
            3,
        ),
    ],
)
def test_gossip_on_any_view_or_on_a_copy_that_is_used_is_plain_gossip(how, ranks):
    outcome = run(GOSSIPING | {"how": how}, ranks)
    assert not any("fed." in text for text in outcome.summary["warnings"])
    assert_same_run(outcome, run(GOSSIPING | {"algorithm": "dfedavg"}))


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("fed.mean(x, weights=0 * fed.sample_counts)", "add up to 0 in round 1"),
        ("fed.gossip(fed.initial.expand(len(x), -1))", "rows share their memory"),
    ],
)
def test_a_mean_or_a_gossip_with_no_meaning_is_refused(how, message):
    assert message in refusal(GOSSIPING | {"how": how}, 3)


class Alone(dfl_dist.Algorithm):
    ignores = "topology"

    def round(self, fed, state):
        fed.train(state.clients["x"])


class Misspelt(Alone):
    ignores = ["topolgy"]


def test_an_algorithm_with_no_graph_and_no_server_is_announced_so(capsys):
    run({"algorithm": f"{__name__}:Alone", "rounds": 1})
    assert "graph      none\n" in capsys.readouterr().out
    assert "Did you mean topology?" in refusal({"algorithm": f"{__name__}:Misspelt"})


@pytest.mark.parametrize(
    ("metric", "flags", "code", "said"),
    [
        ("val_loss", [], 2, "Set val_fraction"),
        ("test_acuracy", [], 2, "Did you mean test_accuracy?"),
        ("val_loss", ["--val_fraction=0.2"], 0, ""),
        ("mine", [f"--algorithm={__name__}:Alone"], 0, "your own code must log it"),
    ],
)
def test_a_sweep_checks_its_metric_before_any_point_trains(metric, flags, code, said, capsys):
    sweep = {"method": "grid", "metric": {"name": metric}, "parameters": {"lr": {"values": [0.1]}}}
    Path("sweep.yaml").write_text(json.dumps(sweep))
    assert main(["sweep", "sweep.yaml", *flags, *["--dry-run"] * (not code)]) == code
    assert said in capsys.readouterr().err and not Path("runs").exists()
