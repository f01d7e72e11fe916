"""A user's large frozen weights are stored once, however many checkpoints a run has."""

import shutil
from pathlib import Path

import pytest
import torch
from small_runs import arrays
from torch import nn
from using_runs import train

import dfl_dist
from dfl_dist.store import folder
from dfl_dist.training.saving import checkpoints

BASE_BYTES = 8 * 400 * 400
KEYS = {"checkpoint_every": 1, "val_fraction": 0.2, "best_metric": "val_loss", "eval_every": 1}


def parts(seed=0):
    torch.manual_seed(seed)
    base = nn.Sequential(nn.Linear(4, 400), nn.Linear(400, 400), nn.Tanh()).requires_grad_(False)
    return {"model": nn.Sequential(base, nn.Linear(400, 3)), "dataset": arrays()}


def copies():
    """How many files hold the base, besides the best round's."""
    sizes = [file.stat().st_size for file in Path("run").rglob("*.safetensors") if file.name != folder.BEST]
    return sum(sizes) // BASE_BYTES


def crash(line):
    if line["round"] == 3:
        raise ZeroDivisionError


def assert_same(run, other):
    for client in (None, 1):
        torch.testing.assert_close(*(dfl_dist.load_weights(r, client) for r in (run, other)), rtol=0, atol=0)
    best = (dfl_dist.load_model(r, best=True, model=parts()["model"]).state_dict() for r in (run, other))
    torch.testing.assert_close(*best, rtol=0, atol=0)


def test_the_base_is_stored_once_and_a_resume_with_another_module_gets_it_back():
    train(parts(), **KEYS, rounds=5, out="whole")
    with pytest.raises(ZeroDivisionError):
        train(parts() | {"callback": crash}, **KEYS, rounds=4)
    assert len(folder.checkpoint_paths(Path("run"))) == 2 and copies() == 1
    train(parts(seed=1), **KEYS, rounds=4)  # from frozen.safetensors
    assert copies() == 1
    train(parts(seed=2), **KEYS, rounds=5)  # from model.safetensors
    assert_same("run", "whole")
    frozen = parts()["model"][0][1].weight.double()
    assert all(torch.equal(dfl_dist.load_weights("run", c)["0.1.weight"], frozen) for c in (None, 1))


def test_a_damaged_base_is_noticed_unless_the_module_has_it():
    with pytest.raises(ZeroDivisionError):
        train(parts() | {"callback": crash}, rounds=4)
    with open(Path("run", folder.FROZEN), "r+b") as file:
        file.seek(BASE_BYTES // 2)
        file.write(b"damage")
    with pytest.raises(dfl_dist.InputError, match=r"every checkpoint .* is damaged"):
        train(parts(seed=1), rounds=4)
    assert train(parts(), rounds=4).status == "finished"


def test_a_checkpoint_that_holds_the_base_itself_resumes(monkeypatch):
    train(parts(), **KEYS, rounds=3, out="whole")
    with monkeypatch.context() as earlier:
        earlier.setattr(checkpoints, "LARGE", 2**60)  # as version 0.1.0 wrote them
        train(parts(), **KEYS, rounds=2)
    assert copies() == 2  # the model, and the checkpoint
    shutil.move(Path("run", folder.MODEL), "elsewhere")
    train(parts(seed=1), **KEYS, rounds=3)
    assert copies() == 1
    assert_same("run", "whole")
