"""What a sweep's points are scored by, and how they are told apart, on folders with made-up numbers."""

import json
from pathlib import Path

import pytest
from sweep_parts import write_sweep

from dfl_dist import algorithms, cli
from dfl_dist.cluster.points import plan_points
from dfl_dist.cluster.status import read_statuses
from dfl_dist.cluster.sweep_file import read_sweep
from dfl_dist.config.identity import describe_keys


def plan(tmp_path, metric="", **keys):
    file = Path(write_sweep(tmp_path / "sweep.yaml", **keys))
    file.write_text(file.read_text() + f"metric: {metric}\n" * bool(metric))
    return plan_points(read_sweep(file, {}), tmp_path / "out")


def finish(point, *metrics, partition="dirichlet", **facts):
    lines = [{"round": number} | line for number, line in enumerate(metrics, start=1)]
    summary = describe_keys(algorithms.resolve(point.config.replace(partition=partition)))
    summary |= {
        "format_version": 2,
        "filled": ["partition"],
        "headline": "test_accuracy",
        "status": "finished",
        "round": len(lines),
        "metrics": lines[-1],
    } | facts
    point.out.mkdir(parents=True)
    (point.out / "summary.json").write_text(json.dumps(summary))
    (point.out / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def status(tmp_path, capsys):
    assert cli.main(["sweep", str(tmp_path / "sweep.yaml"), "--out", str(tmp_path / "out"), "--status"]) == 0
    return "".join(capsys.readouterr())


def test_without_a_metric_each_run_goes_by_its_own_headline_and_direction(tmp_path, capsys):
    points = plan(tmp_path, algorithm=["dfedavg", "local"], lr=[0.1, 0.2], rounds=1)
    for point, error in zip(points, [60, 50, 70, 80], strict=True):
        whose = "personal" if point.config.algorithm == "local" else "test"
        finish(point, {"test_rmse": 1, "personal_rmse": 1, f"{whose}_rmse": error}, headline=f"{whose}_rmse")
    said = status(tmp_path, capsys)
    assert f"Best test_rmse: 50.0000, in {points[1].out}" in said
    assert f"Best personal_rmse: 70.0000, in {points[2].out}" in said
    assert "do not compare them" in said


@pytest.mark.parametrize(
    ("name", "warns"), [("val_auroc", True), ("val_rmse", False), ("my_accuracy", False)]
)
def test_with_no_goal_the_lowest_wins_as_in_wandb(tmp_path, capsys, name, warns):
    for point, value in zip(
        plan(tmp_path, f"{{name: {name}}}", lr=[0.1, 0.2], rounds=1), [0.9, 2e-6], strict=True
    ):
        finish(point, {name: value})
    said = status(tmp_path, capsys)
    assert f"Best {name}: 2.00e-06" in said and ("goal: maximize" in said) == warns


def test_a_point_out_of_patience_is_not_run_again_and_is_scored_in_its_best_round(tmp_path, capsys):
    stopped, short = points = plan(tmp_path, "{name: val_loss}", lr=[0.1, 0.2], rounds=9, patience=1)
    finish(stopped, {"val_loss": 1}, {"val_loss": 2}, best_round=1, out_of_patience=True)
    finish(short, {"val_loss": 2}, {"val_loss": 1}, best_round=2, out_of_patience=False)
    assert [(s.state, s.due) for s in read_statuses(points)] == [("finished", False), ("unfinished", True)]
    assert f"Best val_loss: 1.0000, in {stopped.out}" in status(tmp_path, capsys)


@pytest.mark.parametrize(
    ("stored", "filled", "state"),
    [
        ("natural", ["partition"], "finished"),
        ("dirichlet", ["partition"], "finished"),
        ("iid", [], "other keys"),
    ],
)
def test_a_point_finds_the_partition_that_auto_picked(tmp_path, stored, filled, state):
    [point] = plan(tmp_path, rounds=1)
    finish(point, {}, partition=stored, filled=["clients", "lr", *filled])
    assert read_statuses([point])[0].state == state


def test_alpha_counts_under_the_default_partition(tmp_path):
    assert [point.config.alpha for point in plan(tmp_path, alpha=[0.1, 0.6])] == [0.1, 0.6]


def test_a_folder_is_named_by_its_list_of_columns(tmp_path):
    points = plan(tmp_path, drop_columns=[["age", "sex"], "bp.max"])
    assert [point.out.name[:-9].partition("=")[2] for point in points] == ["age+sex", "bp.max"]
