"""An algorithm's class and a loss function can be given from Python as they are."""

import subprocess
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn
from torch.nn import functional
from using_runs import command, evaluate, pictures, refusal, train

import dfl_dist
from dfl_dist import Config, InputError
from dfl_dist.algorithms.gossip import DFedAvg
from dfl_dist.config import objects


def scaled(outputs, labels, factor: float = 1.0):
    return factor * functional.cross_entropy(outputs, labels, reduction="none")


def run(**keys):
    pictures()
    return train(**{"dataset": "pictures.npz", "out": None, "weight_decay": 0} | keys)


def same_weights(result, other):
    torch.testing.assert_close(dfl_dist.load_weights(result.out), dfl_dist.load_weights(other.out))


def test_each_form_of_a_loss_trains_like_its_twin():
    twin, two = run(lr=0.2), 2
    losses = [{"loss": lambda o, y: two * scaled(o, y)}, {"loss": partial(scaled, factor=2)}]
    losses += [
        {"loss": scaled, "factor": 2},
        {"loss": lambda o, y, times=1: times * scaled(o, y), "times": 2},
    ]
    losses += [{"loss": nn.CrossEntropyLoss(torch.full((3,), 2.0), reduction="none")}]
    losses += [{"loss": partial(functional.cross_entropy, reduction="none"), "lr": 0.2}]
    for keys in losses:
        same_weights(run(**keys), twin)
    same_weights(run(loss=nn.CrossEntropyLoss(), lr=0.2), twin)


def test_a_local_class_trains_resumes_and_is_evaluated_without_itself(monkeypatch):
    seen = []

    class Repeating(dfl_dist.Algorithm):
        def __init__(self, times: int = 1):
            self.times = times

        def round(self, fed, state):
            seen.append(self.times)
            super().round(fed, state)

    keys = {"loss": lambda o, y: scaled(o, y), "out": "run"}
    run(algorithm=Repeating, times=3, rounds=1, **keys)
    result = run(algorithm=partial(Repeating, times=3), **keys)
    assert seen == [3, 3] and yaml.safe_load(Path("run/config.yaml").read_text())["algorithm.times"] == 3
    same_weights(result, run())
    with pytest.raises(InputError, match="not an instance"):
        Config(algorithm=Repeating())

    monkeypatch.setattr(objects, "_objects", {})  # as in another process
    assert "run that script again" in refusal("train", "--config=run/config.yaml")
    assert "test_loss" not in evaluate() and "--loss=" in command("evaluate", "run")[2]
    assert evaluate(f"--loss={__name__}:scaled")["test_loss"] == pytest.approx(
        result.metrics[-1]["test_loss"]
    )


def test_what_can_be_imported_gets_its_usual_name():
    assert Config(algorithm=DFedAvg, loss=scaled) == Config(algorithm="dfedavg", loss=f"{__name__}:scaled")


def test_different_objects_never_share_a_name():
    def holding(value):
        return lambda o, y: value * scaled(o, y)

    def reading(args):
        return lambda o, y: args.factor * scaled(o, y)

    values = [1, 2, [1], [2], {"a": 1}, {"a": 2}, torch.ones(3), torch.zeros(3), holding(1), holding(2)]
    losses = [*map(holding, values), lambda o, y: 1 * scaled(o, y), lambda o, y: 2 * scaled(o, y)]
    losses += [partial(scaled, factor=n) for n in (2, 3)] + [reading(Namespace(factor=n)) for n in (2, 3)]
    losses += [nn.CrossEntropyLoss(reduction="none", label_smoothing=share) for share in (0.1, 0.2)]
    assert len({Config(loss=loss).loss for loss in losses}) == len(losses)
    assert Config(loss=holding(torch.ones(3))) == Config(loss=holding(torch.ones(3)))
    args = Namespace(factor=2, rounds=1)
    config = Config(loss=reading(args))
    args.rounds = 5
    assert config.replace().loss == config.loss
    args.factor = 4
    assert config.replace().loss != config.loss


def test_a_script_gives_the_same_names_in_every_process():
    script = """if True:
        import dfl_dist
        NAMES = {"a", "b", "c", "d"}
        class Mine(dfl_dist.Algorithm):
            def round(self, fed, state):
                super().round(fed, state if fed in {"x", "y", "z"} else NAMES)
        config = dfl_dist.Config(algorithm=Mine, loss=lambda o, y: Mine(object))
        print(config.algorithm, config.loss)"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", "\n" * n + script], text=True) for n in (0, 1)
    )
    assert first == second and ":Mine" in first
