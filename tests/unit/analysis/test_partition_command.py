"""`dfl-dist partition`: its table is the run's own partition, for every task, and users' names stay text."""

import csv
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import task_cases
from paths import ROOT
from PIL import Image

import dfl_dist
from dfl_dist import cli
from dfl_dist.analysis.partition_figure import draw
from dfl_dist.analysis.partition_stats import partition_stats

HEART = {"dataset": ROOT / "examples/heart.csv", "target_column": "disease", "split_column": "split"}


def read(file):
    with open(file, newline="", encoding="utf-8") as lines:
        return list(csv.DictReader(lines))


def command(**keys):
    return cli.main(["partition", *(f"--{name}={value}" for name, value in keys.items())])


def test_the_table_counts_what_the_file_holds(capsys):
    assert command(**HEART, client_column="site", out="new/folder") == 0
    found = Counter((row["site"], row["split"], row["disease"]) for row in read(HEART["dataset"]))
    rows = read("new/folder/partition.csv")
    assert [row["client"] for row in rows] == ["cleveland", "hungarian", "switzerland", "va"]
    for row in rows:
        site = row.pop("client")
        wanted = {f"train:{label}": found[site, "train", label] for label in ("no", "yes")}
        wanted |= {f"{s}_samples": found[site, s, "no"] + found[site, s, "yes"] for s in ("train", "test")}
        assert {name: int(value) for name, value in row.items()} == wanted
    sick = np.array([[int(row["train:yes"]), int(row["train_samples"])] for row in rows])
    skew = np.abs(sick[:, 0] / sick[:, 1] - sick[:, 0].sum() / sick[:, 1].sum()).mean()
    assert f" {skew:.3f} " in capsys.readouterr().out
    assert Image.open("new/folder/partition.png").width > 600


@pytest.mark.parametrize("partition", ["quantity", "dirichlet-by-class"])
def test_a_run_with_the_same_keys_has_the_same_clients(partition, caplog):
    keys = HEART | {
        "drop_columns": "site",
        "partition": partition,
        "alpha": 0.5,
        "val_fraction": 0.2,
        "seed": 3,
    }
    config = dfl_dist.Config(**keys, rounds=1, local_steps=1, model="linear")
    trained, shown = read(dfl_dist.train(config).out / "clients.csv"), partition_stats(config).rows()
    for name in ("client", "train_samples", "test_samples"):
        assert [row[name] for row in trained] == [str(row[name]) for row in shown]
    assert all(
        abs(row["val_samples"] - 0.2 * (row["train_samples"] + row["val_samples"])) < 1 for row in shown
    )
    assert f"samples, {partition} 0.5" in caplog.text


@pytest.mark.parametrize("partition", ["quantity", "dirichlet-by-class"])
@pytest.mark.parametrize("kind", task_cases.CASES)
def test_every_task(kind, partition, capsys):
    np.savez("data.npz", **task_cases.data(kind))
    keys = {"dataset": "data.npz", "task": task_cases.CASES[kind][0], "partition": partition, "clients": 5}
    if (kind, partition) == ("next-token", "dirichlet-by-class"):
        assert command(**keys) == 2 and "texts have none" in capsys.readouterr().err
        return
    if partition == "quantity" and kind in ("next-token", "regression"):  # drawing takes long
        assert command(**keys) == 0
    stats = partition_stats(dfl_dist.Config(**keys))
    totals = {name: sizes.sum() for name, sizes in stats.sizes.items()}
    assert totals == {"train": 40, "test": 32}
    assert kind == "next-token" or np.array_equal(stats.counts.sum(1), stats.sizes["train"])
    assert len(stats.rows()[0]) == 1 + len(totals) + len(stats.classes)


def test_a_regression_s_classes_are_ranges_of_its_target():
    y = 1e6 + np.arange(100) / 4
    np.savez("data.npz", x_train=np.eye(100), y_train=y, x_test=np.eye(100), y_test=y)
    stats = partition_stats(dfl_dist.Config(dataset="data.npz", task="regression", clients=4))
    assert stats.classes[:2] == ["1000000 to 1000002", "1000002 to 1000005"]
    assert stats.counts.sum(0).tolist() == [10] * 10


def test_names_stay_text(capsys):
    names = ["=1+1", "$x^$", "[red]", "[/b]", "a\x1b[2Jb"]
    with open("data.csv", "w", newline="") as file:
        rows = [(i, names[i % 5], names[i // 5 % 5]) for i in range(200)]
        csv.writer(file).writerows([("x", "site", "y"), *rows])
    assert command(dataset="data.csv", target_column="y", client_column="site") == 0  # $x^$ is no formula
    said, rows = capsys.readouterr().out, read("partition.csv")
    assert all(f"\n{name} " in said for name in names[:4]) and "\x1b" not in said
    assert {row["client"] for row in rows} == {"'=1+1", *names[1:]}
    assert {f"train:{name}" for name in names} <= rows[0].keys()


def test_many_clients_and_classes_give_a_short_table_and_labels_that_do_not_overlap(capsys):
    y = np.arange(6000) % 300
    np.savez("data.npz", x_train=np.ones((6000, 1)), y_train=y, x_test=np.ones((300, 1)), y_test=y[:300])
    assert command(dataset="data.npz", clients=1000) == 0
    assert len(capsys.readouterr().out.splitlines()) < 35 and len(read("partition.csv")) == 1000
    axes = draw(partition_stats(dfl_dist.Config(dataset="data.npz", clients=1000))).axes[1]
    assert (np.diff(axes.images[0].get_array().argmax(0)) >= 0).all()
    boxes = [label.get_window_extent() for label in axes.get_yticklabels()]
    assert len(boxes) == 100 and not any(a.overlaps(b) for a, b in pairwise(boxes))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"clients": 5000}, "training samples, and each client"),
        ({"partition": "natural"}, "needs each sample's client"),
        ({"partiton": "iid"}, "Did you mean partition"),
        ({"out": "file"}, "cannot be a folder"),
    ],
)
def test_bad_input_writes_nothing(keys, words, capsys):
    Path("file").touch()
    assert command(**keys) == 2
    assert words in capsys.readouterr().err
    assert [file.name for file in Path().iterdir()] == ["file"]
