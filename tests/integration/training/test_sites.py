"""`data_access=own`: ranks that each read only their own data reach what one machine reaches with all of them."""

import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import task_cases
import torch
from PIL import Image
from standing_ranks import on_ranks
from using_runs import command

import dfl_dist
from dfl_dist.comm.join import join
from dfl_dist.store import folder

KEYS = {
    "model": "linear",
    "topology": "ring",
    "rounds": 3,
    "local_epochs": 1,
    "batch_size": 8,
    "eval_every": 1,
}
KEYS |= {"precision": "fp64", "engine": "eager", "val_fraction": 0.25, "partition": "natural"}
SITES = [["c"], ["d", "e"], ["a", "b"]]  # by rank, and not in the order of the names


def _train(keys, of_ranks):
    rank = int(os.environ["RANK"])
    own = {"data_access": "own", "dataset": f"site{rank}.npz", "out": f"out{rank}"}
    keys = {
        n: v.format(rank) if isinstance(v, str) else v
        for n, v in (KEYS | own | keys | of_ranks.get(rank, {})).items()
    }
    try:
        outcome = dfl_dist.train(dfl_dist.Config(**keys)).metrics[-1]
    except (dfl_dist.InputError, dfl_dist.RunError) as error:
        outcome = str(error)
    return join("cpu", 60).gather(outcome)


def at_sites(of_ranks=None, **keys):
    """Each site's last metrics, or its error."""
    return on_ranks(len(SITES), _train, keys, of_ranks or {})


def write_arrays(x, y):
    clients = np.array(list("abcde"))[np.arange(len(y)) % 5]
    np.savez("all.npz", x_train=x, y_train=y, client_train=clients)
    for rank, names in enumerate(SITES):
        own = np.isin(clients, names)
        np.savez(f"site{rank}.npz", x_train=x[own], y_train=y[own], client_train=clients[own])


def write_pixels():
    """Each site is brighter than the last, and client c has no sample of class 0."""
    rng = np.random.default_rng(0)
    y = np.where(np.arange(200) % 5 == 2, rng.integers(1, 3, 200), rng.integers(3, size=200))
    write_arrays(
        (rng.integers(99, size=(200, 3, 2, 2)) + 30 * (np.arange(200) % 5)[:, None, None, None]).astype("u1"),
        y,
    )


def assert_like_one_machine(found, keys, dataset="all.npz"):
    whole = dfl_dist.train(dfl_dist.Config(**KEYS | keys | {"dataset": dataset, "out": "whole"})).metrics[-1]
    assert isinstance(found[0], dict) and all(line == found[0] for line in found), found
    for name, value in found[0].items():
        if name not in ("seconds", "wire_bytes", "clients_evaluated"):
            is_binned = name.startswith(("test_au", "val_au"))
            assert value == pytest.approx(whole[name], abs=0.01 if is_binned else 1e-9), name
    for rank in range(len(SITES)):
        torch.testing.assert_close(
            dfl_dist.load_weights(f"out{rank}"), dfl_dist.load_weights("whole"), rtol=0, atol=1e-9
        )


def clients_of(out):
    with open(Path(out, folder.CLIENTS)) as file:
        return {
            row.pop("client"): {n: float(v or "nan") for n, v in row.items()} for row in csv.DictReader(file)
        }


@pytest.mark.parametrize(
    "keys",
    [
        {"loss": "balanced", "best_metric": "val_loss"},
        {"algorithm": "scaffold", "participation": 0.6, "keep": "model"},
        {"algorithm": "dfedavg", "transport": "subgroup", "optimizer": "adam", "lr": 0.01},
        {
            "algorithm": "fedavg",
            "participation": 1,
            "aggregator": "median",
            "attack": "sign-flip",
            "attackers": 1,
        },
        {"algorithm": "local"},
    ],
    ids=lambda keys: keys.get("algorithm"),
)
def test_sites_with_other_classes_and_scales_reach_the_one_machine_result(keys):
    write_pixels()
    assert_like_one_machine(at_sites(**keys), keys)
    whole = clients_of("whole")
    for rank, names in enumerate(SITES):
        expected = {name: pytest.approx(whole[name], nan_ok=True) for name in names if name in whole}
        assert not expected or clients_of(f"out{rank}") == expected


@pytest.mark.parametrize("kind", task_cases.CASES)
def test_every_tasks_metrics_come_from_sums(kind):
    parts = task_cases.data(kind)
    write_arrays(*(np.concatenate([parts[f"{name}_train"], parts[f"{name}_test"]] * 2) for name in "xy"))
    keys = {"task": task_cases.CASES[kind][0], "model": f"{__name__}:model_for", "kind": kind, "rounds": 1}
    keys = (
        {"task": "regression", "rounds": 1} if kind == "regression" else keys
    )  # which standardises its targets
    assert_like_one_machine(at_sites(**keys), keys)


def model_for(shape, classes, kind: str = ""):
    return task_cases.Model(kind)()


def test_a_site_uses_its_result_alone():
    write_pixels()
    at_sites()
    own = clients_of("out1")
    found = json.loads(command("evaluate", "out1")[1])
    right = sum(row["mean_accuracy"] * row["test_samples"] for row in own.values())
    assert found["test_accuracy"] == pytest.approx(right / sum(row["test_samples"] for row in own.values()))
    assert json.loads(command("evaluate", "out0", "--client=c")[1])["personal_loss"] == pytest.approx(
        clients_of("out0")["c"]["own_loss"]
    )
    assert "at another site" in command("evaluate", "out1", "--client=a")[2]
    assert command("report", "out1", "--out=report")[0] == 0


def test_a_folder_of_images_is_one_client():
    rng = np.random.default_rng(0)
    for rank, labels in enumerate(["ab", "bc", "ac"]):
        for part, label, number in np.ndindex(2, 2, 4):
            file = Path(f"images{rank}", ["train", "test"][part], labels[label], f"{number}.png")
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(60 * (rank + 1), size=(4, 4), dtype="u1")).save(file)
    assert at_sites(dataset="images{}")[0]["round"] == 3
    models = [dfl_dist.load_model(f"out{rank}") for rank in range(3)]
    pixels = [np.array(Image.open(file)) for file in Path().glob("images*/train/*/*.png")]
    assert all(
        m.classes == list("abc") and m.about["mean"] == pytest.approx([np.mean(pixels) / 255]) for m in models
    )
    assert list(clients_of("out2")) == ["2"]


@pytest.mark.parametrize(
    "lost", ["the last checkpoint", "the last evaluation", "the result", "every checkpoint"]
)
def test_sites_resume_from_the_last_round_that_all_have(lost):
    write_pixels()
    at_sites(rounds=1, out="first{}")
    for rank in range(3):
        shutil.copytree(f"first{rank}", f"out{rank}")
    if lost != "every checkpoint":
        at_sites(rounds=2)
        for rank in range(3):  # as a run that is under way has them
            shutil.copytree(f"first{rank}/checkpoints", f"out{rank}/checkpoints", dirs_exist_ok=True)
    out = Path("out1")
    folder.write_summary(out, folder.read_summary(out) | {"status": "running"})
    (out / folder.MODEL).unlink()
    if lost == "the last evaluation":
        folder.write_metrics(out, folder.read_metrics(out)[:1])
    elif lost != "the result":
        shutil.rmtree(next(iter(folder.checkpoint_paths(out).values())))
    assert_like_one_machine(at_sites(rounds=2), {"rounds": 2}) if lost != "the last evaluation" else at_sites(
        rounds=2
    )
    assert folder.read_metrics(out)[-1]["test_loss"] == folder.read_metrics(Path("out0"))[-1]["test_loss"]


def test_a_lost_or_foreign_folder_erases_no_other_sites_work():
    write_pixels()
    at_sites(rounds=2)
    at_sites(rounds=2, out="other{}")
    kept = Path("out0", folder.MODEL).read_bytes()
    shutil.rmtree("out1")
    assert all("rank 1: none" in error for error in at_sites())
    assert all("of different runs" in error for error in at_sites({1: {"out": "other1"}}))
    assert Path("out0", folder.MODEL).read_bytes() == kept


@pytest.mark.parametrize(
    ("of_ranks", "keys", "message"),
    [
        ({2: {"lr": 0.5}}, {}, "lr is None on rank 0, but 0.5 on rank 2"),
        ({1: {"data_access": "all"}}, {}, "data_access is own on rank 0, but all on rank 1"),
        (
            {1: {"dataset": "wide.npz"}},
            {},
            "a sample is uint8 (3, 2, 2) on rank 0, but float64 (4,) on rank 1",
        ),
        ({}, {"dataset": "all.npz"}, "each hold a client named a"),
        ({2: {"model": "b/net.py:net"}}, {"model": "a/net.py:net"}, "the source of model"),
        ({}, {"partition": "iid"}, "would move samples"),
        ({}, {"algorithm": "pooled"}, "needs all samples"),
    ],
)
def test_sites_that_differ_are_told_in_what(of_ranks, keys, message):
    write_pixels()
    np.savez("wide.npz", x_train=np.ones((40, 4)), y_train=np.arange(40) % 2)
    for name, layer in (("a", "Tanh"), ("b", "ReLU")):
        Path(name).mkdir()
        layers = f"nn.Flatten(), nn.{layer}(), nn.Linear(12, n)"
        text = f"from torch import nn\ndef net(shape, n):\n    return nn.Sequential({layers})"
        Path(name, "net.py").write_text(text)
    found = at_sites(of_ranks, **keys)
    assert all(message in error for error in found), found
    assert not list(Path().glob("out*/*.json*"))


def test_a_sites_error_stays_at_that_site():
    write_pixels()
    np.savez("site1.npz", x_train=np.ones((9, 3, 2, 2), "u1"), y_train=np.arange(9) + 0.4711)
    first, own, last = at_sites(task="classification")
    assert "0.4711" in own and first == last == "rank 1 has stopped, and its own log says why."


def test_tables_of_one_name_are_clients_by_rank_and_a_bad_cell_names_its_rank():
    for rank in range(3):
        Path(str(rank)).mkdir()
        rows = np.random.default_rng(rank).normal(size=(40, 2))
        np.savetxt(f"{rank}/patients.csv", rows, delimiter=",", header="x,y", comments="")
    keys = {"dataset": "{}/patients.csv", "target_column": "y"}
    at_sites(rounds=1, **keys)
    assert at_sites(rounds=2, **keys)[0]["round"] == 2
    assert list(clients_of("out2")) == ["2"] and command("evaluate", "out2")[0] == 0
    Path("bad.csv").write_text(
        Path("1/patients.csv").read_text().replace("\n", "\nsecret,1\n", 2).replace("secret", "1", 1)
    )
    first, own, last = at_sites({1: {"dataset": "bad.csv"}}, out="new{}", **keys)
    assert "secret" in own and all(
        e.endswith("rank 1 has stopped, and its own log says why.") for e in (first, last)
    )
