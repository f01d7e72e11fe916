"""`best_metric` keeps the best round, `patience` ends the run, and a resumed run finds the same."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
import torch
from fault_parts import Crash
from safetensors.torch import load_file
from standing_ranks import on_ranks
from task_cases import Model, data

import dfl_dist

# At this rate the validation loss falls for some rounds, and then rises as the model overfits.
KEYS = {"algorithm": "dfedavg", "topology": "ring", "partition": "natural", "precision": "fp64", "out": "run"}
KEYS |= {
    "rounds": 20,
    "eval_every": 1,
    "val_fraction": 0.3,
    "best_metric": "val_loss",
    "lr": 0.4,
    "local_epochs": 2,
}


def train(callback=None, **keys):
    config = dfl_dist.Config(**KEYS | keys)
    return dfl_dist.train(
        config, model=Model("two classes")(), dataset=data("two classes"), callback=callback
    )


def finish(keys):
    return train(**keys).summary


def kill_after(round, **keys):
    def callback(line):
        if line["round"] == round:
            raise Crash

    with contextlib.suppress(Crash):
        train(callback, **keys)


def assert_best_is(round, out="run", **keys):
    plain = train(
        **keys | {"best_metric": None, "patience": None, "rounds": round, "out": "plain", "overwrite": True}
    )
    torch.testing.assert_close(
        load_file(f"{out}/best.safetensors"), plain.model.state_dict(), rtol=1e-9, atol=1e-12
    )


def assert_same_best(*outs):
    torch.testing.assert_close(*(load_file(f"{out}/best.safetensors") for out in outs), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("metric", "pick"), [("val_loss", np.argmin), ("val_auroc", np.argmax), ("personal_val_loss", np.argmin)]
)
def test_the_best_round_is_kept(metric, pick):
    result = train(best_metric=metric)
    best = int(pick([line[metric] for line in result.metrics])) + 1
    assert result.summary["best_round"] == best < 20 == result.summary["round"]
    assert_best_is(best)


@pytest.mark.parametrize(("ranks", "keep", "every"), [(1, "checkpoint", 1), (3, "model", 2)])
def test_patience_finishes_the_run_for_good(ranks, keep, every, capsys):
    keys = {"patience": 3, "keep": keep, "eval_every": every}
    summary = on_ranks(ranks, finish, keys)
    best = summary["best_round"]
    assert (summary["status"], summary["round"], summary["out_of_patience"]) == (
        "finished",
        best + 3 * every,
        True,
    )
    assert "personal_accuracy" in summary["metrics"] and best > 1
    assert (
        train(**keys, rounds=50).summary["metrics"] == summary["metrics"]
        and "finished already" in capsys.readouterr().out
    )
    assert_best_is(best)


@pytest.mark.parametrize("algorithm", ["dfedavg", "local"])
def test_a_run_that_is_killed_after_any_round_finds_the_same_best(algorithm):
    keys = {"patience": 2, "checkpoint_every": 2, "algorithm": algorithm}
    whole = train(**keys, out="whole").summary
    for round in range(1, whole["round"] + 1):
        kill_after(round, **keys, out=f"run{round}")
        summary = train(**keys, out=f"run{round}").summary
        assert (summary["best_round"], summary["round"]) == (whole["best_round"], whole["round"])
        if algorithm == "local":
            assert not Path(f"run{round}/best.safetensors").exists()
        else:
            assert_same_best(f"run{round}", "whole")


def test_raising_rounds_gives_the_best_of_an_undisturbed_run():
    best = train(eval_every=2, out="whole").summary["best_round"]
    assert_best_is(best, "whole")
    for first in (1, 2, 3, 4, 7):
        assert train(eval_every=2, rounds=first, out=f"run{first}").summary["best_round"] <= first
        assert train(eval_every=2, out=f"run{first}").summary["best_round"] == best
        assert_same_best(f"run{first}", "whole")


def test_a_best_round_that_was_never_saved_is_taken_back():
    kill_after(2, checkpoint_every=1)
    assert train(rounds=1).summary["best_round"] == 1
    assert_best_is(1)


def test_eval_every_shapes_the_result_only_under_patience():
    train(rounds=2)
    train(rounds=3, eval_every=3)
    train(rounds=2, patience=9, best_metric=None, out="patient")
    with pytest.raises(dfl_dist.InputError, match="eval_every was 1"):
        train(rounds=3, patience=9, best_metric=None, eval_every=3, out="patient")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"val_fraction": 0}, "Set val_fraction"),
        ({"best_metric": "test_loss"}, "must be a validation metric"),
        ({"best_metric": "val_rmse"}, "val_accuracy, val_auprc"),
        ({"eval_every": 0}, "eval_every must be at least 1"),
    ],
)
def test_a_best_with_no_meaning_is_refused(keys, message):
    with pytest.raises(dfl_dist.InputError, match=message):
        train(**keys)
    assert not Path("run/summary.json").exists()
